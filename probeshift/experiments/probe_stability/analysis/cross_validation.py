"""Out-of-fold validation of the selected predictor, PAC's alpha and a linear calibration."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from probeshift.experiments.probe_stability.analysis import reasons
from probeshift.experiments.probe_stability.analysis.cell_array import (
    CONCEPT_AXIS,
    ESTIMATOR_AXIS,
    LAYER_AXIS,
    MODEL_AXIS,
    POOLING_AXIS,
    SHIFT_TYPE_AXIS,
    CellArray,
    propagate_nans,
)
from probeshift.experiments.probe_stability.analysis.context import AnyContext
from probeshift.experiments.probe_stability.analysis.correlations import Correlations
from probeshift.experiments.probe_stability.analysis.pac import compute_pac_logits, select_best_alpha
from probeshift.experiments.probe_stability.analysis.summary import (
    CrossValidationResult,
    OutOfFoldScore,
    ValidationFold,
)
from probeshift.stats.bootstrap import Float64Array
from probeshift.stats.estimate import round_for_storage
from probeshift.stats.jackknife import BoolArray

# Scores are standardized first, so a variance below this is rounding error.
_MIN_VARIANCE = 1e-9


def _sum_training_cells(cell_array: CellArray, values: Float64Array, across_shifts: bool) -> Float64Array:
    """Sum over the other units: in the cell's shift type or, if `across_shifts`, in all the others."""
    concept_sums = values.sum(axis=cell_array.pooled_axes, keepdims=True)
    order = np.argsort(cell_array.units, kind="stable")
    offsets = cell_array.units[order].searchsorted(np.arange(cell_array.unit_count))
    unit_sums = np.add.reduceat(concept_sums[order], offsets, axis=CONCEPT_AXIS)
    sums: Float64Array = unit_sums.sum(axis=CONCEPT_AXIS, keepdims=True) - unit_sums
    if across_shifts:
        sums = sums.sum(axis=SHIFT_TYPE_AXIS, keepdims=True) - sums
    return sums[cell_array.units]


def calibrate_out_of_fold(
    cell_array: CellArray, score: Float64Array, target: Float64Array, across_shifts: bool
) -> tuple[Float64Array, Float64Array]:
    """Predict each cell's target by least squares, fitted in its stratum without its resampling unit.

    Args:
        cell_array: Defines the strata and the units.
        score: Shape `cell_array.probe_shape`.
        target: Shape `cell_array.shape`.
        across_shifts: Whether to fit on the other shift types instead of the cell's.

    Returns:
        The predictions and the training means, both with the shape of `target`.
    """
    finite = np.isfinite(score) & np.isfinite(target)
    if finite.any():
        # Only for precision: a line's predictions do not depend on the units of its input.
        values = np.broadcast_to(score, target.shape)[finite]
        score = (score - values.mean()) / (values.std() or 1)
    x, y = np.where(finite, score, 0), np.where(finite, target, 0)
    count, *sums = (
        _sum_training_cells(cell_array, terms, across_shifts)
        for terms in (finite.astype(float), x, y, x * x, x * y)
    )
    mean_x, mean_y, mean_xx, mean_xy = (total / np.where(count > 0, count, np.nan) for total in sums)
    variance = mean_xx - mean_x**2
    slope = (mean_xy - mean_x * mean_y) / np.where(variance > _MIN_VARIANCE, variance, np.inf)
    return np.where(finite, mean_y + slope * (x - mean_x), np.nan), np.where(finite, mean_y, np.nan)


class _Fold(NamedTuple):
    concept_mask: BoolArray
    record: ValidationFold


