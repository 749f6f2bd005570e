"""Dark and light themes. Text uses ANSI color names, which each theme maps to RGB values."""

from rich.color import parse_rgb_hex
from rich.segment import Segment
from rich.style import Style
from rich.terminal_theme import TerminalTheme
from textual.color import Color
from textual.filter import LineFilter
from textual.theme import Theme

DARK = Theme(
    name="probeshift-dark",
    primary="#6ea8fe",
    secondary="#5fd0d9",
    accent="#c9a2ff",
    success="#63d297",
    warning="#e8be62",
    error="#ff7f87",
    foreground="#dde3ee",
    background="#12161f",
    surface="#1a202c",
    panel="#283142",
    variables={
        "footer-key-foreground": "#6ea8fe",
        "block-cursor-background": "#2d4f85",
        "muted": "#939eb2",
        "card-border": "#3a465c",
    },
)
LIGHT = Theme(
    name="probeshift-light",
    dark=False,
    primary="#1c5fc4",
    secondary="#0a7480",
    accent="#7a3fc0",
    success="#15733f",
    warning="#8f5f00",
    error="#c02535",
    foreground="#1d2533",
    background="#fcfcfd",
    surface="#eff2f7",
    panel="#dde3ed",
    variables={
        "footer-key-foreground": "#1c5fc4",
        "block-cursor-background": "#b9d3fa",
        "muted": "#5a6578",
        "card-border": "#b4bed0",
    },
)
for _theme in (DARK, LIGHT):
    _theme.variables["block-cursor-foreground"] = str(_theme.foreground)


def build_terminal_theme(theme: Theme) -> TerminalTheme:
    """Map the eight ANSI colors, and bright black for muted text, to the colors of `theme`."""
    hues = [theme.error, theme.success, theme.warning, theme.primary, theme.accent, theme.secondary]
    ansi_colors = [parse_rgb_hex(str(color)[1:]) for color in (theme.background, *hues, theme.foreground)]
    muted = parse_rgb_hex(theme.variables["muted"][1:])
    return TerminalTheme(ansi_colors[0], ansi_colors[-1], [*ansi_colors], [muted, *ansi_colors[1:]])


class DefaultStyleFilter(LineFilter):
    """Give unstyled segments a null style: plots emit them, and Textual's NO_COLOR filter fails on them."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [Segment(text, style or Style.null()) for text, style, _ in segments]
