"""Allocator tuning that keeps working arrays on the heap, where reuse causes no page faults."""

from functools import cache

import torch

_MAX_DYNAMIC_THRESHOLD_BYTES = 31 * 2**20


@cache
def raise_mmap_threshold() -> None:
    """Raise glibc's dynamic mmap threshold by allocating and freeing one large block. See mallopt(3).

    Blocks above the threshold are unmapped when freed, and the resulting page faults cost up to a third of a
    small model's run time. Other allocators are unaffected.
    """
    torch.empty(_MAX_DYNAMIC_THRESHOLD_BYTES, dtype=torch.uint8, device="cpu")
