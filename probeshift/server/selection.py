"""One request's steps: check for a replay and for budget, sample every candidate, then select."""

import asyncio
import hashlib
from concurrent.futures import ThreadPoolExecutor
from typing import Never

from pydantic_core import to_json

from probeshift.endpoint.completions import Reply
from probeshift.privacy.config import OUTPUT_PERTURBATION
from probeshift.privacy.mechanisms.privitp import PrivITP
from probeshift.server.chat_request import ChatRequest
from probeshift.server.config import ServerSettings
from probeshift.server.idempotency import IdempotencyCache
from probeshift.server.upstream import Upstream
from probeshift.study.selector import Selector


class _RepliesRequired(Exception):
    """The query is no replay and fits in the budget."""


def _raise_replies_required(prompt: str, count: int) -> Never:
    raise _RepliesRequired


class ReplySelection:
    """Selects replies on one worker thread, so that scoring never blocks the event loop."""

    def __init__(self, selector: Selector, upstream: Upstream, settings: ServerSettings) -> None:
        self.executor = ThreadPoolExecutor(1, thread_name_prefix="selection")
        self._selector = selector
        self._upstream = upstream
        self._settings = settings
        self._cache = IdempotencyCache()
        # PrivITP draws n replies, up to n more, and a fallback. All are sampled before admission, so that an
        # upstream failure costs no budget and the upstream's traffic does not depend on any reward.
        self._draw_count = 2 * selector.n + 1 if selector.mechanism == PrivITP.name else selector.n

    async def select_reply(self, request: ChatRequest, request_id: str | None) -> Reply:
        """Answer one request. Cancellation before the selection starts costs no budget.

        Args:
            request: The client's request.
            request_id: Its idempotency key.

        Returns:
            The selected reply.

        Raises:
            EndpointError: The upstream failed. Nothing was charged.
            BudgetExhausted: The query's worst-case cost does not fit in the budget.
            RequestConflictError: `request_id` was used for a different request.
        """
        parameters = request.build_upstream_parameters(self._settings.model)
        max_tokens, prompt = request.get_token_limit(self._settings.max_new_tokens), request.format_prompt()
        loop = asyncio.get_running_loop()

        async def compute_reply() -> Reply:
            if self._selector.mechanism != OUTPUT_PERTURBATION:
                try:
                    answer = await asyncio.to_thread(
                        self._selector.answer, prompt, _raise_replies_required, request_id
                    )
                except _RepliesRequired:
                    pass
                else:
                    return Reply(answer.text, "complete")  # The ledger stores no finish reason.
            replies = await self._upstream.sample_replies(parameters, max_tokens, self._draw_count)
            return await loop.run_in_executor(self.executor, select_among, replies)

        def select_among(replies: list[Reply]) -> Reply:
            drawn_count = 0

            def draw_texts(_: str, count: int) -> list[str]:
                nonlocal drawn_count
                drawn_count += count
                if drawn_count > len(replies):  # A mechanism from a plug-in may draw any number.
                    sampling = self._upstream.sample_replies(
                        parameters, max_tokens, drawn_count - len(replies)
                    )
                    replies.extend(asyncio.run_coroutine_threadsafe(sampling, loop).result())
                return [reply.text for reply in replies[drawn_count - count : drawn_count]]

            text = self._selector.answer(prompt, draw_texts, request_id).text
            return next((reply for reply in replies if reply.text == text), Reply(text, "complete"))

        if request_id is None:
            return await compute_reply()
        request_digest = hashlib.sha256(to_json([parameters, max_tokens])).hexdigest()
        return await self._cache.get_or_compute(request_id, request_digest, compute_reply)
