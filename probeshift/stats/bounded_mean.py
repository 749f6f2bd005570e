"""The interval and test of a bounded mean, without a normal approximation (Gaffke 2005).

Student's interval has no width on a constant sample, and is too narrow on a discrete or skewed one. Here each end
is a quantile of the sample's mean under uniform Dirichlet weights, after adding the bound on its side as one
more observation. For values at the two bounds it is Clopper and Pearson's interval.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from probeshift.stats.bootstrap import Float64Array
from probeshift.stats.estimate import round_significant_digits
from probeshift.stats.intervals import Tails
from probeshift.stats.jackknife import BootstrapSettings


@dataclass(frozen=True)
class BoundedMeanResult:
    interval: tuple[float, float]
    """Unrounded."""
    p_positive: float
    """One-sided: small when the mean is above zero."""


@lru_cache(maxsize=2)
def _draw_dirichlet_weights(value_count: int, bootstrap: BootstrapSettings) -> Float64Array:
    """Return weights of shape (resamples, `value_count`) whose rows sum to 1."""
    random_state = np.random.RandomState(bootstrap.seed)
    weights: Float64Array = random_state.standard_exponential((bootstrap.resample_count, value_count))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights


def _select_lower_end(draws: Float64Array, tail: float, lower_bound: float) -> float:
    """Return the order statistic that a further draw is below with a probability of at most `tail`."""
    index = math.floor(tail * (len(draws) + 1)) - 1
    return float(np.partition(draws, index)[index]) if index >= 0 else lower_bound


def estimate_bounded_mean(
    values: Float64Array, max_magnitude: float, tails: Tails, bootstrap: BootstrapSettings
) -> BoundedMeanResult:
    """Return the interval of the mean of independent values, and its test against zero.

    Args:
        values: Shape (n,).
        max_magnitude: No possible value is farther from zero.
        tails: The error probability of each end.
        bootstrap: The number of weight vectors, and their seed.
    """
    weights = _draw_dirichlet_weights(len(values) + 1, bootstrap)
    lower_draws = weights @ np.append(values, -max_magnitude)
    negated_upper_draws = weights @ np.append(-values, -max_magnitude)
    lower = _select_lower_end(lower_draws, tails.lower, -max_magnitude)
    upper = -_select_lower_end(negated_upper_draws, tails.upper, -max_magnitude)
    p_positive = (1 + np.count_nonzero(lower_draws <= 0)) / (1 + len(weights))
    return BoundedMeanResult((lower, upper), round_significant_digits(p_positive))
