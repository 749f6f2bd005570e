"""Exact expected outcomes of the argmax over n candidates drawn with replacement, with and without noise."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from probeshift.experiments.private_best_of_n.selection_probabilities.interpolation import Float64Array
from probeshift.experiments.private_best_of_n.selection_probabilities.prompts import (
    TOTAL_INDEX,
    PromptSet,
    RankedPrompt,
    compute_pool_means,
)

NODES_PER_CHUNK = 256
# The standard deviation of a Gumbel variable of scale 1.
GUMBEL_STANDARD_DEVIATION = math.pi / math.sqrt(6)


@dataclass(frozen=True)
class NoiseDistribution:
    """A unit-scale noise distribution, with an integration range and step that are accurate for n <= 65,536."""

    density: Callable[[Float64Array], Float64Array]
    survival: Callable[[Float64Array], Float64Array]
    lower_bound: float
    upper_bound: float
    step_size: float


def _compute_gumbel_rate(z: Float64Array) -> Float64Array:
    return np.exp(-np.maximum(z, -6.0))


GUMBEL = NoiseDistribution(
    density=lambda z: _compute_gumbel_rate(z) * np.exp(-_compute_gumbel_rate(z)),
    survival=lambda z: -np.expm1(-_compute_gumbel_rate(z)),
    lower_bound=-3.5,
    upper_bound=29.0,
    step_size=0.5,
)
GAUSSIAN = NoiseDistribution(
    density=lambda z: np.exp(-z * z / 2) / math.sqrt(2 * math.pi),
    survival=lambda z: ndtr(-z),
    lower_bound=-6.0,
    upper_bound=7.5,
    step_size=0.15,
)


def _compute_prompt_best_of_n(prompt: RankedPrompt, n: Float64Array) -> Float64Array:
    """Apply P(i) = (F(r_i)^n - F(r_i-)^n) / ties to the raw scores, since noiseless BoN needs no clipping."""
    scores = prompt.scores
    edges = np.flatnonzero(np.concatenate([[True], scores[1:] != scores[:-1], [True]]))
    tie_means = np.add.reduceat(prompt.values, edges[:-1], axis=1) / (edges[1:] - edges[:-1])
    max_cdf = np.zeros((len(n), len(edges)))
    # The lower limit of -200 avoids subnormal numbers, which are slow.
    max_cdf[:, 1:] = np.exp(np.maximum(n[:, None] * np.log(edges[1:] / len(scores)), -200.0))
    means: Float64Array = (max_cdf[:, 1:] - max_cdf[:, :-1]) @ tie_means.T
    return means


def compute_best_of_n_means(prompts: Iterable[RankedPrompt], n: Sequence[int]) -> Float64Array:
    """Return the means of noiseless Best-of-N, of shape (prompts, values of n, quantities)."""
    counts = np.array(n, dtype=np.float64)
    return np.array([_compute_prompt_best_of_n(prompt, counts) for prompt in prompts])


def compute_noisy_best_of_n_means(
    prompts: PromptSet, n: Sequence[int], sigma: float, noise: NoiseDistribution = GUMBEL
) -> Float64Array:
    """Compute the means of the argmax of reward + sigma * noise, which is PrivBoN when the noise is Gumbel.

    Conditioning on the winning noisy reward z gives
    P(i) = (n/N) integral of f(z - r_i) (mean_j F(z - r_j))^(n-1) dz, in units of sigma.
    The integrand is analytic, so the trapezoid rule converges geometrically.

    Args:
        prompts: The ranked prompts.
        n: The candidate counts.
        sigma: The noise scale.
        noise: The noise distribution at scale 1.

    Returns:
        The means, of shape (prompts, values of n, quantities).
    """
    rewards, weights = prompts.project_onto_grid(sigma)
    levels = np.arange(noise.lower_bound, prompts.reward_max / sigma + noise.upper_bound, noise.step_size)
    competitor_counts = np.array(n)[:, None] - 1.0
    sums = np.zeros((len(weights), len(n), weights.shape[1]))
    for start in range(0, len(levels), NODES_PER_CHUNK):
        gaps = levels[start : start + NODES_PER_CHUNK] - rewards[:, None] / sigma
        exceedance_probability = np.clip(weights[:, TOTAL_INDEX] @ noise.survival(gaps), 0, 1 - 1e-15)
        win_probability = np.exp(
            np.maximum(competitor_counts * np.log1p(-exceedance_probability)[:, None], -200.0)
        )
        sums += win_probability @ compute_pool_means(weights, noise.density(gaps)).transpose(0, 2, 1)
    return sums / sums[:, :, TOTAL_INDEX, None]
