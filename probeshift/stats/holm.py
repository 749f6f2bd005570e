"""Holm's step-down correction (Holm 1979)."""

from collections.abc import Sequence

from probeshift.stats.estimate import round_significant_digits


def apply_holm_correction(p_values: Sequence[float | None]) -> list[float]:
    """Return the adjusted `p_values` in the same order. None counts as a family member with p = 1."""
    values = [1.0 if p is None else p for p in p_values]
    adjusted, running_max = list(values), 0.0
    for rank, index in enumerate(sorted(range(len(values)), key=values.__getitem__)):
        running_max = max(running_max, (len(values) - rank) * values[index])
        adjusted[index] = round_significant_digits(min(running_max, 1.0))
    return adjusted
