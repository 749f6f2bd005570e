"""Classification metrics, and rounding for storage."""

import math
from collections.abc import Iterable

import numpy as np

from probeshift.experiments.probe_stability.concept_arrays import BoolArray, FloatArray, IndexArray
from probeshift.experiments.probe_stability.records import PerSeedValues
from probeshift.stats.estimate import round_for_storage


def compute_balanced_accuracy(correct: FloatArray, labels: IndexArray) -> float:
    """Compute the mean per-class accuracy.

    Args:
        correct: [rows], each row's probability of a correct prediction, which is 0 or 1 without noise.
        labels: [rows]. Every class must occur.

    Returns:
        The balanced accuracy.
    """
    return float(np.mean(np.bincount(labels, weights=correct) / np.bincount(labels)))


def _compute_binary_auroc(scores: FloatArray, positive: BoolArray) -> float:
    """Return the Mann-Whitney U statistic over the number of pairs, counting a tie as one half."""
    negatives, positives = np.sort(scores[~positive]), scores[positive]
    doubled_ranks = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(doubled_ranks.mean() / (2 * len(negatives)))


def compute_auroc(scores: FloatArray, labels: IndexArray) -> float:
    """Compute the area under the ROC curve.

    Args:
        scores: [outputs, rows], with one output for two classes.
        labels: [rows].

    Returns:
        The AUROC, or the one-versus-rest mean for more than two classes.
    """
    if len(scores) == 1:
        return _compute_binary_auroc(scores[0], labels == 1)
    # Rank by the margin over the best other class, since probabilities saturate to ties at 0 and 1.
    second_best, best = np.sort(scores, axis=0)[-2:]
    margins = scores - np.where(scores == best, second_best, best)
    return float(
        np.mean([_compute_binary_auroc(margin, labels == label) for label, margin in enumerate(margins)])
    )


def round_values_for_storage(values: Iterable[float]) -> PerSeedValues:
    """Round `values` to the stored precision, replacing non-finite values with None."""
    return [round_for_storage(value) if math.isfinite(value) else None for value in values]


def compute_finite_mean(values: Iterable[float | None]) -> float:
    """Return the mean of the finite `values`, or NaN if there are none."""
    finite_values = [value for value in values if value is not None and math.isfinite(value)]
    return sum(finite_values) / len(finite_values) if finite_values else math.nan
