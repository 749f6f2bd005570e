"""A dialog that sets a missing git identity for this repository."""

from typing import Any

from textual.app import App, ComposeResult
from textual.widgets import Input, Static

from probeshift.errors import InputError
from probeshift.study.project import Study
from probeshift_tui.screens.dialog import Dialog
from probeshift_tui.widgets.form_field import FormField

_EXPLANATION = (
    "Each step of a study is recorded as a git commit, and a commit names its author. "
    "user.name or user.email is not set. Your input is stored for this repository only, "
    "and anyone who receives its history will see it."
)


class IdentityDialog(Dialog[bool]):
    """Sets user.name and user.email, and returns True on success."""

    HELP = "To use one identity everywhere, set user.name and user.email with `git config --global` instead."
    DEFAULT_CSS = "IdentityDialog FormField { margin-top: 1; .label { width: 8; } Input { width: 40; } }"

    def __init__(self, study: Study) -> None:
        super().__init__("No git identity is configured", "Set for this repository")
        self._repository = study.repository
        identity = self._repository.get_identity()
        self._inputs = [Input(identity.get(key, ""), compact=True) for key in ("name", "email")]

    def compose_form(self) -> ComposeResult:
        yield Static(_EXPLANATION)
        yield FormField("Name", self._inputs[0], "git's user.name")
        yield FormField("Email", self._inputs[1], "git's user.email")

    def accept(self) -> None:
        if empty_input := next(
            (input_widget for input_widget in self._inputs if not input_widget.value.strip()), None
        ):
            empty_input.focus()
            return
        with self.status_line.show_activity("Saving"):
            self._repository.set_identity(*(input_widget.value.strip() for input_widget in self._inputs))
            if not self._repository.has_identity():
                raise InputError("git rejected this user.name or user.email.", "Enter other values.")
            self.dismiss(True)


async def ensure_identity(app: App[Any], study: Study) -> bool:
    """Prompt for a git identity if none is set, and return whether one is. Call it from a worker."""
    return study.repository.has_identity() or bool(await app.push_screen_wait(IdentityDialog(study)))
