"""Concurrent, resumable sampling of a pool's replies from an OpenAI-compatible endpoint."""

import asyncio
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from probeshift.digest import compute_digest
from probeshift.endpoint.batch import run_requests
from probeshift.endpoint.client import EndpointClient
from probeshift.endpoint.completions import Reply
from probeshift.endpoint.failures import EndpointError
from probeshift.endpoint.model import FIRST_MAX_ATTEMPTS, MAX_ATTEMPTS, EndpointModel
from probeshift.errors import InputError
from probeshift.stats.seeds import derive_seed
from probeshift.synthesis.reply_store import ReplyStore
from probeshift.synthesis.responses import SampledPool, SamplingSettings
lazy from probeshift.models.batching import ProgressCallback

_SEED_MODULUS = 2**31

# Every option is explicit, since servers otherwise apply the checkpoint's generation config.
_REQUIRED_PARAMETERS = {"temperature": 1.0, "top_p": 1.0}
_OPTIONAL_PARAMETERS: dict[str, Any] = {
    "seed": 0,  # replaced in each request
    "top_k": -1,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
    "repeat_penalty": 1.0,  # llama.cpp's name
}
# `transformers serve` rejects `top_k`, and accepts the same options in this field.
_GENERATION_CONFIG = json.dumps(
    {"do_sample": True, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, **_REQUIRED_PARAMETERS}
)


@dataclass(frozen=True)
class _Task:
    id: str
    prompt: str
    key: str
    """The digest of the settings that determine its replies. The URL may change between resumes."""


class EndpointSampler:
    """Sends one seeded request per reply. Memory use is bounded by the replies of one task."""

    def __init__(self, policy: EndpointModel, store: ReplyStore) -> None:
        self._policy = policy
        self._store = store
        # Fixed by the first successful request, so that a later error cannot change the distribution.
        self._accepted_options: dict[str, Any] | None = None

    def sample_replies(
        self, prompts: Mapping[str, str], settings: SamplingSettings, on_progress: ProgressCallback
    ) -> SampledPool:
        """Request every reply that the store lacks.

        Args:
            prompts: The prompt text by task id.
            settings: Sample count, token limit and seed.
            on_progress: Called with (stored replies, total).

        Returns:
            The stored replies. Tasks whose prompt the server rejects as too long or disallowed are skipped.

        Raises:
            IncompleteError: The server stayed unavailable.
            InputError: The server rejected the model, the key, or every prompt.
        """
        key_prefix = [self._policy.name, settings.max_new_tokens, settings.seed]
        tasks = {
            task_id: _Task(task_id, prompt, compute_digest([*key_prefix, task_id, prompt]))
            for task_id, prompt in prompts.items()
        }
        skipped_tasks = asyncio.run(self._fill_store(list(tasks.values()), settings, on_progress))
        if len(skipped_tasks) == len(tasks):
            raise InputError(
                f"The endpoint rejected every prompt: {next(iter(skipped_tasks.values()))}",
                "Lower --max-new-tokens, or start the server with a longer context.",
            )
        options = _OPTIONAL_PARAMETERS if self._accepted_options is None else self._accepted_options
        return SampledPool(
            self._policy.provenance,
            lambda task_id: self._store.read_replies(tasks[task_id].key, settings.count),
            skipped_tasks,
            has_unknown_top_k=not options.keys() & {"top_k", "generation_config"},
        )

    async def _fill_store(
        self, tasks: list[_Task], settings: SamplingSettings, on_progress: ProgressCallback
    ) -> dict[str, str]:
        """Request the missing replies, and return the server's message by skipped task id."""
        skipped_tasks: dict[str, str] = {}
        total_count = len(tasks) * settings.count
        stored_count = total_count - sum(
            len(self._store.list_missing_indices(task.key, settings.count)) for task in tasks
        )

        def iter_jobs() -> Iterator[tuple[_Task, int]]:
            for task in tasks:
                for reply_index in self._store.list_missing_indices(task.key, settings.count):
                    if task.id not in skipped_tasks:
                        yield task, reply_index

        async def attempt_job(job: tuple[_Task, int]) -> None:
            nonlocal stored_count
            task, reply_index = job
            try:
                reply = await self._request_reply(client, task, reply_index, settings)
            except EndpointError as error:
                if not (error.is_context_overflow or error.is_refusal):
                    raise
                skipped_tasks[task.id] = error.message
                return
            self._store.add_reply(task.key, reply_index, reply.text, reply.status != "truncated")
            stored_count += 1
            on_progress(stored_count, total_count)

        jobs = iter_jobs()
        async with self._policy.create_client() as client:
            # The first request is sent alone: it detects a wrong URL early, and settles the parameters.
            await run_requests(islice(jobs, 1), attempt_job, concurrency=1, max_attempts=FIRST_MAX_ATTEMPTS)
            await run_requests(
                jobs, attempt_job, concurrency=self._policy.concurrency, max_attempts=MAX_ATTEMPTS
            )
        return skipped_tasks

    async def _request_reply(
        self, client: EndpointClient, task: _Task, reply_index: int, settings: SamplingSettings
    ) -> Reply:
        # Consecutive seeds cannot collide within a task.
        seed = (derive_seed(settings.seed, "replies", task.id) + reply_index) % _SEED_MODULUS
        request = {"model": self._policy.name, "messages": [{"role": "user", "content": task.prompt}]}
        is_negotiated = self._accepted_options is not None
        options = dict(_OPTIONAL_PARAMETERS if self._accepted_options is None else self._accepted_options)
        while True:
            parameters = (
                request | _REQUIRED_PARAMETERS | options | ({"seed": seed} if "seed" in options else {})
            )
            try:
                completion = await client.create_completion(parameters, settings.max_new_tokens)
                break
            except EndpointError as error:
                if is_negotiated or not (rejected_name := error.find_rejected_parameter(options)):
                    raise
            rejected_value = options.pop(rejected_name)
            if rejected_name == "top_k":  # Servers disable top-k with either -1 or 0.
                options |= {"top_k": 0} if rejected_value == -1 else {"generation_config": _GENERATION_CONFIG}
        self._accepted_options = options
        if not completion.replies or completion.replies[0].status == "aborted":
            raise EndpointError("aborted", f"reply {reply_index} of task {task.id} did not finish")
        return completion.replies[0]
