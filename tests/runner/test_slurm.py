"""`run --slurm` against stub Slurm executables. The submitted scripts are really executed."""

import json

import pytest

from probeshift.study import background
from probeshift.study.project import Project
from tests.audit.tampering import RUN_DIRECTORY
from tests.runner.slurm_stub import SlurmStub
from tests.studies import run_cli, run_git


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    return SlurmStub(tmp_path / "slurm", monkeypatch)


def get_status(repository):
    return run_cli(repository, "status", "tiny", "--json").json["studies"][0]


def test_submitted_scripts_complete_the_study_despite_lost_tasks(slurm, frozen, finished):
    repository = frozen.rename(frozen.with_name("it's 100% $HOME"))
    outcome = run_cli(repository, "run", "tiny", "--slurm", "--shards", "3", "--sbatch=--gres=gpu:1")
    assert "Queued Slurm jobs: 1, 2." in outcome.stderr
    array_options, final_options = slurm.read_options(1), slurm.read_options(2)
    assert array_options.pop("--array") == "1-3" and final_options.pop("--dependency") == "afterany:1"
    assert array_options == final_options and array_options["--gres"] == "gpu:1"
    assert array_options["--output"].endswith(f"it's 100%% $HOME/{RUN_DIRECTORY}/work/slurm/%j.log")
    assert (repository / RUN_DIRECTORY / "work/slurm").is_dir()

    slurm.execute_job(1, task_ids=[3])
    status = get_status(repository)
    assert (status["state"], status["units_done"]) == ("queued", 4)
    slurm.execute_job(2)

    assert (
        get_status(repository)["state"] == "complete" and run_git(repository, "status", "--porcelain") == ""
    )
    actual, expected = (
        json.loads((root / RUN_DIRECTORY / "manifest.json").read_text()) for root in (repository, finished)
    )
    assert actual["files"] == expected["files"]
    run_cli(repository, "audit", "--strict")


def test_array_has_at_most_one_task_per_unit(slurm, frozen):
    run_cli(frozen, "run", "tiny", "--slurm", "--shards", "99")
    assert slurm.read_options(1)["--array"] == "1-14"


def test_complete_study_submits_no_job(slurm, finished):
    assert "none needed" in run_cli(finished, "run", "tiny", "--slurm").stderr
    assert slurm.list_queued_jobs() == []


@pytest.mark.parametrize(("rejected_job", "cancelled_jobs"), [(1, []), (2, [1])])
def test_rejected_submission_leaves_no_job_and_can_be_retried(slurm, frozen, rejected_job, cancelled_jobs):
    slurm.reject_request(rejected_job, "sbatch: error: invalid partition specified: gpu")
    error = run_cli(frozen, "run", "tiny", "--slurm", expected_exit_code=2).stderr
    assert "invalid partition specified: gpu" in error and "--sbatch" in error
    assert slurm.list_queued_jobs() == [] and slurm.list_cancelled_jobs() == cancelled_jobs
    assert get_status(frozen)["state"] == "stopped"
    status = run_cli(frozen, "run", "tiny", "--slurm", "--json").json
    assert (status["state"], status["run"]) == ("queued", "v1-1")


@pytest.mark.parametrize("options", [[], ["--sbatch=--clusters=local,remote"]])
def test_queued_jobs_block_abandon_and_resubmission_until_cancelled(slurm, frozen, monkeypatch, options):
    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    run_cli(frozen, "run", "tiny", "--slurm", *options)
    final_options = slurm.read_options(2)
    assert final_options["--dependency"] == "afterany:1"
    assert final_options.get("--clusters") == ("remote" if options else None)
    assert "still queued" in run_cli(frozen, "run", "tiny", "--slurm", expected_exit_code=3).stderr
    assert slurm.list_queued_jobs() == [1, 2]
    abandon_arguments = ["run", "tiny", "--abandon", "--reason", "Wrong partition"]
    assert "still queued" in run_cli(frozen, *abandon_arguments, expected_exit_code=3).stderr
    background.cancel_run(Project(frozen).get_study("tiny"))
    assert slurm.list_cancelled_jobs() == [2, 1]
    run_cli(frozen, *abandon_arguments)


@pytest.mark.parametrize(
    ("message", "expected_state"),
    [
        ("slurm_load_jobs error: Invalid job id specified", "stopped"),
        ("slurm_load_jobs error: Socket timed out on send/recv operation", "queued"),
    ],
)
def test_squeue_error_means_ended_only_for_unknown_job_ids(slurm, frozen, message, expected_state):
    run_cli(frozen, "run", "tiny", "--slurm")
    slurm.reject_request("squeue", message)
    assert get_status(frozen)["state"] == expected_state
