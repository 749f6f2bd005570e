"""The tail probabilities, critical values and rounding of the intervals that decide verdicts."""

import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal
from typing import SupportsFloat

lazy from scipy.special import stdtr, stdtrit

PRINTED_DIGITS = 3
MIN_UNIT_COUNT = 4
"""The smallest number of resampling units for which `compute_critical_value` is finite."""

# Differences beyond this many decimals depend on the summation order.
_NOISE_DECIMALS = 12


@dataclass(frozen=True)
class Tails:
    """The one-sided error probability of each end of an interval."""

    lower: float
    upper: float


def compute_tail(member_count: int, alpha: float, confidence: float) -> float:
    """Return the error probability of one end of an interval.

    Args:
        member_count: The number of members of which any one could decide the verdict at that end.
        alpha: The error probability of the verdict.
        confidence: The minimum confidence level of each interval.
    """
    return min((1 - confidence) / 2, alpha / max(1, member_count))


def _compute_variance_inflation(unit_count: int) -> float:
    """Return Fisher's n - 3 correction, without which the jackknife is anti-conservative in small tails."""
    return math.sqrt((unit_count - 1) / (unit_count - 3))


def compute_critical_value(unit_count: int, tail: float) -> float:
    """Return the multiple of a jackknife standard error that is exceeded with probability `tail`.

    Args:
        unit_count: The number of resampling units.
        tail: A result of `compute_tail`.

    Returns:
        Infinity if `unit_count` is below `MIN_UNIT_COUNT`.
    """
    if unit_count < MIN_UNIT_COUNT:
        return math.inf
    return float(stdtrit(unit_count - 1, 1 - tail)) * _compute_variance_inflation(unit_count)


def compute_tail_probability(unit_count: int, t_statistic: float) -> float:
    """Return the one-sided p-value of `t_statistic`: the inverse of `compute_critical_value`."""
    if unit_count < MIN_UNIT_COUNT:
        return 1.0
    return float(stdtr(unit_count - 1, -t_statistic / _compute_variance_inflation(unit_count)))


def _round_printed_digits(value: SupportsFloat, rounding: str) -> float:
    if math.isinf(value):
        return float(value)
    denoised = Decimal(repr(round(float(value), _NOISE_DECIMALS)))
    return float(Context(prec=PRINTED_DIGITS, rounding=rounding).plus(denoised)) + 0.0


def round_estimate(value: SupportsFloat) -> float:
    """Round `value` to the nearest number with `PRINTED_DIGITS` significant digits."""
    return _round_printed_digits(value, ROUND_HALF_EVEN)


def round_interval(lower: SupportsFloat, upper: SupportsFloat) -> tuple[float, float]:
    """Round both ends outward to `PRINTED_DIGITS` significant digits, so that rounding never decides."""
    return _round_printed_digits(lower, ROUND_FLOOR), _round_printed_digits(upper, ROUND_CEILING)
