"""Reader for CSV and TSV files."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from probeshift.data.cell_grids import (
    SAMPLE_ROW_COUNT,
    NumberedRecords,
    RowCells,
    find_header_index,
    parse_grid_records,
)
from probeshift.data.formats import count_lines, get_format_suffix, iter_lines, validate_row_count
from probeshift.data.sources import DataSource
from probeshift.data.table_schemas import MAX_LINE_CHARACTERS, MEGABYTE, TableSchema
from probeshift.errors import InputError

_QUOTED_CELL_PATTERN = re.compile(r'"(?:[^"]|"")*+"')
_NEEDLESSLY_QUOTED_CELL_PATTERN = re.compile(r'"[^\s",;](?:[^",;]*[^\s",;])?"')


def _parse_delimited_lines(
    lines: Iterable[str], delimiter: str, use_quoting: bool = True
) -> Iterator[RowCells]:
    return csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if use_quoting else csv.QUOTE_NONE,
        strict=True,
        skipinitialspace=delimiter != "\t",
    )


def detect_delimiter(path: Path, source: DataSource, schema: TableSchema) -> str:
    """Return the delimiter that yields a valid header, or else the most consistent row width."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    if get_format_suffix(path) == ".tsv":
        return "\t"
    lines = [line[:MEGABYTE] for line in islice(iter_lines(path, source, schema), 2 * SAMPLE_ROW_COUNT)]
    modal_row_counts = {}
    for delimiter in ",;\t|":
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        if source.header and find_header_index(rows, source, schema) is not None:
            return delimiter
        modal_row_counts[delimiter] = max(
            Counter(len(row) for row in rows if len(row) > 1).values(), default=0
        )
    candidates = [
        delimiter
        for delimiter, row_count in modal_row_counts.items()
        if row_count == max(modal_row_counts.values())
    ]
    if not source.header and len(candidates) > 1 and modal_row_counts[candidates[0]]:
        raise InputError(
            f"The columns of {path.name} could be separated by {candidates[0]!r} or by {candidates[1]!r}.",
            "Add a header row.",
        )
    return candidates[0]


def _has_literal_quotes(path: Path, source: DataSource, schema: TableSchema) -> bool:
    """Return whether no writer that delimits cells with quotes could have produced a TSV file.

    Such a writer leaves no quote mark in an unquoted cell, and quotes either all of a column's phrases or only
    those that need it.
    """
    lines = iter_lines(path, source, schema)
    if source.header:
        sample = list(islice(lines, SAMPLE_ROW_COUNT))
        header_index = find_header_index(list(_parse_delimited_lines(sample, "\t")), source, schema) or 0
        if not sample or sample[header_index].lstrip("\t").startswith('"'):
            return False
        lines = chain(sample[header_index + 1 :], lines)
    needlessly_quoted_columns, unquoted_phrase_columns = set(), set()
    for line in lines:
        for column, cell in enumerate(line.rstrip("\n").split("\t")):
            if '"' not in cell:
                if " " in cell.strip():
                    unquoted_phrase_columns.add(column)
            elif not _QUOTED_CELL_PATTERN.fullmatch(cell):
                return True
            elif _NEEDLESSLY_QUOTED_CELL_PATTERN.fullmatch(cell):
                needlessly_quoted_columns.add(column)
    return bool(needlessly_quoted_columns & unquoted_phrase_columns)


def _detect_tsv_quoting(path: Path, source: DataSource, schema: TableSchema) -> bool:
    """Return whether quotes delimit cells (spreadsheet exports) rather than being literal (corpora)."""
    has_quoted_separator = False
    try:
        for row_number, cells in enumerate(_parse_delimited_lines(iter_lines(path, source, schema), "\t"), 1):
            validate_row_count(path.name, row_number, schema)
            if any("\n" in cell and "\t" in cell for cell in cells):
                tab_counts = {
                    line.count("\t") for line in iter_lines(path, source, schema) if not line.isspace()
                }
                return len(tab_counts) > 1
            has_quoted_separator = has_quoted_separator or any("\n" in cell or "\t" in cell for cell in cells)
    except csv.Error:
        return False
    return has_quoted_separator or schema.reader_version == 1 or not _has_literal_quotes(path, source, schema)


def _iter_delimited_rows(
    path: Path, source: DataSource, schema: TableSchema
) -> Iterator[tuple[int, RowCells]]:
    delimiter = detect_delimiter(path, source, schema)
    use_quoting = delimiter != "\t" or _detect_tsv_quoting(path, source, schema)
    row_number = 0
    try:
        for row_number, cells in enumerate(
            _parse_delimited_lines(iter_lines(path, source, schema), delimiter, use_quoting), 1
        ):
            validate_row_count(path.name, row_number, schema)
            yield row_number, cells
    except csv.Error:
        raise InputError(
            f"{path.name}, row {row_number + 1}: a quoted cell is not terminated correctly.",
            'Quote the entire cell, and escape each quote inside it as "".',
        ) from None


def read_delimited_records(path: Path, source: DataSource, schema: TableSchema) -> NumberedRecords:
    """Parse a CSV or TSV file, detecting its delimiter and header.

    Args:
        path: The file, optionally gzipped.
        source: Supplies `header` and the column mapping.
        schema: Supplies the required roles and size limits.

    Returns:
        An iterator of (row number, cell by column name).

    Raises:
        InputError: The file is malformed, or a limit is exceeded.
    """
    if count_lines(path, source, schema) > schema.max_rows:  # A row may span lines, so parse to count rows.
        deque(_iter_delimited_rows(path, source, schema), maxlen=0)
    return parse_grid_records(path.name, _iter_delimited_rows(path, source, schema), source, schema)
