"""Shared figure utilities: style, labels, pagination and rendering."""

import io
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probeshift.document.blocks import FigureBlock
from probeshift.text import escape_control_characters

FIGURE_WIDTH_INCHES = 6.5
"""The text width of a one-column page."""
ROW_HEIGHT_INCHES = 0.17
GRAY = "#666666"

# The Okabe-Ito palette, which is distinguishable under common color vision deficiencies.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9")
_MARKERS = "os^DvPX<>*"
_LINE_STYLES = ("-", "--", "-.", ":")
_STYLE = {
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "font.size": 7.5,
    "axes.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class RenderedFigure:
    pdf: bytes
    png: bytes


def render_figure(block: FigureBlock) -> RenderedFigure:
    """Render `block` as PDF and PNG, deterministically and regardless of the user's matplotlib settings."""
    pdf, png = io.BytesIO(), io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = Figure(figsize=(FIGURE_WIDTH_INCHES, block.height_inches), layout="constrained")
        block.draw_figure(figure)
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        figure.set_layout_engine(None)
        figure.savefig(png, format="png", dpi=200)
    return RenderedFigure(pdf.getvalue(), png.getvalue())


def get_series_style(index: int) -> dict[str, Any]:
    """Return the color, marker and line style of series `index`, as `Axes.plot` arguments."""
    return {
        "color": _COLORS[index % len(_COLORS)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": _LINE_STYLES[index % len(_LINE_STYLES)],
    }


def format_label(text: str, width: int = 40, max_lines: int = 1) -> str:
    """Wrap `text` to `max_lines` lines of `width`, eliding the middle, since names differ at their ends."""
    text, max_length = " ".join(escape_control_characters(text).split()), width * max_lines
    if len(text) > max_length:
        text = f"{text[: max_length // 3]}\N{HORIZONTAL ELLIPSIS}{text[max_length // 3 + 1 - max_length :]}"
    lines = textwrap.wrap(text, width)
    if len(lines) > max_lines:
        lines = [text[start : start + width] for start in range(0, len(text), width)]
    return "\n".join(lines)


def paginate_items[Item](
    name: str, items: Sequence[Item], page_size: int
) -> Iterator[tuple[str, Sequence[Item]]]:
    """Split `items` evenly into pages of at most `page_size`, named NAME, NAME-2 and so on."""
    page_size = ceil(len(items) / ceil(len(items) / page_size)) if items else page_size
    for page_number, start in enumerate(range(0, len(items), page_size), start=1):
        yield name if page_number == 1 else f"{name}-{page_number}", items[start : start + page_size]


def compute_row_height(names: Iterable[str]) -> float:
    """Return the row height in inches, which is larger if any label in `names` wraps."""
    return (
        ROW_HEIGHT_INCHES * 1.5
        if any("\n" in format_label(name, max_lines=2) for name in names)
        else ROW_HEIGHT_INCHES
    )


def set_row_labels(axes: Axes, names: Sequence[str]) -> None:
    """Label the y axis with `names`, with row 0 at the top."""
    axes.set_yticks(range(len(names)), [format_label(name, max_lines=2) for name in names], linespacing=1)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", color="#eeeeee", linewidth=0.6)
    axes.set_axisbelow(True)
    axes.locator_params(axis="x", nbins=5)


def add_shared_legend(figure: Figure) -> None:
    """Add one legend below `figure`, with the distinct labels of all its axes."""
    entries: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, names = axes.get_legend_handles_labels()
        entries.update(zip(names, handles, strict=True))
    column_count = len(entries) if sum(len(name) + 8 for name in entries) < 110 else 3
    figure.legend(list(entries.values()), list(entries), loc="outside lower center", ncols=column_count)
