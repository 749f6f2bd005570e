"""Check each attempt's manifest against its git history and against the plan that must precede it."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path

from probeshift.audit.findings import Finding, build_error_finding, build_violations, compare_values
from probeshift.audit.history import FileHistory
from probeshift.audit.plans import CommittedPlan, PlanVersions
from probeshift.audit.removed_copies import RemovedCopies
from probeshift.errors import InputError
from probeshift.plan.diff import diff_documents
from probeshift.storage.json_records import parse_record, parse_valid_record
from probeshift.storage.manifest import RESULT_FILE_PATTERNS, AttemptHeader, Manifest, get_package_versions
from probeshift.storage.paths import RUN_ID_PATTERN, RUNS_DIRECTORY_NAME, RunPaths, StudyPaths

_EXPECTED_ORDER = "frozen, then started, then ended"
# The manifest fields in which two runs with identical results can differ.
_PROVENANCE_FIELDS = {"started", "ended", "packages", "environments"}


@dataclass(frozen=True)
class AttemptRecord:
    """An attempt with its first committed final manifest, or its current manifest if it has not ended."""

    run: RunPaths
    manifest: Manifest
    start_commits: list[str]
    end_commits: list[str]
    """Each list has several commits if the step was copied to another branch."""


def _parse_manifest(content: bytes, origin: str) -> Manifest | InputError:
    try:
        return parse_record(Manifest.model_validate_json, content, origin)
    except InputError as error:
        return error


def _has_same_results(first: Manifest, second: Manifest) -> bool:
    return first.model_dump(exclude=_PROVENANCE_FIELDS) == second.model_dump(exclude=_PROVENANCE_FIELDS)


def _check_manifest(
    study: StudyPaths, run: RunPaths, history: FileHistory
) -> Generator[Finding, None, AttemptRecord | None]:
    check, origin = f"run {run.id} manifest", study.get_relative_path(run.manifest_file)
    revisions = [
        (committed, parsed)
        for committed in history.list_versions(run.manifest_file)
        if isinstance(parsed := _parse_manifest(committed.content, origin), Manifest)
    ]
    # Two clones can each end the same attempt. The earliest complete manifest then counts.
    final_contents = history.select_original_versions(
        [committed for committed, manifest in revisions if manifest.status != "started"]
    )
    final_content, final_manifest = min(
        (revision for revision in revisions if revision[0] in final_contents),
        key=lambda revision: (revision[1].status != "complete", revision[1].ended or ""),
        default=(None, None),
    )
    current = _parse_manifest(run.manifest_file.read_bytes(), origin) if run.manifest_file.is_file() else None
    if current is None and revisions:
        yield Finding(f"run {run.id}", "violation", "a committed run is never deleted", "deleted")
    elif current is None:
        yield Finding(check, "violation", "a manifest beside the results", "missing")
    elif isinstance(current, InputError) and final_manifest:
        yield Finding(check, "violation", "a readable manifest", current.message)
    elif isinstance(current, InputError):
        yield build_error_finding(check, "a readable manifest", current)
    elif revisions:
        immutable_fields = None if final_manifest else set(AttemptHeader.model_fields)
        expected, actual = (
            manifest.model_dump(mode="json", include=immutable_fields)
            for manifest in (final_manifest or revisions[0][1], current)
        )
        changes = list(diff_documents(expected, actual))
        is_committed = any(manifest == current for _, manifest in revisions)
        if changes and is_committed and _has_same_results(final_manifest or revisions[0][1], current):
            description = "another manifest of this attempt, with the same plan and results"
            yield Finding(check, "listed", "the first manifest", description)
        else:
            yield from build_violations(check, changes)
    if len(final_contents) > 1:
        description = f"ended on {len(final_contents)} branches; the first to complete counts"
        yield Finding(f"run {run.id}", "listed", "ended once", description)
    effective = final_manifest or (current if isinstance(current, Manifest) else None)
    if effective is None:
        return None
    if (effective.study, effective.run) != (study.name, run.id):
        yield compare_values(check, f"{study.name} {run.id}", f"{effective.study} {effective.run}")
    start_commits = [
        commit
        for committed, manifest in revisions
        if manifest.status == "started"
        for commit in committed.commits
    ]
    end_commits = final_content.commits if final_content else []
    return AttemptRecord(
        run, effective, history.select_earliest_commits(start_commits + end_commits), end_commits
    )


def _check_order(attempt: AttemptRecord, committed_plan: CommittedPlan, history: FileHistory) -> Finding:
    """Check that the freeze strictly precedes the attempt's first commit, which may also be its last."""
    check = f"run {attempt.run.id} order"
    if history.incomplete_reason:
        return Finding(check, "could not check", _EXPECTED_ORDER, history.incomplete_reason)
    commits_by_step = [committed_plan.commits, attempt.start_commits]
    if attempt.manifest.status != "started":
        commits_by_step.append(attempt.end_commits)
    if not all(commits_by_step[1:]):
        reason = "the run is not committed; `probeshift run` commits it"
        return Finding(check, "could not check", _EXPECTED_ORDER, reason)
    chains = [
        chain
        for chain in product(*commits_by_step)
        if all(
            first == second or history.is_strict_ancestor(first, second) for first, second in pairwise(chain)
        )
    ]
    if not chains:
        return Finding(check, "violation", _EXPECTED_ORDER, "no earlier freeze covers this run")
    strict_chain = next((chain for chain in chains if chain[0] != chain[1]), None)
    if strict_chain is None:
        reason = "one commit contains both the freeze and the run, as after a squash"
        return Finding(check, "could not check", _EXPECTED_ORDER, reason)
    return Finding(
        check,
        "as registered",
        _EXPECTED_ORDER,
        ", then ".join(commit[:10] for commit in dict.fromkeys(strict_chain)),
    )


