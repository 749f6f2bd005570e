"""Compare results.json with the results recomputed from the stored cells under the plan's method."""

from collections.abc import Generator, Iterator, Sequence

from probeshift.audit.findings import Finding, build_error_finding, build_findings, truncate_findings
from probeshift.errors import InputError, UnsupportedFormatError
from probeshift.experiments.cell_tables import CellRow
from probeshift.experiments.methods import get_method
from probeshift.experiments.notes import AS_FORMAT_1_TEXT, AS_REASON_CODES
from probeshift.experiments.probe_stability.records import Rating, select_entailment_rows
from probeshift.plan.diff import ABSENT, diff_documents
from probeshift.plan.results import StoredResults, summarize_rows
from probeshift.plan.schema import Plan
from probeshift.plan.stored_fields import drop_later_fields, get_defined_fields
from probeshift.storage.json_records import read_record
from probeshift.storage.paths import RunPaths

# Stored values have five decimals, and another CPU may round the last one differently.
_ROUNDING_TOLERANCE = 1.5e-5
# Format 1 stores these fields as text, so a difference is listed and is not a violation.
_PROSE_FIELDS = ("note", "notice", "reading", "reason", "statistic")


def compute_verdicts(
    plan: Plan, results: StoredResults, rows: Sequence[CellRow], ratings: Sequence[Rating]
) -> dict[str, str]:
    """Return each hypothesis's verdict by id, with H5 updated from the human `ratings`."""
    verdicts: dict[str, str] = {outcome.id: outcome.verdict for outcome in results.list_outcomes()}
    if ratings and plan.benchmark:
        entailment_rows = select_entailment_rows(rows)
        outcome = get_method(plan.method_version).evaluate_ratings(plan, entailment_rows, ratings)
        if outcome.id in verdicts:
            verdicts[outcome.id] = outcome.verdict
    return verdicts


def _check_row_fields(check: str, rows: Sequence[CellRow]) -> Iterator[Finding]:
    """Report fields that a row's format defines and the stored row lacks; parsing fills in their defaults."""
    findings = (
        Finding(f"{check}: {row.cell}.{field}", "violation", f"a field of format {row.format}", ABSENT)
        for row in rows
        for field in sorted(get_defined_fields(row.format).get(row.kind, frozenset()) - row.model_fields_set)
    )
    return truncate_findings(check, findings)


def _compare_results(check: str, recomputed: StoredResults, stored: StoredResults) -> Iterator[Finding]:
    """Compare the fields that the stored file's format defines, and any later field that it has."""
    context = AS_FORMAT_1_TEXT if stored.format == 1 else AS_REASON_CODES
    actual = stored.model_dump(mode="json", exclude_unset=True, context=context)
    expected = recomputed.model_dump(mode="json", context=context) | {"format": stored.format}
    if actual == expected:
        return
    expected = drop_later_fields(expected, actual, "results", stored.format)
    value_changes, prose_changes = [], []
    for change in diff_documents(expected, actual, _ROUNDING_TOLERANCE):
        if stored.format == 1 and change.field.rpartition(".")[2] in _PROSE_FIELDS and change.after != ABSENT:
            prose_changes.append(change)
        else:
            value_changes.append(change)
    yield from build_findings(f"{check}, recomputed against stored", "violation", value_changes)
    yield from build_findings(f"{check}, this release's wording against stored", "listed", prose_changes)


def check_summary(
    run: RunPaths, plan: Plan, rows: Sequence[CellRow], ratings: Sequence[Rating]
) -> Generator[Finding, None, StoredResults | None]:
    """Check results.json and the verdict of each hypothesis that the plan lists.

    Args:
        run: A complete run.
        plan: The run's plan as first committed.
        rows: The run's stored rows, already checked against the grid.
        ratings: The run's human ratings.

    Returns:
        The recomputed results, or None if they cannot be computed.
    """
    check = f"run {run.id} summary"
    yield from _check_row_fields(f"run {run.id} cells", rows)
    try:
        recomputed = summarize_rows(plan, rows)
    except Exception as error:  # Edited rows can raise errors that no real run does.
        yield build_error_finding(check, "cells from which the verdicts follow", error)
        return None
    try:
        stored = read_record(StoredResults, run.results_file)
    except UnsupportedFormatError as error:
        yield build_error_finding(check, "a readable results.json", error)
        return recomputed
    except InputError, OSError:
        yield Finding(check, "violation", "a readable results.json", "missing or malformed")
        return recomputed
    yield from _compare_results(check, recomputed, stored)
    stored_verdicts = {outcome.id: outcome.verdict for outcome in stored.list_outcomes()}
    recomputed_verdicts = {outcome.id: outcome.verdict for outcome in recomputed.list_outcomes()}
    rated_verdicts = compute_verdicts(plan, recomputed, rows, ratings)
    for hypothesis in plan.components.hypotheses:
        hypothesis_check = f"run {run.id} {hypothesis.id}"
        if hypothesis.id not in recomputed_verdicts:
            yield Finding(
                hypothesis_check, "could not check", hypothesis.rule, "not evaluated by this release"
            )
        elif stored_verdicts.get(hypothesis.id) == recomputed_verdicts[hypothesis.id]:
            verdict = rated_verdicts[hypothesis.id]
            yield Finding(hypothesis_check, "as registered", hypothesis.rule, f"{verdict}, as recomputed")
    return recomputed
