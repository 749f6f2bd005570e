"""Recent replies by `Idempotency-Key`, in bounded memory."""

import asyncio
import sys
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from weakref import WeakValueDictionary

from probeshift.endpoint.completions import Reply
from probeshift.errors import RequestConflictError

MAX_CACHE_BYTES = 2**24
_ENTRY_OVERHEAD_BYTES = 700


class IdempotencyCache:
    """Answers a retry without the upstream. A released head has no ledger that could."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, tuple[str, Reply]] = OrderedDict()
        self._size_bytes = 0
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def get_or_compute(
        self, key: str, request_digest: str, compute_reply: Callable[[], Awaitable[Reply]]
    ) -> Reply:
        """Return the cached reply, or compute it. Concurrent calls with one key run in turn.

        Args:
            key: The idempotency key.
            request_digest: Identifies the request's content.
            compute_reply: Called if `key` has no reply. A failure is not cached.

        Returns:
            The reply.

        Raises:
            RequestConflictError: `key` was used with another `request_digest`.
        """
        async with self._locks.setdefault(key, asyncio.Lock()):
            if key in self._entries:
                stored_digest, reply = self._entries[key]
                if stored_digest != request_digest:
                    raise RequestConflictError("The idempotency key was used for a different request.")
                return reply
            reply = await compute_reply()
            self._entries[key] = request_digest, reply
            self._size_bytes += _estimate_size(reply)
            while self._size_bytes > MAX_CACHE_BYTES:
                _, (_, oldest_reply) = self._entries.popitem(last=False)
                self._size_bytes -= _estimate_size(oldest_reply)
            return reply


def _estimate_size(reply: Reply) -> int:
    return sys.getsizeof(reply.text) + _ENTRY_OVERHEAD_BYTES
