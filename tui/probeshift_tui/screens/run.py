"""The run screen: start, monitor, cancel and resume a run in a separate process."""

import asyncio
import time

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container, Vertical, VerticalScroll
from textual.widgets import Log, Static

from probeshift.storage.progress import RunProgress
from probeshift.study.background import cancel_run, launch_command
from probeshift.study.project import Study
from probeshift.study.status import StudyStatus
from probeshift.study.watch import BudgetWatcher, RunWatcher
from probeshift.text import escape_control_characters, format_duration
from probeshift_tui.formatting import format_muted, format_plain, format_status, join_lines
from probeshift_tui.screens.base import StudyScreen
from probeshift_tui.screens.dialog import MessageDialog
from probeshift_tui.screens.identity import ensure_identity
from probeshift_tui.subprocesses import EXPECTED_ERRORS
from probeshift_tui.widgets.run.budget_list import BudgetList
from probeshift_tui.widgets.run.meter import EpsilonMeter
from probeshift_tui.widgets.run.stage_list import StageList
from probeshift_tui.widgets.status_line import StatusLine

_POLL_INTERVAL_SECONDS = 0.15
_MAX_LOG_LINES = 2000

_STATE_HINTS = {
    "draft": "Only a frozen plan can run. Press 1 to review the draft and freeze it.",
    "frozen": "Press enter to run it. The attempt is committed before any work starts.",
    "starting": "Checking the data and fetching the models. A first download takes a while.",
    "queued": "Waiting for Slurm. You can close this window.",
    "running": "You can close this window; the run continues.",
    "stopped": "Finished units are kept. Press enter to resume.",
    "crashed": "Finished units are kept. Press enter to resume.",
    "complete": "The results are committed. Press enter to read them.",
    "damaged": "Press 4 to see what the audit finds.",
}
_ENABLED_STATES = {
    "start_run": {"frozen"},
    "resume_run": {"stopped", "crashed"},
    "show_results": {"complete"},
    "cancel_run": {"starting", "queued", "running"},
}


class _AutoScrollLog(Log):
    """A log that scrolls to its last line when resized."""

    def on_resize(self) -> None:
        self.scroll_end(animate=False, x_axis=False)


