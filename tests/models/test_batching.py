import random

import pytest
import torch

from probeshift.errors import InputError
from probeshift.models.batching import build_length_batches, map_batches
from probeshift.models.devices import select_device


def test_batches_partition_rows_within_token_budget():
    rng = random.Random(0)
    for _ in range(50):
        lengths = [rng.randint(1, 120) for _ in range(rng.randint(0, 60))]
        batches = build_length_batches(lengths, 100)
        assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
        assert all(
            len(batch) == 1 or len(batch) * max(lengths[row] for row in batch) <= 100 for batch in batches
        )


def test_out_of_memory_batch_is_split_and_retried():
    def process_batch(batch, max_batch_size=2):
        if len(batch) > max_batch_size:
            torch.empty(2**60, dtype=torch.uint8)
        return [10 * row for row in batch]

    assert map_batches(process_batch, [3, 1, 4, 1, 5, 9, 2], 100) == [0, 10, 20, 30, 40, 50, 60]
    with pytest.raises(InputError, match="single text"):
        map_batches(lambda batch: process_batch(batch, max_batch_size=0), [1, 2], 100)


def test_other_failures_are_not_retried():
    with pytest.raises(RuntimeError, match="size"):
        map_batches(lambda batch: torch.ones(2) + torch.ones(3), [1, 2], 100)


@pytest.mark.parametrize(
    ("gpu_count", "has_mps", "expected"), [(2, False, "cuda:0"), (0, True, "mps"), (0, False, "cpu")]
)
def test_select_device_prefers_accelerators_and_rejects_unavailable_device(
    monkeypatch, gpu_count, has_mps, expected
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    assert (str(select_device(None)), str(select_device("cpu"))) == (expected, "cpu")
    with pytest.raises(InputError, match=f"Choose from: {expected}"):
        select_device("cuda:2")
