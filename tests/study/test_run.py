import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest

import probeshift
from probeshift.experiments.methods import METHODS, Method
from probeshift.experiments.probe_stability.records import ShiftRow
from probeshift.storage.paths import RunPaths
from probeshift.storage.progress import ProgressReader
from probeshift.study import background
from probeshift.study.project import Project
from probeshift.study.reproduce import diff_rows
from tests.audit.tampering import RUN_DIRECTORY, list_findings, replace_in_file
from tests.studies import run_cli, run_git


def read_file_digests(directory, run=RUN_DIRECTORY):
    return json.loads((directory / run / "manifest.json").read_text())["files"]


def get_study_status(directory):
    return run_cli(directory, "status", "tiny", "--json").json["studies"][0]


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def count_stored_units(directory):
    return len(list((directory / RUN_DIRECTORY).glob("work/units/*.json")))


def test_results_have_the_public_keys_in_json_and_in_python(finished):
    results = run_cli(finished, "results", "tiny", "--json").json
    assert [row["id"] for row in results["hypotheses"]] == [
        *(f"H{number}" for number in range(1, 7)),
        *(f"A{number}" for number in range(1, 6)),
    ]
    assert {"verdict", "estimate", "interval", "threshold", "p_holm"} <= results["hypotheses"][0].keys()
    assert {
        "concept",
        "shift",
        "model",
        "estimator",
        "id_accuracy",
        "ood_accuracy",
        "accuracy_drop",
        "rotation",
        "rotation_raw",
    } <= results["cells"][0].keys()
    assert {row["mechanism"] for row in results["curves"]} == {"bon", "privbon", "itp", "privitp"}
    assert results["leaderboard"] and results["budget"]["epsilon"] == 20
    tables = probeshift.load_results("tiny", root=finished)
    assert tables.digest == results["digest"]
    assert tables["cells"].accuracy_drop.tolist() == [cell["accuracy_drop"] for cell in results["cells"]]


def test_each_reward_models_verdicts_are_printed(finished):
    output = " ".join(run_cli(finished, "results", "tiny").stdout.split())
    remaining_output = output.partition("Private Best-of-N: tests and tables")[2]
    for outcome in run_cli(finished, "results", "tiny", "--json").json["hypotheses"][6:]:
        assert {"pool: good", "pool: bad"} <= {test["name"] for test in outcome["tests"]}
        remaining_output = remaining_output.partition(f" {outcome['id']} ")[2]
        section = re.split(r" A\d ", remaining_output)[0]
        for test in outcome["tests"]:
            assert re.search(rf"{re.escape(test['name'])}( \(gate\))? {test['verdict']}", section)


def test_complete_run_is_never_run_again(finished):
    head = run_git(finished, "rev-parse", "HEAD")
    assert "as registered" in run_cli(finished, "--no-tui", "tiny").stdout
    assert run_git(finished, "rev-parse", "HEAD") == head


def test_stored_files_contain_no_input_text_or_local_path(finished):
    committed = run_git(finished, "log", "--patch", "--format=", "--", "prereg", "runs")
    text = json.loads((finished / "concepts/concept0.jsonl").read_text().splitlines()[0])["text"]
    assert text not in committed and "stages" not in committed


def test_killed_run_resumes_to_the_same_bytes(frozen, finished, tmp_path, monkeypatch):
    monkeypatch.setenv("PROBESHIFT_CACHE", str(tmp_path / "cold"))
    launch = background.launch_command(Project(frozen).get_study("tiny"), "run")
    wait_until(lambda: count_stored_units(frozen) >= 2 or not launch.is_running)
    assert get_study_status(frozen)["state"] == "running"
    assert "another process" in run_cli(frozen, "run", "tiny", expected_exit_code=3).stderr
    wait_until(lambda: count_stored_units(frozen) >= 5 or not launch.is_running)
    os.kill(launch.process.pid, signal.SIGKILL)
    launch.process.wait()
    assert get_study_status(frozen)["state"] == "crashed"
    run_cli(frozen, "results", "tiny", expected_exit_code=3)
    assert "already done" in run_cli(frozen, "run", "tiny").stderr
    assert read_file_digests(frozen) == read_file_digests(finished)
    run_cli(frozen, "audit", "--strict")


def test_cancellation_keeps_finished_units(frozen):
    study = Project(frozen).get_study("tiny")
    launch = background.launch_command(study, "run")
    wait_until(lambda: count_stored_units(frozen) >= 1 or not launch.is_running)
    background.cancel_run(study)
    assert launch.process.wait() == 3 and "resumes" in launch.read_error_message()
    assert ProgressReader(frozen / RUN_DIRECTORY / "work/events").poll().state == "cancelled"
    assert get_study_status(frozen)["state"] == "stopped" and count_stored_units(frozen) >= 1


def test_shards_need_no_git_and_give_the_same_bytes(frozen, finished, monkeypatch):
    assert "--prepare" in run_cli(frozen, "run", "tiny", "--shard", "1/4", expected_exit_code=2).stderr
    run_cli(frozen, "run", "tiny", "--prepare")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        for index in (3, 1, 4, 2):
            run_cli(frozen, "run", "tiny", "--shard", f"{index}/4")
    assert get_study_status(frozen)["units_done"] == get_study_status(frozen)["units"] == 14
    next((frozen / RUN_DIRECTORY).glob("work/units/*.json")).write_text('{"torn')
    assert "13 of 14" in run_cli(frozen, "run", "tiny").stderr
    assert read_file_digests(frozen) == read_file_digests(finished)
    run_cli(frozen, "audit", "--strict")


@pytest.mark.parametrize("shard", ["0/4", "5/4", "two", ""])
def test_invalid_shard_is_rejected(frozen, shard):
    assert "1/4 to 4/4" in run_cli(frozen, "run", "tiny", "--shard", shard, expected_exit_code=2).stderr


