"""Check each frozen plan version against the content that was first committed."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

from probeshift.audit.findings import Finding, build_error_finding, build_violations, compare_values
from probeshift.audit.history import CommittedContent, FileHistory
from probeshift.digest import compute_plan_digest, has_valid_digest
from probeshift.errors import InputError, UnsupportedFormatError
from probeshift.plan.diff import diff_documents
from probeshift.plan.migrations import upgrade_plan_document
from probeshift.plan.schema import Plan
from probeshift.plan.serialization import parse_toml, validate_document
from probeshift.storage.paths import PLAN_FILE_PATTERN, PREREG_DIRECTORY_NAME, StudyPaths


@dataclass(frozen=True)
class CommittedPlan:
    """A plan version as first committed, against which its runs are checked."""

    plan: Plan
    document: dict[str, Any]
    """The parsed file, before migration."""
    commits: list[str]


@dataclass
class PlanVersions:
    """A study's frozen plans."""

    committed_plans: dict[int, CommittedPlan] = field(default_factory=dict)
    unsupported_versions: set[int] = field(default_factory=set)
    """Versions with a valid digest and a format that this release does not read."""


def _recompute_digest(document: dict[str, Any]) -> str:
    try:
        return compute_plan_digest(document)
    except ValueError:
        return "none: the file contains a date, inf, nan or an out-of-range integer"


def _matches_document(committed: CommittedContent, document: dict[str, Any] | None) -> bool:
    try:
        return parse_toml(committed.content, "") == document
    except InputError:
        return False


def _parse_plan(check: str, content: bytes, origin: str) -> Generator[Finding, None, dict[str, Any] | None]:
    try:
        return parse_toml(content, origin)
    except InputError as error:
        yield Finding(check, "violation", "a readable plan", error.message)
        return None


def _list_other_contents(
    check: str, contents: list[CommittedContent], document: dict[str, Any], history: FileHistory
) -> Iterator[Finding]:
    """List other committed contents of a plan file that currently matches its first commit."""
    originals = history.select_original_versions(contents)
    for committed in contents:
        if not _matches_document(committed, document):
            is_original = committed in originals
            event = "another plan was frozen under this name" if is_original else "edited, since restored"
            commit = committed.commits[0][:10]
            yield Finding(f"{check} history", "listed", "one text", f"{event}: commit {commit}")


def _check_plan_file(
    check: str, study: StudyPaths, version: int, history: FileHistory
) -> Generator[Finding, None, tuple[dict[str, Any] | None, list[str]]]:
    """Compare the file with its history. Return the first committed document and its commits."""
    path = study.get_plan_file(version)
    origin = study.get_relative_path(path)
    current = (yield from _parse_plan(check, path.read_bytes(), origin)) if path.is_file() else None
    contents = history.list_versions(path)
    # Two clones can each freeze this version. The content that the merge kept counts, and the other is listed.
    first = min(
        history.select_original_versions(contents),
        key=lambda committed: not _matches_document(committed, current),
        default=None,
    )
    original = (yield from _parse_plan(check, first.content, origin)) if first else current
    if first and original == {}:
        yield Finding(check, "violation", "a frozen plan", "first committed as an empty file")
    original = original or current
    if not path.is_file():
        yield Finding(check, "violation", f"{origin} is never deleted", "deleted" if first else "missing")
    if current:
        yield from build_violations(check, diff_documents(original, current))
        yield compare_values(f"{check} digest", current.get("digest"), _recompute_digest(current))
        if current == original:
            yield from _list_other_contents(check, contents, current, history)
    elif current is not None:
        yield Finding(check, "violation", "a frozen plan", "an empty file")
    if first is None and not history.incomplete_reason:
        yield Finding(f"{check} commit", "could not check", "committed when frozen", "never committed")
    return original, first.commits if first else []


def check_plans(study: StudyPaths, history: FileHistory) -> Generator[Finding, None, PlanVersions]:
    """Check the content, digest, name and parent of each plan version that exists or was ever committed.

    Returns:
        The versions as first committed. A malformed version is reported and omitted.
    """
    matches = (
        PLAN_FILE_PATTERN.fullmatch(path.name)
        for path in history.list_paths(f"{PREREG_DIRECTORY_NAME}/{study.name}/v*.toml")
    )
    versions = {int(match[1]) for match in matches if match}
    result = PlanVersions()
    # Each version's parent is checked too, so that a missing version is detected without git history.
    for version in sorted(versions | {version - 1 for version in versions if version > 1}):
        check, origin = f"plan v{version}", study.get_relative_path(study.get_plan_file(version))
        document, commits = yield from _check_plan_file(check, study, version, history)
        if not document:
            continue
        try:
            plan = validate_document(Plan, upgrade_plan_document(document, origin), origin)
        except InputError as error:
            if isinstance(error, UnsupportedFormatError) and has_valid_digest(document):
                result.unsupported_versions.add(version)
            yield build_error_finding(check, "a plan that this release reads", error)
            continue
        if (plan.name, plan.version) != (study.name, version):
            yield compare_values(f"{check} name", f"{plan.name} v{plan.version}", f"{study.name} v{version}")
        result.committed_plans[version] = CommittedPlan(plan, document, commits)
        if parent := result.committed_plans.get(version - 1):
            yield compare_values(f"{check} parent", parent.plan.digest, plan.parent)
    return result
