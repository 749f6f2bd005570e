"""Aggregation of a work unit's seeds into the rows that a run stores."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from probeshift.data.shifts import IN_DISTRIBUTION
from probeshift.experiments.cell_ids import build_cell_id
from probeshift.experiments.probe_stability.comparisons import build_shift_comparison, draw_placebo_samples
from probeshift.experiments.probe_stability.concept_arrays import FloatArray
from probeshift.experiments.probe_stability.fitting import ProbeFitter
from probeshift.experiments.probe_stability.ground_truth import GroundTruthEvaluator, ShiftEffect
from probeshift.experiments.probe_stability.metrics import round_values_for_storage
from probeshift.experiments.probe_stability.records import (
    Cosines,
    PerSeedValues,
    ProbeRow,
    Sample,
    ShiftRow,
    ShiftSample,
)
from probeshift.experiments.probe_stability.rotation_gates import (
    PREDICTOR_DIGITS,
    compute_seed_mean,
    find_unreliable_side,
    is_above_chance,
)
from probeshift.experiments.probe_stability.seed_split import (
    ConceptActivations,
    SeedSplit,
    SplitNotMeasurableError,
    build_seed_split,
)
from probeshift.experiments.probe_stability.training_set import TrainedProbe

_SHIFT_SCALARS = (
    "id_accuracy",
    "ood_accuracy",
    "id_auroc",
    "ood_auroc",
    "flip_rate",
    "mahalanobis",
    "mixed_drop",
)
PSTAT_FLIP_RATE = "pstat_flip_rate"

PredictorEvaluator = Callable[[list[TrainedProbe]], Iterator[dict[str, float]]]
"""Maps one seed's probes to each probe's values by name. The accuracy gate requires `id_accuracy`."""


def evaluate_training_accuracy(probes: list[TrainedProbe]) -> Iterator[dict[str, float]]:
    """The minimal `PredictorEvaluator`: only the cross-validated accuracy of each of `probes`."""
    return ({"id_accuracy": probe.cross_validated_accuracy} for probe in probes)


@dataclass
class _EstimatorResults:
    """One estimator's results by seed index. An unmeasurable seed has no entry."""

    predictor_values: dict[int, dict[str, float]] = field(default_factory=dict)
    in_distribution_scores: dict[int, dict[str, float]] = field(default_factory=dict)
    placebo: list[FloatArray] = field(default_factory=list)
    effects: dict[str, dict[int, ShiftEffect]] = field(default_factory=dict)


def build_trained_probes(activations: ConceptActivations, split: SeedSplit) -> list[TrainedProbe]:
    """Bind each of the plan's estimators to one seed's training set.

    Args:
        activations: One concept's activations in one model.
        split: The seed's split.

    Returns:
        One probe per estimator, in plan order. Nothing is fitted until first use.
    """
    training_set, settings = split.training_set, activations.layout.settings
    return [
        TrainedProbe(
            training_set,
            ProbeFitter(
                name,
                training_set.class_count,
                settings.probes,
                (*training_set.seed_key, activations.model, name),
            ),
        )
        for name in settings.estimators
    ]


def _average_cosines(cosines_by_seed: list[FloatArray]) -> Cosines | None:
    """Average over splits, then over seeds, skipping splits in which a probe's direction is zero."""
    finite_cosines = [cosines[np.isfinite(cosines).all(1)] for cosines in cosines_by_seed]
    means = [cosines.mean(0) for cosines in finite_cosines if len(cosines)]
    if not means:
        return None
    return Cosines.model_validate(
        dict(zip(Cosines.model_fields, round_values_for_storage(np.mean(means, 0)), strict=True))
    )


