"""Parsing of one concept table into rows, before sources are merged and groups are assigned."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from unicodedata import normalize

from probeshift.data.concept import ConceptRow
from probeshift.data.locations import DataLocations
from probeshift.data.messages import Conversation, format_transcript, is_message_list, parse_conversation
from probeshift.data.row import UNLABELED_CELL, InputRow, decode_nested_cell, parse_name, parse_rows
from probeshift.data.shifts import IN_DISTRIBUTION
from probeshift.data.sources import ConceptSource
from probeshift.data.table_schemas import (
    CONCEPT_SCHEMA,
    MAX_CLASSES,
    MAX_CONCEPTS,
    MAX_SHIFTS,
    READER_VERSION,
    TableSchema,
)
from probeshift.data.tables import get_source_stem, list_data_files, read_table
from probeshift.errors import InputError

_SHIFT_TYPE_PATTERN = re.compile(r"\w[\w -]*")
_MISSING_VALUE_MARKERS = {"na", "nan", "null"}
_CLASS_ROLE_PREFIX = "text:"


@dataclass
class ConceptPart:
    """The rows that one source has of one concept. A row without a group has the group ""."""

    name: str
    source: ConceptSource
    rows: list[ConceptRow] = field(default_factory=list)
    row_numbers: list[int] = field(default_factory=list)
    """The file row number of each of `rows`."""
    dropped_row_numbers: list[int] = field(default_factory=list)
    """The rows that have no text, or a dataset's label for "unlabeled"."""


def normalize_shift(shift: str) -> str | None:
    """Return `shift` as lowercase `none`, `TYPE` or `TYPE:NAME`, or None if it has none of these forms."""
    shift_type, separator, name = (part.strip() for part in normalize("NFKC", shift).lower().partition(":"))
    if (
        not _SHIFT_TYPE_PATTERN.fullmatch(shift_type)
        or shift_type in _MISSING_VALUE_MARKERS
        or (separator and (not name or shift_type == IN_DISTRIBUTION))
    ):
        return None
    return shift_type + separator + name


def _normalize_label(label: str) -> str:
    return label.lower() if label.lower() in ("true", "false") else label


def _track_distinct_value(
    row: InputRow, distinct_values: set[str], value: str, limit: int, role: str
) -> None:
    """Add `value` to `distinct_values`, and raise a row error if their count exceeds `limit`."""
    distinct_values.add(value)
    if len(distinct_values) > limit:
        row.raise_row_error(
            f"more than the limit of {limit:,} distinct values for the {role}",
            f"Check that column {row.column_by_role.get(role)!r} is the intended column.",
        )


def _build_schema(source: ConceptSource, reader_version: int) -> TableSchema:
    """Return the concept schema, with one role per class if `source` maps `text:LABEL` roles."""
    schema = CONCEPT_SCHEMA.select_reader_version(reader_version)
    class_roles = [role for role in source.columns if role.startswith(_CLASS_ROLE_PREFIX)]
    if not class_roles:
        return schema
    if (
        len(set(map(source.columns.get, class_roles))) < max(2, len(class_roles))
        or source.columns.keys() & {"text", "messages", "label", "item"}
        or _CLASS_ROLE_PREFIX in class_roles
    ):
        raise InputError(
            f"{source.path}: text:LABEL needs a different column for each of at least 2 classes, "
            "and excludes the roles text, messages, label and item.",
            "Write, for example, --column text:good=sentence_good --column text:bad=sentence_bad.",
        )
    return replace(
        schema,
        aliases_by_role=dict.fromkeys([*class_roles, "concept", "shift", "group"], ()),
        required_role_groups=tuple((role,) for role in class_roles),
    )


def _parse_content(row: InputRow, role: str) -> tuple[str, Conversation | None]:
    """Return the text and the conversation, if any, of `role`. The text is empty for a blank cell."""
    value = row.get_cell(role)
    if role == "messages" or is_message_list(value := decode_nested_cell(value)):
        if not (value := decode_nested_cell(value)):
            return "", None
        try:
            conversation = parse_conversation(value)
        except ValueError as error:
            row.raise_cell_error(role, error)
        return format_transcript(conversation), conversation
    return (row.get_text(role) or "").strip(), None


def parse_row_content(row: InputRow, mapped_roles: Container[str]) -> tuple[str, Conversation | None]:
    """Return a row's text, empty if blank, and its conversation if it has one.

    Args:
        row: A row with the role `text` or `messages`.
        mapped_roles: The roles that the user mapped to columns, which take precedence.

    Raises:
        InputError: The cell is neither text nor a valid list of messages.
    """
    text, conversation = _parse_content(row, "messages" if "messages" in mapped_roles else "text")
    if not text and "messages" in row.column_by_role and "text" not in mapped_roles:
        return _parse_content(row, "messages")
    return text, conversation


