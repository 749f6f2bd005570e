"""Private selection for a service: reserve, select with exact noise, settle, then return the answer."""

import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from probeshift.errors import InputError, InvalidRequestError
from probeshift.privacy.budget import Budget
from probeshift.privacy.budget_status import BudgetStatus
from probeshift.privacy.checkpoint import read_ledger_totals
from probeshift.privacy.ledger import SettleEvent
from probeshift.privacy.mechanism import Selection, clip_rewards
from probeshift.privacy.request_store import StoredAnswer, build_request_key
from probeshift.privacy.shared_ledger import SharedLedger

RewardFunction = Callable[[str, Sequence[str]], ArrayLike]
"""(prompt, replies) -> one reward per reply. Whether it raises must not depend on private data."""
ReplySampler = Callable[[str, int], Sequence[str]]
"""(prompt, count) -> `count` new replies from a policy that is independent of the private data."""

# Rewards are multiplied by this factor, so that their rounding error stays within the proven sensitivity.
_REWARD_SHRINK_FACTOR = 1 - 1e-6


@dataclass(frozen=True)
class Answer:
    text: str
    index: int | None
    """The index in the candidate list; None if a sampler generated the text."""
    charge: float
    """The pure epsilon of this query; 0 for a replay, a single distinct candidate or a released head."""
    rho: float | None
    """The charged rho; None unless the accounting rule charges rho."""
    left: float
    """The epsilon that is neither spent nor reserved; 0 for a head file, which has no budget."""
    replayed: bool
    threshold: float | None
    """PrivITP's noisy threshold and the step at which it accepted. The charge covers both."""
    accepted_at: int | None


class _Candidates:
    """The `CandidateSource` of one query. A candidate list is sampled with replacement, like a policy."""

    def __init__(
        self, prompt: str, source: Sequence[str] | ReplySampler, scorer: RewardFunction, reward_max: float
    ) -> None:
        self._prompt = prompt
        self._scorer = scorer
        self._reward_max = reward_max
        self._reward_by_text: dict[str, float] = {}
        self.sampler = source if callable(source) else None
        self.texts = [] if callable(source) else _validate_texts(source, "candidates")

    def draw_indices(self, count: int) -> list[int]:
        if self.sampler is None:
            return [secrets.randbelow(len(self.texts)) for _ in range(count)]
        self.texts += _sample_replies(self.sampler, self._prompt, count)
        return list(range(len(self.texts) - count, len(self.texts)))

    def compute_rewards(self, indices: list[int]) -> list[float]:
        texts = [self.texts[index] for index in indices]
        if unscored := [text for text in dict.fromkeys(texts) if text not in self._reward_by_text]:
            rewards = (
                clip_rewards(self._scorer(self._prompt, unscored), self._reward_max) * _REWARD_SHRINK_FACTOR
            )
            self._reward_by_text.update(zip(unscored, rewards.tolist(), strict=True))
        return [self._reward_by_text[text] for text in texts]

    def build_stored_answer(self, selection: Selection) -> StoredAnswer:
        index = selection.candidate_index
        return StoredAnswer(
            index=None if self.sampler else index,
            text=self.texts[index] if self.sampler else None,
            threshold=selection.threshold,
            accepted_at=selection.accepted_at,
        )


