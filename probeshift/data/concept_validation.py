"""Checks for concept defects that would invalidate a study's results."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated
from unicodedata import normalize

from pydantic import Field
from pydantic.dataclasses import dataclass

from probeshift.data.concept import Concept, ConceptRow
from probeshift.data.shifts import IN_DISTRIBUTION

type RowReference = int | str
"""A row number, or `PATH:NUMBER` in a concept with several sources."""
NumberedConceptRows = list[tuple[RowReference, ConceptRow]]

_MIN_ROWS_FOR_SINGLETON_CHECK = 20
_FOOTER_PATTERN = re.compile(r"(grand |sub)?totals?:?|sum:?|average:?|mean:?|count:?", re.IGNORECASE)


@dataclass(frozen=True)
class ValidationIssue:
    """One failed check, its fix, and the affected row numbers."""

    check: str
    message: Annotated[str, Field(serialization_alias="cause")]
    hint: Annotated[str, Field(serialization_alias="mend")]
    rows: list[RowReference]


def iter_row_issues(
    check: str, row_numbers: list[RowReference], problem: str, hint: str
) -> Iterator[ValidationIssue]:
    """Yield one issue that lists `row_numbers`, or nothing if the list is empty."""
    if row_numbers:
        suffix = f" and {len(row_numbers) - 5:,} more" if len(row_numbers) > 5 else ""
        location = (
            f"{'rows' if len(row_numbers) > 1 else 'row'} {', '.join(map(str, row_numbers[:5]))}{suffix}"
        )
        yield ValidationIssue(check, f"{problem} ({location}).", hint, row_numbers)


def _normalize_label(label: str) -> str | float:
    """Return a key that ignores case, spacing, Unicode form and number formatting."""
    try:
        number = float(label.replace(",", "."))
    except ValueError:
        return " ".join(normalize("NFC", label).casefold().split())
    return number if abs(number) < 1e15 else label.casefold()


def _iter_label_issues(
    concept: Concept, source_rows: NumberedConceptRows, shifted_rows: NumberedConceptRows
) -> Iterator[ValidationIssue]:
    first_row_by_label: dict[str, RowReference] = {}
    for row_number, row in source_rows + shifted_rows:
        first_row_by_label.setdefault(row.label, row_number)
    label_by_key: dict[str | float, str] = {}
    for label, row_number in first_row_by_label.items():
        if (earlier_label := label_by_key.setdefault(_normalize_label(label), label)) != label:
            problem = f"the labels {earlier_label!r} and {label!r} look like one class"
            yield from iter_row_issues(
                "labels",
                [first_row_by_label[earlier_label], row_number],
                problem,
                "Use one spelling per class.",
            )
    classes = {row.label for _, row in source_rows}
    if len(classes) == 1:
        message = f"every in-distribution row of {concept.name} has the label {classes.copy().pop()!r}."
        yield ValidationIssue(
            "labels", message, "A probe needs at least two classes. Check the label column.", []
        )
    # A typo or a footer row would otherwise become a class, and change the chance level of every cell.
    class_sizes = Counter(row.label for _, row in source_rows)
    singleton_rows = [(row_number, row) for row_number, row in source_rows if class_sizes[row.label] == 1]
    yield from iter_row_issues(
        "labels",
        [
            row_number
            for row_number, row in singleton_rows
            if len(source_rows) >= _MIN_ROWS_FOR_SINGLETON_CHECK or _FOOTER_PATTERN.fullmatch(row.text)
        ],
        "a label occurs in only one in-distribution row, so it cannot be both learned and tested",
        "If that is a typo or a total, correct or remove the row. Otherwise add rows of its class.",
    )
    yield from iter_row_issues(
        "labels",
        [row_number for row_number, row in shifted_rows if row.label not in classes],
        "a shifted row has a label that no in-distribution row has",
        "Use the same labels in every shift, or remove those rows.",
    )


def _iter_rewrite_issues(
    source_rows: NumberedConceptRows, shifted_rows: NumberedConceptRows
) -> Iterator[ValidationIssue]:
    rewritten_shifts = {row.shift for _, row in shifted_rows if row.item is not None}
    rewrites = [(row_number, row) for row_number, row in shifted_rows if row.shift in rewritten_shifts]
    items = {row.item for _, row in rewrites} - {None}
    sources_by_item: dict[str | None, NumberedConceptRows] = {}
    for row_number, row in source_rows:
        if row.item in items:
            sources_by_item.setdefault(row.item, []).append((row_number, row))
    yield from iter_row_issues(
        "rewrites",
        [row_number for rows in sources_by_item.values() if len(rows) > 1 for row_number, _ in rows],
        "in-distribution rows share an item, so its rewrites have no unique source",
        "Use a unique item per source row. To keep rows in one partition, assign them the same group.",
    )
    yield from iter_row_issues(
        "rewrites",
        [row_number for row_number, row in rewrites if row.item not in sources_by_item],
        "a rewrite has no source row with its item",
        "Add the source, correct the item, or move rows that are not rewrites to a separate shift.",
    )
    label_by_item = {item: rows[0][1].label for item, rows in sources_by_item.items() if len(rows) == 1}
    yield from iter_row_issues(
        "rewrites",
        [row_number for row_number, row in rewrites if label_by_item.get(row.item, row.label) != row.label],
        "a rewrite's label differs from its source's",
        "A shift must preserve the label. Correct it, or remove the rewrite.",
    )


def iter_concept_issues(concept: Concept, row_numbers: Sequence[RowReference]) -> Iterator[ValidationIssue]:
    """Validate a concept's shifts, labels and rewrites.

    Args:
        concept: The concept to validate.
        row_numbers: The file row number of each of `concept.rows`.

    Yields:
        Each issue that makes the concept unusable in a study.
    """
    numbered_rows = list(zip(row_numbers, concept.rows, strict=True))
    source_rows = [(row_number, row) for row_number, row in numbered_rows if row.shift == IN_DISTRIBUTION]
    shifted_rows = [(row_number, row) for row_number, row in numbered_rows if row.shift != IN_DISTRIBUTION]
    if not source_rows:
        shifts = ", ".join(sorted({row.shift for row in concept.rows}))
        yield ValidationIssue(
            "shifts",
            f"{concept.name} has no in-distribution rows, only {shifts}.",
            "Specify the in-distribution value with --shift VALUE=none (`shifts` in the plan), "
            "or add a source of this concept without a shift.",
            [],
        )
        return
    yield from iter_row_issues(
        "rewrites",
        [row_number for row_number, row in source_rows if row.entailed is False],
        "an in-distribution row is marked as a rewrite that failed the filter",
        "Leave `entailed` empty on source rows.",
    )
    yield from _iter_label_issues(concept, source_rows, shifted_rows)
    yield from _iter_rewrite_issues(source_rows, shifted_rows)