def _check_unfinished(
    attempt: AttemptRecord, has_later_attempt: bool, history: FileHistory
) -> Iterator[Finding]:
    """Only completion stores results, so result files in an unfinished attempt mean that they were discarded."""
    run, manifest = attempt.run, attempt.manifest
    check, is_abandoned = f"run {run.id}", manifest.status == "abandoned"
    state = f"abandoned at {manifest.ended}: {manifest.reason}" if is_abandoned else "started, and not ended"
    yield Finding(check, "listed", "run to completion", state)
    result_paths = [
        path for pattern in RESULT_FILE_PATTERNS for path in history.list_paths_under(run.directory, pattern)
    ]
    if result_paths:
        yield Finding(
            check,
            "violation" if is_abandoned or has_later_attempt else "could not check",
            "the first attempt with results counts",
            f"{manifest.status}, yet it has stored {result_paths[0].name}",
        )


def _list_package_changes(attempt: AttemptRecord) -> Iterator[Finding]:
    initial_versions = attempt.manifest.packages
    environments = [("for some units", versions) for versions in attempt.manifest.environments]
    for label, versions in [*environments, ("in this audit", get_package_versions())]:
        changed = [
            name for name, version in initial_versions.items() if versions.get(name, version) != version
        ]
        if changed:
            expected = ", ".join(f"{name} {initial_versions[name]}" for name in changed)
            actual = ", ".join(f"{name} {versions[name]}" for name in changed)
            yield Finding(f"run {attempt.run.id} packages", "listed", expected, f"{actual} {label}")


def _check_against_plan(
    attempt: AttemptRecord, plans: PlanVersions, history: FileHistory
) -> Iterator[Finding]:
    check, manifest, version = f"run {attempt.run.id}", attempt.manifest, attempt.run.version
    committed_plan = plans.committed_plans.get(version)
    if committed_plan is None:
        expected = f"a frozen version {version}"
        if version in plans.unsupported_versions:
            yield Finding(check, "could not check", expected, "this release does not read its plan's format")
        else:
            yield Finding(check, "violation", expected, "no freeze covers this run")
        return
    plan = committed_plan.plan
    yield compare_values(f"{check} plan", plan.digest, manifest.plan_digest)
    if manifest.method_version != plan.method_version:
        yield compare_values(f"{check} method version", plan.method_version, manifest.method_version)
    yield _check_order(attempt, committed_plan, history)
    yield from _list_package_changes(attempt)


def _has_run_manifest(directory: Path, history: FileHistory) -> bool:
    path = directory / "manifest.json"
    contents = [version.content for version in history.list_versions(path)]
    contents += [path.read_bytes()] if path.is_file() else []
    return any(parse_valid_record(Manifest, content) for content in contents)


def _has_committed_cells(directory: Path, history: FileHistory) -> bool:
    return any(map(history.get_commits_by_blob, history.list_paths_under(directory, "cells/*.jsonl")))


def _find_runs(
    study: StudyPaths, history: FileHistory, copies: RemovedCopies
) -> Generator[Finding, None, list[RunPaths]]:
    """Return each run directory that has or ever had a manifest or results."""
    directory_names = {
        path.parent.name
        for file_name in ("manifest.json", "results.json")
        for path in history.list_paths(f"{RUNS_DIRECTORY_NAME}/{study.name}/*/{file_name}")
        if path.parent not in copies.origins
    }
    runs = []
    for name in sorted(directory_names):
        if match := RUN_ID_PATTERN.fullmatch(name):
            runs.append(RunPaths(int(match[1]), int(match[2]), study.runs_directory))
        elif _has_run_manifest(directory := study.runs_directory / name, history) or _has_committed_cells(
            directory, history
        ):
            yield Finding(f"run {name}", "violation", "runs of a frozen version", "no freeze covers this run")
    return sorted(runs)


def check_attempts(
    study: StudyPaths, plans: PlanVersions, history: FileHistory, copies: RemovedCopies
) -> Generator[Finding, None, list[AttemptRecord]]:
    """Check each attempt that exists or was ever committed.

    Returns:
        The attempts that have a readable manifest, ordered by version and attempt number.
    """
    runs = yield from _find_runs(study, history, copies)
    attempts: list[AttemptRecord] = []
    first_complete_runs: dict[int, RunPaths] = {}
    for run in runs:
        attempt = yield from _check_manifest(study, run, history)
        if attempt is None:
            continue
        yield from _check_against_plan(attempt, plans, history)
        if attempt.manifest.status != "complete":
            has_later_attempt = any(other.version == run.version and other > run for other in runs)
            yield from _check_unfinished(attempt, has_later_attempt, history)
        elif (first_run := first_complete_runs.setdefault(run.version, run)) != run:
            description = f"a second complete attempt, after {first_run.id}"
            yield Finding(f"run {run.id}", "violation", "only the first complete attempt counts", description)
        attempts.append(attempt)
    return attempts
