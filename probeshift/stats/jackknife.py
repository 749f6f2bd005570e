"""Intervals and p-values from a statistic's leave-one-unit-out values."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from probeshift.stats.bootstrap import Float64Array, compute_spanning_interval, generate_resample_counts
from probeshift.stats.estimate import Estimate, round_for_storage, round_significant_digits
from probeshift.stats.intervals import MIN_UNIT_COUNT, Tails, compute_tail_probability

BoolArray = NDArray[np.bool_]


@dataclass(frozen=True)
class BootstrapSettings:
    resample_count: int
    """Zero leaves only the jackknife."""
    seed: int


@lru_cache(maxsize=8)
def _build_centered_counts(unit_count: int, bootstrap: BootstrapSettings) -> Float64Array:
    """Return each unit's draw count minus 1, with shape (resamples, units)."""
    return np.vstack(list(generate_resample_counts(unit_count, bootstrap.resample_count, bootstrap.seed))) - 1


def compute_standard_error(leave_one_out_values: Float64Array) -> Float64Array:
    """Return the jackknife standard error (Tukey 1958) over the last axis, which indexes the units."""
    unit_count = leave_one_out_values.shape[-1]
    standard_error: Float64Array = np.sqrt((unit_count - 1) * leave_one_out_values.var(axis=-1))
    return standard_error


@dataclass(frozen=True, kw_only=True)
class JackknifeStatistic:
    """A statistic on the whole sample and without each resampling unit."""

    values: Float64Array
    """Shape (1 + units,), starting with the whole sample."""
    unit_mask: BoolArray
    """The units that contribute to the statistic. The jackknife leaves out only these."""
    bootstrap: BootstrapSettings
    max_magnitude: float
    """The statistic's range is symmetric, and no interval extends beyond this."""
    fisher_clip: float | None = None
    """If set, intervals use Fisher's z of the values clipped to this magnitude, since z is infinite at 1."""
    min_standard_error: float = 0.0
    """The lower bound of the jackknife's error, which is zero if every deletion gives the same value."""

    @property
    def estimate(self) -> float:
        return round_for_storage(self.values[0])

    @property
    def unit_count(self) -> int:
        return int(self.unit_mask.sum())

    @cached_property
    def _transformed_values(self) -> Float64Array:
        values = self.values[np.r_[True, self.unit_mask]]
        if self.fisher_clip is None:
            return values
        return np.arctanh(values.clip(-self.fisher_clip, self.fisher_clip))

    @cached_property
    def _standard_error(self) -> float:
        return max(float(compute_standard_error(self._transformed_values[1:])), self.min_standard_error)

    def _draw_bootstrap_values(self) -> Float64Array | None:
        """Resample the jackknife pseudo-values: the bootstrap to first order, with no reranking per draw."""
        unit_count = self.unit_count
        if not self.bootstrap.resample_count or unit_count < MIN_UNIT_COUNT:
            return None
        leave_one_out_values = self._transformed_values[1:]
        influences = (leave_one_out_values.mean() - leave_one_out_values) * (unit_count - 1) / unit_count
        deviations = _build_centered_counts(unit_count, self.bootstrap) @ influences
        draws: Float64Array = self._transformed_values[0] + deviations
        return draws

    def compute_bounds(self, tails: Tails) -> tuple[float, float]:
        """Return the unrounded interval that spans the jackknife and percentile bootstrap intervals."""
        lower, upper = compute_spanning_interval(
            float(self._transformed_values[0]),
            self._standard_error,
            self.unit_count,
            tails,
            self._draw_bootstrap_values(),
        )
        if self.fisher_clip is not None:
            lower, upper = math.tanh(lower), math.tanh(upper)
        estimate = float(self.values[0])
        return max(min(lower, estimate), -self.max_magnitude), min(max(upper, estimate), self.max_magnitude)

    def compute_interval(self, confidence: float) -> Estimate:
        """Return the estimate with an equal-tailed interval that is not corrected for multiplicity."""
        tail = (1 - confidence) / 2
        return Estimate.from_unrounded(self.values[0], *self.compute_bounds(Tails(tail, tail)))

    def compute_p_value(self, null_value: float, alternative: Literal["above", "below"]) -> float:
        """Return the jackknife's one-sided p-value for the statistic being beyond `null_value`."""
        transformed_null = null_value if self.fisher_clip is None else math.atanh(null_value)
        difference = float(self._transformed_values[0]) - transformed_null
        if alternative == "below":
            difference = -difference
        if self._standard_error == 0:
            return float(difference <= 0)
        return round_significant_digits(
            compute_tail_probability(self.unit_count, difference / self._standard_error)
        )

    def subtract(self, other: Self) -> JackknifeStatistic:
        """Return the paired difference from `other`, on the natural scale."""
        return JackknifeStatistic(
            values=self.values - other.values,
            unit_mask=self.unit_mask | other.unit_mask,
            bootstrap=self.bootstrap,
            max_magnitude=self.max_magnitude + other.max_magnitude,
        )

    def estimate_difference(self, other: Self, confidence: float) -> Estimate:
        """Return the paired difference from `other`, with its interval."""
        return self.subtract(other).compute_interval(confidence)
