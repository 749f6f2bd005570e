"""Base widgets of the draft wizard."""

from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.widget import Widget
from textual.widgets import Input

from probeshift_tui.widgets.draft.state import DraftState
from probeshift_tui.widgets.status_line import StatusLine
from probeshift_tui.widgets.table import TextTable


class Step(VerticalScroll, can_focus=False):
    """One page of the wizard."""

    DEFAULT_CSS = """
    Step {
        height: 1fr;

        & > Static { margin-bottom: 1; }
    }
    """

    def __init__(self, state: DraftState, heading: str) -> None:
        super().__init__(classes="card")
        self.state = state
        self.border_title = heading
        self.status_line = StatusLine()

    def get_initial_focus(self) -> Widget | None:
        """Return the widget to focus first, on which Enter must advance; None selects the Next button."""
        return next(iter(self.query(Input)), None)


class EntryTable(TextTable):
    """A list of files or models. Enter opens the next step; the parent step binds add and remove."""

    BINDINGS = [Binding("enter", "screen.move_step(1)", show=False)]

    def __init__(self) -> None:
        super().__init__(cursor_type="row")