class ConceptMeasurement:
    """The measurements of all seeds at one site of a work unit, computed on construction.

    Args:
        activations: One concept's activations at one site.
        evaluate_predictors: Computes each probe's predictors.
        with_controls: False omits the placebo and the probes on mixed shifts, which `build_sample` does not read.
    """

    def __init__(
        self,
        activations: ConceptActivations,
        evaluate_predictors: PredictorEvaluator = evaluate_training_accuracy,
        *,
        with_controls: bool = True,
    ) -> None:
        self.with_controls = with_controls
        self.activations = activations
        self.concept_arrays = activations.layout.concept_arrays
        self.settings = activations.layout.settings
        self.results_by_estimator = {estimator: _EstimatorResults() for estimator in self.settings.estimators}
        self.training_failure_reason: str | None = None
        self.shift_failure_reasons: dict[str, str] = {}
        for seed_index in range(self.settings.seeds):
            try:
                split = build_seed_split(activations, seed_index)
            except SplitNotMeasurableError as error:
                self.training_failure_reason = str(error)
            else:
                self._measure_seed(seed_index, split, evaluate_predictors)

    def _measure_seed(
        self, seed_index: int, split: SeedSplit, evaluate_predictors: PredictorEvaluator
    ) -> None:
        placebo, comparisons = draw_placebo_samples(split), []
        for shift in self.concept_arrays.shift_masks:
            try:
                comparisons.append(build_shift_comparison(split, shift))
            except SplitNotMeasurableError as error:
                self.shift_failure_reasons[shift] = str(error)
        if not self.with_controls:
            placebo = placebo[:0]
            comparisons = [replace(comparison, mixed_training_mask=None) for comparison in comparisons]
        in_distribution_rows = split.list_evaluation_rows(self.concept_arrays.in_distribution_mask)
        probes = build_trained_probes(self.activations, split)
        for probe, values in zip(probes, evaluate_predictors(probes), strict=True):
            results = self.results_by_estimator[probe.fitter.estimator]
            results.predictor_values[seed_index] = values
            evaluator = GroundTruthEvaluator(split, probe)
            accuracy, auroc = evaluator.score_rows(in_distribution_rows)
            results.in_distribution_scores[seed_index] = {"id_accuracy": accuracy, "id_auroc": auroc}
            placebo_cosines, effects = evaluator.measure_shift_effects(placebo, comparisons)
            results.placebo.append(placebo_cosines)
            for shift, effect in effects.items():
                results.effects.setdefault(shift, {})[seed_index] = effect

    def build_rows(self) -> list[ProbeRow | ShiftRow]:
        """Return the probe rows and then the shift rows, in the order of the grid's cells."""
        probe_rows = [self._build_probe_row(estimator) for estimator in self.results_by_estimator]
        return [
            *probe_rows,
            *(
                self._build_shift_row(row, shift)
                for row in probe_rows
                for shift in self.concept_arrays.shift_masks
            ),
        ]

    def build_sample(self, estimator: str) -> Sample:
        """Return the values of `estimator` by seed, from which any seeds' metrics can be averaged."""
        results = self.results_by_estimator[estimator]
        values_by_shift = {IN_DISTRIBUTION: results.in_distribution_scores}
        for shift in self.concept_arrays.shift_masks:
            values_by_shift[shift] = {
                seed_index: effect.scalars | dict(_average_cosines([effect.cosines]) or {})
                for seed_index, effect in results.effects.get(shift, {}).items()
            }
        return Sample(
            training_accuracy=self._collect_seed_values(results.predictor_values, "id_accuracy"),
            shifts={
                shift: ShiftSample(
                    **{
                        name: self._collect_seed_values(values, name)
                        for name in ShiftSample.model_fields
                        if shift != IN_DISTRIBUTION or name.startswith("id_")
                    }
                )
                for shift, values in values_by_shift.items()
            },
        )

    def _collect_seed_values(self, values: dict[int, dict[str, float]], name: str) -> PerSeedValues:
        return round_values_for_storage(
            values.get(seed_index, {}).get(name, math.nan) for seed_index in range(self.settings.seeds)
        )

    def _build_probe_row(self, estimator: str) -> ProbeRow:
        results = self.results_by_estimator[estimator]
        site = self.activations.site
        names = next(iter(results.predictor_values.values()), {})
        return ProbeRow(
            cell=site.build_probe_cell_id(self.activations.model, self.concept_arrays.name, estimator),
            status="done" if results.predictor_values else "not measurable",
            reason=None if results.predictor_values else self.training_failure_reason,
            model=self.activations.model,
            concept=self.concept_arrays.name,
            estimator=estimator,
            layer=site.layer,
            pooling=site.pooling,
            dropped_items=self.activations.dropped_item_count,
            predictors={
                name: self._collect_seed_values(results.predictor_values, name)
                for name in names
                if name != PSTAT_FLIP_RATE
            },
            pstat_flip_rate=self._collect_seed_values(results.predictor_values, PSTAT_FLIP_RATE),
            placebo=_average_cosines(results.placebo),
        )

    def _build_shift_row(self, probe_row: ProbeRow, shift: str) -> ShiftRow:
        effects = self.results_by_estimator[probe_row.estimator].effects.get(shift, {})
        scalars = {seed_index: effect.scalars for seed_index, effect in effects.items()}
        cosines = _average_cosines([effect.cosines for effect in effects.values()])
        reason = (
            self._find_rejection_reason(probe_row, cosines)
            if effects
            else probe_row.reason or self.shift_failure_reasons[shift]
        )
        return ShiftRow.model_validate(
            {
                "cell": build_cell_id(probe_row.cell, shift),
                "status": "not measurable" if reason else "done",
                "reason": reason,
                "model": probe_row.model,
                "concept": probe_row.concept,
                "estimator": probe_row.estimator,
                "layer": probe_row.layer,
                "pooling": probe_row.pooling,
                "shift": shift,
                "cosines": cosines,
                "covariance_cosines": _average_cosines(
                    [effect.covariance_cosines for effect in effects.values()]
                ),
                **{name: self._collect_seed_values(scalars, name) for name in _SHIFT_SCALARS},
            }
        )

    def _find_rejection_reason(self, probe_row: ProbeRow, cosines: Cosines | None) -> str | None:
        """Return why the rotation is not measurable, or None. Uses rounded values, so the audit can recheck it."""
        protocol = self.settings.protocol
        accuracy = compute_seed_mean(probe_row.predictors["id_accuracy"], PREDICTOR_DIGITS)
        if accuracy is None:
            return "the training groups are too few to cross-validate"
        if not is_above_chance(accuracy, len(self.concept_arrays.class_names), protocol.min_accuracy_margin):
            return f"cross-validated accuracy is under chance + {protocol.min_accuracy_margin:g}"
        if cosines is None:
            return "the evaluation rows are too few or too alike to fit probes on two halves"
        if side := find_unreliable_side(cosines, protocol):
            return f"probes on two {side} halves agree at a cosine under {protocol.min_reliability:g}"
        return None
