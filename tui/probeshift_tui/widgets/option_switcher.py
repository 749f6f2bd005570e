"""A one-line selector that advances on a key press or a click."""

from collections.abc import Sequence

from rich.text import Text
from textual.message import Message
from textual.widget import Widget

from probeshift_tui.formatting import MUTED, truncate_right

_MAX_WIDTH = 48


class OptionSwitcher(Widget):
    """Displays the shortcut `key`, the selected option and its index."""

    DEFAULT_CSS = """
    OptionSwitcher {
        width: auto;
        height: 1;
        margin-right: 3;
        text-wrap: nowrap;
        text-overflow: ellipsis;

        &:hover { background: $panel; }
    }
    """

    class Changed(Message):
        """Posted when the selected option changes."""

    def __init__(self, key: str, options: Sequence[str], index: int = 0, max_width: int = _MAX_WIDTH) -> None:
        super().__init__()
        self.key, self.options, self.index, self.max_width = key, options, index, max_width

    def render(self) -> Text:
        label = truncate_right(self.options[self.index], self.max_width, "bold")
        return Text.assemble(
            (self.key, "bold blue"), " ", label, (f" {self.index + 1}/{len(self.options)}", MUTED)
        )

    def select_next(self) -> None:
        """Select the next option, wrapping around after the last."""
        self.index = (self.index + 1) % len(self.options)
        self.refresh(layout=True)
        self.post_message(self.Changed())

    def on_click(self) -> None:
        self.select_next()
