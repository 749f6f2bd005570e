"""The memory and CPUs that this process may use, which in a job or a container are fewer than the machine's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def _read_integer_variable(name: str) -> int:
    """Return the value of the environment variable `name`, or 0 if it is not set to a number."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def get_job_cpu_count() -> int | None:
    """Return the CPUs that Slurm allocated to this job on this node, or None outside a job."""
    return _read_integer_variable("SLURM_CPUS_ON_NODE") or None


def _iter_cgroup_memory_limits() -> Iterator[int]:
    """Yield the limits of this process's control group and its ancestors, under cgroup version 1 or 2."""
    if not _CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        group, file_name = Path(name.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
        for ancestor in (group, *group.parents):
            with suppress(OSError, ValueError):  # another controller's group, or "max"
                yield int((_CGROUP_ROOT / controllers / ancestor / file_name).read_text())


def get_available_memory_bytes() -> int:
    """Return the memory that child processes may use: the least of the machine's, the cgroup's and the job's."""
    job_megabytes = _read_integer_variable("SLURM_MEM_PER_NODE") or (
        _read_integer_variable("SLURM_MEM_PER_CPU") * (get_job_cpu_count() or 1)
    )
    limits = [limit for limit in (job_megabytes * 2**20, *_iter_cgroup_memory_limits()) if limit]
    used_bytes = psutil.Process().memory_info().rss
    return int(min([psutil.virtual_memory().available, *(limit - used_bytes for limit in limits)]))


@contextmanager
def limit_child_threads(thread_count: int) -> Iterator[None]:
    """Limit the processes started in the block to `thread_count` threads. Libraries read this on import."""
    previous_values = {name: os.environ[name] for name in _THREAD_VARIABLES if name in os.environ}
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(thread_count)))
    try:
        yield
    finally:
        for name in _THREAD_VARIABLES:
            del os.environ[name]
        os.environ.update(previous_values)
