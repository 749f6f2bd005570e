"""Dialogs that freeze or amend a plan."""

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.widgets import Input, Static

from probeshift.errors import InputError
from probeshift.plan.diff import FieldChange
from probeshift.study.background import launch_command
from probeshift.study.project import Study
from probeshift_tui.formatting import build_key_value_table, format_plain
from probeshift_tui.screens.dialog import Dialog, MessageDialog
from probeshift_tui.screens.identity import ensure_identity
from probeshift_tui.subprocesses import wait_for_process
from probeshift_tui.widgets.draft.review import format_changes

_FREEZE_TEXT = (
    "Freezing commits every rule and setting to git, with the digests of the data and the models. "
    "That plan is what runs, and its first complete run is the one that counts.\n\n"
    "You can amend it later, but the audit will show the change, your reason, and what you had seen by then."
)
_AMEND_PROMPT = "Your reason, which the audit will show with these changes:"


class FreezeDialog(Dialog[bool]):
    """Freezes the draft, or amends the plan if `changes` is not None."""

    HELP = "The commit contains only this study's files. Your staged changes are not affected."

    def __init__(self, study: Study, changes: list[FieldChange] | None) -> None:
        self._study, self._changes = study, changes
        if changes is None:
            super().__init__(f"Freeze {study.name}?", "Freeze")
        else:
            super().__init__(f"Amend {study.name} to version {study.list_versions()[-1] + 1}?", "Amend")

    def compose_form(self) -> ComposeResult:
        yield Static(_FREEZE_TEXT if self._changes is None else format_changes(self._changes))

    def compose_footer(self) -> ComposeResult:
        if self._changes is not None:
            yield Static(_AMEND_PROMPT, classes="muted")
            yield Input(compact=True)
            yield Static()

    def _build_command(self) -> list[str]:
        if self._changes is None:
            return ["freeze"]
        if reason := self.query_one(Input).value.strip():
            return ["amend", f"--reason={reason}"]
        raise InputError("An amendment needs a reason.", "Enter why the plan changes; the audit displays it.")

    @work
    async def accept(self) -> None:
        if not self.status_line.is_busy:
            with self.status_line.show_activity("Pinning the data and models, and committing"):
                command = self._build_command()
                if await ensure_identity(self.app, self._study):
                    await wait_for_process(launch_command(self._study, *command))
                    self.dismiss(True)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Disable dismissal during the commit, which closing the dialog would not cancel."""
        return action != "dismiss" or not self.status_line.is_busy


def build_frozen_dialog(study: Study) -> MessageDialog:
    """Build the dialog that displays the new plan's digest and commit, and offers to run it."""
    plan = study.read_latest_plan()
    algorithm, _, digest = plan.digest.partition(":")
    rows: list[tuple[str, Text | str]] = [
        (algorithm, format_plain(digest, "bold cyan")),
        ("commit", study.repository.get_head_commit() or ""),
        ("file", study.get_relative_path(study.get_plan_file(plan.version))),
        ("", ""),
        (
            "",
            "Quote this digest in your paper. Push the commit before you run, to show that it came first.",
        ),
    ]
    return MessageDialog(
        f"{study.name} is frozen as version {plan.version}",
        build_key_value_table(rows),
        "Run it now",
        "Later",
    )
