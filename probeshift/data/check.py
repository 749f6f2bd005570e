"""Concept statistics, errors and warnings for `probeshift data check`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from probeshift.data.concept import Concept, ConceptRow
from probeshift.data.concept_validation import NumberedConceptRows, ValidationIssue, iter_row_issues
from probeshift.data.concepts import InspectedConcept, compute_concept_digest, inspect_concepts
from probeshift.data.groups import count_shared_texts, normalize_text
from probeshift.data.label_shortcuts import ShortcutAccuracies, measure_shortcuts
from probeshift.data.locations import DataLocations
from probeshift.data.shifts import IN_DISTRIBUTION
from probeshift.data.sources import ConceptSource
from probeshift.text import pluralize

_MAX_IMBALANCE_RATIO = 3
_MIN_CLASS_SIZE = 20
# Fractions of the gap between chance and perfect accuracy. Words are expected to predict most concepts.
_LENGTH_SHORTCUT_THRESHOLD = 0.4
_BAG_OF_WORDS_SHORTCUT_THRESHOLD = 0.8


@dataclass(frozen=True)
class ShiftSummary:
    """Row, label and word counts of one shift. The field names are `--json` keys."""

    shift: str
    rewritten: bool
    rows: int
    failed_filter: int
    labels: dict[str, int]
    """Row count per label, excluding rows that failed the filter."""
    median_words: float
    most_words: int


@dataclass(frozen=True)
class ConceptValidationReport:
    """Statistics and issues of one concept. The field names are `--json` keys."""

    name: str
    path: str
    digest: str
    rows: int
    groups: int
    shifts: list[ShiftSummary]
    shortcuts: ShortcutAccuracies | None
    errors: list[ValidationIssue]
    """Issues that make `read_concepts` reject the concept."""
    warnings: list[ValidationIssue]


@dataclass(frozen=True)
class ConceptTextOverlap:
    concepts: tuple[str, str]
    texts: int


@dataclass(frozen=True)
class DataValidationReport:
    concepts: list[ConceptValidationReport]
    shared: list[ConceptTextOverlap]
    """Concept pairs with common texts. Both must have the same role (dev or held-out) in a study."""


def _iter_shift_summaries(concept: Concept) -> Iterator[ShiftSummary]:
    rows_by_shift: dict[str, list[ConceptRow]] = {}
    for row in concept.rows:
        rows_by_shift.setdefault(row.shift, []).append(row)
    for shift in sorted(rows_by_shift, key=lambda shift: (shift != IN_DISTRIBUTION, shift)):
        rows = rows_by_shift[shift]
        word_counts = [len(row.text.split()) for row in rows]
        yield ShiftSummary(
            shift=shift,
            rewritten=shift != IN_DISTRIBUTION and any(row.item for row in rows),
            rows=len(rows),
            failed_filter=sum(row.entailed is False for row in rows),
            labels=dict(sorted(Counter(row.label for row in rows if row.entailed is not False).items())),
            median_words=median(word_counts),
            most_words=max(word_counts),
        )


def _iter_balance_warnings(shifts: list[ShiftSummary]) -> Iterator[ValidationIssue]:
    classes = list(shifts[0].labels)
    for summary in shifts if classes else []:
        counts = {label: summary.labels.get(label, 0) for label in classes}
        rarest_label, max_count = min(counts, key=counts.__getitem__), max(counts.values())
        message = (
            f"in shift {summary.shift}, the class {rarest_label!r} has {counts[rarest_label]:,} of the rows"
        )
        if counts[rarest_label] < _MIN_CLASS_SIZE:
            yield ValidationIssue(
                "balance", f"{message}.", "Add rows: its cells may be noisy or not measurable.", []
            )
        elif max_count > _MAX_IMBALANCE_RATIO * counts[rarest_label]:
            hint = "Rotation uses balanced samples, so the smallest class sets their size."
            yield ValidationIssue("balance", f"{message} and the largest has {max_count:,}.", hint, [])
    if len(shifts) == 1 and shifts[0].shift == IN_DISTRIBUTION:
        hint = (
            "Map the shift column with --column shift=NAME, add a file per domain as CONCEPT:DOMAIN=FILE, "
            "pass --shift-by-length 0.25, or create shifts with `probeshift data rewrite`."
        )
        yield ValidationIssue("shifts", "there are no shifted rows.", hint, [])


def _iter_duplicate_warnings(numbered_rows: NumberedConceptRows) -> Iterator[ValidationIssue]:
    rows_by_text: dict[str, NumberedConceptRows] = {}
    for row_number, row in numbered_rows:
        rows_by_text.setdefault(normalize_text(row.text), []).append((row_number, row))
    duplicate_sets = [rows for rows in rows_by_text.values() if len(rows) > 1]
    duplicates, conflicts, copies = [], [], []
    for rows in duplicate_sets:
        row_numbers = [row_number for row_number, _ in rows]
        shifts = {row.shift for _, row in rows}
        if len({row.label for _, row in rows}) > 1:
            conflicts += row_numbers
        if len({row.item or row_number for row_number, row in rows}) > 1 or len(shifts) < len(rows):
            duplicates += row_numbers
        if IN_DISTRIBUTION in shifts:
            copies += [row_number for row_number, row in rows if row.shift != IN_DISTRIBUTION]
    yield from iter_row_issues(
        "duplicates",
        duplicates,
        "the same text occurs more than once, and could fall on both sides of a split",
        "Its rows are merged into one group to prevent that, but each is still counted.",
    )
    yield from iter_row_issues(
        "conflicts", conflicts, "the same text has different labels", "Remove the incorrect row."
    )
    yield from iter_row_issues(
        "copies",
        copies,
        "a shifted row has the text of an in-distribution row",
        "It biases the measured shift toward zero. Rewrite or remove it.",
    )


def _iter_dropped_rewrite_warnings(rewrite_count: int) -> Iterator[ValidationIssue]:
    if rewrite_count:
        message = f"dropped {pluralize(rewrite_count, 'rewrite')} whose source rows shift_by_length moved."
        yield ValidationIssue("rewrites", message, "A rewrite needs an in-distribution source row.", [])


def _iter_group_warnings(source_rows: list[ConceptRow]) -> Iterator[ValidationIssue]:
    for group, size in Counter(row.group for row in source_rows).most_common(1):
        if size > max(2, len(source_rows) / 5):
            message = (
                f"the group {group!r} contains {size:,} of the {len(source_rows):,} in-distribution rows."
            )
            yield ValidationIssue("groups", message, "A group is never split, so use smaller groups.", [])


def _iter_shortcut_warnings(shortcuts: ShortcutAccuracies | None) -> Iterator[ValidationIssue]:
    if shortcuts is None:
        return
    for check, feature_name, accuracy, threshold in (
        ("length", "length", shortcuts.length, _LENGTH_SHORTCUT_THRESHOLD),
        ("bag_of_words", "a bag of words", shortcuts.bag_of_words, _BAG_OF_WORDS_SHORTCUT_THRESHOLD),
    ):
        if accuracy - shortcuts.chance >= threshold * (1 - shortcuts.chance):
            message = (
                f"{feature_name} predicts the label: accuracy {accuracy:.2f} (chance {shortcuts.chance:.2f})."
            )
            yield ValidationIssue(
                check, message, "A probe may learn that shortcut instead of the concept.", []
            )


def _build_concept_report(inspected: InspectedConcept) -> ConceptValidationReport:
    concept = inspected.concept
    source_rows = [row for row in concept.rows if row.shift == IN_DISTRIBUTION]
    shifts, shortcuts = list(_iter_shift_summaries(concept)), measure_shortcuts(source_rows)
    numbered_rows = zip(inspected.row_numbers, concept.rows, strict=True)
    retained_rows = [(row_number, row) for row_number, row in numbered_rows if row.entailed is not False]
    return ConceptValidationReport(
        name=concept.name,
        path=", ".join(concept.paths),
        digest=compute_concept_digest(concept),
        rows=len(concept.rows),
        groups=len({row.group for row in concept.rows}),
        shifts=shifts,
        shortcuts=shortcuts,
        errors=inspected.issues,
        warnings=[
            *iter_row_issues(
                "empty",
                inspected.empty_row_numbers,
                f"dropped {pluralize(len(inspected.empty_row_numbers), 'row')} without text or with the label -1",
                "The other rows are used.",
            ),
            *_iter_dropped_rewrite_warnings(concept.dropped_row_count - len(inspected.empty_row_numbers)),
            *_iter_balance_warnings(shifts),
            *_iter_duplicate_warnings(retained_rows),
            *_iter_group_warnings(source_rows),
            *_iter_shortcut_warnings(shortcuts),
        ],
    )


def validate_concept_sources(
    sources: Sequence[ConceptSource], locations: DataLocations
) -> DataValidationReport:
    """Collect the statistics, errors and warnings of every concept in `sources`.

    Args:
        sources: The concept tables.
        locations: Resolves their paths.

    Returns:
        One report per concept, and the texts that concepts have in common.

    Raises:
        InputError: A table cannot be parsed.
    """
    inspected = inspect_concepts(sources, locations)
    overlap_counts = count_shared_texts(concept.concept for concept in inspected)
    return DataValidationReport(
        concepts=[_build_concept_report(concept) for concept in inspected],
        shared=[ConceptTextOverlap(pair, count) for pair, count in overlap_counts.items()],
    )
