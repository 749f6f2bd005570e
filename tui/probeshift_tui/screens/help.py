"""The help dialog, built from the `HELP` text of the focused widget and its ancestors."""

from inspect import cleandoc
from typing import Any

from rich.console import Group
from rich.text import Text
from textual.binding import Binding
from textual.screen import Screen

from probeshift_tui.formatting import build_key_value_table, format_plain
from probeshift_tui.screens.dialog import MessageDialog


class HelpDialog(MessageDialog):
    """Displays the help text and active key bindings of `screen`."""

    BINDINGS = [Binding("f1,question_mark", "dismiss", "Close", show=False)]

    def __init__(self, screen: Screen[Any]) -> None:
        nodes = (screen.focused or screen).ancestors_with_self
        texts = [cleandoc(text) for node in nodes if (text := getattr(node, "HELP", None))]
        paragraphs = [" ".join(part.split()) for text in texts for part in text.split("\n\n")]
        bindings = {
            active.binding.description: active.binding
            for active in screen.active_bindings.values()
            if active.binding.tooltip or (active.binding.show and active.binding.description)
        }
        key_rows = [
            (screen.app.get_key_display(binding), format_plain(binding.tooltip or name))
            for name, binding in bindings.items()
        ]
        key_rows += [
            ("tab", format_plain("Move to the next control")),
            ("^p", format_plain("Search every command")),
        ]
        super().__init__(
            "Help",
            Group(
                *(format_plain(f"{text}\n") for text in paragraphs),
                Text("Keys", "bold"),
                build_key_value_table(key_rows),
            ),
        )
