"""Assembly of the sections from which every output format is rendered."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

lazy from matplotlib.figure import Figure

from probeshift.audit.findings import AUDIT_LIMITATIONS, AuditResult, Finding, FindingStatus
from probeshift.document.blocks import FigureBlock, Paragraph, Report, ReportBlock, ReportSection, TableBlock
from probeshift.document.listings import build_table_block, convert_to_rows
from probeshift.experiments.outcome import HypothesisOutcome
from probeshift.experiments.private_best_of_n.analysis.summary import SIMULATION_NOTICE
from probeshift.experiments.private_best_of_n.records import SensitivityBasis, get_sensitivity_basis
from probeshift.experiments.protocol import list_experiments
from probeshift.experiments.verdict_table import (
    build_member_table,
    build_verdict_table,
    format_numbers,
    format_threshold,
)
from probeshift.plan.results import StudyResults
from probeshift.plan.schema import Plan
from probeshift.report.overview import ExperimentOverview, build_overviews, describe_method_change
from probeshift.report.plan_page import (
    append_sensitivity_basis,
    build_data_notices,
    build_plan_section,
    build_settings_tables,
)
from probeshift.report.verdict_figures import build_verdict_figures

AUDIT_FAILURE_LABEL = "FAILS ITS AUDIT"

_STATUS_DESCRIPTIONS: dict[FindingStatus, str] = {
    "as registered": "Every check agrees with the frozen plan.",
    "disclosed deviation": "The study departs from its first plan in ways that it discloses. See the deviations.",
    "could not check": "Part of the study could not be checked against its plan. See the deviations.",
    "violation": f"This study {AUDIT_FAILURE_LABEL}. Do not rely on its results. See the deviations.",
}


def _get_sensitivity_basis(plan: Plan, results: StudyResults | None) -> SensitivityBasis:
    """A release's sensitivity is proven at the freeze; a simulation's by its run or by clipping."""
    if results and results.alignment:
        return results.alignment.budget.sensitivity_basis
    return get_sensitivity_basis(plan.privacy, None) if plan.alignment or not plan.release else "proven"


def _build_overview_section(plan: Plan, results: StudyResults | str, audit: AuditResult) -> ReportSection:
    status = audit.status
    blocks = [Paragraph(_STATUS_DESCRIPTIONS[status], f"Audit: {status}", alert=status != "as registered")]
    if isinstance(results, str):
        blocks.append(Paragraph(results, "No results", alert=True))
    elif results.amended_after_results:
        blocks.append(Paragraph("This version was frozen after results were seen.", "Amended", alert=True))
    run = "" if isinstance(results, str) else f" Run {results.run.id} ended at {results.manifest.ended}."
    blocks.append(Paragraph(f"{plan.name}, version {plan.version}, frozen as {plan.digest}.{run}", "Study"))
    if plan.alignment:
        blocks.append(Paragraph(SIMULATION_NOTICE, "Alignment experiment"))
    macro_values = {"study": plan.name, "version": str(plan.version), "digest": plan.digest, "audit": status}
    return ReportSection("Overview", [*blocks, *build_data_notices(plan)], macro_values)


def _iter_overview_paragraphs(
    results: StudyResults, overviews: Sequence[ExperimentOverview]
) -> Iterator[Paragraph]:
    for overview in overviews:
        for label, text in overview.facts:
            yield Paragraph(text, f"{overview.title}: {label.lower()}")
    if notice := describe_method_change(results):
        yield Paragraph(notice.replace("`", ""), "Method", alert=True)
    for overview in overviews:
        for index, finding in enumerate(overview.findings):
            text = f"{finding.describe_outcome()} {finding.describe_rescored_outcome()}".strip()
            yield Paragraph(text, "" if index else f"{overview.title}: findings")


def _build_macro_values(outcome: HypothesisOutcome) -> dict[str, str]:
    estimate, interval, _, p_value, holm_p_value = format_numbers(outcome)
    values = {
        "verdict": outcome.verdict,
        "estimate": estimate,
        "interval": interval,
        "threshold": format_threshold(outcome.threshold),
        "p": p_value,
        "p holm": holm_p_value,
    }
    return {f"{outcome.id} {name}": text for name, text in values.items()}


def _build_verdict_section(results: StudyResults) -> ReportSection:
    outcomes, overviews = results.hypotheses, build_overviews(results)
    findings = [finding for overview in overviews for finding in overview.findings]
    titles = {finding.outcome.id: finding.title for finding in findings}
    rescored_verdicts = {
        finding.outcome.id: finding.rescored.verdict for finding in findings if finding.rescored
    }
    tests = [{"claim": outcome.id, **dict(test)} for outcome in outcomes for test in outcome.tests]
    blocks: list[ReportBlock] = [
        *_iter_overview_paragraphs(results, overviews),
        TableBlock(
            "verdicts",
            build_verdict_table(outcomes, titles, rescored_verdicts),
            convert_to_rows(outcomes, "tests"),
        ),
        *(figure for overview in overviews for figure in build_verdict_figures(overview, results.plan)),
        TableBlock("tests", build_member_table(outcomes), tests),
    ]
    macro_values = {name: text for outcome in outcomes for name, text in _build_macro_values(outcome).items()}
    return ReportSection("Verdicts", blocks, macro_values)


def _build_findings_table(
    name: str, title: str, findings: Sequence[Finding], basis: SensitivityBasis
) -> TableBlock:
    rows = (
        {
            "status": finding.status,
            "check": finding.check,
            "planned": append_sensitivity_basis(finding.planned, finding.check + finding.planned, basis),
            "found": finding.found,
        }
        for finding in findings
    )
    return build_table_block(name, title, rows)


def _build_audit_section(audit: AuditResult, basis: SensitivityBasis) -> ReportSection:
    deviations = [finding for finding in audit.findings if finding.status not in ("as registered", "listed")]
    limitations = "; ".join(AUDIT_LIMITATIONS).replace("`", "")
    blocks: list[ReportBlock] = [
        Paragraph(f"{len(deviations) or 'None'} found. The audit covers every version.", "Deviations"),
        _build_findings_table("deviations", "Deviations from the plan", deviations, basis),
        _build_findings_table("audit", f"Every check of the audit: {audit.status}", audit.findings, basis),
        Paragraph(f"{audit.examined.describe()} It cannot detect {limitations}.", "Limits of the audit"),
    ]
    return ReportSection("Audit and deviations", blocks)


def _draw_with_failure_label(block: FigureBlock, figure: Figure) -> None:
    block.draw_figure(figure)
    figure.suptitle(AUDIT_FAILURE_LABEL, fontweight="bold")


def _add_failure_label(block: ReportBlock) -> ReportBlock:
    """Label a table or figure, since each may be copied out of the report on its own."""
    if isinstance(block, FigureBlock):
        return replace(
            block,
            caption=f"{AUDIT_FAILURE_LABEL}. {block.caption}",
            draw_figure=partial(_draw_with_failure_label, block),
        )
    if isinstance(block, TableBlock):
        table = replace(block.table, title=f"{AUDIT_FAILURE_LABEL}. {block.table.title}")
        return TableBlock(
            block.name, table, [{"audit": AUDIT_FAILURE_LABEL, **row} for row in block.csv_rows]
        )
    return block


def _iter_result_sections(results: StudyResults) -> Iterator[ReportSection]:
    if results.hypotheses:
        yield _build_verdict_section(results)
    for experiment in list_experiments(results.plan):
        if summary := getattr(results, experiment.name):
            yield from experiment.build_report_sections(summary)


def build_report(plan: Plan, results: StudyResults | str, audit: AuditResult) -> Report:
    """Assemble a report.

    Args:
        plan: The frozen plan.
        results: The run's results, or the reason why there are none.
        audit: The study's audit. After a violation, every result is labeled with `AUDIT_FAILURE_LABEL`.

    Returns:
        The report, independent of output format.
    """
    available_results = None if isinstance(results, str) else results
    basis = _get_sensitivity_basis(plan, available_results)
    result_sections = list(_iter_result_sections(available_results)) if available_results else []
    if audit.status == "violation":
        result_sections = [
            ReportSection(
                section.title,
                [_add_failure_label(block) for block in section.blocks],
                {name: f"{text} ({AUDIT_FAILURE_LABEL})" for name, text in section.macro_values.items()},
            )
            for section in result_sections
        ]
    sections = [
        _build_overview_section(plan, results, audit),
        *result_sections,
        _build_audit_section(audit, basis),
        build_plan_section(plan, basis),
        ReportSection("Frozen settings", build_settings_tables(plan, basis)),
    ]
    return Report(plan.title or plan.name, sections)