def test_failed_unit_does_not_stop_the_rest_and_is_retried(frozen, finished):
    run_cli(frozen, "run", "tiny", "--prepare")
    blocking_file = frozen / RUN_DIRECTORY / "work/ledgers"
    blocking_file.write_text("a file at a directory path")
    assert "2 of 14 units failed" in run_cli(frozen, "run", "tiny", expected_exit_code=3).stderr
    assert "units failed" in get_study_status(frozen)["cause"] and count_stored_units(frozen) == 12
    blocking_file.unlink()
    run_cli(frozen, "run", "tiny")
    assert read_file_digests(frozen) == read_file_digests(finished)


def test_results_written_but_not_committed_are_committed_on_resume(finished):
    run_git(finished, "reset", "--quiet", "HEAD~1")
    assert "not committed" in list_findings(finished, "could not check", expected_exit_code=3)[0]
    run_cli(finished, "--no-tui")
    assert run_git(finished, "status", "--porcelain") == ""


def test_abandoned_attempt_remains_recorded(frozen):
    run_cli(frozen, "run", "tiny", "--abandon", "--reason", "Nothing yet", expected_exit_code=2)
    run_cli(frozen, "run", "tiny", "--prepare")
    run_cli(frozen, "run", "tiny", "--abandon", expected_exit_code=2)
    run_cli(frozen, "run", "tiny", "--abandon", "--reason", "Wrong node")
    assert run_cli(frozen, "run", "tiny", "--json").json["run"] == "v1-2"
    assert "Wrong node" in list_findings(frozen, "listed", "--strict", expected_exit_code=0)[0]


def test_another_method_version_is_rejected(frozen, monkeypatch):
    monkeypatch.setitem(METHODS, 3, Method(3))
    assert "method version 2" in run_cli(frozen, "run", "tiny", expected_exit_code=2).stderr


def test_reproduce_matches_and_creates_no_attempt(finished):
    reproduction = run_cli(finished, "reproduce", "tiny", "--sample", "99", "--json").json
    assert reproduction["agrees"] and len(reproduction["differences"]) == 14
    assert run_git(finished, "status", "--porcelain") == ""


def test_reproduce_tolerates_seed_noise_but_not_a_changed_mean():
    def build_row(*accuracies):
        names = {"cell": "c", "model": "m", "concept": "c", "estimator": "mlp", "shift": "length"}
        return [ShiftRow(status="done", ood_accuracy=list(accuracies), **names)]

    stored = build_row(0.6, 0.7, 0.8)
    assert not diff_rows(stored, build_row(0.63, 0.7, 0.8), 0.02)
    for forged in (build_row(0.63, 0.73, 0.83), build_row(None, 0.7, 0.8), build_row()):
        assert [change.field for change in diff_rows(stored, forged, 0.02)] == ["c.ood_accuracy"]


def test_reproduce_finds_rows_forged_before_their_commit(finished):
    run_git(finished, "reset", "--quiet", "HEAD~1")
    for unit in (finished / RUN_DIRECTORY).glob("work/units/*.json"):
        if "concept0" in unit.read_text() and '"r_id"' in unit.read_text():
            replace_in_file(unit, '"r_id":0.', '"r_id":-0.')
    run_cli(finished, "--no-tui")
    assert (
        "r_id: stored -0."
        in run_cli(finished, "reproduce", "tiny", "--sample", "99", expected_exit_code=1).stdout
    )


@pytest.mark.slow
@pytest.mark.skipif(
    not shutil.which("sbatch") or "SLURM_CONF" not in os.environ, reason="needs a Slurm of its own"
)
def test_slurm_array_with_a_killed_task_gives_the_same_bytes(frozen, finished):
    run_cli(frozen, "run", "tiny", "--slurm", "--shards", "4", "--sbatch=--time=10")
    array = ProgressReader(frozen / RUN_DIRECTORY / "work/events").poll().job_ids[0]
    wait_until(lambda: get_study_status(frozen)["state"] == "running")
    subprocess.run(["scontrol", "requeue", f"{array}_1"], check=True)
    subprocess.run(["scontrol", "update", f"JobId={array}_1", "StartTime=now"], check=False)
    subprocess.run(["scancel", "--signal=KILL", f"{array}_2"], check=True)
    wait_until(
        lambda: (
            get_study_status(frozen)["state"] == "complete" and not run_git(frozen, "status", "--porcelain")
        )
    )
    assert read_file_digests(frozen) == read_file_digests(finished)
    subprocess.run([sys.executable, "-m", "probeshift", "audit", "--strict"], cwd=frozen, check=True)


def test_results_are_not_committed_to_a_branch_that_lacks_the_attempt(finished, monkeypatch):
    run_git(finished, "reset", "--quiet", "--hard", "HEAD~1")
    with monkeypatch.context() as patch:
        patch.setattr(
            "probeshift.study.run.run_missing_units",
            lambda *_: run_git(finished, "switch", "-c", "paper", "HEAD~2"),
        )
        assert "Switch back" in run_cli(finished, "run", "tiny", expected_exit_code=3).stderr
    run_git(finished, "switch", "--quiet", "main")
    run_cli(finished, "--no-tui")


def test_two_workers_on_one_unit_write_separate_ledgers(tmp_path, monkeypatch):
    run = RunPaths(1, 1, tmp_path)
    for pid in (1, 2):
        monkeypatch.setattr("os.getpid", lambda pid=pid: pid)
        run.get_unit_ledger_directory("unit").mkdir(parents=True)
        (ledger := run.get_unit_ledger_directory("unit") / "privbon.jsonl").touch()
        os.utime(ledger, (pid, pid))
    assert run.list_active_ledgers() == [ledger]
