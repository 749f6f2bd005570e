"""Rich renderables. Strings are wrapped in `Text` here, so that user input is never parsed as markup."""

from collections.abc import Iterable

from rich.table import Table
from rich.text import Text

from probeshift.text import escape_control_characters

MUTED = "bright_black"

_STATUS_STYLES = {
    "supported": ("✓", "green"),
    "contradicted": ("✗", "red"),
    "inconclusive": ("?", "yellow"),
    "not evaluable": ("-", MUTED),
    "as registered": ("✓", "green"),
    "listed": ("·", MUTED),
    "disclosed deviation": ("~", "yellow"),
    "violation": ("✗", "red"),
    "could not check": ("?", "yellow"),
    "draft": ("○", "yellow"),
    "frozen": ("◆", "cyan"),
    "starting": ("▸", "blue"),
    "queued": ("…", "blue"),
    "running": ("▸", "blue"),
    "stopped": ("■", "yellow"),
    "crashed": ("✗", "red"),
    "complete": ("✓", "green"),
    "damaged": ("!", "red"),
}


def format_plain(text: object, style: str = "") -> Text:
    """Return `text` in `style`, with control characters escaped and tabs expanded."""
    return Text.assemble((escape_control_characters(str(text)).expandtabs(4), style))


def format_muted(text: object) -> Text:
    """Return `text` escaped, in the muted color."""
    return format_plain(text, MUTED)


def truncate_right(text: object, width: int, style: str = "") -> Text:
    """Return `text` on one line of at most `width` cells, with an ellipsis at the end if truncated."""
    line = format_plain(str(text).replace("\n", " "), style)
    line.truncate(width, overflow="ellipsis")
    return line


def truncate_left(text: str, width: int) -> Text:
    """Return the last `width` characters of `text`, for names with a common prefix."""
    return truncate_right(text if len(text) <= width else f"…{text[1 - width :]}", width)


def align_right(text: str, style: str = "") -> Text:
    """Return `text` escaped and right-justified."""
    line = format_plain(text, style)
    line.justify = "right"
    return line


def get_status_color(status: str) -> str:
    """Return the ANSI color name of a verdict, audit status or study state."""
    return _STATUS_STYLES[status][1]


def format_status(status: str) -> Text:
    """Return a verdict, audit status or study state with a symbol, so that it is legible without color."""
    symbol, color = _STATUS_STYLES[status]
    return format_plain(f"{symbol} {status}", f"bold {color}")


def join_lines(*parts: Text | None) -> Text:
    """Join `parts` with newlines, skipping None."""
    return Text("\n").join(part for part in parts if part is not None)


def build_key_value_table(rows: Iterable[tuple[str, Text | str]], style: str = MUTED) -> Table:
    """Build a two-column grid from (name, value) `rows`, with the names in `style` and the values wrapped."""
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in rows:
        table.add_row(format_plain(name, style), format_plain(value) if isinstance(value, str) else value)
    return table


def build_column_table(
    header: Iterable[str], rows: Iterable[Iterable[Text | str]], column_gap: int = 2
) -> Table:
    """Build a borderless table with `column_gap` cells between columns; strings are escaped."""
    table = Table(box=None, padding=(0, column_gap, 0, 0), pad_edge=False, header_style=MUTED)
    for name in header:
        table.add_column(format_plain(name), overflow="fold")
    for row in rows:
        table.add_row(*(format_plain(cell) if isinstance(cell, str) else cell for cell in row))
    return table


def draw_progress_bar(fraction: float, width: int, color: str) -> Text:
    """Draw a bar of `width` cells with `fraction` of them filled in `color`."""
    filled_width = int(min(fraction, 1.0) * width)
    return Text.assemble(("━" * filled_width, color), ("┄" * (width - filled_width), MUTED))
