"""The rows that the ground truth scores and fits on. They are identical for all estimators."""

from dataclasses import dataclass

import numpy as np
from numpy.random import RandomState

from probeshift.data.shifts import get_shift_type
from probeshift.experiments.probe_stability.concept_arrays import BoolArray, IndexArray
from probeshift.experiments.probe_stability.seed_split import SeedSplit, SplitNotMeasurableError
from probeshift.experiments.probe_stability.splits import (
    compute_ranks_within_cells,
    create_random_state,
    draw_split_positions,
)

_MIN_ROWS_PER_CLASS = 2


@dataclass(frozen=True)
class ShiftComparison:
    """One shift against the in-distribution evaluation rows."""

    shift: str
    shifted_rows: IndexArray
    reference_rows: IndexArray
    """For rewrites, each one's source. Otherwise all the in-distribution evaluation rows."""
    sample_masks: BoolArray
    """[splits, 4, rows]: ID_A, ID_B, S_A and S_B. Splits that leave too few rows of a class are omitted."""
    mixed_training_mask: BoolArray | None
    """[rows]: a training set as large as the main one, from the other shift types."""


def _draw_balanced_samples(
    split: SeedSplit, rows: IndexArray, part_indices: IndexArray, random_state: RandomState
) -> BoolArray:
    """Subsample the four parts in `part_indices` [splits, len(rows)] to equal row counts per class."""
    class_count, retained = split.training_set.class_count, split.retained_row_mask[rows]
    priorities = random_state.random_sample(part_indices.shape)[:, retained]
    rows, part_indices = rows[retained], part_indices[:, retained]
    samples = np.zeros((len(part_indices), 4, len(split.retained_row_mask)), dtype=bool)
    for sample, row_parts, priority in zip(samples, part_indices, priorities, strict=True):
        cells = row_parts * class_count + split.concept_arrays.labels[rows]
        rows_per_cell = np.bincount(cells, minlength=4 * class_count).min()
        if rows_per_cell >= _MIN_ROWS_PER_CLASS:
            sample[row_parts, rows] = compute_ranks_within_cells(cells, priority) < rows_per_cell
    return samples[samples.any((1, 2))]


def draw_placebo_samples(split: SeedSplit) -> BoolArray:
    """Draw disjoint, class-balanced quarters of the in-distribution evaluation groups.

    Args:
        split: One seed's split.

    Returns:
        Masks [splits, 4, rows]. Splits with too few rows of a class are omitted.
    """
    arrays, training_set = split.concept_arrays, split.training_set
    rows = np.flatnonzero(split.evaluation_mask & arrays.in_distribution_mask)
    random_state = create_random_state(*training_set.seed_key, "placebo")
    positions = draw_split_positions(
        arrays.group_ids[rows],
        arrays.labels[rows],
        training_set.settings.protocol.rotation_splits,
        random_state,
    )
    return _draw_balanced_samples(split, rows, (positions * 4).astype(np.intp), random_state)


def _draw_half_samples(
    split: SeedSplit, shift: str, reference_rows: IndexArray, shifted_rows: IndexArray
) -> BoolArray:
    """Return masks [splits, 4, rows]. One group split applies to both sides, so halves A and B are disjoint."""
    arrays, training_set = split.concept_arrays, split.training_set
    rows = np.r_[reference_rows, shifted_rows]
    side = np.repeat([0, 1], [len(reference_rows), len(shifted_rows)])
    strata = side * training_set.class_count + arrays.labels[rows]
    random_state = create_random_state(*training_set.seed_key, "halves", shift)
    positions = draw_split_positions(
        arrays.group_ids[rows], strata, training_set.settings.protocol.rotation_splits, random_state
    )
    return _draw_balanced_samples(split, rows, 2 * side + (positions >= 0.5), random_state)


def _draw_mixed_training_mask(split: SeedSplit, shift: str, scored_rows: IndexArray) -> BoolArray | None:
    """Select unscored rows of the other shift types, or return None if most would be in-distribution."""
    arrays, training_set = split.concept_arrays, split.training_set
    other_shift_masks = [
        rows for name, rows in arrays.shift_masks.items() if get_shift_type(name) != get_shift_type(shift)
    ]
    candidate_mask = np.logical_or.reduce(
        [arrays.in_distribution_mask & ~split.evaluation_mask, *other_shift_masks]
    )
    candidate_mask &= ~np.isin(arrays.group_ids, arrays.group_ids[scored_rows])
    priorities = create_random_state(*training_set.seed_key, "mixed", shift).random_sample(
        len(candidate_mask)
    )
    rows = np.flatnonzero(candidate_mask & split.retained_row_mask)
    is_in_distribution, labels = arrays.in_distribution_mask[rows], arrays.labels[rows]
    # Each item contributes one rewrite before any contributes two. In-distribution rows are selected last.
    item_ranks = compute_ranks_within_cells(arrays.item_ids[rows], priorities[rows] + is_in_distribution)
    selection_round = item_ranks + is_in_distribution * len(rows)
    selected = (
        compute_ranks_within_cells(labels, selection_round + priorities[rows])
        < np.bincount(training_set.labels)[labels]
    )
    if is_in_distribution[selected].mean() > 0.5:
        return None
    mixed_mask = np.zeros(len(candidate_mask), dtype=bool)
    mixed_mask[rows[selected]] = True
    return mixed_mask


def build_shift_comparison(split: SeedSplit, shift: str) -> ShiftComparison:
    """Select the rows that measure one shift.

    Args:
        split: One seed's split.
        shift: The shift's name.

    Returns:
        The rows to score, the half samples and the mixed training set.

    Raises:
        SplitNotMeasurableError: One side lacks a class, so the balanced accuracies are not comparable.
    """
    arrays = split.concept_arrays
    shifted_rows = np.flatnonzero(split.evaluation_mask & arrays.shift_masks[shift])
    is_rewrite = (arrays.source_row_indices[shifted_rows] >= 0).all()
    reference_rows = (
        arrays.source_row_indices[shifted_rows]
        if is_rewrite
        else np.flatnonzero(split.evaluation_mask & arrays.in_distribution_mask)
    )
    scored_rows = (
        shifted_rows[split.retained_row_mask[shifted_rows]],
        reference_rows[split.retained_row_mask[reference_rows]],
    )
    for side, rows in zip(("shifted", "in-distribution"), scored_rows, strict=True):
        counts = np.bincount(arrays.labels[rows], minlength=len(arrays.class_names))
        if not counts.any():
            raise SplitNotMeasurableError(f"no {side} row is left to score")
        if not counts.all():
            raise SplitNotMeasurableError(
                f"no {side} row of class {arrays.class_names[counts.argmin()]} is left to score"
            )
    samples = _draw_half_samples(split, shift, np.unique(reference_rows), shifted_rows)
    return ShiftComparison(
        shift,
        *scored_rows,
        samples,
        _draw_mixed_training_mask(split, shift, np.r_[reference_rows, shifted_rows]),
    )
