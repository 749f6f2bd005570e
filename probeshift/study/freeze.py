"""Freezing a draft, and amending a frozen plan."""

from dataclasses import dataclass
from pathlib import Path

from probeshift.errors import InputError
from probeshift.plan.diff import FieldChange, diff_plan_versions
from probeshift.plan.pinned_data import list_data_sources
from probeshift.plan.schema import Draft, Plan
from probeshift.plan.serialization import parse_toml, serialize_with_digest, to_document
from probeshift.runner.attempts import (
    build_abandonment_files,
    find_unfinished_attempt,
    hold_run_lock,
    read_committed_plan,
)
from probeshift.storage.json_records import is_equivalent_content
from probeshift.study.check import list_draft_warnings
from probeshift.study.draft_file import read_draft
from probeshift.study.project import Study
from probeshift.study.resolve import ResolvedPlan, resolve_draft
from probeshift.study.status import require_idle


@dataclass(frozen=True)
class FreezeResult:
    """A committed plan version."""

    plan: Plan
    commit: str
    changes: list[FieldChange]
    """The differences from the parent version."""
    warnings: list[str]


def read_latest_committed_plan(study: Study) -> Plan | None:
    """Return the newest committed version, ignoring a file that an interrupted freeze left uncommitted."""
    history = study.repository.read_history(study.get_relative_path(study.prereg_directory))
    versions = [
        version
        for version in range(1, len(history) + 1)
        if study.get_relative_path(study.get_plan_file(version)) in history
    ]
    return read_committed_plan(study, versions[-1]) if versions else None


def _is_equivalent_document(written: bytes, committed: bytes) -> bool:
    """Return whether both files parse to the same document, since a commit hook may reformat it."""
    if is_equivalent_content(written, committed):
        return True
    try:
        return parse_toml(written, "") == parse_toml(committed, "")
    except InputError:
        return False


def _get_portable_draft_file(study: Study, draft: Draft, plan: Plan) -> dict[Path, str | bytes]:
    """Return the draft file to commit, or nothing if it has a local path that the plan replaces."""

    def list_paths(settings: Draft) -> list[str]:
        models = settings.benchmark.models if settings.benchmark else []
        files = (settings.benchmark and settings.benchmark.imported) or []
        return [
            *(source.path for source in list_data_sources(settings)),
            *models,
            *(path for file in files for path in (file.data, file.path)),
            settings.hypotheses.h5.judge,
        ]

    is_portable = study.draft_file.exists() and list_paths(draft) == list_paths(plan)
    return {study.draft_file: study.draft_file.read_bytes()} if is_portable else {}


def _commit_plan(
    study: Study, draft: Draft, resolved: ResolvedPlan, extra_files: dict[Path, str | bytes]
) -> str:
    plan = resolved.plan
    study.save_locations()
    files = {
        study.get_plan_file(plan.version): serialize_with_digest(to_document(plan)),
        **_get_portable_draft_file(study, draft, plan),
        **resolved.exposure.build_files(),
        **extra_files,
    }
    subject = f"Amend {study.name} to version {plan.version}" if plan.parent else f"Freeze {study.name}"
    message = "\n\n".join(filter(None, [subject, plan.reason, plan.digest]))
    return study.repository.commit_files(files, message, _is_equivalent_document)


def freeze_study(study: Study) -> FreezeResult:
    """Commit the draft as version 1.

    Args:
        study: A study that is not frozen.

    Returns:
        The plan and its commit.

    Raises:
        InputError: The study is already frozen, the draft is invalid, or git cannot commit.
    """
    draft = read_draft(study)
    with study.repository.hold_lock():
        study.repository.require_committable()
        if read_latest_committed_plan(study):
            raise InputError(
                f"{study.name} is already frozen.",
                f'To change it, edit the draft and run `probeshift amend {study.name} --reason "..."`.',
            )
        resolved = resolve_draft(study, draft)
        commit = _commit_plan(study, draft, resolved, {})
        return FreezeResult(resolved.plan, commit, [], list_draft_warnings(study, resolved))


def _require_parent_plan(study: Study) -> Plan:
    parent = read_latest_committed_plan(study)
    if parent is None:
        raise InputError(
            f"{study.name} is not frozen yet, so there is nothing to amend.",
            f"Run `probeshift freeze {study.name}`.",
        )
    return parent


def list_pending_changes(study: Study) -> list[FieldChange]:
    """Return the changes that amending `study` with its current draft would make."""
    parent = _require_parent_plan(study)
    return diff_plan_versions(
        to_document(parent), to_document(resolve_draft(study, read_draft(study), parent, "").plan)
    )


def amend_study(study: Study, reason: str) -> FreezeResult:
    """Commit the draft as the next version, abandoning any unfinished attempt in the same commit.

    Args:
        study: A frozen study.
        reason: The explanation that the plan stores.

    Returns:
        The plan, its commit and its changes.

    Raises:
        InputError: `reason` is blank, the study is not frozen, or the draft is invalid.
        IncompleteError: A run is in progress or queued.
    """
    if not reason.strip():
        raise InputError(
            "An amendment needs a reason.", "Explain why the plan changes; reviewers will read it."
        )
    draft = read_draft(study)
    with hold_run_lock(study), study.repository.hold_lock():
        study.repository.require_committable()
        require_idle(study)
        parent = _require_parent_plan(study)
        resolved = resolve_draft(study, draft, parent, reason.strip())
        plan = resolved.plan
        attempt = find_unfinished_attempt(study, parent.version)
        abandonment_files = (
            build_abandonment_files(*attempt, f"Replaced by version {plan.version}.") if attempt else {}
        )
        changes = diff_plan_versions(to_document(parent), to_document(plan))
        commit = _commit_plan(study, draft, resolved, abandonment_files)
        return FreezeResult(plan, commit, changes, list_draft_warnings(study, resolved))
