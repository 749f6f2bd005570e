"""Comparing two measurements of the same units: Wilcoxon's test and effect sizes."""

import numpy as np

from probeshift.stats.bootstrap import Float64Array
from probeshift.stats.estimate import round_for_storage, round_significant_digits
from probeshift.stats.rank_correlation import compute_centered_ranks


def compute_wilcoxon_p_value(differences: Float64Array) -> float:
    """Return the signed-rank p-value (Wilcoxon 1945) for the alternative that `differences` are positive.

    Zeros are dropped, so all zeros give 1. The null distribution is exact with ties; SciPy's is exact only
    in small samples, by a rule that differs between releases.
    """
    nonzero = differences[differences != 0]
    doubled_ranks = (2 * compute_centered_ranks(np.abs(nonzero)) + len(nonzero) + 1).astype(int)
    probabilities = np.zeros(doubled_ranks.sum() + 1)
    probabilities[0] = 1
    support_size = 1
    for rank in np.sort(doubled_ranks):
        probabilities[:support_size] /= 2
        probabilities[rank : rank + support_size] += probabilities[:support_size]
        support_size += rank
    return round_significant_digits(probabilities[doubled_ranks[nonzero > 0].sum() :].sum())


def compute_cliffs_delta(first: Float64Array, second: Float64Array, counts: Float64Array) -> Float64Array:
    """Compute P(first > second) - P(first < second) over all pairs (Cliff 1993).

    Args:
        first: Shape (units,).
        second: Shape (units,).
        counts: Shape (units, resamples).

    Returns:
        Shape (resamples,).
    """
    dominance = np.sign(first[:, None] - second[None, :])
    delta: Float64Array = np.einsum("ur,ur->r", dominance @ counts, counts) / counts.sum(axis=0) ** 2
    return delta


def compute_cohens_d(first: Float64Array, second: Float64Array) -> float | None:
    """Return the mean difference over the pooled deviation (Cohen 1988), or None if both are constant."""
    if np.ptp(first) == 0 and np.ptp(second) == 0:
        return None
    return round_for_storage(
        (first.mean() - second.mean()) / np.sqrt((first.var(ddof=1) + second.var(ddof=1)) / 2)
    )
