"""Method 1's strata, which pool the models and the length shifts, and its raw correlations."""

import sys
from collections.abc import Mapping
from functools import cached_property
from typing import override

from probeshift.data.shifts import get_shift_type
from probeshift.experiments.probe_stability.analysis.cell_array import MODEL_AXIS, CellArray
from probeshift.experiments.probe_stability.analysis.context import (
    NO_BOOTSTRAP,
    BaseAnalysisContext,
    RhoByLevel,
)
from probeshift.experiments.probe_stability.analysis.method_1.correlations import PooledCorrelations
from probeshift.experiments.probe_stability.analysis.method_1.resampled_statistic import ResampledStatistic
from probeshift.stats.bootstrap import Float64Array


class Method1CellArray(CellArray):
    """A method 1 plan has no families, one layer and one pooling, so each concept is a resampling unit."""

    pooled_axes = (MODEL_AXIS,)
    max_unit_count = sys.maxsize
    get_shift_level = staticmethod(get_shift_type)


class Method1Context(BaseAnalysisContext[ResampledStatistic]):
    cell_array_class = Method1CellArray
    targets = ("rotation", "accuracy_drop", "rotation_raw")
    has_out_of_fold_rho = True
    demotes_pac = False

    @override
    def correlate_scores(
        self,
        scores: Mapping[str, Float64Array],
        target: Float64Array,
        *,
        with_tau: bool = False,
        with_bootstrap: bool = True,
    ) -> PooledCorrelations:
        bootstrap = self.bootstrap if with_bootstrap else NO_BOOTSTRAP
        return PooledCorrelations(
            self.cell_array, scores, target, self.benchmark.min_concepts, bootstrap, with_tau=with_tau
        )

    @override
    def correlate_dev_scores(
        self, scores: Mapping[str, Float64Array], target: Float64Array
    ) -> PooledCorrelations:
        return PooledCorrelations(self.dev_cell_array, scores, target, 1, NO_BOOTSTRAP)

    @override
    def compute_rho_by_level(self, axis: int) -> RhoByLevel[ResampledStatistic]:
        return self._rho_by_model if axis == MODEL_AXIS else super().compute_rho_by_level(axis)

    @cached_property
    def _rho_by_model(self) -> RhoByLevel[ResampledStatistic]:
        stability, scores = self.compute_stability(self.benchmark.target), self.predictor_scores
        rho_by_model = {}
        for index, model in enumerate(self.cell_array.models):
            correlations = PooledCorrelations(
                self.cell_array,
                scores,
                stability,
                self.benchmark.min_concepts,
                self.bootstrap,
                model_index=index,
            )
            rho_by_model[model.id] = {
                name: rho for name in scores if (rho := correlations.compute_mean(name))
            }
        return rho_by_model
