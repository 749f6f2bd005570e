"""The lifecycle of an attempt in git: committed before any work, then completed or abandoned."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from probeshift.errors import IncompleteError, InputError
from probeshift.experiments.methods import get_current_method_version, get_method
from probeshift.plan.schema import Plan
from probeshift.plan.serialization import parse_toml, read_plan
from probeshift.storage.json_records import parse_record
from probeshift.storage.manifest import Manifest, get_package_versions, get_utc_timestamp
from probeshift.storage.paths import RUN_ID_PATTERN, RunPaths, StudyPaths, create_ignored_directory
from probeshift.storage.repository import Repository
lazy from probeshift.experiments.protocol import list_experiments


@contextmanager
def hold_run_lock(study: StudyPaths) -> Iterator[None]:
    """Hold the lock that starting, completing or abandoning an attempt requires. Shards do not take it."""
    lock = FileLock(create_ignored_directory(study.local_directory) / "run.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise IncompleteError(
            f"{study.name} is running in another process.",
            "Wait for it or cancel it; `probeshift status` shows its progress.",
        ) from None
    try:
        yield
    finally:
        lock.release()


def read_committed_plan(study: StudyPaths, version: int) -> Plan:
    """Read a frozen plan and verify it against its first commit, which detects a recomputed digest.

    Args:
        study: The study's paths.
        version: The plan version.

    Returns:
        The plan.

    Raises:
        InputError: The plan was renamed, modified or never committed.
    """
    path, repository = study.get_plan_file(version), Repository(study.root)
    plan, name = read_plan(path), study.get_relative_path(path)
    if (plan.name, plan.version) != (study.name, version):
        raise InputError(
            f"{name} was frozen as version {plan.version} of {plan.name}, and a plan cannot be renamed.",
            "Move it back. To start from another study, copy only its draft.toml, under a new name.",
        )
    blobs = {
        revision.commit: revision.blob
        for revision in repository.read_history(name).get(name, [])
        if revision.blob
    }
    if not blobs:
        command = "freeze" if version == 1 else "amend"
        raise InputError(f"{name} was never committed.", f"Run `probeshift {command} {study.name}` again.")
    first_documents = (
        parse_toml(repository.read_blob(blobs[commit]), name)
        for commit in repository.read_commit_graph(blobs).select_earliest_commits(blobs)
    )
    if all(document.get("digest") != plan.digest for document in first_documents):
        raise InputError(
            f"{name} is not the plan that was first committed.",
            f"`probeshift audit {study.name}` shows the change. Restore the file, and use `probeshift amend` instead.",
        )
    return plan


def list_committed_attempts(study: StudyPaths, version: int) -> list[tuple[RunPaths, Manifest]]:
    """Return the attempts of plan `version` from git history, ignoring the working tree."""
    repository = Repository(study.root)
    attempts = []
    for name, revisions in repository.read_history(study.get_relative_path(study.runs_directory)).items():
        run_id = RUN_ID_PATTERN.fullmatch(Path(name).parent.name)
        blobs = [revision.blob for revision in revisions if revision.blob]
        if run_id and int(run_id[1]) == version and Path(name).name == "manifest.json":
            manifests = [
                parse_record(Manifest.model_validate_json, repository.read_blob(blob), name) for blob in blobs
            ]
            final_manifest = min(
                manifests, key=lambda manifest: (manifest.status != "complete", manifest.status == "started")
            )
            if (final_manifest.study, final_manifest.run) == (study.name, run_id[0]):  # Otherwise a copy.
                attempts.append((RunPaths(version, int(run_id[2]), study.runs_directory), final_manifest))
    return sorted(attempts, key=lambda attempt: attempt[0])


def require_current_method_version(plan: Plan) -> None:
    """Raise `InputError` unless `plan` has the method version that new attempts run under."""
    if plan.method_version != get_current_method_version():
        raise InputError(
            f"{plan.name} was frozen for method version {plan.method_version}, and this ProbeShift computes "
            f"version {get_current_method_version()}, whose numbers differ.",
            f"Use the release that froze it, or run `probeshift amend {plan.name} --reason ...`.",
        )


def require_registered_components(plan: Plan) -> None:
    """Raise `InputError` if this release lacks the method version or a component of `plan`."""
    get_method(plan.method_version)
    for experiment in list_experiments(plan):
        experiment.require_registered_components()


def begin_attempt(study: StudyPaths, plan: Plan) -> tuple[RunPaths, Manifest]:
    """Return the unfinished attempt of `plan`, or commit and return a new one."""
    attempts = list_committed_attempts(study, plan.version)
    if attempts and attempts[-1][1].status == "started":
        return attempts[-1]
    run = RunPaths(plan.version, attempts[-1][0].attempt + 1 if attempts else 1, study.runs_directory)
    manifest = Manifest(
        study=study.name,
        run=run.id,
        plan_digest=plan.digest,
        method_version=get_current_method_version(),
        started=get_utc_timestamp(),
        packages=get_package_versions(),
    )
    Repository(study.root).commit_files(
        {run.manifest_file: manifest.to_json_text()}, f"Start run {run.id} of {study.name}\n\n{plan.digest}"
    )
    return run, manifest


def find_unfinished_attempt(study: StudyPaths, version: int) -> tuple[RunPaths, Manifest] | None:
    """Return the attempt of plan `version` whose status is `started`, if any."""
    attempts = list_committed_attempts(study, version)
    return attempts[-1] if attempts and attempts[-1][1].status == "started" else None


def build_abandonment_files(run: RunPaths, manifest: Manifest, reason: str) -> dict[Path, str | bytes]:
    """Return the files that mark `run` as abandoned, or raise `InputError` if it already has results."""
    if run.results_file.exists() or any(run.cells_directory.glob("[!.]*.jsonl")):
        raise InputError(
            f"Run {run.id} has results that are not committed yet, so it cannot be abandoned.",
            f"`probeshift run {manifest.study}` commits them.",
        )
    return {run.manifest_file: manifest.mark_abandoned(reason).to_json_text()}


def abandon_attempt(study: StudyPaths, version: int, reason: str) -> RunPaths:
    """Commit the unfinished attempt of plan `version` as abandoned for `reason`, and return it."""
    attempt = find_unfinished_attempt(study, version)
    if attempt is None:
        raise InputError(
            f"{study.name} has no unfinished attempt to abandon.",
            "A complete run is final; amend the plan to run again.",
        )
    message = f"Abandon run {attempt[0].id} of {study.name}\n\n{reason}"
    Repository(study.root).commit_files(build_abandonment_files(*attempt, reason), message)
    return attempt[0]
