"""Partial Spearman and Kendall's tau, computed across concepts within each stratum and then averaged."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, Self

import numpy as np

from probeshift.experiments.probe_stability.analysis.cell_array import CellArray
from probeshift.stats.bootstrap import Float64Array
from probeshift.stats.estimate import Estimate
from probeshift.stats.jackknife import BoolArray, BootstrapSettings, JackknifeStatistic
from probeshift.stats.rank_correlation import JackknifeRankCorrelator

# The variance of Fisher's z is about this constant over the sample size (Fieller, Hartley and Pearson 1957).
RHO_VARIANCE = 1.06
TAU_VARIANCE = 0.437

RankStatistic = Literal["rho", "raw_rho", "rho_given_accuracy", "tau"]
type LevelSelection = Mapping[int, Sequence[int]]
"""By axis, the indices of the selected levels. An absent axis is unrestricted."""


class CorrelationEstimate(Protocol):
    """A mean correlation of any method version."""

    @property
    def estimate(self) -> float: ...
    @property
    def concept_count(self) -> int: ...
    def compute_interval(self, confidence: float) -> Estimate: ...
    def estimate_difference(self, other: Self, confidence: float) -> Estimate: ...


class Correlations[Statistic: CorrelationEstimate](Protocol):
    """The stratified correlations of any method version."""

    @property
    def has_strata(self) -> bool: ...
    def compute_mean(
        self, name: str, statistic: RankStatistic = "rho", levels: LevelSelection | None = None
    ) -> Statistic | None: ...
    def compute_leave_one_out_rho(self, name: str, levels: LevelSelection) -> Float64Array | None: ...


@dataclass(frozen=True, kw_only=True)
class MeanCorrelation(JackknifeStatistic):
    concept_count: int
    family_count: int


@dataclass(frozen=True)
class Confounds:
    """Arrays that broadcast to the cell array. A missing value ranks lowest."""

    controls: Sequence[Float64Array] = ()
    """`rho` is partial given these. A control that is constant in a stratum drops out."""
    accuracy: Float64Array | None = None
    """`rho_given_accuracy` controls for this as well."""


def compute_fisher_clip(statistic: RankStatistic, cell_count: int) -> float:
    """Return the correlation that is half a swap below a perfect ranking of `cell_count` cells."""
    count = max(3, cell_count)
    return 1 - (2 / (count**2 - count) if statistic == "tau" else 6 / (count**3 - count))


class StratifiedCorrelations:
    """Scores against one target, on all concepts and without each resampling unit."""

    def __init__(
        self,
        cell_array: CellArray,
        scores: Mapping[str, Float64Array],
        target: Float64Array,
        min_families: int,
        bootstrap: BootstrapSettings,
        confounds: Confounds,
        *,
        with_tau: bool = False,
    ) -> None:
        """Compute the correlations of every stratum.

        Args:
            cell_array: Defines the strata, the families and the resampling units.
            scores: By name, arrays that broadcast to the shape of `target`.
            target: An array of shape `cell_array.shape`, with NaN for missing cells.
            min_families: A score is omitted from a stratum in which fewer families have it.
            bootstrap: The resamples of the intervals.
            confounds: The controls of the partial correlations.
            with_tau: Whether to compute tau as well as rho.
        """
        self._cell_array, self._min_families, self._bootstrap = cell_array, min_families, bootstrap
        self._score_indices = {name: index for index, name in enumerate(scores)}
        controls = [*confounds.controls, *([] if confounds.accuracy is None else [confounds.accuracy])]
        self._statistic_indices = {
            "raw_rho": 0,
            "rho": len(confounds.controls),
            "rho_given_accuracy": len(controls),
        }
        self._statistic_indices |= {"tau": len(controls) + 1} if with_tau else {}
        strata = np.argwhere(cell_array.compute_usable_mask(target, min_families))
        self._stratum_levels = strata.T
        self.has_strata = bool(len(strata))
        shape = len(scores), len(strata)
        self._values = np.zeros((len(controls) + 1 + with_tau, *shape, 1 + cell_array.unit_count))
        self._concept_masks = np.zeros((*shape, len(target)), dtype=bool)
        arrays = [*scores.values(), *(np.nan_to_num(control, nan=-np.inf) for control in controls)]
        broadcast_arrays = [np.broadcast_to(array, target.shape) for array in arrays]
        for stratum_number, levels in enumerate(strata[:, 1:].tolist()):
            index: tuple[slice | int, ...] = (slice(None), *levels)
            rows = np.array([array[index] for array in broadcast_arrays])
            self._add_stratum(
                stratum_number, rows[: len(scores)], rows[len(scores) :], target[index], with_tau
            )

    def _add_stratum(
        self,
        stratum_number: int,
        scores: Float64Array,
        controls: Float64Array,
        target: Float64Array,
        with_tau: bool,
    ) -> None:
        cell_array, finite_masks = self._cell_array, np.isfinite(scores) & np.isfinite(target)
        # Scores that are finite on the same concepts are correlated together.
        indices_by_mask: dict[bytes, list[int]] = defaultdict(list)
        for score_index, finite in enumerate(finite_masks):
            indices_by_mask[finite.tobytes()].append(score_index)
        for score_indices in indices_by_mask.values():
            finite = finite_masks[score_indices[0]]
            if self._count_families(finite) < self._min_families or np.ptp(target[finite]) == 0:
                continue
            correlator = JackknifeRankCorrelator(
                target[finite], controls[:, finite], cell_array.units[finite], cell_array.unit_count
            )
            values = correlator.correlate_scores(scores[score_indices][:, finite], with_tau=with_tau)
            self._values[:, score_indices, stratum_number] = values
            self._concept_masks[score_indices, stratum_number] = finite

    def _count_families(self, concept_mask: BoolArray) -> int:
        return int(np.count_nonzero(np.bincount(self._cell_array.families[concept_mask])))

    def compute_mean(
        self, name: str, statistic: RankStatistic = "rho", levels: LevelSelection | None = None
    ) -> MeanCorrelation | None:
        """Return the mean correlation of the score `name` over all strata, or over those in `levels`.

        A score that is constant in a stratum, or that the controls determine, contributes 0 there.

        Returns:
            None if the score is absent from the selected strata, or is 0 in every stratum, selected or not.
        """
        if (score_index := self._score_indices.get(name)) is None:
            return None
        cell_counts = self._concept_masks[score_index].sum(axis=1)
        is_selected = cell_counts > 0
        for axis, indices in (levels or {}).items():
            is_selected &= (self._stratum_levels[axis, :, None] == indices).any(axis=1)
        values = self._values[self._statistic_indices[statistic], score_index]
        if not (is_selected.any() and values.any()):
            return None
        means = values[is_selected].mean(axis=0)
        concept_mask = self._concept_masks[score_index, is_selected].any(axis=0)
        max_cell_count = int(cell_counts[is_selected].max())
        fisher_clip = compute_fisher_clip(statistic, max_cell_count)
        # The minimum error assumes independent strata. A perfect ranking hides all variation from the
        # jackknife, so it then assumes identical strata.
        effective_count = max_cell_count if abs(means[0]) > fisher_clip else cell_counts[is_selected].sum()
        return MeanCorrelation(
            values=means,
            unit_mask=np.bincount(self._cell_array.units[concept_mask], minlength=len(means) - 1) > 0,
            bootstrap=self._bootstrap,
            max_magnitude=1,
            fisher_clip=fisher_clip,
            min_standard_error=math.sqrt(
                (TAU_VARIANCE if statistic == "tau" else RHO_VARIANCE) / effective_count
            ),
            concept_count=int(concept_mask.sum()),
            family_count=self._count_families(concept_mask),
        )

    def compute_leave_one_out_rho(self, name: str, levels: LevelSelection) -> Float64Array | None:
        """Return the mean rho without each unit, with shape (units,), or None if it is undefined."""
        rho = self.compute_mean(name, "rho", levels)
        return rho.values[1:] if rho else None
