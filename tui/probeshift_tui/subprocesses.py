"""Awaitable wrappers for subprocesses, which keep the event loop responsive."""

import asyncio

from probeshift.errors import InputError, ProbeShiftError
from probeshift.study.background import ProcessHandle

EXPECTED_ERRORS = (ProbeShiftError, OSError)
"""Exceptions that a screen displays as a message, without a traceback."""

_POLL_INTERVAL_SECONDS = 0.05


async def wait_for_process(handle: ProcessHandle) -> None:
    """Wait for a command to exit. Cancellation leaves it running, so that a commit is never interrupted.

    Args:
        handle: The command's process.

    Raises:
        InputError: With the command's error message, if it fails.
    """
    while handle.is_running:
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
    if message := handle.read_error_message():
        raise InputError(message)