@dataclass(frozen=True)
class _CrossValidator:
    context: AnyContext
    scores: dict[str, Float64Array]
    """The predictors, and PAC at each alpha."""
    alphas: dict[str, float]
    stability: Float64Array
    correlations: Correlations[Any]
    """Of the candidate predictors, and of PAC at each alpha, with `stability`."""
    across_shifts: bool

    @cached_property
    def _present_mask(self) -> BoolArray:
        """Shape (concepts, shift types): whether there is a usable cell."""
        other_axes = MODEL_AXIS, ESTIMATOR_AXIS, LAYER_AXIS, POOLING_AXIS
        mask: BoolArray = np.count_nonzero(np.isfinite(self.stability), axis=other_axes) > 0
        return mask

    def _build_folds(self, scored_indices: list[int], training_indices: list[int]) -> list[_Fold]:
        cell_array, present = self.context.cell_array, self._present_mask
        is_scored, is_trained = (
            present[:, indices].any(axis=1) for indices in (scored_indices, training_indices)
        )
        rho_by_predictor = {
            name: values
            for name in (*self.context.candidate_predictors, *self.alphas)
            if (
                values := self.correlations.compute_leave_one_out_rho(
                    name, {SHIFT_TYPE_AXIS: training_indices}
                )
            )
            is not None
        }
        concepts, folds = np.array(cell_array.concepts, dtype=object), []
        for unit in np.unique(cell_array.units[is_scored]):
            rho = {name: round_for_storage(values[unit]) for name, values in rho_by_predictor.items()}
            candidates = [name for name in self.context.candidate_predictors if name in rho]
            concept_mask = is_scored & (cell_array.units == unit)
            record = ValidationFold(
                scored_concept=", ".join(concepts[concept_mask]),
                scored_shift_types=[
                    cell_array.shift_types[index]
                    for index in scored_indices
                    if present[concept_mask, index].any()
                ],
                training_concepts=concepts[is_trained & (cell_array.units != unit)].tolist(),
                training_shift_types=[cell_array.shift_types[index] for index in training_indices],
                winner=max(candidates, key=rho.__getitem__, default=None),
                alpha=select_best_alpha(
                    {alpha: rho[name] for name, alpha in self.alphas.items() if name in rho}
                ),
            )
            folds.append(_Fold(concept_mask, record))
        return folds

    def _compute_out_of_fold_rho(self, predicted: Float64Array) -> float | None:
        # Rounded, so that predictions that are equal but for the order of their sums are ties.
        rho = self.context.correlate_scores(
            {"predicted": predicted.round(9)}, propagate_nans(self.stability, predicted), with_bootstrap=False
        ).compute_mean("predicted")
        return rho.estimate if rho else None

    def _score_predictions(
        self, procedure: str, predicted: Float64Array, baseline: Float64Array
    ) -> OutOfFoldScore | None:
        finite = np.isfinite(predicted)
        if not finite.any():
            return None
        return OutOfFoldScore(
            procedure=procedure,
            rho=self._compute_out_of_fold_rho(predicted) if self.context.has_out_of_fold_rho else None,
            error=round_for_storage(np.abs(predicted - self.stability)[finite].mean()),
            baseline_error=round_for_storage(np.abs(baseline - self.stability)[finite].mean()),
            cells=int(finite.sum()),
        )

    def _score_procedures(self, folds: list[_Fold]) -> list[OutOfFoldScore]:
        cell_array = self.context.cell_array
        predictions = {
            name: np.array(calibrate_out_of_fold(cell_array, score, self.stability, self.across_shifts))
            for name, score in self.scores.items()
        }
        selected = {name: np.full((2, *cell_array.shape), np.nan) for name in ("winner", "pac_retuned")}
        for concept_mask, fold in folds:
            for shift_type_index in map(cell_array.shift_types.index, fold.scored_shift_types):
                index = np.s_[:, concept_mask, :, shift_type_index]
                for procedure, name in (
                    ("winner", fold.winner),
                    ("pac_retuned", _format_pac_name(fold.alpha)),
                ):
                    if name in predictions:
                        selected[procedure][index] = predictions[name][index]
        procedures = selected | {name: predictions[name] for name in self.context.predictor_scores}
        return [
            score
            for name, prediction in procedures.items()
            if (score := self._score_predictions(name, prediction[0], prediction[1]))
        ]

    def run(self) -> CrossValidationResult:
        target = self.context.benchmark.target
        empty_result = CrossValidationResult(
            scheme="leave one shift type out" if self.across_shifts else "leave one concept out",
            target=target,
        )
        shift_type_indices = [int(index) for index in np.flatnonzero(self._present_mask.any(axis=0))]
        if not shift_type_indices:
            return empty_result.model_copy(update={"reason": self.context.explain_missing_strata(target)})
        if not self.across_shifts:
            folds = self._build_folds(shift_type_indices, shift_type_indices)
        elif len(shift_type_indices) > 1:
            folds = [
                fold
                for index in shift_type_indices
                for fold in self._build_folds(
                    [index],
                    [
                        shift_type_index
                        for shift_type_index in shift_type_indices
                        if shift_type_index != index
                    ],
                )
            ]
        else:
            return empty_result.model_copy(update={"reason": reasons.SINGLE_SHIFT_TYPE.format()})
        return empty_result.model_copy(
            update={"folds": [fold.record for fold in folds], "scores": self._score_procedures(folds)}
        )


def _format_pac_name(alpha: float | None) -> str:
    return f"pac at {alpha}"


def run_cross_validation(context: AnyContext) -> list[CrossValidationResult]:
    """Return the leave-one-family-out and the leave-one-shift-type-out results."""
    benchmark = context.benchmark
    alphas = {_format_pac_name(candidate.alpha): candidate.alpha for candidate in context.pac.candidates}
    scores = context.predictor_scores | compute_pac_logits(context.cell_array, context.pac.scales, alphas)
    stability = context.cell_array.mask_unusable_strata(
        context.compute_stability(benchmark.target), benchmark.min_concepts
    )
    correlations = context.correlate_scores(
        {name: scores[name] for name in (*context.candidate_predictors, *alphas)},
        stability,
        with_bootstrap=False,
    )
    return [
        _CrossValidator(context, scores, alphas, stability, correlations, across_shifts).run()
        for across_shifts in (False, True)
    ]
