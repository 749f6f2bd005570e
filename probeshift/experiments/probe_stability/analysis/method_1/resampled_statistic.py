"""Method 1's intervals and tests, which rerank the cells in every bootstrap resample of the concepts."""

import math
from dataclasses import astuple, dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
from scipy.special import stdtr, stdtrit

from probeshift.stats.bootstrap import Float64Array, generate_resample_counts
from probeshift.stats.estimate import Estimate, round_for_storage, round_significant_digits
from probeshift.stats.jackknife import BoolArray


@lru_cache(maxsize=4)
def build_cluster_counts(cluster_count: int, resample_count: int, seed: int) -> Float64Array:
    """Return counts of shape (clusters, 1 + clusters + resamples): the sample, the jackknife, the bootstrap."""
    rows = [
        np.ones((1, cluster_count)),
        1 - np.eye(cluster_count),
        *generate_resample_counts(cluster_count, resample_count, seed),
    ]
    counts = np.ascontiguousarray(np.vstack(rows).T)
    counts.flags.writeable = False
    return counts


@dataclass(frozen=True)
class ResampledStatistic:
    """A statistic in [-1, 1], evaluated on each column of `build_cluster_counts`."""

    values: Float64Array
    cluster_mask: BoolArray
    """The clusters that contribute to the statistic. The jackknife leaves out only these."""
    max_magnitude: float = 0.999
    """Fisher's z of a perfect ranking is infinite, so values are first clipped to this."""
    min_standard_error: float = 1e-9
    """The lower bound of the jackknife's error, which is zero if every deletion gives the same value."""

    @property
    def estimate(self) -> float:
        return round_for_storage(self.values[0])

    @property
    def concept_count(self) -> int:
        return int(self.cluster_mask.sum())

    @property
    def leave_one_out_values(self) -> Float64Array:
        """Shape (clusters,), the unused ones included."""
        return self.values[1 : 1 + len(self.cluster_mask)]

    @cached_property
    def _jackknife(self) -> tuple[float, float]:
        """Fisher's z of the estimate, and its standard error (Tukey 1958)."""
        z = np.arctanh(
            self.values[: 1 + len(self.cluster_mask)].clip(-self.max_magnitude, self.max_magnitude)
        )
        standard_error = math.sqrt((self.concept_count - 1) * z[1:][self.cluster_mask].var())
        return float(z[0]), max(standard_error, self.min_standard_error)

    def compute_interval(self, confidence: float) -> Estimate:
        """Return the smallest interval that contains the percentile bootstrap and jackknife intervals."""
        tail_probability = (1 - confidence) / 2
        draws = np.sort(self.values[1 + len(self.cluster_mask) :])
        tail_index = max(0, int(tail_probability * (len(draws) + 1)) - 1)
        z, standard_error = self._jackknife
        half_width = stdtrit(self.concept_count - 1, 1 - tail_probability) * standard_error
        bounds = (
            self.values[0],
            draws[tail_index],
            draws[-1 - tail_index],
            math.tanh(z - half_width),
            math.tanh(z + half_width),
        )
        return Estimate.from_unrounded(self.values[0], min(bounds), max(bounds))

    def estimate_difference(self, other: Self, confidence: float) -> Estimate:
        """Return the paired difference from `other`. Half of it lies in [-1, 1], as Fisher's z needs."""
        half_difference = ResampledStatistic((self.values - other.values) / 2, self.cluster_mask)
        return Estimate.from_unrounded(
            *(2 * value for value in astuple(half_difference.compute_interval(confidence)))
        )

    def _compute_t_statistic(self, null_value: float) -> float:
        """Return the jackknife t statistic with Fisher's n - 3 for n - 1, which requires four clusters.

        The uncorrected jackknife is anti-conservative in the tail that Holm's correction uses: five predictors
        at the null boundary gave a false positive in 6% of simulated studies.
        """
        z, standard_error = self._jackknife
        return (
            (z - math.atanh(null_value))
            / standard_error
            * math.sqrt((self.concept_count - 3) / (self.concept_count - 1))
        )

    def compute_p_value_above(self, null_value: float) -> float:
        """Return the jackknife's one-sided p-value for the alternative that the statistic exceeds `null_value`."""
        return round_significant_digits(stdtr(self.concept_count - 1, -self._compute_t_statistic(null_value)))

    def compute_p_value_below(self, null_value: float) -> float:
        """Return the jackknife's one-sided p-value for the alternative that the statistic is below `null_value`."""
        return round_significant_digits(stdtr(self.concept_count - 1, self._compute_t_statistic(null_value)))
