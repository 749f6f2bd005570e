"""Samples of ITP's threshold lambda, the only part of the curves that has no closed form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from probeshift.experiments.private_best_of_n.selection_probabilities.interpolation import (
    Float64Array,
    Int64Array,
    InterpolationGrid,
)
from probeshift.experiments.private_best_of_n.selection_probabilities.prompts import RankedPrompt
from probeshift.privacy.mechanisms.privitp import compute_itp_threshold

# Above this n, lambda concentrates, so fewer draws give the same error.
_MAX_N_WITH_ALL_DRAWS = 16
# The time of one binomial draw relative to one candidate draw.
_BINOMIAL_DRAW_COST = 3


def _sample_by_candidates(
    rewards: Float64Array, n: int, beta: float, draw_count: int, rng: np.random.Generator
) -> Float64Array:
    """Sample thresholds, stratifying the quantile of the maximum reward, which dominates the variance."""
    quantiles = rng.random((draw_count, n))
    max_quantiles = ((np.arange(draw_count) + quantiles[:, 0]) / draw_count) ** (1 / n)
    quantiles[:, 0] = 1
    quantiles *= max_quantiles[:, None] * len(rewards)
    return compute_itp_threshold(rewards.take(quantiles.astype(np.int64), mode="clip"), beta)


def _sample_by_counts(
    rewards: Float64Array, n: int, beta: float, draw_count: int, rng: np.random.Generator
) -> Float64Array:
    """Sample thresholds from multinomial candidate counts, which is faster if n far exceeds the pool size."""
    counts = rng.multinomial(n, np.full(len(rewards), 1 / len(rewards)), draw_count)
    sums = (counts * rewards[::-1]).cumsum(axis=1)
    thresholds: Float64Array = ((sums - n * beta) / np.maximum(counts.cumsum(axis=1), 1)).max(axis=1)
    return thresholds


@dataclass(frozen=True)
class ThresholdSamples:
    n: Int64Array
    beta: float
    draw_counts: Int64Array
    """The number of samples per value of n."""
    samples: Float64Array
    """(prompts, samples): concatenated in the order of `n`."""

    @classmethod
    def draw_samples(
        cls, prompts: Sequence[RankedPrompt], n: Sequence[int], beta: float, draw_count: int
    ) -> Self:
        """Sample thresholds with one seed per prompt, so the bootstrap captures their independent errors.

        Args:
            prompts: The ranked prompts.
            n: The candidate counts.
            beta: The regularization strength.
            draw_count: The samples per prompt and n. It decreases as 1 / sqrt(n) above n = 16.
        """
        counts = [math.ceil(draw_count * math.sqrt(min(1, _MAX_N_WITH_ALL_DRAWS / size))) for size in n]
        samples = np.empty((len(prompts), sum(counts)))
        for row, prompt in zip(samples, prompts, strict=True):
            rng, rewards = np.random.default_rng(prompt.seed), prompt.rewards
            row[:] = np.concatenate(
                [
                    (
                        _sample_by_counts
                        if size > _BINOMIAL_DRAW_COST * len(rewards)
                        else _sample_by_candidates
                    )(rewards, size, beta, count, rng)
                    for size, count in zip(n, counts, strict=True)
                ]
            )
        return cls(np.array(n), beta, np.array(counts), samples)

    def project_onto_grid(self, grid: InterpolationGrid) -> ThresholdDistribution:
        """Return the samples as interpolation weights on `grid`, shifted by -beta."""
        group_indices = np.repeat(np.arange(len(self.n)), self.draw_counts)
        weights = np.array(
            [grid.compute_group_mean_weights(row + self.beta, group_indices) for row in self.samples]
        )
        return ThresholdDistribution(self.n, grid.nodes - self.beta, weights)


@dataclass(frozen=True)
class ThresholdDistribution:
    """Sampled thresholds as weights on nodes that span [-beta, reward_max - beta]."""

    n: Int64Array
    nodes: Float64Array
    weights: Float64Array
    """(prompts, values of n, nodes)."""
