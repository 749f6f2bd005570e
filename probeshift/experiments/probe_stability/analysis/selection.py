"""Choosing among the probes of one concept: how well a score orders the levels of one axis."""

from functools import cached_property

import numpy as np

from probeshift.experiments.probe_stability.analysis.cell_array import (
    AXES_BY_NAME,
    compute_concept_means,
    compute_nan_mean,
    propagate_nans,
)
from probeshift.experiments.probe_stability.analysis.context import AnalysisContext
from probeshift.experiments.probe_stability.analysis.summary import ComparisonAxis, ProbeSelection
from probeshift.stats.bootstrap import Float64Array
from probeshift.stats.estimate import Estimate
from probeshift.stats.intervals import Tails
from probeshift.stats.student import compute_student_interval


class AxisSelection:
    """Within-concept comparisons along one axis, with shifted accuracy as the truth.

    A block is one concept, shift type and level of every other axis. Each statistic is returned as one mean
    per family, on the blocks where all of its inputs have values.
    """

    def __init__(self, context: AnalysisContext, axis_name: ComparisonAxis) -> None:
        self._context, self._axis_name, self._axis = context, axis_name, AXES_BY_NAME[axis_name]
        self._accuracy = self._move_axis_last(context.cell_array.build_measure_array("ood_accuracy"))
        self._pairs = np.triu_indices(self._accuracy.shape[-1], 1)
        self._accuracy_signs = self._compute_pair_signs(self._accuracy)

    def _move_axis_last(self, values: Float64Array) -> Float64Array:
        return np.moveaxis(values, self._axis, -1)

    def _compute_pair_signs(self, values: Float64Array) -> Float64Array:
        return np.sign(values[..., self._pairs[0]] - values[..., self._pairs[1]])

    @cached_property
    def default_scores(self) -> Float64Array:
        """Each level's mean shifted accuracy on dev concepts, with shape (levels,). NaN without dev cells."""
        accuracy = self._context.dev_cell_array.build_measure_array("ood_accuracy")
        return compute_concept_means(np.moveaxis(accuracy, self._axis, 0))

    def get_scores(self, predictor: str) -> Float64Array:
        """Return the scores of `predictor`, with the compared axis last."""
        return self._move_axis_last(self._context.get_scores(predictor))

    def compute_tau(self, scores: Float64Array, baseline: Float64Array | None = None) -> Float64Array:
        """Return each family's mean concordance of `scores` with accuracy, minus that of `baseline` if given."""
        signs = self._compute_pair_signs(scores)
        if baseline is not None:
            signs = signs - self._compute_pair_signs(baseline)
        return self._context.cell_array.compute_family_means(signs * self._accuracy_signs)

    def _compute_accuracy_gain(self, scores: Float64Array) -> Float64Array:
        """Return each family's mean accuracy at the best score minus at the default. Ties are averaged."""
        accuracy = propagate_nans(self._accuracy, scores, self.default_scores)

        def compute_chosen_accuracy(values: Float64Array) -> Float64Array:
            values = propagate_nans(values, accuracy)
            is_best = values == np.fmax.reduce(values, axis=-1, keepdims=True)
            return compute_nan_mean(np.where(is_best, accuracy, np.nan), -1)

        gains = compute_chosen_accuracy(scores) - compute_chosen_accuracy(self.default_scores)
        return self._context.cell_array.compute_family_means(gains)

    def _estimate_mean(self, family_means: Float64Array) -> Estimate | None:
        if len(family_means) < self._context.benchmark.min_concepts:
            return None
        tail = (1 - self._context.plan.hypotheses.confidence) / 2
        return Estimate.from_unrounded(
            family_means.mean(), *compute_student_interval(family_means, Tails(tail, tail))
        )

    def summarize_predictor(self, predictor: str) -> ProbeSelection | None:
        """Return the descriptive row of `predictor`, or None if too few families have two levels to compare."""
        scores = self.get_scores(predictor)
        family_taus = self.compute_tau(scores)
        if (tau := self._estimate_mean(family_taus)) is None:
            return None
        return ProbeSelection(
            axis=self._axis_name,
            predictor=predictor,
            tau=tau,
            tau_minus_default=self._estimate_mean(self.compute_tau(scores, self.default_scores)),
            tau_minus_accuracy=self._estimate_mean(self.compute_tau(scores, self.get_scores("id_accuracy"))),
            accuracy_gain=self._estimate_mean(self._compute_accuracy_gain(scores)),
            families=len(family_taus),
        )


def list_probe_selections(context: AnalysisContext) -> list[ProbeSelection]:
    """Return a row for each axis with several levels and each predictor that is no control, and for accuracy."""
    selections = [
        AxisSelection(context, name)
        for name, axis in AXES_BY_NAME.items()
        if context.cell_array.shape[axis] > 1
    ]
    predictors = [*context.candidate_predictors, "id_accuracy"]
    return [
        row for selection in selections for name in predictors if (row := selection.summarize_predictor(name))
    ]
