"""A dialog that selects a table file or a directory, by typing or browsing."""

import os
from pathlib import Path

from textual.app import ComposeResult
from textual.binding import Binding
from textual.widgets import Input, OptionList, Static

from probeshift.data.formats import get_format_suffix
from probeshift.data.tables import SUPPORTED_SUFFIXES
from probeshift_tui.formatting import truncate_right
from probeshift_tui.screens.dialog import Dialog

_MAX_ENTRIES = 300


class FilePickerDialog(Dialog[str]):
    """Returns the typed or selected path."""

    HELP = """
    JSON Lines, CSV, TSV, Excel and Parquet are read. You may also type builtin:NAME, or hf:OWNER/NAME for a
    Hugging Face data set. A file outside the repository enters the plan by its name and digest alone.
    """
    DEFAULT_CSS = "FilePickerDialog OptionList { height: 12; margin-top: 1; }"
    BINDINGS = [Binding("up", "move_cursor(-1)", show=False), Binding("down", "move_cursor(1)", "Browse")]

    def __init__(self, heading: str, root: Path) -> None:
        super().__init__(heading, "Open")
        self._root = root
        self._path_input = Input(
            placeholder="data/reviews.csv, or hf:OWNER/NAME", compact=True, select_on_focus=False
        )
        self._option_list = OptionList(compact=True)
        self._option_list.can_focus = False
        self._paths: list[str] = []

    def compose_form(self) -> ComposeResult:
        yield Static(
            "Type a path, or browse with ↓ and enter. A directory adds all its tables.", classes="muted"
        )
        yield self._path_input
        yield self._option_list

    def on_mount(self) -> None:
        self.on_input_changed()

    def _list_entries(self, directory: str, prefix: str) -> list[str]:
        """List the subdirectories and supported files of `directory` whose names start with `prefix`."""
        try:
            with os.scandir(self._root / Path(directory).expanduser()) as entries:
                names = [
                    f"{entry.name}/" if entry.is_dir() else entry.name
                    for entry in entries
                    if entry.name.startswith(prefix)
                    and not entry.name.startswith(".")
                    and (entry.is_dir() or get_format_suffix(Path(entry.name)) in SUPPORTED_SUFFIXES)
                ]
        except OSError, RuntimeError, ValueError:  # A partially typed path may be invalid.
            return []
        names = sorted(names, key=str.casefold)[:_MAX_ENTRIES]
        return names if prefix else ["../", *names]

    def on_input_changed(self) -> None:
        directory, separator, prefix = self._path_input.value.rpartition("/")
        names = self._list_entries(directory + separator, prefix)
        self._paths = [directory + separator + name for name in names]
        self._option_list.set_options(
            truncate_right(name, 68, "bold blue" if name.endswith("/") else "") for name in names
        )
        self._option_list.highlighted = None

    def action_move_cursor(self, offset: int) -> None:
        (self._option_list.action_cursor_down if offset > 0 else self._option_list.action_cursor_up)()

    def on_option_list_option_selected(self) -> None:
        self.accept()

    def accept(self) -> None:
        if self._option_list.highlighted is None:
            if user_input := self._path_input.value.strip():
                self.dismiss(user_input)
        elif (path := self._paths[self._option_list.highlighted]).endswith("/"):
            self._path_input.value = path
            self._path_input.action_end()
        else:
            self.dismiss(path)
