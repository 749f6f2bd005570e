"""A time limit for one function call, on every platform and in every thread."""

import multiprocessing
import signal
import threading
from collections.abc import Callable
from functools import cache
from multiprocessing.pool import Pool
from typing import NoReturn

_WORKER_LOCK = threading.Lock()


class _AlarmInterrupt(BaseException):
    """Not an `Exception`, so that the interrupted library does not catch it."""


def _raise_interrupt(*_: object) -> NoReturn:
    raise _AlarmInterrupt


@cache
def _start_worker(initializer: Callable[[], object]) -> Pool:
    worker = multiprocessing.get_context("spawn").Pool(1)
    worker.apply(initializer)
    return worker


def call_with_timeout[Result](
    function: Callable[[], Result], timeout_seconds: float, initializer: Callable[[], object]
) -> Result:
    """Call a function under a timer signal or, on Windows and outside the main thread, in a worker process.

    Args:
        function: A picklable function.
        timeout_seconds: The time limit.
        initializer: A picklable function that performs the imports. Its time does not count.

    Returns:
        The result of `function`.

    Raises:
        TimeoutError: The limit was exceeded.
    """
    if hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread():
        initializer()
        previous_handler = signal.signal(signal.SIGALRM, _raise_interrupt)
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, timeout_seconds, timeout_seconds)
                return function()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except _AlarmInterrupt:
            raise TimeoutError from None
        finally:
            signal.signal(signal.SIGALRM, previous_handler)
    with _WORKER_LOCK:
        worker = _start_worker(initializer)
        try:
            return worker.apply_async(function).get(timeout_seconds)
        except multiprocessing.TimeoutError:
            worker.terminate()
            _start_worker.cache_clear()
            raise TimeoutError from None
