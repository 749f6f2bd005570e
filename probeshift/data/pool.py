"""In-memory representation of a pool of candidate answers."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json, to_json

TRAIN_SPLIT = "train"


class HeadGuarantees(NamedTuple):
    """The proven sensitivity and bounds of a reward head, on its raw scale."""

    raw_sensitivity: float
    weight_sensitivity: float | None
    """None for a sharded head."""
    bounds: tuple[float, float]
    unit: str = "pair"
    """The protected privacy unit."""


@lru_cache(maxsize=2)
def _decompress_texts(compressed: bytes) -> tuple[str | None, ...]:
    return tuple(from_json(zlib.decompress(compressed)))


class CompressedTexts(Sequence[str | None]):
    """Candidate texts, compressed because they dominate a pool's size and studies never read them."""

    def __init__(self, texts: Sequence[str | None]) -> None:
        self._count = len(texts)
        self._compressed = zlib.compress(to_json(texts), level=1)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return _decompress_texts(self._compressed)[index]

    def __iter__(self) -> Iterator[str | None]:
        return iter(_decompress_texts(self._compressed))


@dataclass(frozen=True, eq=False)
class PoolPrompt:
    """One prompt and its N candidates. N may differ between prompts."""

    id: str
    prompt: str | None
    answer: str | None
    texts: Sequence[str | None]
    true_reward: NDArray[np.float64]
    """(N,): the graded `gold` score, or `correct` as 0 and 1."""
    scores: Mapping[str, NDArray[np.float64]]
    """(N,) for each reward model, on that model's raw scale. NaN where the file has null or NaN."""
    split: str | None = None
    """`train` for a prompt that a reward head was trained on."""
    heads: Mapping[str, HeadGuarantees] = field(default_factory=dict)
    noise_projections: Mapping[str, NDArray[np.float64]] = field(default_factory=dict)
    """(N, draws) for each linear head: its candidates' scores under standard normal weights."""


@dataclass(frozen=True, eq=False)
class Pool:
    name: str
    prompts: tuple[PoolPrompt, ...]

    @property
    def reward_models(self) -> list[str]:
        """The names of all scores in the pool, sorted."""
        return sorted({name for prompt in self.prompts for name in prompt.scores})

    @property
    def study_prompt_ids(self) -> list[str]:
        """The ids of prompts that are not marked `train` and do not repeat a training prompt's text."""
        training_texts = {
            prompt.prompt for prompt in self.prompts if prompt.split == TRAIN_SPLIT and prompt.prompt
        }
        return [
            prompt.id
            for prompt in self.prompts
            if prompt.split != TRAIN_SPLIT and prompt.prompt not in training_texts
        ]

    def select_prompts(self, ids: Sequence[str]) -> list[PoolPrompt]:
        """Return the prompts with the given `ids`, in that order."""
        prompts_by_id = {prompt.id: prompt for prompt in self.prompts}
        return [prompts_by_id[prompt_id] for prompt_id in ids]