class RunScreen(StudyScreen):
    """Polls the run's event files and ledgers. With `start`, it also starts or resumes the run."""

    SECTION = "run"
    HELP = f"""
    The run is a separate process that continues when you close this screen or the terminal. Runs started by
    `probeshift run`, locally or on Slurm, are displayed too. No held-out statistic appears until the run is
    complete.
    {EpsilonMeter.HELP}"""
    DEFAULT_CSS = """
    RunScreen {
        #headline, StatusLine { padding: 0 1; max-height: 7; }
        &.-tall #headline { margin: 1 0; }
        #panels { height: auto; }
        #stages { height: auto; max-height: 6; }
        &.-tall #stages { max-height: 13; }
        #budgets { height: auto; }
        BudgetList { display: none; }
        Log { height: 1fr; overflow-x: auto; }

        &.-wide #panels { layout: horizontal; }
        &.-wide #panels > * { width: 1fr; }
        &.-wide.-tall #panels { height: 14; }
        &.-wide.-tall #panels > * { height: 100%; max-height: 100%; }
        &.-wide.-tall BudgetList { display: block; height: 1fr; }
    }
    """
    BINDINGS = [
        Binding("enter", "start_run", "Run", tooltip="Start the frozen plan"),
        Binding("enter", "resume_run", "Resume", tooltip="Continue from the last finished unit"),
        Binding("enter", "show_results", "Read results"),
        Binding("c", "cancel_run", "Cancel", tooltip="Stop the run, keeping its finished units"),
        Binding("b", "next_budget", "Next budget", tooltip="Show another ledger on the meter"),
        Binding("escape", "close_screen", "Studies", tooltip="Back to the list; runs continue"),
    ]

    def __init__(self, study: Study, start: bool = False) -> None:
        super().__init__(study)
        self._start_immediately = start
        self._state = ""
        self._log_entry_count = 0
        self._is_runnable = True
        self._headline = Static(id="headline")
        self._status_line = StatusLine()
        self._meter, self._budget_list, self._stage_list = (
            EpsilonMeter(),
            BudgetList(classes="card"),
            StageList(),
        )
        self._log = _AutoScrollLog(max_lines=_MAX_LOG_LINES, classes="card")

    def compose_body(self) -> ComposeResult:
        self._log.border_title, self._budget_list.border_title = "Log", "Every ledger"
        yield self._headline
        yield self._status_line
        with Container(id="panels"):
            with VerticalScroll(self._stage_list, id="stages", classes="card", can_focus=False) as stages:
                stages.border_title = "Stages"
            yield Vertical(self._meter, self._budget_list, id="budgets")
        yield self._log

    def on_mount(self) -> None:
        self._poll_run()
        if self.study.list_versions():
            self._poll_budgets()
        else:
            self.query_one("#panels").display = self._log.display = False

    @work(group="run")
    async def _poll_run(self) -> None:
        watcher = RunWatcher(self.study)
        while True:
            try:
                status, progress = await asyncio.to_thread(watcher.poll)
            except EXPECTED_ERRORS as error:
                self._status_line.show_error(error)
            else:
                if self.is_running:
                    self._show_progress(status, progress)
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    @work(group="budgets")
    async def _poll_budgets(self) -> None:
        try:
            plan = await asyncio.to_thread(self.study.read_latest_plan)
            watcher = await asyncio.to_thread(BudgetWatcher, self.study)
        except EXPECTED_ERRORS as error:
            self._status_line.show_error(error)
            return
        self._is_runnable = bool(plan.benchmark or plan.alignment)
        self.query_one("#budgets").display = bool(plan.alignment or plan.release)
        self.query_one("#stages").display = self._log.display = self._is_runnable
        placeholder = "The meter starts with the first query."
        if plan.release:
            placeholder = f"No budget yet. Create it with `probeshift budget {plan.name} --init`."
        while True:
            try:
                budgets = await asyncio.to_thread(watcher.poll)
            except EXPECTED_ERRORS as error:
                self._status_line.show_error(error)
            else:
                if len(budgets) != len(self._meter.budgets):
                    self.refresh_bindings()
                self._meter.show_budgets(budgets, placeholder)
                self._budget_list.budgets = budgets
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    def _resolve_state(self, status: StudyStatus) -> str:
        """Return `status.state`, or `starting` if this app's run process has not written an event yet."""
        handle = self.app.run_processes.get(self.study.name)
        if handle is None or status.state in ("running", "queued", "complete"):
            return status.state
        if handle.is_running:
            return "starting"
        del self.app.run_processes[self.study.name]
        if status.state != "crashed" and (message := handle.read_error_message()):
            self._status_line.show_error(message)
        return status.state

    def _show_progress(self, status: StudyStatus, progress: RunProgress | None) -> None:
        state = self._resolve_state(status)
        if state != self._state:
            self._state = state
            self.navigation_bar.show_status(status)
            self.refresh_bindings()
        if self._start_immediately:
            self._start_immediately = False
            if state in _ENABLED_STATES["start_run"] | _ENABLED_STATES["resume_run"]:
                self.action_start_run()
        if (headline := self._build_headline(status, progress)) != self._headline.content:
            self._headline.update(headline)
        if progress:
            self._stage_list.stages = progress.stages
            new_entries, self._log_entry_count = (
                progress.log_entries[self._log_entry_count :],
                len(progress.log_entries),
            )
            if new_entries:
                self._log.write_lines(
                    f"{time.strftime('%H:%M:%S', time.localtime(timestamp))}  {escape_control_characters(message)}"
                    for timestamp, message in new_entries[-_MAX_LOG_LINES:]
                )

    def _build_headline(self, status: StudyStatus, progress: RunProgress | None) -> Text:
        if not self._is_runnable:
            return format_muted(
                f"This plan only releases answers, through `probeshift answer {status.name}` or `probeshift serve`."
            )
        headline = format_status(self._state)
        if progress and self._state in ("running", "stopped", "crashed"):
            headline += format_plain(f" {int(progress.completed_fraction * 100)}%", "bold")
        if progress and self._state == "running" and progress.remaining_seconds:
            headline += format_plain(f", about {format_duration(progress.remaining_seconds)} left")
        if progress and progress.job_ids and self._state in ("queued", "running"):
            headline += format_plain(f", Slurm jobs {' and '.join(progress.job_ids)}")
        cause = format_plain(status.cause, "red") if status.cause and self._state != "starting" else None
        handle = self.app.run_processes.get(self.study.name) if self._state == "starting" else None
        log_line = handle.read_last_log_line() if handle else ""
        return join_lines(
            headline, cause, format_plain(log_line) if log_line else format_muted(_STATE_HINTS[self._state])
        )

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action in _ENABLED_STATES:
            return self._is_runnable and self._state in _ENABLED_STATES[action]
        return action != "next_budget" or len(self._meter.budgets) > 1

    @work(group="start", exclusive=True)
    async def action_start_run(self) -> None:
        with self._status_line.show_activity("Starting"):
            if self.study.name not in self.app.run_processes and await ensure_identity(self.app, self.study):
                self.app.run_processes[self.study.name] = launch_command(self.study, "run")

    def action_resume_run(self) -> None:
        self.action_start_run()

    def action_show_results(self) -> None:
        self.app.open_screen(self.study, "results", show_hint=True)

    def action_next_budget(self) -> None:
        self._meter.select_next()

    @work(group="cancel")
    async def action_cancel_run(self) -> None:
        question = format_plain("Finished units are kept, and resuming does not count as a new attempt.")
        if await self.app.push_screen_wait(
            MessageDialog("Cancel the run?", question, "Cancel the run", "Let it run")
        ):
            with self._status_line.show_activity("Cancelling"):
                handle = self.app.run_processes.pop(self.study.name, None)
                if handle and self._state == "starting":
                    handle.process.terminate()
                await asyncio.to_thread(cancel_run, self.study)
