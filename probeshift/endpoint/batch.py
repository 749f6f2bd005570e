"""Concurrent requests with retries, for commands that can resume."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from probeshift.endpoint.client import API_KEY_VARIABLE
from probeshift.endpoint.failures import EndpointError
from probeshift.errors import IncompleteError, InputError

RESUME_HINT = "All results so far are saved. Rerun the command to resume."
_INITIAL_RETRY_DELAY_SECONDS = 0.5
_MAX_RETRY_DELAY_SECONDS = 60


async def run_requests[Job](
    jobs: Iterable[Job],
    attempt_job: Callable[[Job], Awaitable[None]],
    *,
    concurrency: int,
    max_attempts: int,
) -> None:
    """Run `attempt_job` on every job. After a failure, requests in flight finish and no other starts.

    Args:
        jobs: Consumed lazily, so memory use does not depend on their number.
        attempt_job: Sends one request and stores its result. It is retried on a transient `EndpointError`.
        concurrency: The maximum number of requests in flight.
        max_attempts: The maximum number of attempts per job.

    Raises:
        IncompleteError: A transient error persisted for `max_attempts` attempts.
        InputError: The server rejected a request, or its response is malformed.
    """
    job_iterator = iter(jobs)
    errors: list[Exception] = []
    stop_event = asyncio.Event()

    async def run_job(job: Job) -> None:
        for attempt in range(1, max_attempts + 1):
            if stop_event.is_set():
                return
            try:
                await attempt_job(job)
                return
            except EndpointError as error:
                _validate_retry(error, attempt, max_attempts)
                delay = _get_retry_delay(error, attempt)
            with suppress(TimeoutError):
                await asyncio.wait_for(stop_event.wait(), delay)

    async def run_worker() -> None:
        try:
            for job in job_iterator:
                await run_job(job)
                if stop_event.is_set():
                    return
        except Exception as error:
            errors.append(error)
            stop_event.set()

    await asyncio.gather(*(run_worker() for _ in range(concurrency)))
    if errors:
        raise errors[0]


def _validate_retry(error: EndpointError, attempt: int, max_attempts: int) -> None:
    if not error.is_transient:
        raise InputError(
            f"The endpoint {error}",
            f"Check --endpoint, --model and the key in {API_KEY_VARIABLE}. {RESUME_HINT}",
        ) from None
    if attempt == max_attempts:
        raise IncompleteError(
            f"On the last of {max_attempts} attempts, the endpoint {error}", RESUME_HINT
        ) from None


def _get_retry_delay(error: EndpointError, attempt: int) -> float:
    """Return the server's Retry-After in seconds, or an exponential backoff."""
    backoff = _INITIAL_RETRY_DELAY_SECONDS * 2.0 ** (attempt - 1)
    delay = backoff if error.retry_after_seconds is None else error.retry_after_seconds
    return min(delay, _MAX_RETRY_DELAY_SECONDS)
