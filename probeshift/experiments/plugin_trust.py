"""The user's permission to execute plug-in code. A cloned study's plug-ins are somebody else's code."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_trusted = ContextVar("plugins_are_trusted", default=False)


@contextmanager
def trust_plugins(is_trusted: bool = True) -> Iterator[None]:
    """Allow plug-in code to execute within the block, if `is_trusted`."""
    with _is_trusted.set(is_trusted):
        yield


def are_plugins_trusted() -> bool:
    """Return whether the caller is within `trust_plugins`."""
    return _is_trusted.get()
