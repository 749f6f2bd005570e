"""Intervals for means over prompts, which stay valid when a few prompts dominate the mean.

Per-prompt differences are skewed, and a sample that misses their long tail has both a biased mean and a small
variance. Each end is therefore computed after adding one pseudo-observation on its own side.
"""

import math
from dataclasses import dataclass

import numpy as np

from probeshift.stats.bootstrap import Float64Array
from probeshift.stats.estimate import round_significant_digits
from probeshift.stats.intervals import Tails, compute_critical_value, compute_tail_probability

# Stored accuracies have five decimals, so a smaller deviation is rounding error.
_MIN_DEVIATION = 2e-5


@dataclass(frozen=True)
class PromptEstimate:
    """An unrounded estimate with its interval."""

    estimate: float
    interval: tuple[float, float]
    p: float
    """One-sided: small when the quantity exceeds the threshold."""


def _get_max_deviation(values: Float64Array) -> float:
    """Return the largest distance from the mean, or 1 if `values` is constant and so has no scale."""
    deviation = float(np.abs(values - values.mean()).max())
    return deviation if deviation > _MIN_DEVIATION else 1.0


def _compute_mean_and_error(values: Float64Array, pseudo_observation: float) -> tuple[float, float]:
    extended = np.append(values, pseudo_observation)
    return float(extended.mean()), float(extended.std(ddof=1)) / math.sqrt(len(extended))


def _compute_p_value(values: Float64Array, pseudo_observation: float, threshold: float) -> float:
    mean, error = _compute_mean_and_error(values, pseudo_observation)
    return round_significant_digits(compute_tail_probability(len(values), (mean - threshold) / error))


def estimate_mean(
    values: Float64Array, threshold: float, tails: Tails, min_deviation: float = 0.0
) -> PromptEstimate:
    """Estimate the mean of `values`.

    Args:
        values: Shape (prompts,), with at least four prompts.
        threshold: The null value of the p-value.
        tails: The error probability of each end.
        min_deviation: The pseudo-observations are at least this far from the mean, and at least as far as any
            of `values`.
    """
    mean, deviation = float(values.mean()), max(_get_max_deviation(values), min_deviation)
    lower_mean, lower_error = _compute_mean_and_error(values, mean - deviation)
    upper_mean, upper_error = _compute_mean_and_error(values, mean + deviation)
    interval = (
        lower_mean - compute_critical_value(len(values), tails.lower) * lower_error,
        upper_mean + compute_critical_value(len(values), tails.upper) * upper_error,
    )
    return PromptEstimate(mean, interval, _compute_p_value(values, mean - deviation, threshold))


def _solve_fieller(pairs: Float64Array, critical_value: float) -> tuple[float, float]:
    """Return the ratios r at which the mean of pairs[0] - r pairs[1] is within `critical_value` errors of 0."""
    means = pairs.mean(axis=1)
    form = np.outer(means, means) - critical_value**2 * np.cov(pairs) / pairs.shape[1]
    if means[1] <= 0 or form[1, 1] <= 0:
        return -math.inf, math.inf
    root = math.sqrt(max(form[0, 1] ** 2 - form[0, 0] * form[1, 1], 0))
    return (form[0, 1] - root) / form[1, 1], (form[0, 1] + root) / form[1, 1]


def estimate_ratio(
    numerators: Float64Array, denominators: Float64Array, threshold: float, tails: Tails
) -> PromptEstimate | None:
    """Estimate the ratio of two means, with Fieller's (1954) interval.

    Args:
        numerators: Shape (prompts,), with at least four prompts.
        denominators: Shape (prompts,), paired with `numerators`.
        threshold: The null value of the p-value.
        tails: The error probability of each end.

    Returns:
        None if the mean of `denominators` is not significantly positive, so that both ends are infinite.
    """
    pairs = np.array([numerators, denominators])
    numerator, denominator = pairs.mean(axis=1).tolist()
    contrasts = numerators - threshold * denominators
    deviation = _get_max_deviation(contrasts)

    def solve_with_offset(offset: float, tail: float) -> tuple[float, float]:
        extended = np.column_stack([pairs, [numerator + offset, denominator]])
        return _solve_fieller(extended, compute_critical_value(len(numerators), tail))

    lower, upper = solve_with_offset(-deviation, tails.lower)[0], solve_with_offset(deviation, tails.upper)[1]
    if math.isinf(lower) and math.isinf(upper):
        return None
    p_value = _compute_p_value(contrasts, float(contrasts.mean()) - deviation, 0)
    return PromptEstimate(numerator / denominator, (lower, upper), p_value)
