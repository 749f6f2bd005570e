"""Concurrent inference on a CPU: two batches at a time, each on half of the threads.

Python code and the small operations between matrix products use about one core, so two batches overlap well.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch

from probeshift.models.batching import run_batches

_REPLICA_COUNT = 2
_MIN_LAST_BATCH_RATIO = 0.7


def _copy_with_shared_weights(model: Any) -> Any:
    """Copy the modules and hooks, which hold per-batch state, but not the tensors."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    tensors = [*model.parameters(), *model.buffers(), *filter(torch.is_tensor, attributes)]
    return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})


def _set_thread_count(count: int) -> None:
    torch.get_num_threads()  # forces torch's per-thread initialization, which would reset the count
    torch.set_num_threads(count)


class ModelReplicaPool:
    """Runs batches on replicas of a fully configured model, whose hooks must not capture its modules."""

    def __init__(self, model: Any, *, is_tested: bool = True) -> None:
        self._replicas = [model]
        # An untested architecture may hold state that replicas would share.
        if model.device.type == "cpu" and is_tested and torch.backends.openmp.is_available():
            self._replicas += [_copy_with_shared_weights(model) for _ in range(1, _REPLICA_COUNT)]

    def run_batches[Result](
        self, process_batch: Callable[[Any, list[int]], Result], batches: Iterable[list[int]]
    ) -> Iterator[tuple[list[int], Result]]:
        """Process batches as `batching.run_batches` does, concurrently where possible.

        Args:
            process_batch: Computes the result from a model replica and a list of row indices.
            batches: The row indices of each batch.

        Yields:
            The row indices that were processed together and their result, in the order of `batches`.
        """
        batches, thread_count = list(batches), torch.get_num_threads()
        # An unpaired or short last batch would leave a replica idle, so it runs on all threads.
        is_last_batch_short = len(batches) > 1 and len(batches[-1]) < _MIN_LAST_BATCH_RATIO * len(batches[-2])
        concurrent_count = (len(batches) - is_last_batch_short) // _REPLICA_COUNT * _REPLICA_COUNT
        if concurrent_count and len(self._replicas) == _REPLICA_COUNT and not thread_count % _REPLICA_COUNT:
            yield from self._run_concurrently(process_batch, batches[:concurrent_count], thread_count)
            batches = batches[concurrent_count:]
        yield from run_batches(partial(process_batch, self._replicas[0]), batches)

    def _run_concurrently[Result](
        self, process_batch: Callable[[Any, list[int]], Result], batches: list[list[int]], thread_count: int
    ) -> Iterator[tuple[list[int], Result]]:
        idle_replicas: SimpleQueue[Any] = SimpleQueue()
        for model in self._replicas:
            idle_replicas.put(model)

        def run_on_idle_replica(batch: list[int]) -> list[tuple[list[int], Result]]:
            model = idle_replicas.get()
            try:
                return list(run_batches(partial(process_batch, model), [batch]))
            finally:
                idle_replicas.put(model)

        executor = ThreadPoolExecutor(
            _REPLICA_COUNT, initializer=_set_thread_count, initargs=(thread_count // _REPLICA_COUNT,)
        )
        try:
            for results in executor.map(run_on_idle_replica, batches):
                yield from results
        finally:
            executor.shutdown(cancel_futures=True)
            torch.set_num_threads(thread_count)  # the workers changed the default for new threads
