"""A data table whose contents are replaced in one call."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.text import Text
from textual.widgets import DataTable


def _measure_width(cell: Text | str) -> int:
    return max(map(cell_len, str(cell).split("\n")))


class TextTable(DataTable[Text]):
    """A `DataTable` of `Text` cells."""

    def set_rows(self, headings: Sequence[Text | str], rows: Iterable[Sequence[Text]]) -> None:
        """Replace all columns and rows, keeping the cursor row.

        Widths are explicit because Textual measures columns only when idle, which clips earlier frames.

        Args:
            headings: One heading per column.
            rows: Rows of `len(headings)` cells; a cell may span several lines.
        """
        cursor_row, rows = self.cursor_row, list(rows)
        self.clear(columns=True)
        for heading, *cells in zip(headings, *rows, strict=True):
            self.add_column(heading, width=max(map(_measure_width, [heading, *cells])))
        for row in rows:
            self.add_row(*row, height=1 + max(cell.plain.count("\n") for cell in row))
        self.move_cursor(row=cursor_row)
