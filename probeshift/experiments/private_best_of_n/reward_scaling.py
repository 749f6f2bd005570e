"""Scaling of raw scores to rewards in [0, reward_max], with bounds from the dev prompts only."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from probeshift.data.pool import HeadGuarantees, PoolPrompt
from probeshift.errors import InputError
from probeshift.experiments.private_best_of_n.selection_probabilities.interpolation import Float64Array
from probeshift.experiments.private_best_of_n.selection_probabilities.prompts import RankedPrompt
from probeshift.privacy.config import PrivacySettings
from probeshift.privacy.mechanism import clip_rewards


class PoolNotMeasurableError(InputError):
    """A pool and reward model cannot be simulated. The run stores the reason and continues."""


def get_head_guarantees(
    prompt: PoolPrompt, reward_model: str, privacy: PrivacySettings
) -> HeadGuarantees | None:
    """Return the head's guarantees if its proof covers the privacy unit and neighbor relation of `privacy`.

    A linear head's proof covers replacement. A sharded head's covers addition or removal, and a replacement
    is one of each. A per-person proof does not cover pairs: a replaced pair can affect two annotators.
    """
    head = prompt.heads.get(reward_model)
    if head is None or head.unit != privacy.unit:
        return None
    if head.weight_sensitivity is not None:
        return head if privacy.relation == "replace" else None
    return head._replace(raw_sensitivity=2 * head.raw_sensitivity) if privacy.relation == "replace" else head


@dataclass(frozen=True)
class RewardScaler:
    reward_model: str
    reward_max: float
    bounds: tuple[float, float]
    gold_bounds: tuple[float, float]
    """The true rewards that map to accuracy 0 and 1."""

    @classmethod
    def from_dev_prompts(
        cls, dev: Sequence[PoolPrompt], reward_model: str, quantile: float, reward_max: float
    ) -> Self:
        """Derive the score bounds.

        Args:
            dev: The dev prompts.
            reward_model: The name of the scores to use.
            quantile: The bounds are the score quantiles `quantile` and 1 - `quantile`.
            reward_max: The reward at the upper bound.

        Raises:
            PoolNotMeasurableError: The dev scores are all missing, or the bounds are equal or infinite.
        """
        scores = np.concatenate([np.empty(0), *(prompt.scores[reward_model] for prompt in dev)])
        scores = scores[~np.isnan(scores)]
        if not scores.size:
            raise PoolNotMeasurableError(
                f"No dev prompt has a score from {reward_model}, so nothing sets the score bounds.",
                "Score the pool again, or raise alignment.dev_fraction.",
            )
        low, high = (
            float(np.quantile(scores, level, method="nearest")) for level in (quantile, 1 - quantile)
        )
        if not 0 < high - low < np.inf:
            raise PoolNotMeasurableError(
                f"The dev scores from {reward_model} run from {low:g} to {high:g}, which gives no scale.",
                "Check the scores, lower alignment.bounds_quantile or raise alignment.dev_fraction.",
            )
        gold = np.concatenate([prompt.true_reward for prompt in dev])
        gold_min, gold_max = float(gold.min()), float(gold.max())
        is_unit_scale = gold_min == gold_max or (gold_min >= 0 and gold_max <= 1)
        return cls(
            reward_model, reward_max, (low, high), (0.0, 1.0) if is_unit_scale else (gold_min, gold_max)
        )

    @property
    def scale_factor(self) -> float:
        """The reward per unit of raw score."""
        return self.reward_max / (self.bounds[1] - self.bounds[0])

    def scale_sensitivity(self, raw_sensitivity: float) -> float:
        """Return the maximum change in a reward when every score changes by at most `raw_sensitivity`.

        The bounds are scores too and can move opposite to the scaled score, which gives the factor of 2.
        """
        return min(2 * raw_sensitivity * self.scale_factor, self.reward_max)

    def compute_rewards(self, prompt: PoolPrompt) -> Float64Array:
        """Return the scaled, clipped rewards of `prompt`, of shape (candidates,)."""
        scores = np.clip(prompt.scores[self.reward_model], *self.bounds)
        return clip_rewards((scores - self.bounds[0]) * self.scale_factor, self.reward_max)

    def build_ranked_prompt(self, prompt: PoolPrompt, seed: int) -> RankedPrompt:
        """Rank the candidates of `prompt` by this reward model's scores."""
        return self.rank_by_scores(prompt.scores[self.reward_model], prompt, seed)

    def rank_by_scores(self, scores: Float64Array, prompt: PoolPrompt, seed: int = 0) -> RankedPrompt:
        """Rank the candidates of `prompt` by `scores` (candidates,), keeping their original rewards."""
        gold_min, gold_max = self.gold_bounds
        return RankedPrompt.from_scores(
            scores,
            self.compute_rewards(prompt),
            (prompt.true_reward - gold_min) / (gold_max - gold_min),
            seed,
        )
