"""The navigation bar at the top of a study's screens."""

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.widgets import Static

from probeshift.digest import shorten_digest
from probeshift.study.status import StudyStatus
from probeshift_tui.formatting import format_muted, format_status, truncate_right

SECTIONS = ("draft", "run", "results", "audit")


class NavigationItem(Static):
    """A link to the section `name`, or to the study list if it has no name."""

    async def on_click(self) -> None:
        await self.screen.run_action(f"open_screen('{self.name}')" if self.name else "close_screen")


class NavigationBar(Horizontal):
    """Links to a study's sections, followed by the study's state."""

    DEFAULT_CSS = """
    NavigationBar {
        height: 1;
        background: $surface;

        NavigationItem { width: auto; padding: 0 1; color: $muted; }
        NavigationItem:hover { background: $panel; }
        NavigationItem.-active { background: $primary; color: $background; text-style: bold; }
        #status { width: 1fr; text-align: right; padding-right: 1; text-wrap: nowrap; }
    }
    """

    def __init__(self, study_name: str, section: str) -> None:
        super().__init__()
        self.study_name, self.section = study_name, section
        self._status_label = Static(id="status")

    def compose(self) -> ComposeResult:
        yield NavigationItem(Text.assemble("‹ ", truncate_right(self.study_name, 16, "bold white")))  # noqa: RUF001
        for number, section in enumerate(SECTIONS, 1):
            yield NavigationItem(
                f"{number} {section.title()}",
                name=section,
                classes="-active" if section == self.section else "",
            )
        yield self._status_label

    def show_status(self, status: StudyStatus) -> None:
        """Display the state and plan version, and the digest if the window is wide enough."""
        text = format_status(status.state)
        if status.version:
            text += format_muted(f" v{status.version}")
        if status.digest and self.app.size.width >= 100:
            text += format_muted(f" {shorten_digest(str(status.digest))}")
        self._status_label.update(text)
