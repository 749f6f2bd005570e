"""The confidence interval of a binomial proportion."""

import math

lazy from scipy.special import betaincinv, ndtri

from probeshift.stats.estimate import Estimate
from probeshift.stats.intervals import Tails


def estimate_proportion(success_count: int, trial_count: int, confidence: float) -> Estimate:
    """Return `success_count / trial_count` with Wilson's score interval (Wilson 1927)."""
    rate, z = success_count / trial_count, float(ndtri((1 + confidence) / 2))
    center = (success_count + z**2 / 2) / (trial_count + z**2)
    half_width = z * math.sqrt(success_count * (1 - rate) + z**2 / 4) / (trial_count + z**2)
    return Estimate.from_unrounded(rate, center - half_width, center + half_width)


def compute_exact_interval(success_count: int, trial_count: int, tails: Tails) -> tuple[float, float]:
    """Return the unrounded exact interval of a binomial proportion (Clopper and Pearson 1934)."""
    failure_count = trial_count - success_count
    lower = betaincinv(success_count, failure_count + 1, tails.lower) if success_count else 0
    upper = betaincinv(success_count + 1, failure_count, 1 - tails.upper) if failure_count else 1
    return float(lower), float(upper)