class BudgetedSelector:
    """Answers queries under a budget. The caller must have proven the scorer's sensitivity.

    Args:
        ledger: The ledger that `budget` writes to.
        budget: The mechanism and its charges.
        scorer: The private reward.
        n: The number of candidates to draw.
        reward_max: Rewards are clipped to [0, reward_max].
    """

    def __init__(
        self, ledger: SharedLedger, budget: Budget, scorer: RewardFunction, *, n: int, reward_max: float
    ) -> None:
        self.n = n
        self._ledger = ledger
        self._budget = budget
        self._scorer = scorer
        self._reward_max = reward_max

    def answer(
        self, prompt: str, candidates: Sequence[str] | ReplySampler, request_id: str | None = None
    ) -> Answer:
        """Select a reply privately. `Selector.answer` documents the arguments and errors."""
        _validate_request(prompt, request_id)
        replies = _Candidates(prompt, candidates, self._scorer, self._reward_max)
        key = None if request_id is None else build_request_key(request_id, prompt, replies.texts)
        ledger, budget, mechanism = self._ledger, self._budget, self._budget.mechanism

        if replies.sampler:  # Skip generation for a query that will be replayed or rejected.
            with ledger.begin_transaction():
                if stored := ledger.requests.find_answer(key):
                    return self._build_answer(stored, replies, replayed=True)
                budget.require_capacity()
        # Drawing reads no reward, so it precedes the reservation and a sampler failure costs no budget.
        scores_all = replies.sampler is None and mechanism.scores_all_candidates
        initial_indices = list(range(len(replies.texts))) if scores_all else replies.draw_indices(self.n)
        has_all_candidates = replies.sampler is None or mechanism.scores_all_candidates
        with ledger.begin_transaction():
            if stored := ledger.requests.find_answer(key):
                return self._build_answer(stored, replies, replayed=True)
            if has_all_candidates and len(set(replies.texts)) == 1:  # This choice reads no reward.
                stored = replies.build_stored_answer(Selection(0))
                ledger.requests.save_answer(key, stored)
                return self._build_answer(stored, replies)
            query = budget.reserve_query()
            ledger.requests.save_answer(key, None)
        selection = mechanism.select_candidate(replies, initial_indices)
        with ledger.begin_transaction():
            settled = budget.settle_query(query, selection.threshold, selection.accepted_at)
            ledger.sync()
            # If a concurrent duplicate settled first, both are charged and both return its answer.
            if stored := ledger.requests.find_answer(key):
                return self._build_answer(stored, replies, settled, replayed=True)
            stored = replies.build_stored_answer(selection)
            ledger.requests.save_answer(key, stored)
            return self._build_answer(stored, replies, settled)

    def budget(self) -> BudgetStatus:
        """Return the current status of the budget, without taking a lock."""
        return BudgetStatus.from_totals(read_ledger_totals(self._ledger.path), self._budget.use_event)

    def _build_answer(
        self,
        stored: StoredAnswer,
        replies: _Candidates,
        charged: SettleEvent | None = None,
        *,
        replayed: bool = False,
    ) -> Answer:
        totals = self._ledger.totals
        return Answer(
            text=(stored.text or "") if stored.index is None else replies.texts[stored.index],
            index=stored.index,
            charge=charged.epsilon if charged else 0.0,
            rho=(charged.charge if charged else 0.0) if totals.accountant.charge_unit == "rho" else None,
            left=totals.remaining_epsilon,
            replayed=replayed,
            threshold=stored.threshold,
            accepted_at=stored.accepted_at,
        )


class PublicHeadSelector:
    """Best-of-N on a head that is already public. This is post-processing, so it has no state and no charge."""

    def __init__(
        self, scorer: RewardFunction, *, n: int, gumbel_scale: float = 0.0, remaining_epsilon: float = 0.0
    ) -> None:
        if n < 1:
            raise InputError(f"`n` must be at least 1, got {n}.")
        if not 0 <= gumbel_scale < math.inf:
            raise InputError(f"`gumbel_scale` must be finite and at least 0, got {gumbel_scale}.")
        self.n = n
        self._scorer = scorer
        self._gumbel_scale = gumbel_scale
        self._remaining_epsilon = remaining_epsilon

    def answer(
        self, prompt: str, candidates: Sequence[str] | ReplySampler, request_id: str | None = None
    ) -> Answer:
        """Select the highest score plus Gumbel noise. `request_id` seeds the noise, so that a retry agrees."""
        _validate_request(prompt, request_id)
        if callable(candidates):
            texts = _sample_replies(candidates, prompt, self.n)
        else:
            texts = _validate_texts(candidates, "candidates")
        index = 0
        if len(distinct_texts := list(dict.fromkeys(texts))) > 1:
            score_by_text = dict(
                zip(distinct_texts, np.asarray(self._scorer(prompt, distinct_texts)), strict=True)
            )
            scores = np.nan_to_num([score_by_text[text] for text in texts], nan=-math.inf)
            if self._gumbel_scale:
                seed = (
                    None
                    if request_id is None
                    else int(build_request_key(request_id, prompt, texts).content, 16)
                )
                rng = np.random.default_rng(seed)
                scores = scores + rng.gumbel(0, self._gumbel_scale, len(texts))
            index = int(scores.argmax())
        return Answer(
            text=texts[index],
            index=None if callable(candidates) else index,
            charge=0.0,
            rho=0.0,
            left=self._remaining_epsilon,
            replayed=False,
            threshold=None,
            accepted_at=None,
        )


def _sample_replies(sampler: ReplySampler, prompt: str, count: int) -> list[str]:
    texts = _validate_texts(sampler(prompt, count), "sampler's replies")
    if len(texts) != count:
        raise InputError(f"The sampler returned {len(texts)} replies, expected {count}.")
    return texts


def _validate_request(prompt: object, request_id: object) -> None:
    _validate_texts([prompt, "" if request_id is None else request_id], "prompt and the request id")


def _validate_texts(values: object, description: str) -> list[str]:
    if (
        not isinstance(values, list | tuple)
        or not values
        or not all(isinstance(value, str) for value in values)
    ):
        raise InvalidRequestError(
            f"The {description} must be text.", "Pass strings, and the candidates as a nonempty list."
        )
    try:
        "".join(values).encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(
            f"The {description} are not valid Unicode.", "Remove the lone surrogate."
        ) from None
    return list(values)
