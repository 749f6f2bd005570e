"""The application class: themes, command palette and screen navigation.

Only Textual is imported before the first frame. Every other screen is imported when it first opens.
"""

import gc
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from textual.app import App, SystemCommand
from textual.binding import Binding
from textual.filter import LineFilter
from textual.screen import Screen

from probeshift_tui.screens.studies import StudiesScreen
from probeshift_tui.themes import DARK, LIGHT, DefaultStyleFilter, build_terminal_theme
lazy from probeshift.study.background import ProcessHandle
lazy from probeshift.study.project import Study
lazy from probeshift_tui.screens.audit import AuditScreen
lazy from probeshift_tui.screens.draft import DraftScreen
lazy from probeshift_tui.screens.help import HelpDialog
lazy from probeshift_tui.screens.palette import Palette
lazy from probeshift_tui.screens.rating import RatingScreen
lazy from probeshift_tui.screens.results import ResultsScreen
lazy from probeshift_tui.screens.run import RunScreen

_DEFAULT_STYLE_FILTER = DefaultStyleFilter()
_SCREEN_CLASS_LOADERS: dict[str, Callable[[], Callable[..., Screen[None]]]] = {
    "draft": lambda: DraftScreen,
    "run": lambda: RunScreen,
    "results": lambda: ResultsScreen,
    "audit": lambda: AuditScreen,
    "rating": lambda: RatingScreen,
}
"""Each lambda resolves one lazy import."""


class ProbeShiftApp(App[None]):
    """The application, opened on the repository that contains `directory`."""

    TITLE = "ProbeShift"
    CSS_PATH = "styles.tcss"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (120, "-wide")]
    VERTICAL_BREAKPOINTS = [(0, "-short"), (34, "-tall")]
    BINDINGS = [
        Binding("f1,question_mark", "help", "Help", key_display="f1", tooltip="Explain this screen"),
        Binding(
            "ctrl+t",
            "switch_theme",
            "Theme",
            show=False,
            priority=True,
            tooltip="Switch between light and dark",
        ),
        Binding("ctrl+q", "quit", "Quit", show=False, priority=True, tooltip="Quit; runs continue"),
        Binding("ctrl+p", "command_palette", "Commands", show=False, priority=True),
    ]

    def __init__(self, directory: Path, study_name: str | None = None, *, start_run: bool = False) -> None:
        super().__init__()
        self._create_default_screen = partial(StudiesScreen, directory.resolve(), study_name, start_run)
        self.run_processes: dict[str, ProcessHandle] = {}
        """Run processes started by this app, keyed by study name."""
        self.animation_level = "none"
        self.ansi_theme_dark, self.ansi_theme_light = build_terminal_theme(DARK), build_terminal_theme(LIGHT)
        self.register_theme(DARK)
        self.register_theme(LIGHT)
        self.theme = DARK.name

    def get_default_screen(self) -> Screen[Any]:
        return self._create_default_screen()

    def get_line_filters(self) -> Sequence[LineFilter]:
        filters = super().get_line_filters()
        return [_DEFAULT_STYLE_FILTER, *filters] if self.no_color else filters

    def open_screen(self, study: Study, screen_name: str, **options: Any) -> None:
        """Replace the current study screen.

        Args:
            study: The study to display.
            screen_name: `draft`, `run`, `results`, `audit` or `rating`.
            **options: Keyword arguments for the screen's constructor.
        """
        screen = _SCREEN_CLASS_LOADERS[screen_name]()(study, **options)
        for previous_screen in self.screen_stack[1:]:
            self.workers.cancel_node(previous_screen)
        while len(self.screen_stack) > 2:
            self.pop_screen()
        if len(self.screen_stack) > 1:
            self.switch_screen(screen)
        else:
            self.push_screen(screen)

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        """Yield a palette command for each enabled key binding that has a tooltip."""
        bindings_by_name = {
            active.binding.description: active
            for active in screen.active_bindings.values()
            if active.enabled and active.binding.tooltip
        }
        for name, (node, binding, *_) in bindings_by_name.items():
            yield SystemCommand(name, binding.tooltip, partial(self.run_action, binding.action, node))

    def action_switch_theme(self) -> None:
        self.theme = (LIGHT if self.current_theme.dark else DARK).name

    def action_command_palette(self) -> None:
        if not isinstance(self.screen, Palette):
            self.push_screen(Palette())

    def action_help(self) -> None:
        self.push_screen(HelpDialog(self.screen))


def run_app(directory: Path, study_name: str | None = None, *, start_run: bool = False) -> None:
    """Run the app until the user quits.

    Args:
        directory: A directory inside the repository, or one in which to create a repository.
        study_name: The study to open, or None for the study list.
        start_run: Whether to start or resume that study's run immediately.

    Raises:
        SystemExit: If the app exits with a nonzero return code.
    """
    # With the default 5 ms switch interval, a thread that parses a long ledger delays key handling.
    sys.setswitchinterval(0.0003)
    # Rendering allocates many short-lived objects; full collections at the default threshold delay keys.
    gc.set_threshold(50_000)
    app = ProbeShiftApp(directory, study_name, start_run=start_run)
    app.run()
    if app.return_code:
        raise SystemExit(app.return_code)
