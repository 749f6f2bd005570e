"""The base class of a study's screens."""

import asyncio
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.screen import Screen
from textual.widgets import Footer

from probeshift.study.project import Study
from probeshift.study.status import get_status
from probeshift_tui.widgets.navigation_bar import NavigationBar
lazy from probeshift_tui.app import ProbeShiftApp


class StudyScreen(Screen[None]):
    """A screen with a navigation bar, in which `SECTION` is highlighted, and a footer."""

    SECTION: ClassVar[str]
    BINDINGS = [
        Binding(
            "1", "open_screen('draft')", "Draft", show=False, tooltip="Edit, pilot, freeze or amend the plan"
        ),
        Binding(
            "2",
            "open_screen('run')",
            "Run",
            show=False,
            tooltip="Start or watch the run, and its epsilon meter",
        ),
        Binding("3", "open_screen('results')", "Results", show=False, tooltip="Read the verdicts"),
        Binding(
            "4", "open_screen('audit')", "Audit", show=False, tooltip="Check the results against the plan"
        ),
        Binding("escape", "close_screen", "Studies", show=False, tooltip="Back to the list; runs continue"),
        Binding("q", "app.quit", "Quit", show=False),
    ]

    app: ProbeShiftApp

    def __init__(self, study: Study) -> None:
        super().__init__()
        self.study = study
        self.navigation_bar = NavigationBar(study.name, self.SECTION)

    def compose(self) -> ComposeResult:
        yield self.navigation_bar
        yield from self.compose_body()
        yield Footer(compact=True)

    def compose_body(self) -> ComposeResult:
        """Yield the widgets between the navigation bar and the footer."""
        yield from ()

    @work(exclusive=True, group="status")
    async def on_screen_resume(self) -> None:
        self.navigation_bar.show_status(await asyncio.to_thread(get_status, self.study))

    def action_open_screen(self, screen_name: str) -> None:
        self.app.open_screen(self.study, screen_name)

    def action_close_screen(self) -> None:
        if self.is_active:
            self.workers.cancel_node(self)
            self.app.pop_screen()
