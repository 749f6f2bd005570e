"""The audit screen: planned and actual values as a diff."""

import re

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.widgets import Static

from probeshift.audit.findings import AUDIT_LIMITATIONS, AuditResult, Finding
from probeshift.digest import shorten_digest
from probeshift.study import subprocess_tasks
from probeshift.study.project import Study
from probeshift_tui.formatting import (
    MUTED,
    build_key_value_table,
    format_muted,
    format_plain,
    format_status,
    get_status_color,
    join_lines,
)
from probeshift_tui.screens.base import StudyScreen
from probeshift_tui.widgets.status_line import StatusLine

_STATUS_ORDER = ("violation", "could not check", "disclosed deviation", "as registered", "listed")
_DIGEST_PATTERN = re.compile(r"sha256:[0-9a-f]{64}")
_CONFORMING_STATUSES = ("as registered", "listed")


def _format_values(finding: Finding) -> tuple[Text, Text]:
    """Return the planned and actual values; digests are shortened only in conforming findings."""
    if finding.status not in _CONFORMING_STATUSES:
        return format_plain(f"- {finding.planned}", "cyan"), format_plain(
            f"+ {finding.found}", get_status_color(finding.status)
        )
    planned, actual = (
        _DIGEST_PATTERN.sub(lambda match: shorten_digest(match[0]), value)
        for value in (finding.planned, finding.found)
    )
    return format_muted(planned), format_plain(actual)


def _build_findings_table(findings: list[Finding], is_wide: bool) -> Table:
    table = Table(box=None, expand=True, pad_edge=False, header_style=MUTED, show_header=bool(findings))
    if is_wide:
        table.add_column("Status", no_wrap=True)
    for heading, ratio in {"Check": 2, "Planned": 4, "Found": 3}.items():
        table.add_column(heading, ratio=ratio if is_wide else ratio + 1, overflow="fold")
    for finding in findings:
        status, check = format_status(finding.status), format_plain(finding.check, "bold")
        table.add_row(*([status, check] if is_wide else [status[:2] + check]), *_format_values(finding))
    return table


def _build_diff(findings: list[Finding], is_wide: bool) -> RenderableType:
    """Stack each deviation at full width, so that digests align, above a table of the other findings."""
    deviations = [finding for finding in findings if finding.status not in _CONFORMING_STATUSES]
    stacked = (
        join_lines(
            format_status(deviation.status) + format_plain(f"  {deviation.check}", "bold"),
            *_format_values(deviation),
            Text(),
        )
        for deviation in deviations
    )
    return Group(*stacked, _build_findings_table(findings[len(deviations) :], is_wide))


class AuditScreen(StudyScreen):
    """Runs the audit in a subprocess and lists its findings, most severe first."""

    SECTION = "audit"
    HELP = """
    The audit recomputes every verdict from the stored cells and every charge from the ledger, and
    compares them with the frozen plan and the git history. It is read-only and loads no model.

    It checks conformity with the plan: a contradicted hypothesis can be as registered. The most severe
    findings come first. In a deviation, - marks the planned value and + the value found.
    """
    DEFAULT_CSS = """
    AuditScreen {
        StatusLine, #summary { padding: 0 1; }
        &.-tall #summary { margin: 1 0; }
        #findings { height: 1fr; }
        #examined, #limitations { margin-top: 1; }
    }
    """
    BINDINGS = [
        Binding("r", "run_audit", "Audit again", tooltip="Check the files as they are now"),
        Binding("d", "toggle_deviations", "Deviations only", tooltip="Hide or show what is as registered"),
        Binding("escape", "close_screen", "Studies", tooltip="Back to the list"),
    ]

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._audit: AuditResult | None = None
        self._deviations_only = False
        self._status_line = StatusLine()

    def compose_body(self) -> ComposeResult:
        yield self._status_line
        yield Static(id="summary")
        with VerticalScroll(id="findings", classes="card"):
            yield Static(id="diff")
            yield Static(id="examined")
            yield Static("Limitations of the audit", id="limitations", classes="heading")
            yield Static(
                build_key_value_table(("•", format_muted(limitation)) for limitation in AUDIT_LIMITATIONS)
            )

    def on_mount(self) -> None:
        self.action_run_audit()

    def on_resize(self) -> None:
        self._show_findings()

    @work(exclusive=True)
    async def action_run_audit(self) -> None:
        self._audit = None
        self._show_findings()
        with self._status_line.show_activity("Recomputing every verdict and charge"):
            self._audit = await subprocess_tasks.run_task(self.study, subprocess_tasks.run_audit)
            self._show_findings()
            self.query_one("#findings").focus()

    def action_toggle_deviations(self) -> None:
        self._deviations_only = not self._deviations_only
        self._show_findings()

    def _show_findings(self) -> None:
        for widget in self.query("#summary, #findings"):
            widget.display = self._audit is not None
        if self._audit is None:
            return
        findings = sorted(self._audit.findings, key=lambda finding: _STATUS_ORDER.index(finding.status))
        conforming_count = sum(finding.status in _CONFORMING_STATUSES for finding in findings)
        summary = (
            f"To review: {len(findings) - conforming_count} of {len(findings)}; - is planned, + is found"
        )
        if conforming_count == len(findings):
            summary = "Every check agrees with the frozen plan."
        self.query_one("#summary", Static).update(
            format_status(self._audit.status) + format_muted(f"   {summary}")
        )
        if self._deviations_only:
            findings = [finding for finding in findings if finding.status not in _CONFORMING_STATUSES]
        diff = (
            _build_diff(findings, self.size.width >= 120)
            if findings
            else format_muted("Nothing differs from the plan.")
        )
        self.query_one("#diff", Static).update(diff)
        self.query_one("#examined", Static).update(format_muted(self._audit.examined.describe()))
