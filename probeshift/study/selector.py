"""`Selector`: private Best-of-N for a service, from a frozen plan or from a released head."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from numpy.typing import ArrayLike

from probeshift.errors import InputError
from probeshift.experiments.methods import get_current_method_version
from probeshift.plan.schema import Plan
from probeshift.plan.serialization import read_plan
from probeshift.privacy.budget import Budget
from probeshift.privacy.budget_status import BudgetStatus
from probeshift.privacy.config import OUTPUT_PERTURBATION
from probeshift.serving.config import DEFAULT_CANDIDATE_COUNT
from probeshift.serving.heads import FloatArray, HeadScorer, RewardHead, load_private_head, load_public_head
from probeshift.serving.selector import (
    Answer,
    BudgetedSelector,
    PublicHeadSelector,
    ReplySampler,
    RewardFunction,
)
from probeshift.study.release import OptionalDirectory, ReleaseContext

_NON_PRIVATE_MECHANISM = "bon"


class Selector:
    """Differentially private Best-of-N for a service. It is thread-safe, needs no git and takes no seed.

    Attributes:
        mechanism: `output_perturbation` for a released head, `bon` for a public head without noise, otherwise
            the per-query mechanism.
        n: The number of replies that a sampler is first asked for.
    """

    def __init__(
        self,
        selector: BudgetedSelector | PublicHeadSelector,
        mechanism: str,
        read_status: Callable[[], BudgetStatus] | None = None,
    ) -> None:
        self._selector = selector
        self._read_status = read_status
        self.mechanism = mechanism
        self.n = selector.n

    @classmethod
    def open(
        cls,
        plan: Plan | str | os.PathLike[str],
        state_dir: OptionalDirectory = None,
        *,
        device: str | None = None,
        allow_release: bool = True,
    ) -> Self:
        """Open the head and the budget of a frozen plan.

        Args:
            plan: A frozen plan or its file. `probeshift budget --init` must have opened its budget.
            state_dir: Overrides `PROBESHIFT_STATE`.
            device: The encoder's device.
            allow_release: Whether to release an `output_perturbation` head that has not been released yet. The
                remainder of a used budget is never charged unless `release.rho` states it.

        Returns:
            The selector, with its encoder loaded.

        Raises:
            InputError: The plan, the head or the ledger is invalid, or a release is needed and not allowed.
            BudgetExhausted: A release is needed and does not fit in the budget.
        """
        plan = plan if isinstance(plan, Plan) else read_plan(Path(plan))
        context = ReleaseContext.from_plan(plan, state_dir)
        if context.release.mechanism == OUTPUT_PERTURBATION:
            return cls(
                _open_released_head(context, device, allow_release), OUTPUT_PERTURBATION, context.read_status
            )
        return cls(_open_private_head(context, device), context.release.mechanism, context.read_status)

    @classmethod
    def from_head(
        cls,
        path: str | os.PathLike[str],
        *,
        n: int = DEFAULT_CANDIDATE_COUNT,
        gumbel_scale: float = 0.0,
        device: str | None = None,
    ) -> Self:
        """Open a released or public head. This reads and writes no state, and no answer is charged.

        Args:
            path: A file from `probeshift reward release` or `probeshift reward train --public`.
            n: The number of replies to draw from a sampler.
            gumbel_scale: The scale of Gumbel noise on the scores. 0 selects the highest score.
            device: The encoder's device.

        Returns:
            The selector, with its encoder loaded.

        Raises:
            InputError: The file is not a public head, `n` is below 1 or `gumbel_scale` is negative.
        """
        head = load_public_head(Path(path))
        scorer = _build_scorer(head, device, head.compute_raw_scores)
        mechanism = OUTPUT_PERTURBATION if head.metadata.release else _NON_PRIVATE_MECHANISM
        return cls(PublicHeadSelector(scorer, n=n, gumbel_scale=gumbel_scale), mechanism)

    def answer(
        self, prompt: str, candidates: Sequence[str] | ReplySampler, request_id: str | None = None
    ) -> Answer:
        """Select a reply. Under a per-query mechanism, a failure after admission leaves its worst case reserved.

        Args:
            prompt: The prompt that the replies answer.
            candidates: A list of replies, or a function `(prompt, count)` that samples them. Its exceptions
                propagate, and cost nothing on its first call.
            request_id: An idempotency key. Under a per-query mechanism, a repeated id returns its first answer
                at no charge. A released head stores nothing, but selects the same of the same candidates.

        Returns:
            The selected reply and its charge.

        Raises:
            BudgetExhausted: The query's worst-case cost does not fit in the budget.
            InvalidRequestError: An argument is not text.
            RequestConflictError: `request_id` was used with different content.
            InputError: The ledger or the state directory is unusable. The message is for the operator only.
        """
        return self._selector.answer(prompt, candidates, request_id)

    def budget(self) -> BudgetStatus | None:
        """Return the budget's status without taking a lock, or None for `from_head`. Keep its `label` private."""
        return self._read_status() if self._read_status else None


def _open_released_head(
    context: ReleaseContext, device: str | None, allow_release: bool
) -> PublicHeadSelector:
    released_head = context.find_released_head()
    if released_head is None and not allow_release:
        raise InputError(
            "This plan's head has not been released.",
            "Run `probeshift reward release NAME --out HEAD.safetensors` first. It charges the budget once.",
        )
    if released_head is None:
        context.validate_implicit_release()
    # A release changes only the weights, so the encoder is loaded before the charge.
    scorer = _build_scorer(
        released_head or load_private_head(context.release, context.state),
        device,
        lambda features: head.compute_raw_scores(features),
    )
    head = released_head or context.release_head()[0]
    return PublicHeadSelector(
        scorer,
        n=context.release.n,
        gumbel_scale=context.release.gumbel_scale or 0.0,
        remaining_epsilon=context.read_status().left,
    )


def _open_private_head(context: ReleaseContext, device: str | None) -> BudgetedSelector:
    release, privacy = context.release, context.privacy
    head, ledger = load_private_head(release, context.state), context.open_ledger()
    context.dataset.validate_location()
    # Real charges always use the current costs, whichever method version the plan was frozen under.
    budget = Budget(
        ledger,
        privacy.build_mechanism(release.mechanism, release.n),
        privacy.get_max_query_epsilon(release.mechanism),
        get_current_method_version(),
    )
    scorer = _build_scorer(
        head, device, lambda features: head.compute_rewards(features, privacy.reward_max, release.bound)
    )
    return BudgetedSelector(ledger, budget, scorer, n=release.n, reward_max=privacy.reward_max)


def _build_scorer(
    head: RewardHead, device: str | None, score_features: Callable[[FloatArray], ArrayLike]
) -> RewardFunction:
    """Load the encoder now, before any charge. Requests never reach the activation cache."""
    if (directory := head.metadata.encoder_folder) and not Path(directory).is_dir():
        raise InputError(
            f"This head's local encoder is expected at {directory}, which is not a directory.",
            "Copy or link the encoder there. A head file stores that path relative to itself.",
        )
    scorer = HeadScorer(head, device, use_cache=False)
    scorer.compute_features([("Ready?", "Yes.")])
    return lambda prompt, replies: score_features(
        scorer.compute_features([(prompt, text) for text in replies])
    )
