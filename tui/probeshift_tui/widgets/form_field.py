"""A labeled control with a description or a validation error beside it."""

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.widget import Widget
from textual.widgets import Static

from probeshift_tui.formatting import format_plain


class FormField(Horizontal):
    """A row with a label, a control and a description."""

    DEFAULT_CSS = """
    FormField {
        height: auto;

        .label { width: 14; }
        &:focus-within > .label { color: $primary; text-style: bold; }
        Input, Select { width: 24; }
        .description { width: 1fr; padding-left: 2; color: $muted; }
        &.-invalid > .description { color: $error; text-style: bold; }
    }
    """

    def __init__(self, label: str, control: Widget, description: str = "") -> None:
        super().__init__()
        self.label, self.control, self.description = label, control, description
        self.HELP = f"{label}: {description}" if description else None  # type: ignore[misc]
        self._description_label = Static(format_plain(description), classes="description")

    def compose(self) -> ComposeResult:
        yield Static(format_plain(self.label), classes="label")
        yield self.control
        yield self._description_label

    def show_description(self, text: str) -> None:
        """Display `text` beside the control."""
        self._description_label.update(format_plain(text))

    def set_error(self, message: str | None) -> None:
        """Mark the field invalid and display `message`; None clears the error."""
        self.set_class(message is not None, "-invalid")
        self.show_description(self.description if message is None else f"✗ {message}")