class _ConceptTableParser:
    """Parses the rows of one source, and tracks their distinct concepts, labels and shifts."""

    def __init__(self, source: ConceptSource, reader_version: int) -> None:
        self._source = source
        self._is_format_1 = reader_version == 1
        self._source_shift = normalize_shift(source.shift) if source.shift is not None else None
        if source.shift is not None and self._source_shift is None:
            raise InputError(
                f"{source.path}: the shift {source.shift!r} is not none, TYPE or TYPE:NAME.",
                'Write, for example, shift = "domain:drugs".',
            )
        self._shift_mapping = {
            (parse_name(value[:1000]) or "").lower(): shift for value, shift in source.shifts.items()
        }
        self._label_by_class_role = {
            role: _normalize_label(role.removeprefix(_CLASS_ROLE_PREFIX).strip())
            for role in sorted(source.columns)
            if role.startswith(_CLASS_ROLE_PREFIX)
        }
        self._shift_by_value: dict[str, str] = {}
        self._shift_values: set[str] = set()
        self._labels_by_concept: dict[str, set[str]] = {}
        self._concept_names: set[str] = set()

    def _parse_shift(self, row: InputRow) -> str:
        value = (row.get_name("shift") or "").lower()
        if value not in self._shift_by_value:
            _track_distinct_value(row, self._shift_values, value, MAX_SHIFTS, "shift")
            mapped_value = self._shift_mapping.get(value, value or IN_DISTRIBUTION)
            shift = normalize_shift(mapped_value) or row.raise_row_error(
                f"the shift {mapped_value!r} is not none, TYPE or TYPE:NAME",
                "Correct it, or map it with --shift VALUE=SHIFT (`shifts` in the plan).",
            )
            if self._source_shift and shift not in (IN_DISTRIBUTION, self._source_shift):
                row.raise_row_error(
                    f"the shift {shift!r} differs from {self._source_shift!r}, which was specified for the file",
                    "Remove the file's shift, or its shifted rows.",
                )
            self._shift_by_value[value] = self._source_shift or shift
        return self._shift_by_value[value]

    def _iter_labeled_contents(self, row: InputRow) -> Iterator[tuple[str, str, Conversation | None]]:
        """Yield (label, text, conversation) for each nonblank text of `row`."""
        for role, label in self._label_by_class_role.items():
            text, conversation = _parse_content(row, role)
            yield label, text, conversation
        if not self._label_by_class_role:
            if self._is_format_1:
                text, conversation = row.get_required_text("text").strip(), None
            else:
                text, conversation = parse_row_content(row, self._source.columns)
            label = (row.get_category("label") or row.raise_cell_error("label", "is empty")) if text else ""
            yield _normalize_label(label), text, conversation

    def parse_row(self, row: InputRow) -> tuple[str | None, int, list[ConceptRow]]:
        """Return the concept column's value, the row number, and the rows, which are none if a text is blank."""
        name = row.get_name("concept")
        contents = [] if row.get_cell("label") is UNLABELED_CELL else list(self._iter_labeled_contents(row))
        if not contents or not all(text for _, text, _ in contents):
            return name, row.row_number, []
        _track_distinct_value(row, self._concept_names, name or "", MAX_CONCEPTS, "concept")
        labels = self._labels_by_concept.setdefault(name or "", set())
        shift, item, group = self._parse_shift(row), row.get_category("item"), row.get_category("group") or ""
        entailed, filtered_by = row.get_boolean("entailed"), row.get_name("filtered_by")
        concept_rows = []
        for label, text, conversation in contents:
            _track_distinct_value(row, labels, label, MAX_CLASSES, "label")
            concept_rows.append(
                ConceptRow(text, label, shift, item, group, entailed, filtered_by, conversation)
            )
        return name, row.row_number, concept_rows

    def validate_shift_mapping(self) -> None:
        """Raise InputError if the source maps a shift value that no row has."""
        if unused_values := sorted(self._shift_mapping.keys() - self._shift_values):
            raise InputError(
                f"No row of {self._source.path} has the shift value {unused_values[0]!r}.",
                "Check its spelling, and --column shift=NAME. "
                f"The values are: {', '.join(map(repr, self._shift_by_value))}.",
            )


def read_concept_parts(
    source: ConceptSource, locations: DataLocations, reader_version: int = READER_VERSION
) -> list[ConceptPart]:
    """Read the rows of one concept table.

    Args:
        source: The table and its column and shift mappings.
        locations: Resolves `source.path`.
        reader_version: The reading rules. Only a frozen plan selects an earlier version.

    Returns:
        One part per concept of the table, in file order.

    Raises:
        InputError: The table cannot be parsed.
    """
    parser = _ConceptTableParser(source, reader_version)
    default_name = source.concept or get_source_stem(source)
    parts: dict[str | None, ConceptPart] = {}
    table_rows = read_table(source, locations, _build_schema(source, reader_version))
    for name, row_number, concept_rows in parse_rows(table_rows, parser.parse_row):
        if name not in parts:
            parts[name] = ConceptPart(name or default_name, source)
        parts[name].rows += concept_rows
        parts[name].row_numbers += [row_number] * len(concept_rows)
        if not concept_rows:
            parts[name].dropped_row_numbers.append(row_number)
    if not any(part.rows for part in parts.values()):
        raise InputError(
            f"{source.path}: every row has an empty text or the label -1, which means unlabeled.",
            "Map the text's column with --column text=NAME, or choose a split that has labels.",
        )
    for name in [name for name, part in parts.items() if not part.rows]:
        dropped_row_numbers = parts.pop(name).dropped_row_numbers
        next(part for part in parts.values() if part.rows).dropped_row_numbers += dropped_row_numbers
    path = locations.resolve_path(source.path)
    if (
        path
        and path.is_dir()
        and not (source.config or source.split)
        and len(list_data_files(path, reader_version)) > 1
    ):
        raise InputError(
            f"{source.path} contains several tables, which would be read as one concept.",
            "Specify each file separately. If they form one dataset, set its `split` in the plan.",
        )
    parser.validate_shift_mapping()
    if None in parts and len(parts) > 1:
        raise InputError(
            f"{source.path}, row {parts[None].row_numbers[0]}: the concept is empty.",
            "Set it in every row or in none.",
        )
    return list(parts.values())
