"""Candidate replies from the upstream server."""

import asyncio
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from probeshift.data.reasoning import strip_reasoning
from probeshift.endpoint.client import EndpointClient
from probeshift.endpoint.completions import Reply
from probeshift.endpoint.failures import EndpointError
from probeshift.server.config import MAX_UPSTREAM_REQUESTS, ServerSettings


class _ListedModel(BaseModel):
    id: str


class _ModelList(BaseModel):
    data: list[_ListedModel]


class Upstream:
    """Samples replies with `n` in one request, or in parallel requests if the server ignores or rejects `n`."""

    def __init__(self, settings: ServerSettings) -> None:
        self.client = EndpointClient(settings.upstream_url, settings.timeout_seconds)
        self._timeout_seconds = settings.timeout_seconds
        self._request_slots = asyncio.Semaphore(MAX_UPSTREAM_REQUESTS)
        self._supports_n: bool | None = None

    async def list_models(self) -> list[str]:
        """Return the ids of the upstream's models, or raise EndpointError."""
        try:
            return [
                model.id for model in _ModelList.model_validate(await self.client.send_request("models")).data
            ]
        except ValidationError:
            raise EndpointError("malformed", "not a list of models") from None

    async def sample_replies(self, parameters: Mapping[str, Any], max_tokens: int, count: int) -> list[Reply]:
        """Sample independent replies.

        Args:
            parameters: The request body, without `n` and the token limit.
            max_tokens: The token limit of each reply.
            count: The number of replies.

        Returns:
            `count` replies without reasoning blocks, in an order that does not depend on their arrival.

        Raises:
            EndpointError: A request failed, or the replies did not all arrive within the timeout.
        """
        # A server that supports `n` may still reject it at temperature 0, as vLLM does.
        is_greedy = parameters.get("temperature") == 0
        try:
            async with asyncio.timeout(self._timeout_seconds):
                replies = [] if is_greedy else await self._request_batch(parameters, max_tokens, count)
                batch_size = len(replies)
                replies += await self._request_singly(parameters, max_tokens, range(batch_size, count))
        except TimeoutError:
            raise EndpointError("timeout", f"no response within {self._timeout_seconds} s") from None
        if self._supports_n is None and count > 1 and not is_greedy:
            self._supports_n = batch_size > 1
        return [Reply(strip_reasoning(reply.text), reply.status) for reply in replies[:count]]

    async def _request_batch(self, parameters: Mapping[str, Any], max_tokens: int, count: int) -> list[Reply]:
        """Return the replies of one request with `n`, or none if the server does not support it."""
        if self._supports_n is False:
            return []
        try:
            return await self._request_replies({**parameters, "n": count}, max_tokens)
        except EndpointError as error:
            may_reject_n = error.is_invalid_request or error.status == 500
            if self._supports_n or error.is_context_overflow or not may_reject_n:
                raise
        # Servers word this rejection differently, so one request without `n` tests for it.
        return await self._request_replies(parameters, max_tokens)

    async def _request_singly(
        self, parameters: Mapping[str, Any], max_tokens: int, indices: range
    ) -> list[Reply]:
        """Request one reply per index. The first failure cancels the other requests."""

        async def request_reply(index: int) -> Reply:
            # One seed for all requests would make their replies identical.
            seed = {"seed": parameters["seed"] + index} if "seed" in parameters else {}
            return (await self._request_replies({**parameters, **seed}, max_tokens))[0]

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(request_reply(index)) for index in indices]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _request_replies(self, parameters: Mapping[str, Any], max_tokens: int) -> list[Reply]:
        async with self._request_slots:
            replies = (await self.client.create_completion(parameters, max_tokens)).replies
        if not replies:
            raise EndpointError("malformed", "`choices` is empty")
        if any(reply.status == "aborted" for reply in replies):
            raise EndpointError("aborted", "its `finish_reason` reports a failure")
        return replies
