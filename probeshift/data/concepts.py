"""Reading, hashing and writing concepts."""

import gc
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from probeshift.data.concept import Concept, ConceptRow
from probeshift.data.concept_tables import ConceptPart, read_concept_parts
from probeshift.data.concept_validation import RowReference, ValidationIssue, iter_concept_issues
from probeshift.data.formats import write_json_lines
from probeshift.data.groups import get_default_group, merge_linked_groups
from probeshift.data.length_shift import LENGTH_SHIFT, select_longest_groups
from probeshift.data.locations import DataLocations
from probeshift.data.pins import ConceptPin, ConceptRole, SourcePin
from probeshift.data.shifts import IN_DISTRIBUTION
from probeshift.data.sources import ConceptSource
from probeshift.data.table_schemas import READER_VERSION
from probeshift.data.tables import get_source_stem
from probeshift.errors import InputError


class InspectedConcept(NamedTuple):
    concept: Concept
    row_numbers: list[RowReference]
    """The file row of each of `concept.rows`."""
    issues: list[ValidationIssue]
    empty_row_numbers: list[RowReference]
    """The rows that were dropped because they have no text or no label."""

    def require_valid_concept(self) -> Concept:
        """Return the concept, or raise InputError with its first issue."""
        for issue in self.issues:
            raise InputError(f"{', '.join(self.concept.paths)}: {issue.message}", issue.hint)
        return self.concept


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Disable the cycle collector: rows have no cycles, and its scans make reading superlinear."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _validate_mergeable_parts(parts: Sequence[ConceptPart]) -> None:
    """Reject sources that have the same name by accident, or the same rows."""
    name = parts[0].name
    unnamed_paths = [part.source.path for part in parts if not (part.source.concept or part.source.shift)]
    if len(unnamed_paths) > 1:
        raise InputError(
            f"The data contains more than one {name}, in {' and '.join(unnamed_paths[:2])}.",
            f'Rename one with concept = "...", or merge them with concept = "{name}" on each '
            f"({name}=FILE on the command line).",
        )
    path_by_texts: dict[tuple[str, ...], str] = {}
    for part in parts:
        if (texts := tuple(row.text for row in part.rows)) in path_by_texts:
            raise InputError(
                f"Two sources of {name} have the same texts: {path_by_texts[texts]} and {part.source.path}.",
                "Remove one.",
            )
        path_by_texts[texts] = part.source.path


def _assign_groups(parts: Sequence[ConceptPart]) -> tuple[ConceptRow, ...]:
    """Concatenate the rows of `parts`. The classes of one table row share a default group."""
    rows: list[ConceptRow] = []
    for part in parts:
        previous_row_number = None
        for row_number, row in zip(part.row_numbers, part.rows, strict=True):
            if row_number != previous_row_number:
                default_group, previous_row_number = get_default_group(row.item, len(rows)), row_number
            rows.append(row if row.group else ConceptRow(*row[:4], default_group, *row[5:]))
    return merge_linked_groups(rows)


def _apply_length_shift(parts: Sequence[ConceptPart], rows: Sequence[ConceptRow]) -> dict[int, ConceptRow]:
    """Move the longest groups to `LENGTH_SHIFT`, and return the rows by index, without their rewrites."""
    moved_groups: set[str] = set()
    offset = 0
    for part in parts:
        if fraction := part.source.shift_by_length:
            moved_groups |= select_longest_groups(rows[offset : offset + len(part.rows)], fraction)
        offset += len(part.rows)
    source_rows = [row for row in rows if row.shift == IN_DISTRIBUTION]
    kept_labels = Counter(row.label for row in source_rows if row.group not in moved_groups)
    if lost_labels := sorted({row.label for row in source_rows} - kept_labels.keys()):
        raise InputError(
            f"shift_by_length would move every in-distribution row of the class {lost_labels[0]!r} of "
            f"{parts[0].name}, since groups are moved whole.",
            "Lower the fraction, or use smaller groups.",
        )
    if any(row.shift == LENGTH_SHIFT for row in rows):
        raise InputError(
            f"{parts[0].name} already has the shift {LENGTH_SHIFT}.", "Remove shift_by_length, or those rows."
        )
    return {
        index: row._replace(shift=LENGTH_SHIFT, item=None)
        if row.group in moved_groups and row.shift == IN_DISTRIBUTION
        else row
        for index, row in enumerate(rows)
        if row.group not in moved_groups or row.shift == IN_DISTRIBUTION or row.item is None
    }


def _get_family(parts: Sequence[ConceptPart]) -> str | None:
    families = sorted({part.source.family for part in parts if part.source.family})
    if len(families) > 1:
        raise InputError(
            f"The sources of {parts[0].name} set different values of family: {', '.join(families)}.",
            "A concept has one family. Set the same value in each source, or in only one.",
        )
    return families[0] if families else None


