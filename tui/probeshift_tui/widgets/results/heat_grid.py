"""A virtualized grid of shaded numbers: only the visible lines are rendered."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding
from textual.color import Color
from textual.geometry import Region, Size, Spacing
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from probeshift.text import format_number
from probeshift_tui.formatting import MUTED, truncate_right

_BAR_GLYPHS = " ▁▂▃▄▅▆▇█"
_MAX_ROW_LABEL_WIDTH, _MIN_COLUMN_WIDTH, _MAX_COLUMN_WIDTH = 26, 11, 15
_HEADER_HEIGHT = 2
"""A shift such as domain:tweets is split over two lines, so that more columns fit."""


@dataclass(frozen=True)
class HeatCell:
    """A cell's value, which is None if it is not measurable, and its shading."""

    value: float | None
    intensity: float
    """The shading, from 0 to 1."""


class HeatGrid(ScrollView, can_focus=True):
    """A scrollable grid with a cursor; `get_cell(row, column)` returns None for an absent cell."""

    BINDINGS = [
        Binding("up", "move_cursor(-1, 0)", show=False),
        Binding("down", "move_cursor(1, 0)", show=False),
        Binding("left", "move_cursor(0, -1)", show=False),
        Binding("right", "move_cursor(0, 1)", show=False),
        Binding("pageup", "move_cursor(-15, 0)", show=False),
        Binding("pagedown", "move_cursor(15, 0)", show=False),
        Binding("enter", "open_cell", "Open", tooltip="Show every metric of this cell"),
    ]

    class Moved(Message):
        """Posted when the cursor moves."""

    class Opened(Message):
        """Posted when the selected cell is activated."""

    def __init__(
        self, rows: Sequence[str], columns: Sequence[str], get_cell: Callable[[int, int], HeatCell | None]
    ) -> None:
        super().__init__()
        self._rows, self._columns, self._get_cell = rows, columns, get_cell
        self.row, self.column = next((row for row in range(len(rows)) if get_cell(row, 0)), 0), 0
        self._label_width = min(max(map(cell_len, rows)), _MAX_ROW_LABEL_WIDTH) + 2
        max_heading_width = max(cell_len(part) + 1 for name in columns for part in name.split(":", 1))
        self._column_width = min(max(_MIN_COLUMN_WIDTH, max_heading_width), _MAX_COLUMN_WIDTH)
        self.virtual_size = Size(
            self._label_width + self._column_width * len(columns), len(rows) + _HEADER_HEIGHT
        )

    def on_mount(self) -> None:
        self.call_after_refresh(self.action_move_cursor, 0, 0)

    def render_line(self, y: int) -> Strip:
        left, top = self.scroll_offset
        row, is_header = y - _HEADER_HEIGHT + top, y < _HEADER_HEIGHT
        if row >= len(self._rows):
            return Strip.blank(self.size.width, self.rich_style)
        first_column = left // self._column_width
        visible_columns = range(
            first_column, min(first_column + self.size.width // self._column_width + 2, len(self._columns))
        )
        cells = Text().join(
            self._render_heading(column, y) if is_header else self._render_cell(row, column)
            for column in visible_columns
        )
        name = truncate_right(
            "" if is_header else f" {self._rows[row]}",
            self._label_width - 1,
            "bold" if row == self.row else "",
        )
        name.align("left", self._label_width)
        line = Strip.join([self._to_strip(name), self._to_strip(cells).crop(left % self._column_width)])
        return line.adjust_cell_length(self.size.width).apply_style(self.rich_style)

    def _to_strip(self, text: Text) -> Strip:
        return Strip(text.render(self.app.console))

    def _render_heading(self, column: int, line: int) -> Text:
        parts = ["", *self._columns[column].split(":", 1)][-_HEADER_HEIGHT:]
        heading = truncate_right(
            parts[line], self._column_width - 1, "bold" if column == self.column else MUTED
        )
        heading.align("center", self._column_width)
        return heading

    def _render_cell(self, row: int, column: int) -> Text:
        cell = self._get_cell(row, column)
        style = Style(bold=True, reverse=True) if (row, column) == (self.row, self.column) else Style()
        if cell is None or cell.value is None:
            text = "n/m" if cell else "·"
        else:
            text = f"{format_number(cell.value, 2):>5} {_BAR_GLYPHS[round(cell.intensity * 8)]}"
            max_color = Color.parse(str(self.app.current_theme.error))
            style += Style(
                bgcolor=self.background_colors[1].blend(max_color, 0.06 + 0.5 * cell.intensity).rich_color
            )
        return Text.assemble((text.center(self._column_width - 1), style), " ")

    def _select_cell(self, row: int, column: int) -> None:
        self.row = min(max(row, 0), len(self._rows) - 1)
        self.column = min(max(column, 0), len(self._columns) - 1)
        cell = Region(
            self._label_width + self.column * self._column_width,
            self.row + _HEADER_HEIGHT,
            self._column_width,
            1,
        )
        self.scroll_to_region(cell, spacing=Spacing(_HEADER_HEIGHT, 0, 0, self._label_width), immediate=True)
        self.refresh()
        self.post_message(self.Moved())

    def action_move_cursor(self, row_offset: int, column_offset: int) -> None:
        self._select_cell(self.row + row_offset, self.column + column_offset)

    def action_open_cell(self) -> None:
        self.post_message(self.Opened())

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset and offset.y >= _HEADER_HEIGHT and offset.x >= self._label_width:
            previous_cell = self.row, self.column
            x, y = offset + self.scroll_offset
            self._select_cell(y - _HEADER_HEIGHT, (x - self._label_width) // self._column_width)
            if previous_cell == (self.row, self.column):
                self.action_open_cell()
