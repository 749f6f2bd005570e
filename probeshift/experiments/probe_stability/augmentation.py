"""Meaning-preserving text edits for the augmentation predictor."""

import unicodedata
from collections.abc import Callable
from functools import lru_cache
from random import Random

from probeshift.experiments.probe_stability.config import AugmentationName
from probeshift.models.cache import ModelInput, may_contain_special_token
from probeshift.models.config import SpecialTokenMode
from probeshift.stats.seeds import derive_seed

_PUNCTUATION_MARKS = ".,;:!?"


def _swap_letters(word: str, uniform_draw: float) -> str:
    swap_indices = [
        index
        for index in range(len(word) - 1)
        if word[index : index + 2].isalpha() and word[index] != word[index + 1]
    ]
    if not swap_indices:
        return word
    index = swap_indices[int(uniform_draw * len(swap_indices))]
    return word[:index] + word[index + 1] + word[index] + word[index + 2 :]


def _toggle_punctuation(word: str, uniform_draw: float) -> str:
    if len(word) > 1 and unicodedata.category(word[-1]).startswith("P"):
        return word[:-1]
    return word + _PUNCTUATION_MARKS[int(uniform_draw * len(_PUNCTUATION_MARKS))] if word else word


def _toggle_case(word: str, _uniform_draw: float) -> str:
    return word[:1].swapcase() + word[1:]


_WORD_EDITS: dict[AugmentationName, Callable[[str, float], str]] = {
    "typos": _swap_letters,
    "punctuation": _toggle_punctuation,
    "case": _toggle_case,
}
_WORDS_PER_EDIT = 5


@lru_cache(maxsize=8192)  # A work unit builds its layout twice: for extraction and for fitting.
def augment_text(text: str, kind: AugmentationName, seed: int, keeps_special_tokens: bool = False) -> str:
    """Edit one word in five, and at least one if any is editable.

    Args:
        text: The original text.
        kind: The edit to apply.
        seed: The plan's seed.
        keeps_special_tokens: Whether to leave the words that may contain a special token unchanged.

    Returns:
        The edited text. It depends only on the arguments, so it is identical for all splits and models.
    """
    # random() is the only method whose stream is stable across Python releases.
    rng = Random(derive_seed(seed, kind, text))
    words = text.split(" ")
    edited_words = [_WORD_EDITS[kind](word, rng.random()) for word in words]
    changed_indices = [
        index
        for index, word in enumerate(words)
        if edited_words[index] != word and not (keeps_special_tokens and may_contain_special_token(word))
    ]
    for index in sorted(changed_indices, key=lambda _: rng.random())[
        : max(1, round(len(words) / _WORDS_PER_EDIT))
    ]:
        words[index] = edited_words[index]
    return " ".join(words)


def augment_input(
    value: ModelInput, kind: AugmentationName, seed: int, special_tokens: SpecialTokenMode
) -> ModelInput:
    """Apply `augment_text` to a text, or to each message of a conversation except the system's."""
    if isinstance(value, str):
        return augment_text(value, kind, seed, special_tokens == "parse")
    return tuple(
        message
        if message.role == "system"
        else message._replace(content=augment_text(message.content, kind, seed, True))
        for message in value
    )
