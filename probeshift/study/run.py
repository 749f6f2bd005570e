"""Running a frozen plan in one process, as shards or on Slurm."""

from collections.abc import Sequence
from dataclasses import dataclass

from probeshift.errors import InputError
from probeshift.experiments.probe_stability.imported.files import verify_activation_file
from probeshift.experiments.work_unit import BaseWorkUnit
from probeshift.models.pinning import resolve_model_directory
from probeshift.plan.grid import list_work_units
from probeshift.plan.pinned_data import read_pinned_data
from probeshift.plan.schema import Plan
from probeshift.runner import attempts, slurm
from probeshift.runner.duration_estimate import estimate_stages
from probeshift.runner.executor import UnitExecutor, build_run_context
from probeshift.runner.finalize import finalize_run
from probeshift.runner.reuse import reuse_units
from probeshift.runner.worker import open_event_log, run_missing_units
from probeshift.storage.events import EventLog
from probeshift.storage.manifest import Manifest, get_effective_run
from probeshift.storage.paths import RunPaths
from probeshift.storage.run_files import read_verified_file
from probeshift.study.project import Study
from probeshift.study.status import require_idle
lazy from probeshift.models.devices import select_device


@dataclass(frozen=True)
class _PreparedAttempt:
    run: RunPaths
    manifest: Manifest
    executor: UnitExecutor


def _create_executor(study: Study, plan: Plan, device: str | None) -> UnitExecutor:
    """Validate the method version, the device and the data, without writing a file."""
    attempts.require_current_method_version(plan)
    attempts.require_registered_components(plan)
    if not list_work_units(plan):
        raise InputError(
            f"{study.name} has no experiment to run.", f"Use it with `probeshift answer {study.name}`."
        )
    if device:
        select_device(device)
    data = read_pinned_data(plan, study.locations)
    return UnitExecutor(plan, build_run_context(data, study.locations, device))


def _find_complete_run(study: Study, plan: Plan) -> RunPaths | None:
    for run, manifest in attempts.list_committed_attempts(study, plan.version):
        if manifest.status == "complete":
            read_verified_file(run, manifest, run.results_file)
            return run
    return None


def _prepare_attempt(study: Study, device: str | None) -> _PreparedAttempt | RunPaths:
    """Load the inputs and commit an attempt, or return the run that is already complete."""
    plan = attempts.read_committed_plan(study, study.read_latest_plan().version)
    if complete_run := _find_complete_run(study, plan):
        return complete_run
    study.repository.require_committable()
    executor = _create_executor(study, plan, device)
    for pin in plan.pins.list_loaded_models():
        resolve_model_directory(pin, study.locations)
    for file_pin in plan.pins.imported:
        verify_activation_file(file_pin, study.locations)
    return _PreparedAttempt(*attempts.begin_attempt(study, plan), executor)


def _reuse_and_log_units(study: Study, attempt: _PreparedAttempt, log: EventLog) -> None:
    if reused_count := reuse_units(study, attempt.executor.plan, attempt.run):
        log.write_event("note", f"Reused {reused_count} unchanged units from earlier versions.")


def run_study(study: Study, device: str | None = None) -> RunPaths:
    """Run or resume the latest version and commit its results. A complete run is not repeated.

    Args:
        study: A frozen study.
        device: The compute device. None selects the default.

    Returns:
        The complete run.

    Raises:
        InputError: The plan, the data, a model or `device` is unusable.
        IncompleteError: A unit failed, or another process is running the study.
    """
    with attempts.hold_run_lock(study):
        attempt = _prepare_attempt(study, device)
        if isinstance(attempt, RunPaths):
            return attempt
        plan = attempt.executor.plan
        with open_event_log(attempt.run, plan) as log:
            _reuse_and_log_units(study, attempt, log)
            run_missing_units(attempt.run, list_work_units(plan), attempt.executor, log)
            log.write_event("note", "Computing the verdicts and committing them.")
            finalize_run(study, plan, attempt.run, attempt.manifest)
        return attempt.run


