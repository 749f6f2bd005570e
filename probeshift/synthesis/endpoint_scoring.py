"""Reward model scores from vLLM's classification endpoint, `POST /classify`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial

from pydantic import BaseModel, Field, FiniteFloat, ValidationError
from scipy.special import logsumexp

from probeshift.endpoint.batch import run_requests
from probeshift.endpoint.client import EndpointClient
from probeshift.endpoint.failures import EndpointError
from probeshift.endpoint.model import FIRST_MAX_ATTEMPTS, MAX_ATTEMPTS, EndpointModel
from probeshift.errors import InputError

_TEST_PAIR = ("What is 2 + 2?", "It is 4.")


class _Classification(BaseModel):
    probs: list[FiniteFloat] = Field(min_length=1)
    """Logits, when the request has `use_activation` false."""


class _Response(BaseModel):
    data: tuple[_Classification]


class EndpointRewardModel:
    """A sequence-classification model on a vLLM server. Construction verifies that it returns logits.

    Args:
        model: The server and the model's name.
        label: For a model with several outputs, the index of a good reply's output.

    Raises:
        InputError: The server applies an activation, or `label` does not match the model's outputs.
        IncompleteError: The server is unavailable.
    """

    def __init__(self, model: EndpointModel, label: str | None) -> None:
        self._model = model
        outputs: dict[bool, list[float]] = {}

        async def request_output(client: EndpointClient, use_activation: bool) -> None:
            outputs[use_activation] = await self._classify_pair(
                client, _TEST_PAIR, use_activation=use_activation
            )

        self._run_jobs((False, True), request_output, concurrency=1, max_attempts=FIRST_MAX_ATTEMPTS)
        logits = outputs[False]
        if logits == outputs[True] and all(0 <= value <= 1 for value in logits):
            raise InputError(
                "The endpoint ignores `use_activation`, so it may return probabilities instead of rewards.",
                "Upgrade vLLM and keep its default pooler configuration, or score without --endpoint.",
            )
        if len(logits) == 1 and label is not None:
            raise InputError(f"{model.name} has one output and no labels.", "Omit --label.")
        if len(logits) > 1 and label not in [str(index) for index in range(len(logits))]:
            raise InputError(
                f"{model.name} has {len(logits)} outputs, which the endpoint does not name.",
                f"Pass the index of a preferred reply's output as --label, from 0 to {len(logits) - 1}.",
            )
        self._label_index = int(label or 0)
        # A served name may be reused for other weights, so the key includes one of the model's outputs.
        self.cache_key = [model.name, repr(logits)]

    def score_replies(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, bool]]:
        """Return (score, whether the text was truncated) for each (prompt, reply) pair, in input order."""
        scores: dict[tuple[str, str], tuple[float, bool]] = {}

        async def score_pair(client: EndpointClient, pair: tuple[str, str]) -> None:
            try:
                logits, is_truncated = await self._classify_pair(client, pair), False
            except EndpointError as error:
                if not error.is_context_overflow:
                    raise
                # The head reads the last token, so the start is removed. -1 is the model's context length.
                logits = await self._classify_pair(
                    client, pair, truncate_prompt_tokens=-1, truncation_side="left"
                )
                is_truncated = True
            label_logit = logits.pop(self._label_index)
            scores[pair] = (label_logit - float(logsumexp(logits)) if logits else label_logit, is_truncated)

        self._run_jobs(
            dict.fromkeys(pairs), score_pair, concurrency=self._model.concurrency, max_attempts=MAX_ATTEMPTS
        )
        return [scores[pair] for pair in pairs]

    def _run_jobs[Job](
        self,
        jobs: Iterable[Job],
        attempt_job: Callable[[EndpointClient, Job], Awaitable[None]],
        **limits: int,
    ) -> None:
        async def run_with_client() -> None:
            async with self._model.create_client() as client:
                # vLLM serves /classify beside /v1.
                if client.base_url.name == "v1":
                    client.base_url = client.base_url.parent
                await run_requests(jobs, partial(attempt_job, client), **limits)

        asyncio.run(run_with_client())

    async def _classify_pair(
        self, client: EndpointClient, pair: tuple[str, str], **options: object
    ) -> list[float]:
        prompt, reply = pair
        request = {
            "model": self._model.name,
            "messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}],
            "add_generation_prompt": False,
            "add_special_tokens": False,
            "use_activation": False,
        }
        body = await client.send_request("classify", request | options)
        try:
            return _Response.model_validate(body).data[0].probs
        except ValidationError:
            raise EndpointError("malformed", "not one classification with finite scores") from None
