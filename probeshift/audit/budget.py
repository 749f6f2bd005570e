"""Replay a run's ledgers against the plan's budget, with the privacy costs of the plan's method version."""

from collections.abc import Iterator, Sequence

from probeshift.audit.findings import (
    Finding,
    build_error_finding,
    build_violations,
    compare_values,
    truncate_findings,
)
from probeshift.errors import UnknownComponentError
from probeshift.experiments.cell_tables import CellRow
from probeshift.experiments.methods import get_method
from probeshift.experiments.private_best_of_n.plan_view import list_private_mechanisms
from probeshift.experiments.private_best_of_n.records import LedgerSummary, list_ledger_summaries
from probeshift.plan.diff import diff_documents
from probeshift.plan.schema import Plan
from probeshift.privacy.accounting import ACCOUNTANTS
from probeshift.privacy.ledger import OpenEvent
from probeshift.privacy.mechanism import MECHANISMS
from probeshift.privacy.replay import LedgerState, replay
from probeshift.storage.paths import RunPaths

# Cells store the spent epsilon with five decimals.
_SPENT_TOLERANCE = 1e-5


def _check_ledger(check: str, ledger: LedgerState, summary: LedgerSummary, plan: Plan) -> Iterator[Finding]:
    """Compare one replayed ledger with the plan's settings and with its `summary` in the cells."""
    assert ledger.open_event is not None and ledger.budget_status is not None and plan.alignment is not None
    if summary.mechanism not in list_private_mechanisms(plan):
        yield compare_values(f"{check} mechanism", list_private_mechanisms(plan), summary.mechanism)
        return
    expected_event = OpenEvent.from_settings(plan.privacy, summary.label, proven=ledger.open_event.proven)
    yield from build_violations(
        check, diff_documents(expected_event.model_dump(), ledger.open_event.model_dump())
    )
    overrides = get_method(plan.method_version).mechanism_overrides
    mechanism = plan.privacy.build_mechanism(summary.mechanism, plan.alignment.deploy_n, overrides)
    expected_uses = [(mechanism, plan.privacy.get_max_query_epsilon(summary.mechanism))]
    actual_uses = list(zip(ledger.mechanisms, ledger.max_query_epsilons, strict=True))
    if actual_uses and actual_uses != expected_uses:
        yield compare_values(f"{check} mechanism and ceiling", expected_uses, actual_uses)
    stored_totals = {"queries": summary.queries, "spent": summary.spent}
    replayed_totals = {"queries": ledger.budget_status.answered, "spent": ledger.budget_status.spent}
    yield from build_violations(
        f"{check}, cells against ledger", diff_documents(stored_totals, replayed_totals, _SPENT_TOLERANCE)
    )


def check_budget(run: RunPaths, plan: Plan, rows: Sequence[CellRow] | None) -> Iterator[Finding]:
    """Check the ledger.jsonl of `run`. If `rows` is None, the ledgers are replayed but not compared with cells."""
    if plan.alignment is None or not run.ledger_file.is_file():
        return
    check = f"run {run.id} ledger"
    content = run.ledger_file.read_bytes()
    try:
        overrides = get_method(plan.method_version).mechanism_overrides
        ACCOUNTANTS.validate_names([plan.privacy.rule])
        MECHANISMS.validate_names(list_private_mechanisms(plan))
    except UnknownComponentError as error:
        yield build_error_finding(check, "a replay of every charge", error)
        return
    ledgers = replay(content.splitlines(), overrides)
    violations = [
        Finding(
            f"{check} line {issue.line_number}",
            "violation",
            "every charge, in order, within budget",
            f"{issue.kind}: {issue.detail}",
        )
        for ledger in ledgers
        for issue in ledger.issues
    ]
    summaries = {summary.label: summary for summary in list_ledger_summaries(rows or ())}
    labeled_ledgers = [(ledger.open_event.label, ledger) for ledger in ledgers if ledger.open_event]
    if rows is not None:
        labels = sorted(label for label, _ in labeled_ledgers)
        violations += build_violations(f"{check} list", diff_documents(sorted(summaries), labels))
    for label, ledger in labeled_ledgers:
        if summary := summaries.get(label):
            violations += _check_ledger(f"{check} {label}", ledger, summary, plan)
            if summary.last_hash.encode() not in content:
                violations.append(
                    Finding(f"{check} {label}", "violation", summary.last_hash, "another last entry")
                )
    yield from truncate_findings(check, violations)
    if not violations:
        max_spent = max(
            (ledger.budget_status.spent for ledger in ledgers if ledger.budget_status), default=0.0
        )
        expected = f"at most epsilon {plan.privacy.epsilon:g} each, under {plan.privacy.rule}"
        actual = f"{len(ledgers)} ledgers replayed; the most spent is {max_spent:.4g}"
        yield Finding(check, "as registered", expected, actual)
