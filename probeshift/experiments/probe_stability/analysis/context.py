"""The held-out data and the cached statistics that the benchmark's analyses share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, get_args, override

import numpy as np

from probeshift.experiments.components import PredictorKind
from probeshift.experiments.probe_stability.analysis import reasons
from probeshift.experiments.probe_stability.analysis.cell_array import (
    CONCEPT_AXIS,
    ESTIMATOR_AXIS,
    LEVEL_AXES,
    CellArray,
    compute_concept_means,
    mask_along_axis,
    propagate_nans,
)
from probeshift.experiments.probe_stability.analysis.correlations import (
    Confounds,
    CorrelationEstimate,
    Correlations,
    MeanCorrelation,
    StratifiedCorrelations,
)
from probeshift.experiments.probe_stability.analysis.pac import compute_pac_logits, tune_pac
from probeshift.experiments.probe_stability.analysis.summary import PlaceboResult
from probeshift.experiments.probe_stability.config import PredictionTarget
from probeshift.experiments.probe_stability.plan_view import BenchmarkPlan
from probeshift.experiments.probe_stability.predictors.registry import get_predictor_kind
from probeshift.experiments.probe_stability.records import EntailmentRow
from probeshift.stats.bootstrap import Float64Array, bootstrap_means
from probeshift.stats.estimate import Estimate, round_for_storage
from probeshift.stats.jackknife import BoolArray, BootstrapSettings
from probeshift.stats.seeds import derive_seed

ORACLE_PREDICTOR = "mahalanobis"
NO_BOOTSTRAP = BootstrapSettings(resample_count=0, seed=0)

_CORRECTED_ROTATIONS = ("rotation", "rotation_covariance")

type RhoByLevel[Statistic] = dict[str, dict[str, Statistic]]
"""For each level of an axis, the rho of each predictor for which it is defined."""


class BaseAnalysisContext[Statistic: CorrelationEstimate](ABC):
    """The input of the benchmark's analyses under any method version. Arrays have the axes of `CellArray`.

    Attributes:
        cell_array: The held-out concepts.
        predictor_scores: The scores of PAC and of each predictor in `plan.components.predictors`.
        candidate_predictors: The keys of `predictor_scores` that are not controls.
    """

    cell_array_class: ClassVar[type[CellArray]] = CellArray
    targets: ClassVar[tuple[PredictionTarget, ...]] = get_args(PredictionTarget)
    has_out_of_fold_rho: ClassVar[bool] = False
    demotes_pac: ClassVar[bool] = True

    def __init__(
        self,
        plan: BenchmarkPlan,
        cell_array: CellArray,
        dev_cell_array: CellArray,
        entailment_rows: Sequence[EntailmentRow] = (),
    ) -> None:
        assert plan.benchmark is not None
        self.plan = plan
        self.benchmark = plan.benchmark
        self.cell_array = cell_array
        self.dev_cell_array = dev_cell_array
        self.entailment_rows = entailment_rows
        self.bootstrap = BootstrapSettings(
            plan.hypotheses.bootstrap_draws, derive_seed(plan.seed, "concept bootstrap")
        )
        self.pac = tune_pac(dev_cell_array, self.benchmark, self.correlate_dev_scores)
        self.predictor_scores = {
            name: cell_array.build_predictor_array(name)
            for name in sorted({*plan.components.predictors, "pac"})
        }
        if self.pac.alpha is not None:
            self.predictor_scores |= compute_pac_logits(cell_array, self.pac.scales, {"pac": self.pac.alpha})
        self.candidate_predictors = [
            name for name in self.predictor_scores if self.get_predictor_kind(name) != "control"
        ]

    @abstractmethod
    def correlate_scores(
        self,
        scores: Mapping[str, Float64Array],
        target: Float64Array,
        *,
        with_tau: bool = False,
        with_bootstrap: bool = True,
    ) -> Correlations[Statistic]:
        """Correlate each of `scores` with `target` in every stratum of the held-out concepts."""

    @abstractmethod
    def correlate_dev_scores(
        self, scores: Mapping[str, Float64Array], target: Float64Array
    ) -> Correlations[Statistic]:
        """Return raw correlations on the dev concepts, which are too few for controls or a minimum count."""

    def get_predictor_kind(self, name: str) -> PredictorKind:
        """Return the kind that the plan froze. `pac` and `mahalanobis` have theirs in the registry."""
        return self.plan.components.predictor_kinds.get(name) or get_predictor_kind(name)

    def get_scores(self, predictor: str) -> Float64Array:
        """Return scores of shape `cell_array.probe_shape`, all NaN for an unlisted `predictor`."""
        return self.predictor_scores.get(predictor, np.full_like(self.predictor_scores["pac"], np.nan))

    @cached_property
    def target_correlations(self) -> Correlations[Statistic]:
        """The correlations with the plan's target, shared by the leaderboard and the verdicts."""
        return self.correlate_predictors(self.benchmark.target)

    def compute_rho_by_level(self, axis: int) -> RhoByLevel[Statistic]:
        """Return each predictor's rho with the plan's target, within each level of `axis`."""
        return {
            level: {
                name: rho
                for name in self.predictor_scores
                if (rho := self.target_correlations.compute_mean(name, "rho", {axis: [index]}))
            }
            for index, level in enumerate(self.cell_array.list_level_names(axis))
        }

    @cached_property
    def placebo_rotations(self) -> tuple[Float64Array, Float64Array]:
        """The corrected and the raw placebo rotation, on the probes that have both."""
        probes = self.cell_array.probes
        corrected = self.cell_array.build_probe_array([probe.placebo_rotation for probe in probes])
        raw = self.cell_array.build_probe_array([probe.placebo_rotation_raw for probe in probes])
        return corrected, propagate_nans(raw, corrected)

    @cached_property
    def placebo_results(self) -> list[PlaceboResult]:
        """The placebo test of each estimator. An estimator with no measurable placebo fails."""
        return [self._test_placebo(index) for index in range(len(self.cell_array.estimators))]

    def mask_placebo_failures(self, rotation: Float64Array) -> Float64Array:
        """Return `rotation` with NaN for the estimators that failed the placebo test."""
        return mask_along_axis(rotation, ESTIMATOR_AXIS, [placebo.passed for placebo in self.placebo_results])

    def compute_stability(self, target: str) -> Float64Array:
        """Return the negated cell field `target`, so that a larger value is more stable."""
        stability = -self.cell_array.build_measure_array(target)
        return self.mask_placebo_failures(stability) if target in _CORRECTED_ROTATIONS else stability

    def correlate_predictors(
        self, target: str, concept_mask: BoolArray | None = None
    ) -> Correlations[Statistic]:
        """Correlate every predictor and the oracle with `target`, optionally on a subset of the concepts."""
        oracle_scores = self.cell_array.build_measure_array(ORACLE_PREDICTOR, target)
        stability = self.compute_stability(target)
        if concept_mask is not None:
            stability = mask_along_axis(stability, CONCEPT_AXIS, concept_mask)
        scores = self.predictor_scores | {ORACLE_PREDICTOR: oracle_scores}
        return self.correlate_scores(scores, stability, with_tau=True)

    def compute_rho(self, scores: Float64Array, target: Float64Array) -> Statistic | None:
        """Return the mean stratified rho on the cells where both arrays are finite, or None if undefined."""
        return self.correlate_scores({"scores": scores}, propagate_nans(target, scores)).compute_mean(
            "scores"
        )

    def compute_interval(self, statistic: Statistic | None) -> Estimate | None:
        """Return the interval of `statistic` at the plan's confidence level, or None for None."""
        return statistic.compute_interval(self.plan.hypotheses.confidence) if statistic else None

    def explain_missing_strata(self, measure: str) -> str:
        """Return the note that explains why `measure` has no usable stratum."""
        min_concepts = self.benchmark.min_concepts
        if measure not in _CORRECTED_ROTATIONS or not any(
            placebo.concepts for placebo in self.placebo_results
        ):
            return reasons.NO_STRATUM.format(min_concepts=min_concepts, measure=measure)
        if any(placebo.passed for placebo in self.placebo_results):
            return reasons.NO_STRATUM_AFTER_PLACEBO.format(min_concepts=min_concepts)
        return reasons.ALL_PLACEBOS_FAILED.format()

    def _test_placebo(self, estimator_index: int) -> PlaceboResult:
        cell_array = self.cell_array
        estimator = cell_array.estimators[estimator_index]
        corrected, raw = (values.take(estimator_index, ESTIMATOR_AXIS) for values in self.placebo_rotations)
        concept_count = int(np.isfinite(compute_concept_means(corrected)).sum())
        if not concept_count:
            return PlaceboResult(
                estimator=estimator, rotation=None, rotation_raw=None, concepts=0, passed=False
            )
        [test] = bootstrap_means(
            cell_array.compute_family_means(corrected),
            resample_count=self.bootstrap.resample_count,
            confidence=self.plan.hypotheses.confidence,
            seed=self.bootstrap.seed,
        )
        return PlaceboResult(
            estimator=estimator,
            rotation=test.mean,
            rotation_raw=round_for_storage(cell_array.compute_family_means(raw).mean()),
            concepts=concept_count,
            passed=abs(test.mean.estimate) <= self.benchmark.protocol.placebo_tolerance,
        )


