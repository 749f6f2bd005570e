"""Batched, stratified splits that keep each group in one part."""

import numpy as np
from numpy.random import RandomState

from probeshift.experiments.probe_stability.concept_arrays import BoolArray, FloatArray, IndexArray
from probeshift.stats.seeds import derive_seed

SeedKey = tuple[str | int, ...]


def create_random_state(*seed_key: str | int) -> RandomState:
    """Create a generator whose stream depends only on `seed_key`."""
    return RandomState(derive_seed(*seed_key))


def draw_split_positions(
    groups: IndexArray, labels: IndexArray, draw_count: int, random_state: RandomState
) -> FloatArray:
    """Shuffle each stratum's groups along the interval (0, 1).

    Any threshold on the positions is a stratified split of whole groups: below 0.4 for 40%, or fifths for
    five folds. A group with several labels is stratified by its rarest label.

    Args:
        groups: [rows], the group ids.
        labels: [rows], the strata.
        draw_count: The number of independent shuffles.
        random_state: The source of randomness.

    Returns:
        Each row's position, [draws, rows].
    """
    if not len(groups):
        return np.empty((draw_count, 0))
    _, group_indices = np.unique(groups, return_inverse=True)
    _, label_indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    frequency_ranks = counts.argsort(kind="stable").argsort()[label_indices]
    strata = np.full(group_indices.max() + 1, len(counts))
    np.minimum.at(strata, group_indices, frequency_ranks)
    sizes = np.bincount(group_indices, weights=frequency_ranks == strata[group_indices])
    totals = np.bincount(strata, weights=sizes)

    order = np.argsort(strata + random_state.random_sample((draw_count, len(strata))), axis=1)
    midpoints = sizes[order].cumsum(1) - sizes[order] / 2
    positions = np.empty(order.shape)
    np.put_along_axis(positions, order, midpoints, axis=1)
    positions = (positions - (totals.cumsum() - totals)[strata]) / totals[strata]
    return np.asarray(positions[:, group_indices])


def compute_ranks_within_cells(cells: IndexArray, priority: FloatArray) -> IndexArray:
    """Rank each row among the rows of its cell.

    Args:
        cells: [rows], non-negative cell ids.
        priority: [rows], the ascending sort key.

    Returns:
        Zero-based ranks [rows].
    """
    order = priority.argsort()
    # NumPy sorts narrow integers in linear time.
    order = order[cells[order].astype(np.min_scalar_type(cells.max(initial=0))).argsort(kind="stable")]
    counts = np.bincount(cells)
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.repeat(counts.cumsum() - counts, counts)
    return ranks


def has_all_classes(samples: BoolArray, labels: IndexArray, class_count: int) -> BoolArray:
    """Test which samples contain every class.

    Args:
        samples: [..., rows], row masks.
        labels: [rows].
        class_count: The number of classes.

    Returns:
        A mask [...].
    """
    return np.asarray(np.all([samples[..., labels == label].any(-1) for label in range(class_count)], axis=0))
