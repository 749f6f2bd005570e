"""Rewrites from an OpenAI-compatible endpoint, under a spending cap."""

import asyncio
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count

from probeshift.endpoint.batch import RESUME_HINT, run_requests
from probeshift.endpoint.client import EndpointClient
from probeshift.endpoint.completions import Completion
from probeshift.endpoint.failures import EndpointError
from probeshift.errors import IncompleteError, InputError
from probeshift.synthesis.rewrite_journal import JournalEntry, RewriteDraft, RewriteJournal

_CONCURRENCY = 8
_MAX_ATTEMPTS = 6
_TIMEOUT_SECONDS = 600
_TEMPLATE_TOKENS = 64


@dataclass(frozen=True)
class Pricing:
    max_spend: float
    input_price: float
    output_price: float
    """Prices are per million tokens, in the currency of `max_spend`."""

    def __post_init__(self) -> None:
        if not all(
            0 <= amount < math.inf for amount in (self.max_spend, self.input_price, self.output_price)
        ):
            raise InputError(
                "--max-spend and --price must be finite and nonnegative, "
                f"got {self.max_spend:g}, {self.input_price:g} and {self.output_price:g}.",
                "Use 0 for a free server.",
            )

    def compute_cost(self, input_tokens: int, output_tokens: int) -> float:
        """Return the cost of one request with the given token counts."""
        return (input_tokens * self.input_price + output_tokens * self.output_price) / 1e6


class EndpointRewriter:
    """A `Rewriter` that sends concurrent chat completion requests."""

    def __init__(self, url: str, model: str, pricing: Pricing, max_new_tokens: int) -> None:
        self.cache_key: list[str | int] = [url, model, max_new_tokens]
        self._client = EndpointClient(url, _TIMEOUT_SECONDS)
        self._model = model
        self._pricing = pricing
        self._max_new_tokens = max_new_tokens
        # Grows if the server bills reasoning tokens beyond the limit.
        self._max_billed_tokens = max_new_tokens

    def generate_drafts(
        self, prompts: Mapping[str, str], journal: RewriteJournal, on_reply: Callable[[int], None]
    ) -> None:
        """Request a draft for each of `prompts` that `journal` lacks, concurrently."""
        pending_requests = sorted(
            (request for request in prompts if request not in journal.drafts),
            key=lambda request: len(prompts[request]),
        )
        completed_counts = count(len(prompts) - len(pending_requests) + 1)

        async def attempt_request(request: str) -> None:
            await self._request_draft(request, prompts[request], journal)
            on_reply(next(completed_counts))

        async def send_requests() -> None:
            async with self._client:
                # The first request is sent alone, so that the other reservations reflect its billing.
                for requests in (pending_requests[:1], pending_requests[1:]):
                    await run_requests(
                        requests, attempt_request, concurrency=_CONCURRENCY, max_attempts=_MAX_ATTEMPTS
                    )

        asyncio.run(send_requests())

    async def _request_draft(self, request: str, prompt: str, journal: RewriteJournal) -> None:
        """Reserve the worst-case cost, send one request, and correct the charge if the cost is known."""
        # A prompt's token count is at most its byte count.
        max_input_tokens, max_output_tokens = len(prompt.encode()) + _TEMPLATE_TOKENS, self._max_billed_tokens
        max_cost = self._pricing.compute_cost(max_input_tokens, max_output_tokens)
        if journal.total_cost + max_cost > self._pricing.max_spend:
            raise IncompleteError(
                f"Another request could exceed the spending cap of {self._pricing.max_spend:g}.",
                f"Raise --max-spend. {RESUME_HINT}",
            )
        journal.append_entries(JournalEntry(request=request, charge=max_cost))
        try:
            completion = await self._client.create_completion(
                {"model": self._model, "messages": [{"role": "user", "content": prompt}]},
                self._max_new_tokens,
            )
        except EndpointError as error:
            if error.is_refusal:
                journal.append_entries(JournalEntry(request=request, draft=RewriteDraft(flaw="refused")))
                return
            draft = RewriteDraft(flaw="cut off") if error.is_context_overflow else None
            if (error.status or 500) < 500:  # A 4xx response is not billed. Any other failure may be.
                journal.append_entries(JournalEntry(request=request, draft=draft, charge=-max_cost))
            if draft is None:
                raise
            return
        output_tokens = completion.output_tokens
        if output_tokens is None or completion.input_tokens is None:
            output_tokens = max(output_tokens or 0, max_output_tokens)
        self._max_billed_tokens = max(self._max_billed_tokens, output_tokens)
        cost = self._pricing.compute_cost(completion.input_tokens or max_input_tokens, output_tokens)
        journal.append_entries(
            JournalEntry(request=request, draft=_to_draft(completion), charge=cost - max_cost)
        )


def _to_draft(completion: Completion) -> RewriteDraft:
    if not completion.replies:
        return RewriteDraft()
    reply = completion.replies[0]
    if reply.status == "refused":
        return RewriteDraft(flaw="refused")
    return RewriteDraft(text=reply.text, flaw=None if reply.status == "complete" else "cut off")
