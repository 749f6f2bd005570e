"""Progress display for a run in this process, read from the run's event files."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from probeshift.cli.output import print_stderr
from probeshift.errors import ProbeShiftError
from probeshift.storage.paths import RunPaths
from probeshift.study.project import Study
from probeshift.study.watch import BudgetWatcher, RunWatcher
from probeshift.text import escape_control_characters, format_duration

_POLL_SECONDS = 0.25


class _ProgressDisplay:
    """Draws progress bars on a terminal, and prints one line per message otherwise."""

    def __init__(self, study: Study, bars: Progress) -> None:
        self._bars, self._start_time = bars, time.time()
        self._run_watcher = RunWatcher(study)
        self._budget_watcher = BudgetWatcher(study, include_release=False)
        self._run: RunPaths | None = None
        self._tasks: dict[str, TaskID] = {}
        self._printed_count = 0

    def refresh(self) -> None:
        run_and_progress = self._run_watcher.poll_progress()
        if run_and_progress is None:
            return
        run, progress = run_and_progress
        if run != self._run:
            self._run, self._printed_count = run, 0
        if self._bars.disable:
            for event_time, message in progress.log_entries[self._printed_count :]:
                if event_time >= self._start_time:
                    print_stderr(message)
            self._printed_count = len(progress.log_entries)
            return
        for stage in progress.stages:
            self._update_bar(
                stage.name,
                stage.completed_count,
                stage.total_count,
                f"{stage.completed_count}/{stage.total_count}",
            )
        remaining_text = (
            ""
            if progress.remaining_seconds is None
            else f"about {format_duration(progress.remaining_seconds)} left"
        )
        self._update_bar("Whole run", progress.completed_fraction, 1, remaining_text)
        for status in self._budget_watcher.poll()[-1:]:
            sensitivity_status = "proven" if status.proven else "assumed"
            note = f"{status.spent:.1f}/{status.total:g} ({sensitivity_status})"
            self._update_bar("Simulated epsilon", status.spent, status.total, note)

    def _update_bar(self, name: str, completed: float, total: float, note: str) -> None:
        if name not in self._tasks:
            self._tasks[name] = self._bars.add_task(
                escape(escape_control_characters(name)), total=total, note=""
            )
        self._bars.update(self._tasks[name], completed=completed, note=note)


def _poll_progress(study: Study, bars: Progress, stop_event: threading.Event) -> None:
    display = _ProgressDisplay(study, bars)
    while True:
        is_stopping = stop_event.wait(_POLL_SECONDS)
        with suppress(ProbeShiftError, OSError):  # The run itself reports errors in its files.
            display.refresh()
        if is_stopping:
            return


@contextmanager
def show_run_progress(study: Study) -> Iterator[None]:
    """Display the progress of `study`, and handle SIGTERM like SIGINT while the context is active."""
    columns = (TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[note]}"))
    bars = Progress(
        *columns, console=Console(stderr=True), disable=not sys.stderr.isatty(), redirect_stdout=False
    )
    stop_event = threading.Event()
    polling_thread = threading.Thread(target=_poll_progress, args=(study, bars, stop_event), daemon=True)
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with bars:
        polling_thread.start()
        try:
            yield
        finally:
            stop_event.set()
            polling_thread.join()
            signal.signal(signal.SIGTERM, previous_handler)
