"""Report the pilots, explorations and other runs that used a study's held-out rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from probeshift.audit.exposure_log import DataAccess, ExposureLog, KnownRun
from probeshift.audit.findings import Finding
from probeshift.audit.plans import CommittedPlan
from probeshift.digest import shorten_digest
from probeshift.errors import InputError
from probeshift.plan.schema import Plan
from probeshift.storage.exposure_records import ExposureRecord, RunReference
from probeshift.storage.json_records import parse_record
from probeshift.storage.paths import EXPOSURE_DIRECTORY
from probeshift.text import pluralize

_MAX_NAMED_SUBSETS = 6


@dataclass(frozen=True)
class Exposure:
    """A finding, with the pilot, the exploration or the run that it reports."""

    finding: Finding
    source: DataAccess | KnownRun


def format_overlap(descriptions: Sequence[str]) -> str:
    """Join the first of `descriptions`, and count the others."""
    omitted_count = len(descriptions) - _MAX_NAMED_SUBSETS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(descriptions[:_MAX_NAMED_SUBSETS]) + suffix


def format_access(record: ExposureRecord, study_name: str) -> str:
    """Name a pilot or an exploration, with its studies unless `study_name` is one of them."""
    is_foreign = record.studies and study_name not in record.studies
    return f"{record.command}{f' of {", ".join(record.studies)}' if is_foreign else ''} at {record.at}"


def format_run(reference: RunReference) -> str:
    """Name a run with its study and its plan's digest."""
    return f"run {reference.run} of {reference.study}, plan {shorten_digest(reference.plan_digest)}"


def _is_after_results(access: DataAccess, plan: Plan, log: ExposureLog) -> bool:
    """Return whether both the recorded times and the history put `access` after a complete run of `plan`."""
    return any(
        access.record.at > (manifest.ended or "")
        if log.history.incomplete_reason
        else access.record.at >= (manifest.ended or "")
        and log.history.is_provably_later(access.commits, run.end_commits)
        for run in log.runs
        if run.reference.plan_digest == plan.digest
        for manifest, _ in run.complete_manifests
    )


def _check_access(name: str, access: DataAccess, plan: Plan | None, log: ExposureLog) -> Finding | None:
    record = access.record
    check, is_own = format_access(record, name), name in record.studies
    freeze = log.get_freeze_record(plan.digest) if plan else None
    if plan and freeze and (overlap := log.describe_access_overlap(access, freeze)):
        description = f"looked at held-out {format_overlap(overlap)}"
        if record.command == "pilot" and not is_own and _is_after_results(access, plan, log):
            return Finding(check, "listed", "dev data only", f"{description}, after this study's run")
        return Finding(check, "disclosed deviation", "dev data only", description)
    if not is_own:
        return None
    concepts = ", ".join(subset.name for subset in record.data if subset.kind == "concept")
    prompt_count = sum(len(subset.prompt_ids) for subset in record.data)
    return Finding(
        check, "listed", "dev data only", f"concepts: {concepts or 'none'}; {prompt_count} prompts"
    )


def _check_other_plan_run(run: KnownRun, plan: Plan, log: ExposureLog) -> Finding | None:
    freeze, reference = log.get_freeze_record(plan.digest), run.reference
    overlap = log.describe_run_overlap(run, freeze) if freeze else []
    is_same_name = reference.study == plan.name
    if not (overlap or is_same_name):
        return None
    check, expected = format_run(reference), "no results on the held-out data before the freeze"
    data = f"on held-out {format_overlap(overlap)}" if overlap else "under this study's name"
    if reference.status != "complete":
        return Finding(check, "listed", expected, f"{reference.status} {data}, without results")
    if log.is_after_freeze(run, plan):
        return Finding(check, "listed", expected, f"completed {data}, after the freeze")
    if log.history.incomplete_reason and not log.is_prior_run(run, plan):
        return Finding(check, "listed", expected, f"completed {data}, in an unknown order")
    return Finding(check, "disclosed deviation", expected, f"completed {data}, not provably after the freeze")


def _check_own_run(run: KnownRun, plan: Plan, log: ExposureLog) -> Finding | None:
    """Report a run of `plan` that only another ref or the reflog has, if its results are not the reported ones."""
    results = [
        (manifest.files, is_merged)
        for other in log.runs
        if other.reference.plan_digest == plan.digest
        for manifest, is_merged in other.complete_manifests
    ]
    merged_results = [files for files, is_merged in results if is_merged]
    has_other_results = merged_results and any(
        manifest.files not in merged_results for manifest, _ in run.complete_manifests
    )
    # Only a bundle's freeze record names a run of its own plan.
    if not (has_other_results or log.is_prior_run(run, plan)):
        return None
    actual = "also completed with other results, on another ref or in the reflog"
    return Finding(format_run(run.reference), "disclosed deviation", "one set of results", actual)


def list_exposures(name: str, plans: Sequence[Plan], log: ExposureLog) -> list[Exposure]:
    """Return the pilots, the explorations and the unreported runs that concern the study `name`.

    Args:
        name: The study's name.
        plans: Its frozen versions, in ascending order. The held-out data is that of the last.
        log: The project's accesses.
    """
    plans_by_digest = {plan.digest: plan for plan in plans}
    exposures = [
        Exposure(finding, access)
        for access in log.accesses
        if (finding := _check_access(name, access, plans[-1] if plans else None, log))
    ]
    for run in log.runs if plans else []:
        own_plan = plans_by_digest.get(run.reference.plan_digest)
        if (
            finding := _check_own_run(run, own_plan, log)
            if own_plan
            else _check_other_plan_run(run, plans[-1], log)
        ):
            exposures.append(Exposure(finding, run))
    return exposures


def _check_record_files(name: str, digests: set[str], log: ExposureLog) -> Iterator[Finding]:
    """Check that the study's records are intact, and that every record can be evaluated."""
    history, check = log.history, "exposure record"
    records = {path: record for path, record, _ in log.stored_records if path.stem == record.compute_id()}
    for path in history.list_paths(f"{EXPOSURE_DIRECTORY}/{'[0-9a-f]' * 20}.json"):
        try:
            content = path.read_bytes() if path.is_file() else None
            current = parse_record(ExposureRecord.model_validate_json, content or b"", path.name)
            state = "intact" if current.compute_id() == path.stem else "changed"
        except InputError as error:
            state = "removed" if content is None else error.message
        if path not in records:
            yield Finding(f"{check} {path.stem}", "could not check", "an intact record", state)
        elif state != "intact" and name in records[path].studies:
            yield Finding(f"{check} {path.stem}", "violation", "never changed or removed", state)
    if not (log.accesses or any(run.reference.plan_digest not in digests for run in log.runs)):
        return
    subsets = (subset for record in records.values() for subset in [*record.data, *record.held_out])
    missing_ids = {
        subset.row_set for subset in subsets if subset.row_set and log.rows.get_fingerprints(subset) is None
    }
    if missing_ids:
        description = f"{pluralize(len(missing_ids), 'row set')} missing or changed"
        yield Finding(f"{check}s", "could not check", "the fingerprints of each record's rows", description)


def check_exposure(name: str, plans: Mapping[int, CommittedPlan], log: ExposureLog) -> Iterator[Finding]:
    """Yield the findings on data access outside the reported runs of the study `name`.

    Args:
        name: The study's name.
        plans: Its frozen versions.
        log: The project's accesses.
    """
    versions = [plans[version].plan for version in sorted(plans)]
    yield from _check_record_files(name, {plan.digest for plan in versions}, log)
    yield from (exposure.finding for exposure in list_exposures(name, versions, log))
