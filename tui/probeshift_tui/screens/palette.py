"""A command palette that tolerates rapid key presses."""

from typing import Any

from textual import events
from textual.await_complete import AwaitComplete
from textual.command import CommandPalette
from textual.worker import Worker

from probeshift_tui.screens.dialog import pop_screens_above


class Palette(CommandPalette):
    """Has no id, because the previous instance may still be unmounting."""

    def on_mount(self, mount: events.Mount) -> None:
        if self not in self.app.screen_stack:  # A queued key press has already dismissed it.
            mount.prevent_default()

    def run_worker(self, *arguments: Any, **options: Any) -> Worker[Any]:
        """Run a worker whose errors are not fatal: a search can outlive the option list that it fills."""
        options["exit_on_error"] = False
        return super().run_worker(*arguments, **options)

    def dismiss(self, result: None = None) -> AwaitComplete:
        return super().dismiss(result) if pop_screens_above(self) else AwaitComplete()