type AnyContext = BaseAnalysisContext[Any]


class AnalysisContext(BaseAnalysisContext[MeanCorrelation]):
    """The input of every benchmark hypothesis of the current method."""

    @cached_property
    def _confounds(self) -> Confounds:
        class_counts = np.expand_dims(self.cell_array.class_counts, LEVEL_AXES)
        # A stratum has one model width, so `n_over_d` ranks its concepts as the training-row count does.
        return Confounds([class_counts, self.get_scores("n_over_d")], self.get_scores("id_accuracy"))

    @override
    def correlate_scores(
        self,
        scores: Mapping[str, Float64Array],
        target: Float64Array,
        *,
        with_tau: bool = False,
        with_bootstrap: bool = True,
    ) -> StratifiedCorrelations:
        bootstrap = self.bootstrap if with_bootstrap else NO_BOOTSTRAP
        return StratifiedCorrelations(
            self.cell_array,
            scores,
            target,
            self.benchmark.min_concepts,
            bootstrap,
            self._confounds,
            with_tau=with_tau,
        )

    @override
    def correlate_dev_scores(
        self, scores: Mapping[str, Float64Array], target: Float64Array
    ) -> StratifiedCorrelations:
        return StratifiedCorrelations(self.dev_cell_array, scores, target, 1, NO_BOOTSTRAP, Confounds())
