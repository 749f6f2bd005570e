"""Modal dialog base classes."""

from collections.abc import Iterable
from typing import Any

from rich.console import RenderableType
from rich.segment import Segment
from rich.style import Style
from textual.app import ComposeResult
from textual.await_complete import AwaitComplete
from textual.binding import Binding
from textual.color import Color
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.renderables.background_screen import BackgroundScreen
from textual.screen import ModalScreen, Screen
from textual.widgets import Button, Input, Static

from probeshift_tui.formatting import truncate_right
from probeshift_tui.widgets.status_line import StatusLine


def pop_screens_above(screen: Screen[Any]) -> bool:
    """Pop every screen above `screen`.

    Rapid key presses can dismiss a dialog twice, and a worker can dismiss it while help is open above it.

    Args:
        screen: The screen to make active.

    Returns:
        False if `screen` is no longer on the stack.
    """
    if screen not in screen.app.screen_stack:
        return False
    while screen.app.screen is not screen:
        screen.app.pop_screen()
    return True


class _DimmedBackground(BackgroundScreen):
    """Renders the background screen in one dim color, which is faster than tinting each segment."""

    @classmethod
    def process_segments(cls, segments: Iterable[Segment], color: Color) -> Iterable[Segment]:
        background = color.with_alpha(1)
        dimmed_style = Style(
            color=background.blend(background.inverse, 0.2).rich_color, bgcolor=background.rich_color
        )
        yield Segment("".join(segment.text for segment in segments if not segment.control), dimmed_style)


class Dialog[Result](ModalScreen[Result | None]):
    """A modal form. Enter in an input calls `accept`, and Escape dismisses it with None."""

    DEFAULT_CSS = """
    Dialog {
        align: center middle;
        background: $background 70%;

        #dialog {
            width: 76;
            max-width: 100%;
            height: auto;
            max-height: 100%;
            border: round $primary;
            border-title-style: bold;
            border-subtitle-color: $muted;
            background: $background;
            padding: 0 1;
        }
        &.-tall #dialog { padding: 1 2; width: 84; }
        #form { height: auto; max-height: 100%; margin-bottom: 1; }
        #dialog-footer { dock: bottom; height: auto; }
        #dialog-footer > StatusLine { max-height: 7; }
    }
    """
    BINDINGS = [
        Binding("escape", "dismiss", "Close"),
        Binding("f1", "app.help", "Help"),
        Binding("pageup", "scroll_form(-12)", show=False),
        Binding("pagedown", "scroll_form(12)", show=False),
        Binding("up", "app.focus_previous", show=False),
        Binding("down", "app.focus_next", show=False),
    ]
    AUTO_FOCUS = "Input, #accept, #cancel"

    def __init__(self, heading: str, accept_label: str | None = None, cancel_label: str = "Cancel") -> None:
        super().__init__()
        self._heading, self._accept_label, self._cancel_label = heading, accept_label, cancel_label
        self.status_line = StatusLine()

    def compose(self) -> ComposeResult:
        with Vertical(id="dialog") as container:
            container.border_title = truncate_right(self._heading, 70)
            container.border_subtitle = "esc closes, f1 helps" if self.HELP else "esc closes"
            with VerticalScroll(id="form", can_focus=False):
                yield from self.compose_form()
            with Vertical(id="dialog-footer"):
                yield from self.compose_footer()
                yield self.status_line
                with Horizontal(classes="buttons"):
                    if self._accept_label:
                        yield Button(self._accept_label, id="accept", compact=True)
                    yield Button(self._cancel_label, id="cancel", compact=True)

    def render(self) -> RenderableType:
        renderable = super().render()
        return (
            _DimmedBackground(renderable.screen, renderable.color)
            if isinstance(renderable, BackgroundScreen)
            else renderable
        )

    def compose_form(self) -> ComposeResult:
        """Yield the scrollable content."""
        yield from ()

    def compose_footer(self) -> ComposeResult:
        """Yield the widgets that stay visible while the form scrolls."""
        yield from ()

    def accept(self) -> object:
        """Handle the accept button, or Enter in an input; by default, close the dialog."""
        return self.dismiss(None)

    def dismiss(self, result: Result | None = None) -> AwaitComplete:
        return super().dismiss(result) if pop_screens_above(self) else AwaitComplete()

    def on_button_pressed(self, event: Button.Pressed) -> None:
        if event.button.id == "accept":
            self.accept()
        elif self.check_action("dismiss", ()):
            self.dismiss(None)

    def on_input_submitted(self, _event: Input.Submitted) -> None:
        self.accept()

    def action_scroll_form(self, row_count: int) -> None:
        self.query_one("#form").scroll_relative(y=row_count)


class MessageDialog(Dialog[bool]):
    """Displays `body`. With `accept_label` it is a confirmation that returns True."""

    BINDINGS = [
        Binding("up", "scroll_form(-1)", show=False),
        Binding("down", "scroll_form(1)", show=False),
    ]

    def __init__(
        self, heading: str, body: RenderableType, accept_label: str | None = None, cancel_label: str = "Close"
    ) -> None:
        super().__init__(heading, accept_label, cancel_label)
        self._body = body

    def compose_form(self) -> ComposeResult:
        yield Static(self._body)

    def accept(self) -> None:
        self.dismiss(True)
