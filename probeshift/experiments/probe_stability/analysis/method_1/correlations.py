"""Method 1's raw rho and tau, within strata that pool the models."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from probeshift.experiments.probe_stability.analysis.cell_array import (
    LEVEL_AXES,
    MODEL_AXIS,
    CellArray,
    StratumIndex,
    mask_along_axis,
)
from probeshift.experiments.probe_stability.analysis.correlations import (
    RHO_VARIANCE,
    TAU_VARIANCE,
    LevelSelection,
    RankStatistic,
    compute_fisher_clip,
)
from probeshift.experiments.probe_stability.analysis.method_1.rank_correlator import RankCorrelator
from probeshift.experiments.probe_stability.analysis.method_1.resampled_statistic import (
    ResampledStatistic,
    build_cluster_counts,
)
from probeshift.stats.bootstrap import Float64Array
from probeshift.stats.jackknife import BoolArray, BootstrapSettings


@dataclass(frozen=True)
class _Stratum:
    """One score in one shift type under one estimator."""

    index: StratumIndex
    concept_mask: BoolArray
    cell_count: int
    varies: bool
    rho: Float64Array
    tau: Float64Array | None


class PooledCorrelations:
    """Scores against one target, in every resample of the concepts that have a usable cell."""

    def __init__(
        self,
        cell_array: CellArray,
        scores: Mapping[str, Float64Array],
        target: Float64Array,
        min_concepts: int,
        bootstrap: BootstrapSettings,
        *,
        with_tau: bool = False,
        model_index: int | None = None,
    ) -> None:
        """Take the arguments of `StratifiedCorrelations`. `model_index` selects cells and keeps the resamples."""
        target = cell_array.mask_unusable_strata(target, min_concepts)
        self._concept_indices = np.flatnonzero(np.isfinite(target).any(axis=LEVEL_AXES))
        self._total_concept_count = len(target)
        self.has_strata = bool(len(self._concept_indices))
        if model_index is not None:
            target = mask_along_axis(target, MODEL_AXIS, np.arange(target.shape[MODEL_AXIS]) == model_index)
        self._min_concepts, self._bootstrap, self._with_tau = min_concepts, bootstrap, with_tau
        self._strata: dict[str, list[_Stratum]] = {name: [] for name in scores}
        for index in cell_array.list_usable_strata(target, min_concepts):
            stratum_scores = {
                name: np.broadcast_to(score, target.shape)[index][self._concept_indices]
                for name, score in scores.items()
            }
            self._add_stratum(index, stratum_scores, target[index][self._concept_indices])

    def _add_stratum(
        self, index: StratumIndex, scores: Mapping[str, Float64Array], target: Float64Array
    ) -> None:
        counts = build_cluster_counts(len(target), self._bootstrap.resample_count, self._bootstrap.seed)
        # Scores that are finite on the same cells reuse the ranks of the target.
        correlators: dict[bytes, RankCorrelator] = {}
        for name, score in scores.items():
            finite = np.isfinite(score) & np.isfinite(target)
            concept_mask, key = np.count_nonzero(finite, axis=1) > 0, finite.tobytes()
            if key not in correlators:
                if concept_mask.sum() < self._min_concepts or np.ptp(target[finite]) == 0:
                    continue
                correlators[key] = RankCorrelator(target[finite], np.nonzero(finite)[0], counts)
            values = score[finite]
            rho, tau = correlators[key].correlate_scores(values, with_tau=self._with_tau)
            self._strata[name].append(
                _Stratum(index, concept_mask, len(values), bool(np.ptp(values) > 0), rho, tau)
            )

    def compute_mean(
        self, name: str, statistic: RankStatistic = "rho", levels: LevelSelection | None = None
    ) -> ResampledStatistic | None:
        """Return the mean as `StratifiedCorrelations` does. `rho` is raw, and there is no other form of it."""
        strata = [
            stratum
            for stratum in self._strata.get(name, [])
            if all(stratum.index[axis] in indices for axis, indices in (levels or {}).items())
        ]
        if statistic not in ("rho", "tau") or not any(stratum.varies for stratum in strata):
            return None
        variance = RHO_VARIANCE if statistic == "rho" else TAU_VARIANCE
        return ResampledStatistic(
            values=np.sum([getattr(stratum, statistic) for stratum in strata], axis=0) / len(strata),
            cluster_mask=np.any([stratum.concept_mask for stratum in strata], axis=0),
            max_magnitude=compute_fisher_clip(statistic, max(stratum.cell_count for stratum in strata)),
            min_standard_error=math.sqrt(variance / sum(stratum.cell_count for stratum in strata)),
        )

    def compute_leave_one_out_rho(self, name: str, levels: LevelSelection) -> Float64Array | None:
        """Return the mean rho without each concept, with shape (concepts,), or None if it is undefined."""
        if (rho := self.compute_mean(name, "rho", levels)) is None:
            return None
        values = np.full(self._total_concept_count, rho.values[0])
        values[self._concept_indices] = rho.leave_one_out_values
        return values
