"""The entry point for all tables: resolves the path, parses the format, and maps columns to roles."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from probeshift.data import formats, hub
from probeshift.data.cell_grids import SAMPLE_ROW_COUNT, NumberedRecords, is_blank
from probeshift.data.delimited import detect_delimiter, read_delimited_records
from probeshift.data.locations import DataLocations, is_lfs_pointer
from probeshift.data.row import InputRow, parse_text
from probeshift.data.sources import BUILTIN_PREFIX, EXTERNAL_PREFIX, HUB_PREFIX, DataSource
from probeshift.data.table_schemas import (
    COLUMN_SEPARATOR,
    CONCEPT_SCHEMA,
    MAX_COLUMNS,
    READER_VERSION,
    TableSchema,
    list_joined_columns,
    normalize_column_name,
)
from probeshift.errors import InputError
lazy from probeshift.data.workbooks import read_workbook_records

_DELIMITED_SUFFIXES = (".csv", ".tsv")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
SUPPORTED_SUFFIXES = (*formats.JSON_LINES_SUFFIXES, *_DELIMITED_SUFFIXES, *_WORKBOOK_SUFFIXES, ".parquet")


@dataclass(frozen=True)
class TablePreview:
    columns: list[str]
    rows: list[list[str]]
    mapping: dict[str, str]
    """The column suggested for each role that has exactly one."""
    missing: list[str]
    """Roles that must be mapped before the table can be read."""


def get_source_stem(source: DataSource) -> str:
    """Return the name without prefix or suffixes: `reviews` for `data/reviews.jsonl.gz`."""
    path = Path(
        source.path.removeprefix(BUILTIN_PREFIX).removeprefix(EXTERNAL_PREFIX).removeprefix(HUB_PREFIX)
    )
    if formats.get_format_suffix(path) not in (*SUPPORTED_SUFFIXES, ".json", ".txt"):
        return path.name
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def list_data_files(directory: Path, reader_version: int = READER_VERSION) -> list[Path]:
    """Return the tables directly in `directory`, sorted, without hidden files, lock files or JSON metadata."""
    return sorted(
        path
        for path in directory.iterdir()
        if path.is_file()
        and (
            formats.get_format_suffix(path) in SUPPORTED_SUFFIXES
            or (reader_version > 1 and formats.is_json_array_file(path))
        )
        and not path.name.startswith((".", "~$"))
    )


def pin_source[AnySource: DataSource](source: AnySource) -> AnySource:
    """Return a Hub source with `revision` resolved to a commit, and any other source unchanged."""
    if not source.path.startswith(HUB_PREFIX):
        return source
    return source.model_copy(update={"revision": hub.resolve_dataset_commit(source)})


def _read_records(source: DataSource, locations: DataLocations, schema: TableSchema) -> NumberedRecords:
    path = locations.resolve_path(source.path)
    if path is None or path.is_dir():
        return hub.read_dataset_records(source, schema, path)
    if not path.is_file():
        raise InputError(
            f"There is no file {path}.",
            "Check the path. If a frozen study's data was moved, use `probeshift data locate`.",
        )
    if is_lfs_pointer(path):
        raise InputError(f"{path} is a Git LFS pointer, not the data.", "Download it with `git lfs pull`.")
    formats.validate_size(path.name, path.stat().st_size, schema.max_bytes)
    suffix = formats.get_format_suffix(path)
    if suffix in (*formats.JSON_LINES_SUFFIXES, ".json"):
        return formats.read_json_records(path, source, schema)
    if suffix in (*_DELIMITED_SUFFIXES, ".txt"):
        return read_delimited_records(path, source, schema)
    if path.suffix.lower() == ".parquet":
        return formats.read_parquet_records(path, source, schema)
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        return read_workbook_records(path, source, schema)
    raise InputError(
        f"{path.name} has an unsupported format.", f"Save it as {', '.join(SUPPORTED_SUFFIXES)} or .json."
    )


def get_delimiter(source: DataSource, locations: DataLocations, schema: TableSchema) -> str | None:
    """Return the delimiter of a delimited text file, or None for any other table."""
    path = locations.resolve_path(source.path)
    is_delimited = (
        path and path.is_file() and formats.get_format_suffix(path) in (*_DELIMITED_SUFFIXES, ".txt")
    )
    return detect_delimiter(path, source, schema) if path and is_delimited else None


def _join_cells(row: InputRow, columns: list[str]) -> str:
    texts = []
    for column in columns:
        try:
            texts.append((parse_text(row.cells.get(column)) or "").strip())
        except ValueError as error:
            row.raise_row_error(f"column {column!r} {error}")
    return COLUMN_SEPARATOR.join(filter(None, texts))


def _build_missing_column_error(
    source: DataSource, schema: TableSchema, description: str, role: str, columns: list[str]
) -> InputError:
    # In a file with no header, the "names" are the first row's values.
    column_list = (
        ""
        if schema.is_private
        else f" Its columns are: {', '.join(repr(name[:40]) for name in columns[:30])}."
    )
    class_hint = " For one column per class, pass --column text:LABEL=NAME for each."
    return InputError(
        f"{source.path} has no column {description}.{column_list}",
        f'Map the column with --column {role}=NAME, or columns = {{ {role} = "NAME" }} in the plan. '
        "With --no-header (header = false) the columns are 1, 2, 3 and so on."
        + (class_hint if role == "text" and "label" in schema.aliases_by_role else ""),
    )


def _map_columns(source: DataSource, schema: TableSchema, columns: list[str]) -> dict[str, str]:
    if len(columns) > MAX_COLUMNS:
        raise InputError(
            f"{source.path} has more than the limit of {MAX_COLUMNS:,} columns.",
            "Remove the unused columns.",
        )
    matches = schema.match_columns(columns, source.columns)
    for role_group in schema.list_missing_role_groups(matches):
        explicit_column = next((source.columns[role] for role in role_group if role in source.columns), None)
        description = f"{explicit_column!r}" if explicit_column else f"for {' or '.join(role_group)}"
        raise _build_missing_column_error(source, schema, description, role_group[0], columns)
    for role, candidates in matches.items():
        if candidates and candidates[0] + " " in columns:
            raise InputError(f"{source.path} has two columns named {candidates[0]!r}.", "Rename one of them.")
        if len(candidates) > 1:
            raise InputError(
                f"In {source.path}, {' or '.join(map(repr, candidates))} could be the {role}.",
                f'Choose with --column {role}=NAME, or columns = {{ {role} = "NAME" }} in the plan.',
            )
    return {role: candidates[0] for role, candidates in matches.items() if candidates}


def _validate_roles(source: DataSource, schema: TableSchema) -> None:
    for role in source.columns:
        if role not in schema.aliases_by_role:
            raise InputError(
                f"{role!r} is not a role in {schema.display_name}.",
                f"The roles are: {', '.join(schema.aliases_by_role)}.",
            )
    for role, column in source.columns.items():
        if not normalize_column_name(column):
            raise InputError(f"No column is named for the role {role}.", f"Write {role}=NAME.")


def read_table(source: DataSource, locations: DataLocations, schema: TableSchema) -> Iterator[InputRow]:
    """Stream the nonblank rows of a table.

    Args:
        source: The table and its column mapping.
        locations: Resolves `source.path`.
        schema: The roles and size limits.

    Yields:
        Each row with its role mapping.

    Raises:
        InputError: The table is missing, malformed, empty or too large, or a role has no unique column.
    """
    _validate_roles(source, schema)
    columns: dict[str, None] = {}
    mapping: dict[str, str] = {}
    joined_columns: dict[str, list[str]] = {}
    for row_number, cells in _read_records(source, locations, schema):
        if all(map(is_blank, cells.values())):
            continue
        if not cells.keys() <= columns.keys():  # A JSON Lines file may introduce a key on any row.
            columns |= dict.fromkeys(cells)
            previous_mapping, mapping = mapping, _map_columns(source, schema, list(columns))
            for role, column in previous_mapping.items():
                if mapping[role] != column:
                    raise InputError(
                        f"{source.path}, row {row_number}: the {role} is {mapping[role]!r}, not {column!r}.",
                        f"Use one name throughout, or choose with --column {role}=NAME.",
                    )
            joined_columns = {
                column: parts
                for column in mapping.values()
                if (parts := list_joined_columns(column, columns))
            }
        row = InputRow(source.path, row_number, cells, mapping, source.columns, schema.reader_version)
        for column, parts in joined_columns.items():
            cells[column] = _join_cells(row, parts)
        yield row
    if not columns:
        raise InputError(f"{source.path} has no rows of data.", "Check the path.")
    for role, column in source.columns.items():
        if role not in mapping:
            raise _build_missing_column_error(source, schema, repr(column), role, list(columns))


def read_table_preview(
    source: DataSource, locations: DataLocations, schema: TableSchema = CONCEPT_SCHEMA, max_rows: int = 5
) -> TablePreview:
    """Read the start of a table without requiring a complete column mapping.

    Args:
        source: The table and any partial column mapping.
        locations: Resolves `source.path`.
        schema: The roles to match. A private schema returns no rows.
        max_rows: The maximum number of rows to return.

    Returns:
        The columns, the first rows, the suggested mapping and the unmapped required roles.

    Raises:
        InputError: The table is missing or malformed.
    """
    columns: dict[str, None] = {}
    preview_rows: list[dict[str, str]] = []
    for _, cells in islice(_read_records(source, locations, schema), SAMPLE_ROW_COUNT):
        columns |= dict.fromkeys(cells)
        if len(preview_rows) < max_rows and not schema.is_private:
            preview_rows.append(
                {column: str(cell)[:200] for column, cell in cells.items() if cell is not None}
            )
    matches = {
        role: candidates
        for role, candidates in schema.match_columns(columns, source.columns).items()
        if len(candidates) == 1
    }
    return TablePreview(
        columns=list(columns),
        rows=[[cells.get(column, "") for column in columns] for cells in preview_rows],
        mapping={role: candidates[0] for role, candidates in matches.items()},
        missing=[
            role_group[0] for role_group in schema.required_role_groups if not matches.keys() & role_group
        ],
    )
