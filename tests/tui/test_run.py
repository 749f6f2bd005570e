"""Tests of the run screen, driven by event files and ledgers."""

import json
import os
import shutil
import signal
import subprocess
import time

import pytest

from probeshift.plan.serialization import serialize_with_digest, to_document
from probeshift.privacy import PrivBoN
from probeshift.privacy.budget import Budget
from probeshift.privacy.config import PrivacySettings
from probeshift.privacy.ledger import OpenEvent
from probeshift.runner.duration_estimate import estimate_stages
from probeshift.serving.state import PrivateState
from probeshift.storage.events import EventLog
from probeshift.storage.progress import ProgressReader
from probeshift.study.background import ProcessHandle
from probeshift.study.project import Study
from probeshift.study.release import get_release_ledger_path
from probeshift.study.status import get_current_run
from tests.studies import run_cli
from tests.tui.driver import open_app

MECHANISM = PrivBoN(sensitivity=0.1, sigma=0.25)


@pytest.fixture
def prepared(frozen):
    run_cli(frozen, "run", "tiny", "--prepare")
    return Study(frozen, "tiny")


def open_ledger_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("wb")


async def test_meter_tracks_ledger_and_results_stay_hidden(prepared):
    run = get_current_run(prepared)
    worker = EventLog(run.events_directory, estimate_stages(prepared.read_latest_plan()))
    with open_ledger_file(run.get_unit_ledger_directory("unit") / "privbon.jsonl") as stream:
        budget = Budget.open_ledger(
            OpenEvent.from_settings(PrivacySettings(epsilon=2.0), "acc[dev] [/INST]"), MECHANISM, 1.0, stream
        )
        async with open_app(prepared.root, "tiny") as driver:
            await driver.wait_for_text(
                "running", "spent 0 ▒ reserved 0 ░ left 2", "acc[dev] [/INST]", "assumed"
            )
            query = budget.reserve_query()
            await driver.wait_for_text("spent 0 ▒ reserved 0.8 ░ left 1.2")
            budget.settle_query(query)
            await driver.wait_for_text("spent 0.8 ▒ reserved 0 ░ left 1.2", "charge ε 0.8 of at most 1")
            budget.settle_query(budget.reserve_query())
            await driver.wait_for_text("Answered 2; 0 left ■ exhausted")
            await driver.navigate_to("3", "has no complete run")
            await driver.navigate_to("escape", "Watch the run")
            worker.write_event("error", "Out of memory [/INST] \x1b[2J")
            await driver.wait_for_text("crashed")
            await driver.navigate_to("enter", r"Out of memory [/INST] \x1b[2J", "Press enter to resume")
    worker.close()


async def test_progress_tolerates_partial_event_line(prepared):
    events, stages = get_current_run(prepared).events_directory, estimate_stages(prepared.read_latest_plan())
    submitter = EventLog(events, stages)
    submitter.write_event("queued", "Queued.", jobs=["41", "42"])
    submitter.close()

    def format_event(kind, **fields):
        return json.dumps({"format": 1, "time": time.time(), "kind": kind, **fields}) + "\n"

    done_events = [format_event("done", unit=f"unit {index}", stage="Probes: model") for index in range(3)]
    (events / "a.jsonl").write_text(format_event("started", host="node-a") + done_events[0])
    (events / "b.jsonl").write_text(
        format_event("started", host="node-b") + done_events[1] + done_events[2][:30]
    )
    async with open_app(prepared.root, "tiny") as driver:
        await driver.wait_for_text("running", "Slurm jobs 41 and 42", "2/10")
        with (events / "b.jsonl").open("a") as stream:
            stream.write(done_events[2][30:])
        await driver.wait_for_text("3/10")


async def test_run_start_failure_displays_error(frozen):
    (frozen / "pool.jsonl").unlink()
    async with open_app(frozen, "tiny", start_run=True) as driver:
        await driver.wait_for_text("✗ There is no file", "Press enter to run it")


async def test_meter_displays_release_budget(frozen, tmp_path, monkeypatch):
    monkeypatch.setenv("PROBESHIFT_STATE", str(tmp_path / "state"))
    study = Study(frozen, "tiny")
    plan = study.read_latest_plan()
    head = {"kind": "shards", "shards": 10, "unit": "pair", "dtype": "float32"}
    release = {"data_id": "ab" * 16, "head": head | dict.fromkeys(["encoder", "revision", "reference"], "x")}
    document = to_document(plan) | {"release": release}
    study.get_plan_file(1).write_text(serialize_with_digest(document))
    (PrivateState().directory / release["data_id"]).mkdir(parents=True)
    async with open_app(frozen, "tiny") as driver:
        await driver.wait_for_text("probeshift budget tiny --init")
        with open_ledger_file(get_release_ledger_path(study.read_latest_plan())) as stream:
            open_event = OpenEvent.from_settings(
                PrivacySettings(), "preferences", simulated=False, proven=True
            )
            budget = Budget.open_ledger(open_event, MECHANISM, 1.0, stream)
            budget.settle_query(budget.reserve_query())
        await driver.wait_for_text("REAL RELEASE", "proven", "Answered 1")


async def test_starting_run_displays_download_progress(frozen, tmp_path_factory):
    log = tmp_path_factory.mktemp("launch") / "run.log"
    log.touch()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        async with open_app(frozen, "tiny") as driver:
            await driver.wait_for_text("Press enter to run it")
            driver.app.run_processes["tiny"] = ProcessHandle(process, log, log)
            await driver.wait_for_text("fetching the models")
            log.write_text("Downloading owner/name.\nDownloading owner/name: 25% (50 MB).\n")
            await driver.wait_for_text("Downloading owner/name: 25% (50 MB).")


@pytest.mark.slow
async def test_run_outlives_app_and_resumes_after_kill_and_cancel(frozen, finished):
    study = Study(frozen, "tiny")

    async with open_app(frozen, "tiny", start_run=True) as driver:
        await driver.wait_for_text("▸ running")
        worker = driver.app.run_processes["tiny"].process
        worker.send_signal(signal.SIGSTOP)
    async with open_app(frozen, "tiny") as driver:
        await driver.wait_for_text("▸ running")
        worker.kill()
        await driver.wait_for_text("crashed", "it was killed")
        await driver.navigate_to("enter", "▸ running")
        await driver.navigate_to("c", "Cancel the run?")
        await driver.navigate_to("enter", "■ stopped")
        await driver.navigate_to("enter", "✓ complete")
    assert (
        get_current_run(study).results_file.read_bytes()
        == get_current_run(Study(finished, "tiny")).results_file.read_bytes()
    )


@pytest.mark.slow
@pytest.mark.skipif(
    not shutil.which("sbatch") or "SLURM_CONF" not in os.environ,
    reason="requires a test Slurm cluster (SLURM_CONF)",
)
async def test_slurm_run_is_monitored_to_completion(frozen):
    run_cli(frozen, "run", "tiny", "--slurm", "--shards", "2", "--sbatch=--hold")
    jobs = ProgressReader(get_current_run(Study(frozen, "tiny")).events_directory).poll().job_ids
    async with open_app(frozen, "tiny") as driver:
        await driver.wait_for_text(f"queued, Slurm jobs {jobs[0]} and {jobs[1]}")
        subprocess.run(["scontrol", "release", ",".join(jobs)], check=True)
        await driver.wait_for_text("▸ running", "spent")
        await driver.wait_for_text("✓ complete", "10/10")
