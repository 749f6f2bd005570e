"""The list of a repository's studies, or a welcome panel if it has none."""

import asyncio
from pathlib import Path

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Center, Vertical
from textual.widgets import Button, DataTable, Static

from probeshift.storage.paths import list_study_names
from probeshift.study.project import Project, Study
from probeshift.study.status import StudyStatus, get_status
from probeshift.text import format_duration
from probeshift_tui.formatting import build_key_value_table, format_plain, format_status, truncate_right
from probeshift_tui.widgets.status_line import StatusLine
from probeshift_tui.widgets.table import TextTable
lazy from probeshift_tui.app import ProbeShiftApp
lazy from probeshift_tui.screens.new_study import NewStudyDialog

_NEXT_STEPS = {
    "draft": ("draft", "Review and freeze"),
    "frozen": ("run", "Run it"),
    "queued": ("run", "Watch the queue"),
    "running": ("run", "Watch the run"),
    "stopped": ("run", "Resume the run"),
    "crashed": ("run", "See the error, and resume"),
    "complete": ("results", "Read the results"),
    "damaged": ("audit", "Audit it"),
}
_WORKFLOW_STEPS = [
    ("1 Draft", "State the hypotheses and their decision rules."),
    ("  Freeze", "Commit that plan to git before you see any result."),
    ("2 Run", "The frozen plan is the program that runs."),
    ("3 Results", "Each verdict, drawn against the threshold you froze."),
    ("4 Audit", "Planned and actual values, for anyone to check."),
]
_REFRESH_INTERVAL_SECONDS = 2.0


def _format_progress(status: StudyStatus) -> str:
    return f"{status.units_done}/{status.units}" if status.units else ""


def _describe_next_step(status: StudyStatus) -> str:
    is_release_only = status.next_step.startswith("probeshift budget ")
    return "Watch the budget" if is_release_only else _NEXT_STEPS[status.state][1]


class StudyList(Vertical):
    """A table of studies with their states, reloaded periodically."""

    DEFAULT_CSS = """
    StudyList {
        padding: 0 1;

        #welcome { display: none; height: 1fr; align: center middle; }
        #welcome > * { width: 70; margin-bottom: 1; }
        #welcome > .heading, #welcome > .muted { text-align: center; }
        #listing { display: none; margin-top: 1; }
        DataTable { height: 1fr; }
        #details { height: auto; max-height: 50%; }
    }
    """
    BINDINGS = [Binding("n", "new_study", "New study", tooltip="Start a draft from a preset")]

    app: ProbeShiftApp

    def __init__(self, directory: Path, study_name: str | None, start_run: bool) -> None:
        super().__init__()
        self._directory, self._initial_study_name, self._start_run = directory, study_name, start_run
        self._statuses: list[StudyStatus] | None = None

    def compose(self) -> ComposeResult:
        yield StatusLine()
        with Vertical(id="welcome"):
            yield Static("Pre-registered, auditable studies", classes="heading")
            yield Static("Probe stability under shift, and private Best-of-n selection.", classes="muted")
            yield Static(build_key_value_table(_WORKFLOW_STEPS), classes="card")
            with Center():
                yield Button("Start a study", compact=True)
        with Vertical(id="listing"):
            yield _StudyTable(cursor_type="row", cursor_foreground_priority="renderable")
            yield Static(id="details", classes="card")

    def on_mount(self) -> None:
        self.set_interval(_REFRESH_INTERVAL_SECONDS, self._reload_if_active)
        self.app.screen_change_signal.subscribe(self, lambda _: self._reload_if_active())
        self._load_statuses()
        if self._initial_study_name:
            self._open_study(self._initial_study_name)

    def _find_project(self) -> Project | None:
        return (
            Project(self._directory)
            if list_study_names(self._directory)
            else Project.find_enclosing(self._directory)
        )

    def _open_study(self, name: str) -> None:
        with self.query_one(StatusLine).show_activity("Opening the study"):
            study = Project.open_for_reading(self._directory).get_study(name)
            screen_name = _NEXT_STEPS[get_status(study).state][0]
            self.app.open_screen(
                study, screen_name, **({"start": True} if self._start_run and screen_name == "run" else {})
            )

    def _reload_if_active(self) -> None:
        if self.screen.is_active and not any(worker.node is self for worker in self.workers):
            self._load_statuses()

    @work
    async def _load_statuses(self) -> None:
        project = self._find_project()
        studies = project.list_studies() if project else []
        statuses = await asyncio.to_thread(lambda: [get_status(study) for study in studies])
        if statuses != self._statuses and self.is_attached:
            self._show_statuses(statuses)

    def _show_statuses(self, statuses: list[StudyStatus]) -> None:
        self._statuses = statuses
        self.query_one("#welcome").display = not statuses
        self.query_one("#listing").display = bool(statuses)
        table = self.query_one(TextTable)
        rows = (
            [
                truncate_right(status.name, 22, "bold"),
                format_status(status.state),
                format_plain(f"v{status.version}" if status.version else ""),
                format_plain(_format_progress(status)),
                format_plain(_describe_next_step(status)),
            ]
            for status in statuses
        )
        table.set_rows(["Study", "State", "Plan", "Units", "Next step"], rows)
        (table if statuses else self.query_one(Button)).focus()

    def on_data_table_row_highlighted(self, event: DataTable.RowHighlighted) -> None:
        if not self._statuses:
            return
        status = self._statuses[min(event.cursor_row, len(self._statuses) - 1)]
        rows = [
            ("SHA-256", status.digest and str(status.digest).removeprefix("sha256:")),
            ("Run", status.run),
            ("Time left", status.seconds_left and f"about {format_duration(status.seconds_left)}"),
            ("Cause", status.cause),
            ("Command", status.next_step),
        ]
        details = self.query_one("#details", Static)
        details.border_title = truncate_right(status.name, 70)
        details.update(build_key_value_table((name, format_plain(value)) for name, value in rows if value))

    def on_data_table_row_selected(self, event: DataTable.RowSelected) -> None:
        if self._statuses and (project := self._find_project()):
            status = self._statuses[event.cursor_row]
            self.app.open_screen(Study(project.root, status.name), _NEXT_STEPS[status.state][0])

    def on_button_pressed(self) -> None:
        self.action_new_study()

    @work(group="new")
    async def action_new_study(self) -> None:
        if study := await self.app.push_screen_wait(NewStudyDialog(self._directory)):
            self.app.open_screen(study, "draft")


class _StudyTable(TextTable):
    BINDINGS = [Binding("enter", "select_cursor", "Open", tooltip="Take this study's next step")]
