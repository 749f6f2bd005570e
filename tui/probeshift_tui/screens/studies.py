"""The initial screen: every study with its state and next step."""

import asyncio
from pathlib import Path

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.screen import Screen
from textual.widgets import Footer, Static

from probeshift_tui.formatting import format_muted, format_plain
lazy from probeshift_tui.app import ProbeShiftApp
lazy from probeshift_tui.widgets.study_list import StudyList


class StudiesScreen(Screen[None]):
    """Renders a banner immediately, and mounts the study list after the first frame."""

    HELP = """
    A study starts as an editable draft. Freezing commits it to git as a plan with a digest.
    A run executes the frozen plan, and the audit checks the results against it.
    """
    DEFAULT_CSS = (
        "StudiesScreen > #banner { height: 1; padding: 0 1; background: $surface; text-wrap: nowrap; }"
    )
    BINDINGS = [Binding("q", "app.quit", "Quit")]

    app: ProbeShiftApp

    def __init__(self, directory: Path, study_name: str | None, start_run: bool) -> None:
        super().__init__(id="studies")
        self._directory, self._study_name, self._start_run = directory, study_name, start_run

    def compose(self) -> ComposeResult:
        yield Static(
            format_plain("ProbeShift", "bold blue") + format_muted(f"  {self._directory.name}"), id="banner"
        )
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self.call_after_refresh(self._mount_study_list)

    @work
    async def _mount_study_list(self) -> None:
        """Resolve the lazy import in a thread, since it takes longer than importing Textual."""
        widget_class = await asyncio.to_thread(lambda: StudyList)
        await self.mount(widget_class(self._directory, self._study_name, self._start_run))
