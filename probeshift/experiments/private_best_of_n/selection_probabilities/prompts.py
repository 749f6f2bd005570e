"""Prompts with sorted candidates, scaled rewards and the quantities that the curves average."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from probeshift.experiments.private_best_of_n.selection_probabilities.interpolation import (
    Float64Array,
    InterpolationGrid,
)

# The rows of `RankedPrompt.values`. The first is all ones, so its mean is the total probability.
TOTAL_INDEX, ACCURACY_INDEX, PROXY_REWARD_INDEX, WIN_RATE_INDEX = range(4)


@dataclass(frozen=True)
class RankedPrompt:
    """The candidates of one prompt, in ascending order of score."""

    scores: Float64Array
    """Raw scores; -inf where missing."""
    rewards: Float64Array
    """Scaled and clipped."""
    values: Float64Array
    """(quantities, candidates): the quantities that a curve averages over the selected candidate."""
    seed: int

    @classmethod
    def from_scores(
        cls, scores: Float64Array, rewards: Float64Array, true_rewards: Float64Array, seed: int
    ) -> RankedPrompt:
        """Sort a prompt's candidates.

        Args:
            scores: Raw scores, of shape (candidates,); NaN where missing.
            rewards: Scaled proxy rewards, of the same shape.
            true_rewards: Scaled true rewards, of the same shape.
            seed: The seed of this prompt's threshold samples.
        """
        scores = np.where(np.isnan(scores), -np.inf, scores)
        order = np.argsort(scores, kind="stable")
        scores, rewards = scores[order], rewards[order]
        midranks = (scores.searchsorted(scores, "left") + scores.searchsorted(scores, "right")) / 2
        values = np.array([np.ones(len(scores)), true_rewards[order], rewards, midranks / len(scores)])
        return cls(scores, values[PROXY_REWARD_INDEX], values, seed)


@dataclass
class PromptSet:
    prompts: Sequence[RankedPrompt]
    reward_max: float
    _weights_by_grid: dict[InterpolationGrid, Float64Array] = field(default_factory=dict)

    def compute_base_policy_means(self) -> Float64Array:
        """Return the means under uniform selection, of shape (prompts, quantities)."""
        return np.array([prompt.values.mean(axis=1) for prompt in self.prompts])

    def project_onto_grid(self, scale: float) -> tuple[Float64Array, Float64Array]:
        """Return nodes (nodes,) and weights (prompts, quantities, nodes) that resolve noise of `scale`."""
        grid = InterpolationGrid.from_scale(scale, self.reward_max)
        if grid not in self._weights_by_grid:
            self._weights_by_grid[grid] = np.array(
                [grid.compute_mean_weights(prompt.rewards, prompt.values) for prompt in self.prompts]
            )
        return grid.nodes, self._weights_by_grid[grid]


class ExpectedOutcome(NamedTuple):
    """The expected result of one mechanism."""

    means: Float64Array
    """(prompts, values of n, quantities)."""
    steps: Float64Array
    """(prompts, values of n): E[t], the number of candidates scored after the first n."""

    @classmethod
    def from_means(cls, means: Float64Array) -> ExpectedOutcome:
        """Return the outcome of a mechanism that scores no candidate after the first n."""
        return cls(means, np.zeros(means.shape[:2]))


def compute_pool_means(weights: Float64Array, kernel: Float64Array) -> Float64Array:
    """Multiply `weights` (prompts, rows, nodes) by `kernel` (nodes, columns) in one matrix product."""
    means: Float64Array = (weights.reshape(-1, len(kernel)) @ kernel).reshape(*weights.shape[:2], -1)
    return means
