"""The blocks of a report. Every string is plain text, and each output format applies its own escaping."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

lazy from matplotlib.figure import Figure

from probeshift.document.table import TextTable

ReportRow = Mapping[str, Any]


@dataclass(frozen=True)
class Paragraph:
    text: str
    lead: str = ""
    """A bold run-in heading."""
    alert: bool = False


@dataclass(frozen=True)
class TableBlock:
    name: str
    """The stem of the table's CSV and LaTeX file names."""
    table: TextTable
    csv_rows: Sequence[ReportRow]
    """The unrounded values, for the CSV file."""


@dataclass(frozen=True)
class FigureBlock:
    name: str
    caption: str
    height_inches: float
    draw_figure: Callable[[Figure], None]


ReportBlock = Paragraph | TableBlock | FigureBlock


@dataclass(frozen=True)
class ReportSection:
    title: str
    blocks: Sequence[ReportBlock]
    macro_values: Mapping[str, str] = field(default_factory=dict)
    """Values to export as LaTeX macros, keyed by the words of the macro's name."""

    def list_nonempty_blocks(self) -> list[ReportBlock]:
        """Return the blocks to render, omitting tables without rows."""
        return [block for block in self.blocks if not isinstance(block, TableBlock) or block.table.rows]


@dataclass(frozen=True)
class Report:
    title: str
    sections: list[ReportSection]

    def iter_blocks(self) -> Iterator[ReportBlock]:
        """Iterate over the non-empty blocks of all sections."""
        return (block for section in self.sections for block in section.list_nonempty_blocks())