def prepare_run(study: Study) -> RunPaths:
    """Commit an attempt and download the models, so that shards need neither git nor the network."""
    with attempts.hold_run_lock(study):
        attempt = _prepare_attempt(study, None)
        if isinstance(attempt, RunPaths):
            return attempt
        with open_event_log(attempt.run, attempt.executor.plan) as log:
            _reuse_and_log_units(study, attempt, log)
        return attempt.run


def _require_prepared_run(study: Study, plan: Plan) -> tuple[RunPaths, Manifest]:
    effective_run = get_effective_run(study, plan.version)
    if effective_run is None or effective_run[1].plan_digest != plan.digest:
        raise InputError(
            f"{study.name} has no attempt in progress.", f"Run `probeshift run {study.name} --prepare` first."
        )
    return effective_run


def list_shard_units(plan: Plan, index: int, count: int) -> Sequence[BaseWorkUnit]:
    """Return the work units of shard `index` (1-based) of `count`, assigned round-robin."""
    if not 1 <= index <= count:
        raise InputError(f"There is no shard {index}/{count}.", "Number shards from 1, as in 1/4 to 4/4.")
    return list_work_units(plan)[index - 1 :: count]


def run_shard(study: Study, index: int, count: int, device: str | None = None) -> RunPaths:
    """Compute one shard of a prepared attempt, without using git.

    Args:
        study: A study that `prepare_run` has prepared.
        index: The shard's 1-based index.
        count: The number of shards.
        device: The compute device. None selects the default.

    Returns:
        The attempt.

    Raises:
        InputError: No attempt is prepared, or `index` is out of range.
        IncompleteError: A unit failed.
    """
    plan = study.read_latest_plan()
    units = list_shard_units(plan, index, count)
    run, manifest = _require_prepared_run(study, plan)
    if manifest.status == "started":
        executor = _create_executor(study, plan, device)
        with open_event_log(run, plan) as log:
            run_missing_units(run, units, executor, log)
    return run


def submit_run(
    study: Study, shard_count: int, sbatch_options: Sequence[str], device: str | None = None
) -> list[str]:
    """Prepare an attempt, then submit a Slurm array of shards and a job that finalizes the run.

    Args:
        study: A frozen study.
        shard_count: The maximum size of the job array.
        sbatch_options: Extra `sbatch` arguments for both jobs.
        device: The jobs' compute device. None selects the default.

    Returns:
        The two job ids, or an empty list if the run is already complete.

    Raises:
        InputError: Slurm is not installed or rejects a job, or the attempt cannot be prepared.
        IncompleteError: The attempt is already running or queued.
    """
    slurm.require_slurm()
    run, plan = prepare_run(study), study.read_latest_plan()
    if _require_prepared_run(study, plan)[1].status == "complete":
        return []
    arguments = ["run", study.name, *(["--device", device] if device else [])]
    if plan.pins.plugins:
        arguments.append("--trust-plugins")  # prepare_run has required it.
    with attempts.hold_run_lock(study):
        require_idle(study)
        job_ids = slurm.submit_jobs(
            study.root,
            run.work_directory / "slurm",
            arguments,
            min(shard_count, len(list_work_units(plan))),
            sbatch_options,
        )
        log = EventLog(run.events_directory, estimate_stages(plan))
        log.write_event("queued", f"Queued Slurm jobs {' and '.join(job_ids)}.", jobs=job_ids)
        log.close()
    return job_ids


def abandon_run(study: Study, reason: str) -> RunPaths:
    """Commit the unfinished attempt as abandoned, so that the next run starts a new attempt.

    Args:
        study: A study with an unfinished attempt.
        reason: The explanation that the audit lists.

    Returns:
        The abandoned attempt.

    Raises:
        InputError: `reason` is blank, or there is no attempt that can be abandoned.
        IncompleteError: The attempt is running or queued.
    """
    if not reason.strip():
        raise InputError("Abandoning a run needs a reason.", 'Add --reason "..."; the audit lists it.')
    with attempts.hold_run_lock(study):
        require_idle(study)
        return attempts.abandon_attempt(study, study.read_latest_plan().version, reason.strip())
