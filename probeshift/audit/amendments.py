"""Report amendments as disclosed deviations: the changes, the reason, the timing and the effect on verdicts."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from probeshift.audit.attempts import AttemptRecord
from probeshift.audit.exposure_log import ExposureLog
from probeshift.audit.findings import Finding, truncate_findings
from probeshift.audit.plans import CommittedPlan
from probeshift.audit.results import compute_verdicts
from probeshift.errors import UnknownComponentError
from probeshift.experiments.cell_tables import CellRow
from probeshift.experiments.probe_stability.records import Rating
from probeshift.plan.diff import diff_plan_versions
from probeshift.plan.grid import get_unit_inputs, list_work_units
from probeshift.plan.results import StoredResults, summarize_rows
from probeshift.plan.schema import Plan


@dataclass(frozen=True)
class VerifiedRun:
    """A complete run whose cells match its plan's grid."""

    plan: Plan
    attempt: AttemptRecord
    rows: Sequence[CellRow]
    results: StoredResults
    ratings: Sequence[Rating]

    def get_reusable_rows(self, plan: Plan) -> dict[str, list[CellRow]]:
        """Return, by unit id, this run's rows for each unit of `plan` that has the same inputs."""
        inputs_by_unit = {unit.id: get_unit_inputs(self.plan, unit) for unit in list_work_units(self.plan)}
        rows_by_cell = {row.cell: row for row in self.rows}
        return {
            unit.id: [rows_by_cell[cell] for cell in unit.cell_ids]
            for unit in list_work_units(plan)
            if inputs_by_unit.get(unit.id) == get_unit_inputs(plan, unit)
        }


def _compute_version_verdicts(plan: Plan, runs: Mapping[int, VerifiedRun]) -> dict[str, str] | None:
    """Use the version's run, or else another version's rows if they cover the whole grid."""
    if run := runs.get(plan.version):
        return compute_verdicts(plan, run.results, run.rows, run.ratings)
    for other_run in runs.values():
        with suppress(UnknownComponentError):
            rows_by_unit = other_run.get_reusable_rows(plan)
            if len(rows_by_unit) == len(list_work_units(plan)):
                rows = sorted(
                    (row for rows in rows_by_unit.values() for row in rows), key=lambda row: row.cell
                )
                return compute_verdicts(plan, summarize_rows(plan, rows), rows, other_run.ratings)
    return None


def _format_verdicts(plan: Plan, verdicts: dict[str, str] | None) -> str:
    text = ", ".join(map(" ".join, verdicts.items())) if verdicts else "not computable"
    return f"v{plan.version}: {text}"


def _describe_timing(amendment: Plan, plans: Mapping[int, CommittedPlan], log: ExposureLog) -> str:
    """An attempt on any ref precedes the amendment unless the history proves otherwise."""
    later_digests = {other.plan.digest for version, other in plans.items() if version >= amendment.version}
    earlier_runs = [
        run.reference
        for run in log.runs
        if run.reference.study == amendment.name
        and run.reference.plan_digest not in later_digests
        and not log.is_after_freeze(run, amendment)
    ]
    if not earlier_runs:
        return "before any run"
    had_results = any(run.status == "complete" for run in earlier_runs)
    runs = ", ".join(f"{run.run} {run.status}" for run in earlier_runs)
    return f"{'after results were seen' if had_results else 'after a run had started'}: {runs}"


def check_amendment(
    child: CommittedPlan,
    plans: Mapping[int, CommittedPlan],
    runs: Mapping[int, VerifiedRun],
    log: ExposureLog,
) -> Iterator[Finding]:
    """Yield the disclosed deviations of one amendment.

    Args:
        child: The new version.
        plans: The study's versions, including the one that `child` amends.
        runs: The verified runs, by plan version.
        log: The project's runs on every ref.
    """
    parent, check = plans[child.plan.version - 1], f"amendment v{child.plan.version}"
    reason, timing = child.plan.reason or "none given", _describe_timing(child.plan, plans, log)
    yield Finding(f"{check} reason", "disclosed deviation", f"version {parent.plan.version}", reason)
    yield Finding(f"{check} timing", "disclosed deviation", "before any run", timing)
    for change in diff_plan_versions(parent.document, child.document):
        yield Finding(f"{check}: {change.field}", "disclosed deviation", change.before, change.after)
    parent_verdicts = _compute_version_verdicts(parent.plan, runs)
    child_verdicts = _compute_version_verdicts(child.plan, runs)
    if parent_verdicts or child_verdicts:
        expected = _format_verdicts(parent.plan, parent_verdicts)
        if parent_verdicts == child_verdicts:
            yield Finding(f"{check} verdicts", "listed", expected, f"v{child.plan.version}: unchanged")
        else:
            actual = _format_verdicts(child.plan, child_verdicts)
            yield Finding(f"{check} verdicts", "disclosed deviation", expected, actual)


def check_reuse(run: VerifiedRun, earlier_runs: Mapping[int, VerifiedRun]) -> Iterator[Finding]:
    """Check that each reused unit of `run` has the same inputs and rows as in the run that the manifest names."""
    source_by_unit = run.attempt.manifest.reused
    if not source_by_unit:
        return
    check = f"run {run.attempt.run.id} reuse"
    rows_by_unit = run.get_reusable_rows(run.plan)
    reusable_rows = {
        other.attempt.run.id: other.get_reusable_rows(run.plan) for other in earlier_runs.values()
    }
    violations = [
        Finding(f"{check}: {unit_id}", "violation", f"as in {source}", "differs")
        for unit_id, source in source_by_unit.items()
        if unit_id not in rows_by_unit or reusable_rows.get(source, {}).get(unit_id) != rows_by_unit[unit_id]
    ]
    yield from truncate_findings(check, violations)
    if not violations:
        sources = ", ".join(sorted(set(source_by_unit.values())))
        description = f"{len(source_by_unit)} reused from {sources}; manifest.json lists them"
        yield Finding(check, "listed", f"{len(rows_by_unit)} units", description)
