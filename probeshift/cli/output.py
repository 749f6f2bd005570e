"""Command output: results on stdout, progress and errors on stderr, with user text escaped."""

import json
import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
lazy from pydantic_core import to_jsonable_python
lazy from rich import box
lazy from rich.console import Console
lazy from rich.markup import escape
lazy from rich.progress import MofNCompleteColumn, Progress
lazy from rich.table import Table as RichTable
lazy from rich.text import Text

from probeshift.text import escape_control_characters
lazy from probeshift.document.table import TextTable

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
StudyNameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The study's name.")]
TrustPluginsFlag = Annotated[
    bool, typer.Option("--trust-plugins", help="Allow the study's plug-in code to execute.")
]
OptionalStudyNameArgument = Annotated[
    str | None, typer.Argument(metavar="[NAME]", help="The study's name, if there are several.")
]
DeviceOption = Annotated[
    str | None, typer.Option(help="cpu, cuda, cuda:N or mps. Default: the fastest available.")
]


_COLUMN_GAP = 2
_PIPE_WIDTH = 200
_MAX_FIXED_WIDTH = 18
"""Columns up to this width, such as verdicts and intervals, are not wrapped if the table fits."""
_MIN_WRAPPED_WIDTH = 8


def _write_stdout(text: str) -> None:
    """Print `text`, ignoring a closed pipe (as with `head`) so that the exit code is unaffected."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _wrap_line(line: str) -> str:
    """Wrap at spaces to the terminal width, preserving the indent, digests and paths."""
    indent = " " * (len(line) - len(line.lstrip(" -")))
    width = shutil.get_terminal_size().columns
    return textwrap.fill(
        line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def print_stdout(line: str = "") -> None:
    """Print `line` with control characters escaped, wrapped if stdout is a terminal."""
    lines = escape_control_characters(line).split("\n")
    _write_stdout("\n".join(map(_wrap_line, lines) if sys.stdout.isatty() else lines))


def get_output_width() -> int:
    """Return the terminal's width, or a fixed width if stdout is not a terminal."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPE_WIDTH


def print_heading(text: str) -> None:
    """Print `text` like `print_stdout`, in bold if stdout is a terminal."""
    console = Console(width=get_output_width())
    with console.capture() as captured:
        console.print(Text(escape_control_characters(text), style="bold"), end="")
    _write_stdout(captured.get())


def print_stderr(line: str) -> None:
    """Print a diagnostic with control characters escaped."""
    typer.echo(escape_control_characters(line), err=True)


def print_json(value: Any) -> None:
    """Print `value`, which may contain dataclasses and pydantic models, as indented JSON."""
    _write_stdout(json.dumps(to_jsonable_python(value), indent=2, allow_nan=False))


def _split_columns(table: TextTable) -> list[list[int]]:
    """Return groups of column indices that fit the output. Each repeats the first column, if that is a key."""
    widths = [max(map(len, column)) + _COLUMN_GAP for column in zip(table.header, *table.rows, strict=True)]
    is_keyed = len({row[0] for row in table.rows}) == len(table.rows)
    if not is_keyed or max(widths) > _MAX_FIXED_WIDTH + _COLUMN_GAP:  # Long cells wrap instead.
        return [list(range(len(widths)))]
    groups = [[0]]
    for index in range(1, len(widths)):
        if sum(widths[column] for column in [*groups[-1], index]) - _COLUMN_GAP > get_output_width():
            is_paired = table.header[index] == "interval" and len(groups[-1]) > 2
            groups.append([0, groups[-1].pop()] if is_paired else [0])
        groups[-1].append(index)
    return groups


def print_report_table(table: TextTable) -> None:
    """Print a report table and its note. A table of short cells that is too wide continues in another."""
    for group_index, columns in enumerate(_split_columns(table)):
        header, *rows = ([row[column] for column in columns] for row in [table.header, *table.rows])
        print_table("Continued" if group_index else table.title, header, rows)
    if table.note:
        print_stdout(table.note + "\n")


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """Print a table that fits the terminal.

    Args:
        title: Printed above the table.
        header: The column names.
        rows: The cells. Strings are escaped and never parsed as markup.
    """
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    header_cells, *body = (
        [Text(escape_control_characters(value)) if isinstance(value, str) else value for value in row]
        for row in [header, *rows]
    )
    content_widths = [
        max(text.cell_len for text in column) for column in zip(header_cells, *body, strict=True)
    ]
    fixed_widths = [width if width <= _MAX_FIXED_WIDTH else None for width in content_widths]
    min_width = sum((width or _MIN_WRAPPED_WIDTH) + _COLUMN_GAP for width in fixed_widths) - _COLUMN_GAP
    table = RichTable(
        box=box.SIMPLE_HEAD, show_edge=False, padding=(0, _COLUMN_GAP - 1, 0, 0), pad_edge=False
    )
    for name, width in zip(header_cells, fixed_widths, strict=True):
        table.add_column(name, width=width if min_width <= console.width else None, overflow="fold")
    for row in body:
        table.add_row(*row)
    with console.capture() as captured:
        console.print(Text(escape_control_characters(title), style="bold"), "", table, sep="\n")
    _write_stdout("".join(line.rstrip() + "\n" for line in captured.get().splitlines()))


@contextmanager
def show_progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield `on_progress(completed, total)`, which draws a bar if stderr is a terminal."""

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, disable=not console.is_terminal, redirect_stdout=False
    ) as progress:
        task = progress.add_task(escape(escape_control_characters(label)), total=None)
        yield lambda completed, total: progress.update(task, completed=completed, total=total)
