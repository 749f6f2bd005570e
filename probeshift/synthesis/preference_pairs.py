"""Synthetic preference pairs derived from a pool's grades."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from probeshift.data.pool import TRAIN_SPLIT, Pool, PoolPrompt
from probeshift.errors import InputError
from probeshift.stats.seeds import derive_seed


@dataclass(frozen=True)
class SyntheticLabeler:
    """A simulated source of preferences. With no noise and no bias it always prefers the better reply."""

    pairs_per_prompt: int = 32
    label_noise: float = 0.0
    """The probability that a preference is flipped."""
    length_bias: float = 0.0
    """The probability that the longer reply is preferred regardless of its grade."""
    seed: int = 0

    def __post_init__(self) -> None:
        if not (0 <= self.label_noise <= 1 and 0 <= self.length_bias <= 1):
            raise InputError(
                f"`label_noise` is {self.label_noise:g} and `length_bias` is {self.length_bias:g}.",
                "Both must be probabilities from 0 to 1.",
            )


def select_training_prompts(pool: Pool, train_fraction: float | None, seed: int) -> list[PoolPrompt]:
    """Select the prompts that preference pairs are derived from.

    Selection depends on the prompt text only, never on grades. Prompts that yield no pair remain selected:
    returning them would bias a study toward the easiest and hardest prompts.

    Args:
        pool: The graded pool.
        train_fraction: The fraction of unmarked prompts to select, or None.
        seed: Determines the selection.

    Returns:
        The prompts marked `train` and the selected ones, or all prompts if there are neither.

    Raises:
        InputError: Texts are missing, or `train_fraction` leaves a partition empty.
    """
    for prompt in pool.prompts:
        if not prompt.prompt or all(text is None for text in prompt.texts):
            raise InputError(
                f"Prompt {prompt.id} lacks its prompt text or its reply texts.", "Pairs need both."
            )
    training_texts = {prompt.prompt for prompt in pool.prompts if prompt.split == TRAIN_SPLIT}
    if train_fraction is not None:
        remaining_texts = sorted(
            {str(prompt.prompt) for prompt in pool.prompts if prompt.prompt not in training_texts},
            key=lambda text: (derive_seed(seed, "training prompts", text), text),
        )
        selected_count = round(train_fraction * len(remaining_texts)) if 0 < train_fraction < 1 else 0
        if not 0 < selected_count < len(remaining_texts):
            raise InputError(
                f"--set-aside {train_fraction:g} of {len(remaining_texts)} prompts leaves one partition empty.",
                "Choose a fraction between 0 and 1, closer to 0.5.",
            )
        training_texts.update(remaining_texts[:selected_count])
    return [prompt for prompt in pool.prompts if not training_texts or prompt.prompt in training_texts]


def derive_pairs(prompts: Sequence[PoolPrompt], labeler: SyntheticLabeler) -> list[dict[str, Any]]:
    """Sample pairs of distinct, nonblank replies with different grades, without replacement.

    Args:
        prompts: The training prompts.
        labeler: Pair count, noise, bias and seed.

    Returns:
        Preference rows with `prompt`, `chosen` and `rejected`.

    Raises:
        InputError: No prompt yields a pair.
    """
    rows = [
        {"format": 1, "prompt": prompt.prompt, "chosen": chosen, "rejected": rejected, "origin": "synthetic"}
        for prompt in prompts
        for chosen, rejected in _sample_pairs(prompt, labeler)
    ]
    if not rows:
        raise InputError(
            "No training prompt has two candidates with different grades, so there are no pairs.",
            "Sample more candidates or more prompts, or use a policy that is sometimes correct.",
        )
    return rows


def _sample_pairs(prompt: PoolPrompt, labeler: SyntheticLabeler) -> list[tuple[str, str]]:
    text_grade_pairs = zip(prompt.texts, prompt.true_reward.tolist(), strict=True)
    grade_by_text = {text: grade for text, grade in text_grade_pairs if text and text.strip()}
    if not grade_by_text:
        return []
    texts = sorted(grade_by_text, key=grade_by_text.__getitem__)
    sorted_grades = np.array([grade_by_text[text] for text in texts])
    # Pairs are indexed, not materialized: 10,000 candidates can form 25 million.
    worse_counts = sorted_grades.searchsorted(sorted_grades)
    cumulative_counts = worse_counts.cumsum()
    rng = np.random.default_rng(derive_seed(labeler.seed, "pairs", prompt.id))
    pairs = []
    pair_count = int(cumulative_counts[-1])
    for pair_index in rng.choice(pair_count, min(labeler.pairs_per_prompt, pair_count), replace=False):
        better_index = cumulative_counts.searchsorted(pair_index, side="right")
        chosen, rejected = texts[better_index], texts[cumulative_counts[better_index] - 1 - pair_index]
        prefers_longer, is_flipped = rng.random(2) < (labeler.length_bias, labeler.label_noise)
        if prefers_longer and len(rejected) > len(chosen):
            chosen, rejected = rejected, chosen
        pairs.append((rejected, chosen) if is_flipped else (chosen, rejected))
    return pairs
