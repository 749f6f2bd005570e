"""A line that displays an activity spinner, a message or an error."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle

from textual.widgets import Static

from probeshift_tui.formatting import format_plain
from probeshift_tui.subprocesses import EXPECTED_ERRORS


class StatusLine(Static):
    """Hidden while it has no text."""

    DEFAULT_CSS = "StatusLine { display: none; height: auto; }"

    _activity = ""

    def on_mount(self) -> None:
        self._spinner_frames = cycle("⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏")
        self.set_interval(0.15, self._advance_spinner)

    def _advance_spinner(self) -> None:
        if self._activity:
            self.update(format_plain(f"{next(self._spinner_frames)} {self._activity}", "blue"), layout=False)

    @property
    def is_busy(self) -> bool:
        """Whether a `show_activity` block is running."""
        return bool(self._activity)

    def show_message(self, text: str, style: str = "") -> None:
        """Display `text` in `style` and stop the spinner; an empty `text` hides the line."""
        self._activity = ""
        self.display = bool(text)
        self.update(format_plain(text, style))

    def show_error(self, error: object) -> None:
        """Display `error` in red."""
        self.show_message(f"✗ {error}", "bold red")

    @contextmanager
    def show_activity(self, activity: str) -> Iterator[None]:
        """Display a spinner while the block runs, and suppress and display any of `EXPECTED_ERRORS`."""
        self.show_message(f"  {activity}", "blue")
        self._activity = activity
        try:
            yield
        except EXPECTED_ERRORS as error:
            self.show_error(error)
        finally:
            if self._activity == activity:
                self.show_message("")
