"""Runs whose probe and entailment units are computed in spawned worker processes."""

import json
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, wait

import pytest
import torch

from probeshift.plan.grid import list_work_units
from probeshift.runner import parallel
from probeshift.runner.executor import UnitExecutor
from tests.audit.tampering import RUN_DIRECTORY
from tests.studies import run_cli


class RecordingExecutor(UnitExecutor):
    """Records the pid of each worker, and injects `failure_mode` into the last unit that workers compute."""

    def compute_unit(self, unit, ledger_directory):
        (self.pid_directory / str(os.getpid())).touch()
        if unit == list_work_units(self.plan)[-1]:
            if self.failure_mode == "exception":
                raise RuntimeError("injected worker exception")
            if self.failure_mode == "sigkill":
                os.kill(os.getpid(), signal.SIGKILL)
        return super().compute_unit(unit, ledger_directory)


@pytest.fixture
def run_with_workers(frozen, tmp_path, monkeypatch):
    """Runs `tiny` with two cores, enough memory, a cold activation cache and no minimum duration."""
    pid_directory = tmp_path / "pids"
    pid_directory.mkdir()
    copy_executor = UnitExecutor.copy_for_worker_process

    def run_study(failure_mode=None, expected_exit_code=0):
        def create_worker_executor(executor):
            copy = copy_executor(executor)
            copy.__class__, copy.failure_mode, copy.pid_directory = (
                RecordingExecutor,
                failure_mode,
                pid_directory,
            )
            return copy

        with monkeypatch.context() as patch:
            patch.setenv("PROBESHIFT_CACHE", str(tmp_path / "cache"))
            patch.setattr(parallel, "_MIN_PARALLEL_SECONDS", 0)
            patch.setattr(torch, "get_num_threads", lambda: 2)
            patch.setattr(parallel, "get_available_memory_bytes", lambda: 2**40)
            patch.setattr(UnitExecutor, "copy_for_worker_process", create_worker_executor)
            outcome = run_cli(frozen, "run", "tiny", "--device", "cpu", expected_exit_code=expected_exit_code)
        assert multiprocessing.active_children() == []
        return outcome, {int(path.name) for path in pid_directory.iterdir()}

    return run_study


def read_file_digests(repository):
    return json.loads((repository / RUN_DIRECTORY / "manifest.json").read_text())["files"]


def assert_resumes(repository, reference):
    """Returns the number of units that the failed run had stored."""
    unit_count = len(list((repository / RUN_DIRECTORY).glob("work/units/*.json")))
    assert run_cli(repository, "status", "tiny", "--json").json["studies"][0]["state"] == "crashed"
    assert f"{unit_count} of 14 units are already done" in run_cli(repository, "run", "tiny").stderr
    assert read_file_digests(repository) == read_file_digests(reference)
    run_cli(repository, "audit", "--strict")
    return unit_count


def test_worker_processes_store_the_same_bytes_as_one_process(run_with_workers, frozen, finished):
    _, worker_pids = run_with_workers()
    assert len(worker_pids) == 2 and os.getpid() not in worker_pids
    assert read_file_digests(frozen) == read_file_digests(finished)
    run_cli(frozen, "audit", "--strict")


def test_worker_exception_fails_one_unit_and_the_run_resumes(run_with_workers, frozen, finished):
    outcome, _ = run_with_workers("exception", expected_exit_code=3)
    assert "1 of 14 units failed" in outcome.stderr and "injected worker exception" in outcome.stderr
    assert "`probeshift run tiny` retries" in outcome.stderr and "Traceback" not in outcome.stderr
    [error_file] = (frozen / RUN_DIRECTORY).glob("work/units/*.error")
    assert "Traceback" in error_file.read_text()
    assert assert_resumes(frozen, finished) == 13


def test_killed_worker_keeps_stored_units_and_the_run_resumes(run_with_workers, frozen, finished):
    outcome, _ = run_with_workers("sigkill", expected_exit_code=3)
    assert "A worker process died" in outcome.stderr and "Traceback" not in outcome.stderr
    # Only the killed unit and the unit in progress in the other worker are lost.
    assert assert_resumes(frozen, finished) in (12, 13)


def test_worker_killed_during_submission_is_reported_and_the_run_resumes(
    run_with_workers, frozen, finished, monkeypatch
):
    submit = ProcessPoolExecutor.submit

    def submit_and_kill_workers(executor, *arguments):
        future = submit(executor, *arguments)
        for child in multiprocessing.active_children():
            child.kill()
        assert wait([future], timeout=120).done
        return future

    monkeypatch.setattr(ProcessPoolExecutor, "submit", submit_and_kill_workers)
    outcome, _ = run_with_workers(expected_exit_code=3)
    assert "12 of 14 units failed" in outcome.stderr and "A worker process died" in outcome.stderr
    assert assert_resumes(frozen, finished) == 2