def merge_concept_parts(parts: Sequence[ConceptPart]) -> InspectedConcept:
    """Build and validate one concept from the rows of its sources."""
    is_merged = len(parts) > 1
    if is_merged:
        _validate_mergeable_parts(parts)

    def format_reference(part: ConceptPart, row_number: int) -> RowReference:
        return f"{part.source.path}:{row_number}" if is_merged else row_number

    references = [format_reference(part, number) for part in parts for number in part.row_numbers]
    empty_rows = [format_reference(part, number) for part in parts for number in part.dropped_row_numbers]
    concept = Concept(
        parts[0].name,
        _assign_groups(parts),
        family=_get_family(parts),
        paths=tuple(part.source.path for part in parts),
        source_pins=tuple(build_source_pin(part) for part in parts if is_merged),
        dropped_row_count=len(empty_rows),
    )
    issues = list(iter_concept_issues(concept, references))
    if not issues and any(part.source.shift_by_length for part in parts):
        rows_by_index = _apply_length_shift(parts, concept.rows)
        dropped_row_count = len(empty_rows) + len(concept.rows) - len(rows_by_index)
        concept = replace(concept, rows=tuple(rows_by_index.values()), dropped_row_count=dropped_row_count)
        references = [references[index] for index in rows_by_index]
        issues = list(iter_concept_issues(concept, references))
    return InspectedConcept(concept, references, issues, empty_rows)


def inspect_concepts(
    sources: Iterable[ConceptSource], locations: DataLocations, reader_version: int = READER_VERSION
) -> list[InspectedConcept]:
    """Like `read_merged_concepts`, but return the validation issues instead of raising the first."""
    parts_by_name: dict[str, list[ConceptPart]] = {}
    with _disable_garbage_collection():
        for source in sources:
            for part in read_concept_parts(source, locations, reader_version):
                parts_by_name.setdefault(part.name, []).append(part)
        return [merge_concept_parts(parts_by_name.pop(name)) for name in list(parts_by_name)]


def read_merged_concepts(
    sources: Iterable[ConceptSource], locations: DataLocations, reader_version: int = READER_VERSION
) -> list[Concept]:
    """Read and validate the concepts in several tables, merging the sources of each concept.

    Args:
        sources: The tables and their column and shift mappings.
        locations: Resolves their paths.
        reader_version: The reading rules. Only a frozen plan selects an earlier version.

    Returns:
        The concepts in order of appearance. A shifted row has an `item` if and only if it rewrites one source
        row.

    Raises:
        InputError: A table cannot be parsed, or a concept is invalid.
    """
    return [result.require_valid_concept() for result in inspect_concepts(sources, locations, reader_version)]


def select_concept(concepts: Sequence[Concept], name: str | None) -> Concept:
    """Return the concept called `name`, or the only one if `name` is None.

    Raises:
        InputError: No concept or several concepts match.
    """
    matches = [concept for concept in concepts if name in (None, concept.name)]
    if len(matches) != 1:
        raise InputError(
            f"Expected one concept, but the data contains: {', '.join(concept.name for concept in concepts)}.",
            "Select one with --concept, or merge one file per domain with NAME=FILE NAME:DOMAIN=FILE.",
        )
    return matches[0]


def read_concepts(source: ConceptSource, locations: DataLocations) -> list[Concept]:
    """Return `read_merged_concepts` of the single table `source`."""
    return read_merged_concepts([source], locations)


def _compute_rows_digest(rows: Iterable[ConceptRow]) -> str:
    records = [row if row.messages else row[:7] for row in rows]
    return "sha256:" + hashlib.sha256(json.dumps(records, separators=(",", ":")).encode()).hexdigest()


def compute_concept_digest(concept: Concept) -> str:
    """Return the SHA-256 of the ordered records. Frozen plans store it, so the encoding must not change."""
    return _compute_rows_digest(concept.rows)


def build_source_pin(part: ConceptPart) -> SourcePin:
    """Return the path and the digest of one source's rows of a concept."""
    return SourcePin(path=part.source.path, digest=_compute_rows_digest(part.rows))


def build_concept_pin(concept: Concept, path: str, role: ConceptRole) -> ConceptPin:
    """Build the record that a frozen plan stores for a concept.

    Args:
        concept: The parsed concept.
        path: Its first source's path in the plan.
        role: `dev` or `held_out`.

    Returns:
        The digest, classes, row count and shifts.
    """
    shifted_rows = [row for row in concept.rows if row.shift != IN_DISTRIBUTION]
    return ConceptPin(
        name=concept.name,
        path=path,
        digest=compute_concept_digest(concept),
        role=role,
        classes=concept.classes,
        rows=len(concept.rows),
        shifts=sorted({row.shift for row in shifted_rows}),
        rewritten=sorted({row.shift for row in shifted_rows if row.item is not None}),
        filtered_by=sorted({row.filtered_by for row in concept.rows if row.filtered_by}),
        family=concept.family,
        sources=list(concept.source_pins),
        dropped_rows=concept.dropped_row_count,
    )


def _iter_records(rows: Iterable[ConceptRow], concept: str | None) -> Iterator[dict[str, Any]]:
    for index, row in enumerate(rows):
        record = {
            "concept": concept,
            "item": row.item,
            "group": None if row.group == get_default_group(row.item, index) else row.group,
            "shift": row.shift,
            "label": row.label,
            "text": None if row.messages else row.text,
            "messages": row.messages and [message._asdict() for message in row.messages],
            "entailed": row.entailed,
            "filtered_by": row.filtered_by,
        }
        yield {key: value for key, value in record.items() if value is not None}


def write_concepts(path: Path, concepts: Sequence[Concept]) -> None:
    """Write JSON Lines, with a `concept` key unless the file stem is the only concept's name."""
    include_name = [concept.name for concept in concepts] != [get_source_stem(ConceptSource(path=path.name))]
    write_json_lines(
        path,
        (
            record
            for concept in concepts
            for record in _iter_records(concept.rows, concept.name if include_name else None)
        ),
    )
