"""The audit's entry points, which run every check in display order."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path

from probeshift.audit.amendments import VerifiedRun, check_amendment, check_reuse
from probeshift.audit.append_only_logs import check_format_1_pilots, check_ratings
from probeshift.audit.attempts import AttemptRecord, check_attempts
from probeshift.audit.budget import check_budget
from probeshift.audit.exposure import check_exposure
from probeshift.audit.exposure_log import ExposureLog
from probeshift.audit.findings import AuditResult, Finding, build_error_finding
from probeshift.audit.history import FileHistory
from probeshift.audit.inputs import check_inputs
from probeshift.audit.plans import check_plans
from probeshift.audit.removed_copies import RemovedCopies
from probeshift.audit.results import check_summary
from probeshift.audit.tables import check_cells, check_files
from probeshift.audit.timestamps import check_timestamp
from probeshift.data.locations import DataLocations
from probeshift.errors import InputError, UnknownComponentError
from probeshift.experiments.methods import get_method
from probeshift.plan.grid import list_work_units
from probeshift.plan.schema import Plan
from probeshift.storage.paths import PREREG_DIRECTORY_NAME, RUNS_DIRECTORY_NAME, StudyPaths, list_study_names


def _check_complete_run(
    study: StudyPaths, attempt: AttemptRecord, plan: Plan, history: FileHistory
) -> Generator[Finding, None, VerifiedRun | None]:
    try:
        yield from check_files(attempt, plan, history)
        get_method(plan.method_version)
        rows = yield from check_cells(attempt, plan)
        ratings = yield from check_ratings(study, attempt, plan, rows, history)
        results = None if rows is None else (yield from check_summary(attempt.run, plan, rows, ratings))
        yield from check_budget(attempt.run, plan, rows)
    except UnknownComponentError as error:
        yield build_error_finding(f"run {attempt.run.id} summary", "a known method and components", error)
        return None
    return VerifiedRun(plan, attempt, rows, results, ratings) if rows and results else None


def _check_study(
    study: StudyPaths, log: ExposureLog, copies: RemovedCopies, root_certificate_path: Path | None
) -> Iterator[Finding]:
    history = log.history
    plan_versions = yield from check_plans(study, history)
    plans = plan_versions.committed_plans
    for committed_plan in plans.values():
        yield from check_timestamp(study, committed_plan.plan, history, root_certificate_path)
    attempts = yield from check_attempts(study, plan_versions, history, copies)
    yield from copies.list_findings(study.name)
    complete_attempts = [attempt for attempt in attempts if attempt.manifest.status == "complete"]
    verified_runs: dict[int, VerifiedRun] = {}
    for attempt in complete_attempts:
        version = attempt.run.version
        if version not in plans:
            continue
        if verified_run := (yield from _check_complete_run(study, attempt, plans[version].plan, history)):
            yield from check_reuse(verified_run, verified_runs)
            verified_runs.setdefault(version, verified_run)
    for version, child in plans.items():
        if version - 1 in plans:
            yield from check_amendment(child, plans, verified_runs, log)
    latest_plan = plans[max(plans)].plan if plans else None
    yield from check_format_1_pilots(study, history)
    yield from check_exposure(study.name, plans, log)
    if latest_plan is None:
        yield Finding("plan", "could not check", "a frozen plan", "none")
        return
    locations = DataLocations.load_from_file(study.root, study.locations_file)
    yield from check_inputs(latest_plan, plans[max(plans)].commits, locations, history)
    has_complete_run = any(attempt.run.version == latest_plan.version for attempt in complete_attempts)
    if not has_complete_run and list_work_units(latest_plan):
        yield Finding(f"run of v{latest_plan.version}", "could not check", "a complete run", "none yet")


def _list_registered_studies(history: FileHistory, copies: RemovedCopies) -> list[str]:
    """Return the names of the studies that were ever frozen or run, including deleted ones."""
    plan_paths = history.list_paths(f"{PREREG_DIRECTORY_NAME}/*/v[0-9]*.toml")
    manifest_paths = history.list_paths(f"{RUNS_DIRECTORY_NAME}/*/v[0-9]*-[0-9]*/manifest.json")
    return sorted(
        {path.parent.name for path in plan_paths if path.parent not in copies.origins}
        | {path.parents[1].name for path in manifest_paths if path.parent not in copies.origins}
    )


def audit_directory(
    root: Path,
    name: str | None = None,
    root_certificate_path: Path | None = None,
    *,
    search_parents: bool = True,
) -> AuditResult:
    """Audit the studies in a repository.

    Args:
        root: The directory that contains prereg/ and runs/.
        name: The study to audit. By default, every study that was ever frozen or run.
        root_certificate_path: A timestamp authority's root certificate, as PEM.
        search_parents: Whether the repository may start above `root`.

    Raises:
        InputError: `root` has no study, or none called `name`.
    """
    history = FileHistory(root, search_parents=search_parents)
    log, copies = ExposureLog(history), RemovedCopies(history)
    registered_names = _list_registered_studies(history, copies)
    all_names = sorted({*registered_names, *list_study_names(root)})
    if not all_names:
        raise InputError(
            "There is no study here to audit.", "Go to the repository that contains prereg/ and runs/."
        )
    if name is not None and name not in all_names:
        raise InputError(f"There is no study named {name}.", f"Name one of: {', '.join(all_names)}.")
    findings = [
        replace(finding, study=study_name)
        for study_name in ([name] if name else registered_names or all_names)
        for finding in _check_study(StudyPaths(root, study_name), log, copies, root_certificate_path)
    ]
    if name and (other_names := [other for other in registered_names if other != name]):
        findings.append(Finding("other plans in the history", "listed", name, ", ".join(other_names), name))
    return AuditResult(findings, history.get_examined_history())


def audit_study(study: StudyPaths) -> AuditResult:
    """Audit one study."""
    return audit_directory(study.root, study.name)
