"""The natural shift that `shift_by_length` makes from a source's longest rows."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from probeshift.data.concept import ConceptRow
from probeshift.data.shifts import IN_DISTRIBUTION

LENGTH_SHIFT = "length:longer"


def select_longest_groups(rows: Sequence[ConceptRow], fraction: float) -> set[str]:
    """Select the groups that hold the longest `fraction` of each class's in-distribution rows.

    Groups are ranked by their mean length in characters, with ties broken by text, so row order is irrelevant.
    A group is selected while each of its classes is below its quota, which the last group may exceed.

    Args:
        rows: One source's rows, with merged groups.
        fraction: The quota, between 0 and 1.

    Returns:
        The names of the selected groups.
    """
    rows_by_group: dict[str, list[ConceptRow]] = {}
    for row in rows:
        if row.shift == IN_DISTRIBUTION:
            rows_by_group.setdefault(row.group, []).append(row)
    class_sizes = Counter(row.label for group_rows in rows_by_group.values() for row in group_rows)
    remaining_counts = Counter({label: max(1, round(fraction * size)) for label, size in class_sizes.items()})
    selected_groups = set()
    for group_rows in sorted(
        rows_by_group.values(),
        key=lambda group_rows: (
            -fmean([len(row.text) for row in group_rows]),
            min(row.text for row in group_rows),
        ),
    ):
        if all(remaining_counts[row.label] > 0 for row in group_rows):
            remaining_counts.subtract(row.label for row in group_rows)
            selected_groups.add(group_rows[0].group)
    return selected_groups
