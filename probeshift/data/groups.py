"""Grouping of concept rows that must share a partition in every split."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations

from probeshift.data.concept import Concept, ConceptRow
from probeshift.data.shifts import IN_DISTRIBUTION


def normalize_text(text: str) -> str:
    """Return the key under which texts that differ only in case or whitespace are equal."""
    return " ".join(text.lower().split())


def count_shared_texts(concepts: Iterable[Concept]) -> dict[tuple[str, str], int]:
    """Return the number of common texts for each pair of concepts that has any."""
    concept_names_by_text: dict[str, tuple[str, ...]] = {}
    for concept in concepts:
        for key in {normalize_text(row.text) for row in concept.rows}:
            concept_names_by_text[key] = (*concept_names_by_text.get(key, ()), concept.name)
    overlap_counts: Counter[tuple[str, str]] = Counter()
    for names, count in Counter(concept_names_by_text.values()).items():
        overlap_counts.update(dict.fromkeys(combinations(names, 2), count))
    return dict(sorted(overlap_counts.items()))


def get_default_group(item: str | None, index: int) -> str:
    """Return the group for the row at `index` (0-based) if it specifies none."""
    return item or f"row {index + 1}"


def merge_linked_groups(rows: Sequence[ConceptRow]) -> tuple[ConceptRow, ...]:
    """Merge groups that share an item or a text (union-find), keeping the earliest group's name.

    Groups are part of the concept digest, so these rules must not change.

    Args:
        rows: One concept's rows.

    Returns:
        The rows with merged groups. `item` is cleared in each natural shift, which is one where no item has a
        source row.
    """
    parents = list(range(len(rows)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = index = parents[parents[index]]
        return index

    for keys in (
        (row.group for row in rows),
        (row.item for row in rows),
        (normalize_text(row.text) for row in rows),
    ):
        first_index_by_key: dict[str, int] = {}
        for index, key in enumerate(keys):
            if key is not None and (first_index := first_index_by_key.setdefault(key, index)) != index:
                first_root, second_root = find_root(first_index), find_root(index)
                parents[max(first_root, second_root)] = min(first_root, second_root)

    source_items = {row.item for row in rows if row.shift == IN_DISTRIBUTION} - {None}
    rewritten_shifts = {row.shift for row in rows if row.item in source_items}
    return tuple(
        ConceptRow(
            *row[:3],
            row.item if row.shift in rewritten_shifts else None,
            rows[find_root(index)].group,
            *row[5:],
        )
        for index, row in enumerate(rows)
    )
