"""Thread limits for timing. Separate from `timing`, which must not import torch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Limit torch and the BLAS libraries to `thread_count` threads."""
    original_count = torch.get_num_threads()
    with threadpool_limits(thread_count):
        torch.set_num_threads(thread_count)
        try:
            yield
        finally:
            torch.set_num_threads(original_count)
