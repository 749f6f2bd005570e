"""Computing units in a process pool. Units are mostly small operations, which scale poorly over threads."""

import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

lazy import torch

from probeshift.errors import format_error
from probeshift.experiments.cell_tables import UnitResult
from probeshift.experiments.work_unit import BaseWorkUnit
from probeshift.runner.duration_estimate import estimate_seconds
from probeshift.runner.executor import UnitExecutor
from probeshift.runner.resources import get_available_memory_bytes, get_job_cpu_count, limit_child_threads
from probeshift.storage.paths import RunPaths
lazy from probeshift.models.devices import select_device

_MAX_PROCESS_COUNT = 4
_MIN_PARALLEL_SECONDS = 20  # Each process spends several seconds on imports.
_PROCESS_OVERHEAD_BYTES = 2**30

_worker_executor: UnitExecutor


@dataclass(frozen=True)
class UnitFailure:
    """The error that prevented a unit's result."""

    message: str
    traceback_text: str = ""


type UnitOutcome = UnitResult | UnitFailure


def _try_compute_unit(executor: UnitExecutor, run: RunPaths, unit: BaseWorkUnit) -> UnitOutcome:
    try:
        return executor.compute_unit(unit, run.get_unit_ledger_directory(unit.id))
    except Exception as error:
        return UnitFailure(format_error(error), traceback.format_exc())


def _initialize_worker(executor: UnitExecutor) -> None:
    global _worker_executor
    _worker_executor = executor
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_when_parent_exits, daemon=True).start()


def _exit_when_parent_exits() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _compute_unit_in_worker(run: RunPaths, unit: BaseWorkUnit) -> UnitOutcome:
    return _try_compute_unit(_worker_executor, run, unit)


def _submit_unit(pool: ProcessPoolExecutor, run: RunPaths, unit: BaseWorkUnit) -> Future[UnitOutcome]:
    """Submit `unit`, or return a failed future if a worker process has already died."""
    try:
        return pool.submit(_compute_unit_in_worker, run, unit)
    except BrokenProcessPool as error:
        future: Future[UnitOutcome] = Future()
        future.set_exception(error)
        return future


def _get_thread_count() -> int:
    thread_count = torch.get_num_threads()
    return min(thread_count, get_job_cpu_count() or thread_count)


def _select_process_count(executor: UnitExecutor, units: Sequence[BaseWorkUnit]) -> int:
    """Return the number of processes that the cores and memory allow for `units`, or 1 on an accelerator."""
    if not units or estimate_seconds(executor.plan, units) < _MIN_PARALLEL_SECONDS:
        return 1
    if select_device(executor.context.device).type != "cpu":
        return 1
    unit_bytes = max(
        experiment.estimate_worker_memory_bytes() for experiment in executor.experiments.values()
    )
    memory_limit = get_available_memory_bytes() // (_PROCESS_OVERHEAD_BYTES + unit_bytes)
    return max(1, min(_MAX_PROCESS_COUNT, _get_thread_count(), len(units), memory_limit))


def compute_units(
    executor: UnitExecutor, run: RunPaths, units: Sequence[BaseWorkUnit]
) -> Generator[tuple[BaseWorkUnit, UnitOutcome]]:
    """Compute `units`, in worker processes if that is estimated to be faster.

    Args:
        executor: Computes units in this process, and is copied to the workers.
        run: The attempt whose work directory receives the units' ledgers.
        units: The units to compute.

    Yields:
        Each unit with its result or failure, in completion order. Closing the generator kills the workers.
    """
    worker_units = [unit for unit in units if unit.runs_in_worker_process]
    process_count = _select_process_count(executor, worker_units)
    if process_count == 1:
        yield from ((unit, _try_compute_unit(executor, run, unit)) for unit in units)
        return
    pool = ProcessPoolExecutor(
        process_count,
        multiprocessing.get_context("spawn"),
        initializer=_initialize_worker,
        initargs=(executor.copy_for_worker_process(),),
    )
    try:
        with limit_child_threads(_get_thread_count() // process_count):  # submitting starts the workers
            units_by_future = {_submit_unit(pool, run, unit): unit for unit in worker_units}
        for unit in units:
            if not unit.runs_in_worker_process:
                yield unit, _try_compute_unit(executor, run, unit)
        for future in as_completed(units_by_future):
            try:
                outcome = future.result()
            except BrokenProcessPool:
                outcome = UnitFailure(
                    "A worker process died. If it ran out of memory, set OMP_NUM_THREADS=1."
                )
            yield units_by_future[future], outcome
    finally:
        for child in multiprocessing.active_children():
            child.kill()
        pool.shutdown(cancel_futures=True)
