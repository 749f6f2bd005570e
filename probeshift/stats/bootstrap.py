"""Seeded bootstrap resamples, written as counts so that a statistic of all of them is a matrix product."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtr, stdtrit

from probeshift.stats.estimate import Estimate, round_significant_digits
from probeshift.stats.intervals import MIN_UNIT_COUNT, Tails, compute_critical_value

Float64Array = NDArray[np.float64]

_MAX_BLOCK_ELEMENTS = 1_000_000
# A resampled mean that is zero but for rounding must count as zero on every machine.
_ZERO_TOLERANCE = 1e-11


@dataclass(frozen=True)
class MeanTestResult:
    mean: Estimate
    p_positive: float
    """One-sided: small when the mean is above zero."""
    p_negative: float
    """One-sided: small when the mean is below zero."""


def generate_resample_counts(unit_count: int, resample_count: int, seed: int) -> Iterator[Float64Array]:
    """Yield the draw count of each unit in each resample, in blocks of shape (block size, units)."""
    random_state = np.random.RandomState(seed)
    max_block_size = max(1, _MAX_BLOCK_ELEMENTS // unit_count)
    for start in range(0, resample_count, max_block_size):
        block_size = min(max_block_size, resample_count - start)
        indices = (
            random_state.randint(unit_count, size=(block_size, unit_count), dtype=np.int64)
            + unit_count * np.arange(block_size)[:, None]
        )
        yield (
            np.bincount(indices.ravel(), minlength=block_size * unit_count)
            .reshape(block_size, unit_count)
            .astype(np.float64)
        )


def resample_means(matrix: Float64Array, resample_count: int, seed: int) -> Float64Array:
    """Return the bootstrap means of `matrix` (contrasts, units), with shape (contrasts, resamples)."""
    unit_count = matrix.shape[1]
    blocks = [matrix @ counts.T for counts in generate_resample_counts(unit_count, resample_count, seed)]
    means: Float64Array = np.hstack(blocks) / unit_count
    return means


def compute_spanning_interval(
    estimate: float, standard_error: float, unit_count: int, tails: Tails, draws: Float64Array | None = None
) -> tuple[float, float]:
    """Return the unrounded interval that spans the jackknife interval and the percentile bootstrap interval.

    Args:
        estimate: The statistic on the whole sample.
        standard_error: Its leave-one-unit-out jackknife standard error. For a mean, that is the usual one.
        unit_count: The number of resampling units. With fewer than `MIN_UNIT_COUNT`, both ends are infinite.
        tails: The error probability of each end.
        draws: The statistic in each bootstrap resample, with shape (resamples,), if the bootstrap applies.
    """
    if unit_count < MIN_UNIT_COUNT:
        return -np.inf, np.inf
    lower = estimate - compute_critical_value(unit_count, tails.lower) * standard_error
    upper = estimate + compute_critical_value(unit_count, tails.upper) * standard_error
    if draws is None or not len(draws):
        return lower, upper
    draw_lower, draw_upper = np.interp(
        [tails.lower, 1 - tails.upper], np.linspace(0, 1, len(draws)), np.sort(draws)
    )
    return min(lower, float(draw_lower)), max(upper, float(draw_upper))


def bootstrap_means(
    values: ArrayLike, *, resample_count: int, confidence: float, seed: int
) -> list[MeanTestResult]:
    """Test the mean of each row of `values` against zero, with the same resamples for every row.

    The percentile bootstrap (Efron 1979) is too narrow on few units, so the interval also spans Student's
    interval, and each p-value is the larger of the two.

    Args:
        values: Shape (contrasts, units) or (units,). For a paired test, pass the differences.
        resample_count: The number of bootstrap resamples.
        confidence: The confidence level.
        seed: The seed of the resamples.

    Returns:
        One result per row. With one unit, both p-values are 1.
    """
    matrix = np.atleast_2d(np.asarray(values, dtype=np.float64))
    unit_count = matrix.shape[1]
    means = matrix.mean(axis=1)
    if unit_count == 1:
        return [MeanTestResult(Estimate.from_unrounded(mean, mean, mean), 1.0, 1.0) for mean in means]
    resampled = resample_means(matrix, resample_count, seed)
    tolerance = _ZERO_TOLERANCE * np.abs(matrix).max(axis=1, keepdims=True)
    tail_probability = (1 - confidence) / 2
    lower, upper = np.quantile(resampled, [tail_probability, 1 - tail_probability], axis=1)

    standard_error = matrix.std(axis=1, ddof=1) / np.sqrt(unit_count)
    half_width = stdtrit(unit_count - 1, 1 - tail_probability) * standard_error
    t = means / np.maximum(standard_error, np.maximum(tolerance[:, 0], np.finfo(np.float64).tiny))
    p_positive = np.maximum(
        (1 + (resampled <= tolerance).sum(axis=1)) / (1 + resample_count), stdtr(unit_count - 1, -t)
    )
    p_negative = np.maximum(
        (1 + (resampled >= -tolerance).sum(axis=1)) / (1 + resample_count), stdtr(unit_count - 1, t)
    )
    lower, upper = np.minimum(lower, means - half_width), np.maximum(upper, means + half_width)
    return [
        MeanTestResult(
            Estimate.from_unrounded(mean, low, high),
            round_significant_digits(positive),
            round_significant_digits(negative),
        )
        for mean, low, high, positive, negative in zip(
            means, lower, upper, p_positive, p_negative, strict=True
        )
    ]
