"""A study's state and next step, read from files without loading the plan schema."""

import tomllib
from dataclasses import dataclass, replace
from typing import Literal

from probeshift.errors import IncompleteError, InputError
from probeshift.storage.json_records import parse_valid_record
from probeshift.storage.manifest import Manifest, get_effective_run
from probeshift.storage.paths import RunPaths, find_git_root
from probeshift.storage.progress import ProgressReader, RunProgress
from probeshift.study.project import Study
lazy from probeshift.runner.slurm import has_active_jobs

StudyState = Literal["draft", "frozen", "queued", "running", "stopped", "crashed", "complete", "damaged"]


@dataclass(frozen=True)
class StudyStatus:
    """One entry of `status --json`, which prints these fields."""

    name: str
    state: StudyState
    next_step: str
    """The command to run next."""
    version: int | None = None
    digest: str | None = None
    run: str | None = None
    units_done: int | None = None
    units: int | None = None
    seconds_left: float | None = None
    cause: str = ""
    """The error message of a `crashed` or `damaged` study."""


def get_current_run(study: Study) -> RunPaths | None:
    """Return the effective attempt of the latest version, if any."""
    versions = study.list_versions()
    effective_run = get_effective_run(study, versions[-1]) if versions else None
    return effective_run[0] if effective_run else None


def _get_attempt_state(progress: RunProgress) -> StudyState:
    if progress.state == "running":
        return "running"
    if progress.job_ids and has_active_jobs(progress.job_ids):
        return "queued"
    return "crashed" if progress.state == "crashed" else "stopped"


def _is_uncommitted(study: Study, run: RunPaths) -> bool:
    """Return whether HEAD still has the `started` manifest, as after a kill before the final commit."""
    committed = study.repository.read_committed_file(run.manifest_file) if find_git_root(study.root) else None
    manifest = parse_valid_record(Manifest, committed or b"")
    return manifest is not None and manifest.status == "started"


def _get_frozen_status(study: Study, version: int) -> StudyStatus:
    name = study.name
    effective_run = get_effective_run(study, version)
    if effective_run is None:
        plan = tomllib.loads(study.get_plan_file(version).read_text(encoding="utf-8-sig"))
        command = "run" if {"benchmark", "alignment"} & plan.keys() else "budget"
        return StudyStatus(name, "frozen", f"probeshift {command} {name}", version, plan.get("digest"))
    run, manifest = effective_run
    status = StudyStatus(
        name, "complete", f"probeshift results {name}", version, manifest.plan_digest, run.id
    )
    if manifest.status == "complete" and not _is_uncommitted(study, run):
        return status
    progress = ProgressReader(run.events_directory).poll()
    state = _get_attempt_state(progress)
    return replace(
        status,
        state=state,
        next_step=f"probeshift {'status' if state in ('running', 'queued') else 'run'} {name}",
        units_done=sum(stage.completed_count for stage in progress.stages),
        units=sum(stage.total_count for stage in progress.stages) or None,
        seconds_left=progress.remaining_seconds,
        cause=progress.error_message if state == "crashed" else "",
    )


def get_status(study: Study) -> StudyStatus:
    """Return the status of `study`. Unreadable files give the state `damaged`."""
    versions = study.list_versions()
    if not versions:
        return StudyStatus(study.name, "draft", f"probeshift freeze {study.name}")
    try:
        return _get_frozen_status(study, versions[-1])
    except (InputError, ValueError) as error:
        return StudyStatus(
            study.name, "damaged", f"probeshift audit {study.name}", versions[-1], cause=str(error)
        )


def require_idle(study: Study) -> None:
    """Raise `IncompleteError` if shards or Slurm jobs, which hold no lock, are running or queued."""
    if (state := get_status(study).state) in ("running", "queued"):
        raise IncompleteError(
            f"{study.name} is still {state}.", "Wait for its shards and jobs, or cancel them first."
        )
