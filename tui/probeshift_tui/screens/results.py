"""The results screen: one tab per view of a complete run."""

import asyncio
from collections.abc import Callable
from functools import partial

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container
from textual.widget import Widget
from textual.widgets import Tab, Tabs

from probeshift.errors import ExitCode, IncompleteError, InputError
from probeshift.plan.results import StudyResults, read_results
from probeshift.report.overview import build_overviews, describe_method_change
from probeshift.study.background import launch_command
from probeshift.study.project import Study
from probeshift_tui.formatting import format_plain
from probeshift_tui.screens.base import StudyScreen
from probeshift_tui.screens.dialog import MessageDialog
from probeshift_tui.subprocesses import wait_for_process
from probeshift_tui.widgets.results.budget import BudgetView
from probeshift_tui.widgets.results.findings import FindingsView
from probeshift_tui.widgets.results.heat_map import HeatMapView
from probeshift_tui.widgets.results.leaderboard import LeaderboardView
from probeshift_tui.widgets.results.verdicts import VerdictsView
from probeshift_tui.widgets.status_line import StatusLine
lazy from probeshift_tui.widgets.results.curves import CurvesView


def _build_view_factories(results: StudyResults) -> dict[str, Callable[[], Widget]]:
    """Return each nonempty tab's constructor by title. This imports the plots, so call it in a thread."""
    overviews = build_overviews(results)
    views: dict[str, Callable[[], Widget]] = {
        "Findings": partial(FindingsView, overviews, describe_method_change(results))
    }
    if findings := [finding for overview in overviews for finding in overview.findings]:
        views["Verdicts"] = partial(VerdictsView, findings)
    if benchmark := results.benchmark:
        if benchmark.compares_predictors:
            views["Leaderboard"] = partial(LeaderboardView, benchmark, results.plan.hypotheses.h2.min_rho)
        if benchmark.cells:
            views["Heat map"] = partial(HeatMapView, benchmark)
    if alignment := results.alignment:
        if alignment.curves:
            views["Curves"] = partial(CurvesView, alignment)
        views["Budget"] = partial(BudgetView, alignment.budget)
    return views


class _Tabs(Tabs, can_focus=False):
    """Tabs that leave the focus on the active view."""


class ResultsScreen(StudyScreen):
    """Displays the results of plan `version`, by default the latest."""

    SECTION = "results"
    DEFAULT_CSS = """
    ResultsScreen {
        StatusLine { padding: 0 1; }
        #views { height: 1fr; }
        Tab.-active { text-style: bold; }
        Underline > .underline--bar { color: $primary; }
    }
    """
    BINDINGS = [
        Binding(
            "space,right_square_bracket",
            "move_tab(1)",
            "Next tab",
            tooltip="Show the next view of the results",
        ),
        Binding(
            "left_square_bracket",
            "move_tab(-1)",
            "Previous tab",
            show=False,
            tooltip="Show the previous view",
        ),
        Binding("a", "open_screen('audit')", "Audit"),
        Binding("r", "rate_rewrites", "Rate H5", tooltip="Label rewrites blind, for H5's human check"),
        Binding(
            "e", "export_report", "Export", tooltip="Write the report: HTML, Markdown, LaTeX, figures and CSV"
        ),
        Binding(
            "o",
            "show_previous_version",
            "Other version",
            show=False,
            tooltip="Show the results of another frozen version",
        ),
    ]

    def __init__(self, study: Study, version: int | None = None, show_hint: bool = False) -> None:
        super().__init__(study)
        self._show_hint = show_hint
        self._versions = study.list_versions()
        self._version = version or max(self._versions, default=None)
        self._results: StudyResults | None = None
        self._view_factories: dict[str, Callable[[], Widget]] = {}
        self._views: dict[str, Widget] = {}
        self._status_line, self._hint_line = StatusLine(), StatusLine()

    def compose_body(self) -> ComposeResult:
        yield self._status_line
        yield Container(id="views")
        yield self._hint_line

    @work(group="read")
    async def on_mount(self) -> None:
        if len(self._versions) > 1:
            self._hint_line.show_message(
                f"Version {self._version} of {self._versions[-1]}; press o for another.", "yellow"
            )
        elif self._show_hint:
            self._hint_line.show_message(
                "Space shows the next tab. Then press a to audit all this against the plan.", "cyan"
            )
        with self._status_line.show_activity("Reading the results"):
            try:
                results = await asyncio.to_thread(read_results, self.study, self._version)
            except IncompleteError as error:
                instruction = "2 for its run" if self._versions else "1 to review the draft and freeze it"
                self._status_line.show_message(f"\n{error.message}\nPress {instruction}.")
                return
            self._view_factories = await asyncio.to_thread(_build_view_factories, results)
            self._results = results
            if results.amended_after_results:
                self._hint_line.show_message(
                    f"Version {self._version} was amended after results were seen; press o for another.",
                    "yellow",
                )
            await self.mount(_Tabs(*map(Tab, self._view_factories)), before="#views")
            self.refresh_bindings()

    async def on_tabs_tab_activated(self, event: Tabs.TabActivated) -> None:
        if not self.is_current:  # The screen was closed before this event arrived.
            return
        name = event.tab.label_text
        for view_name, view in self._views.items():
            view.display = view_name == name
        if name not in self._views:
            self._views[name] = self._view_factories[name]()
            await self.query_one("#views").mount(self._views[name])
        widgets = self._views[name].walk_children(Widget, with_self=True)
        self.set_focus(next((widget for widget in widgets if widget.can_focus), None))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "show_previous_version":
            return len(self._versions) > 1
        if action == "rate_rewrites":
            is_latest = self._version == max(self._versions, default=None)
            return bool(is_latest and self._results and self._results.plan.pins.judge)
        return action not in ("move_tab", "export_report") or self._results is not None

    def action_move_tab(self, offset: int) -> None:
        tabs = self.query_one(Tabs)
        (tabs.action_next_tab if offset > 0 else tabs.action_previous_tab)()

    def action_show_previous_version(self) -> None:
        self.app.open_screen(
            self.study, "results", version=self._versions[self._versions.index(self._version or 0) - 1]
        )

    def action_rate_rewrites(self) -> None:
        self.action_open_screen("rating")

    @work(group="export", exclusive=True)
    async def action_export_report(self) -> None:
        with self._status_line.show_activity("Writing the report"):
            handle = launch_command(self.study, "report", f"--version={self._version}")
            try:
                await wait_for_process(handle)
            except InputError:
                if handle.process.returncode != ExitCode.VIOLATION or not handle.stdout_path.stat().st_size:
                    raise
            heading = "The report is written"
            if handle.read_error_message():
                heading += ", and marked: the audit fails"
            self.app.push_screen(
                MessageDialog(heading, format_plain(handle.stdout_path.read_text(encoding="utf-8").strip()))
            )
