import os
import subprocess
import sys

import psutil
import pytest

from probeshift.runner import resources

MEBIBYTE = 2**20


@pytest.mark.parametrize(
    ("variables", "membership", "files"),
    [
        ({"SLURM_MEM_PER_NODE": "100"}, "0::/", {}),
        ({"SLURM_MEM_PER_CPU": "25", "SLURM_CPUS_ON_NODE": "4"}, "0::/", {"memory.max": "max"}),
        (
            {"SLURM_MEM_PER_NODE": "0"},
            "0::/job/step",
            {"job/memory.max": 100 * MEBIBYTE, "job/step/memory.max": "max"},
        ),
        ({}, "3:cpu:/job\n2:memory:/job", {"memory/job/memory.limit_in_bytes": 100 * MEBIBYTE}),
    ],
)
def test_available_memory_is_the_jobs_limit_less_this_process(
    tmp_path, monkeypatch, variables, membership, files
):
    for name, content in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(os, "environ", variables)
    expected = 100 * MEBIBYTE - psutil.Process().memory_info().rss
    assert resources.get_available_memory_bytes() == pytest.approx(expected, abs=5 * MEBIBYTE)


def test_child_process_imports_numpy_under_the_thread_limit(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    environment = dict(os.environ)
    script = "import numpy, threadpoolctl; print({pool['num_threads'] for pool in threadpoolctl.threadpool_info()})"
    with resources.limit_child_threads(1):
        assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "{1}"
    assert dict(os.environ) == environment
