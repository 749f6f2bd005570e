"""Conversion of CSV and spreadsheet rows to records with named columns."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from statistics import mode
from typing import Any

from probeshift.data.sources import DataSource
from probeshift.data.table_schemas import MAX_COLUMNS, TableSchema
from probeshift.errors import InputError

RowCells = Sequence[Any]
NumberedRecords = Iterator[tuple[int, dict[str, Any]]]

SAMPLE_ROW_COUNT = 50


def is_blank(cell: Any) -> bool:
    """Return whether `cell` is None or whitespace."""
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _get_column_names(cells: RowCells) -> list[str]:
    """Return the header's names. A blank cell is named by its 1-based position."""
    return [str(position) if is_blank(cell) else str(cell).strip() for position, cell in enumerate(cells, 1)]


def _count_nonblank_cells(cells: RowCells) -> int:
    return sum(not is_blank(cell) for cell in cells)


def find_header_index(rows: Sequence[RowCells], source: DataSource, schema: TableSchema) -> int | None:
    """Find the header row, skipping narrower title rows.

    Args:
        rows: The first rows of the table.
        source: Supplies the user's column mapping.
        schema: Supplies the required roles.

    Returns:
        The index of the first row that has every required role and is wider than all earlier rows, or None.
    """
    max_title_width = 0
    for index, cells in enumerate(rows):
        column_names = _get_column_names(cells[:MAX_COLUMNS])
        if _count_nonblank_cells(cells) > max_title_width and not schema.list_missing_role_groups(
            schema.match_columns(column_names, source.columns)
        ):
            return index
        max_title_width = max(max_title_width, _count_nonblank_cells(cells))
    return None


def _guess_header_index(rows: Sequence[RowCells], source: DataSource, schema: TableSchema) -> int:
    """Return the header index, or the first row of typical width so that a preview can list its columns."""
    header_index = find_header_index(rows, source, schema)
    if header_index is not None:
        return header_index
    modal_width = mode(map(_count_nonblank_cells, rows))
    return next(index for index, cells in enumerate(rows) if _count_nonblank_cells(cells) >= modal_width)


def _has_row_names(file_name: str, header: RowCells, rows: Sequence[RowCells]) -> bool:
    """Return whether each row starts with a name that has no header cell, as R's `write.table` writes it."""
    width = _count_nonblank_cells(header)
    if not all(len(cells) == len(header) + 1 for cells in rows) or all(
        is_blank(cells[width]) for cells in rows
    ):
        return False
    # In a CSV file, an unquoted comma in every text would also add a cell, so only row numbers qualify.
    names = [cells[0] for cells in rows]
    allows_any_name = ".tsv" in file_name.lower() and width == len(header)
    return (
        not any(map(is_blank, header[:width]))
        and len(set(names)) == len(names)
        and (allows_any_name or all(map(str.isdecimal, names)))
    )


def _build_width_error(
    file_name: str, row_number: int, actual_width: int, expected_width: int, sample: Sequence[RowCells]
) -> InputError:
    if len(sample) > 1 and all(len(cells) == actual_width for cells in sample):
        return InputError(
            f"{file_name}: the header has {expected_width} columns, but the rows after it have {actual_width}.",
            "Name every column in the header, and quote any text that contains a delimiter or a line break.",
        )
    return InputError(
        f"{file_name}, row {row_number}: found {actual_width} columns where the table has {expected_width}.",
        "Use the same columns in every row, and quote any text that contains a delimiter or a line break.",
    )


def _iter_nonblank_rows(
    file_name: str, rows: Iterable[tuple[int, RowCells]]
) -> Iterator[tuple[int, RowCells]]:
    """Yield the nonblank rows, enforcing `MAX_COLUMNS`."""
    for row_number, cells in rows:
        if not all(map(is_blank, cells)):
            if len(cells) > MAX_COLUMNS and _count_nonblank_cells(cells[MAX_COLUMNS:]):
                raise InputError(
                    f"{file_name}, row {row_number}: more than the limit of {MAX_COLUMNS:,} columns.",
                    "Remove the unused columns.",
                )
            yield row_number, cells[:MAX_COLUMNS]


def parse_grid_records(
    file_name: str,
    numbered_rows: Iterable[tuple[int, RowCells]],
    source: DataSource,
    schema: TableSchema,
    *,
    allow_ragged_rows: bool = False,
) -> NumberedRecords:
    """Detect the header, and convert the rows after it to records.

    Args:
        file_name: Used in error messages.
        numbered_rows: (row number, cells) pairs.
        source: Supplies `header` and the column mapping.
        schema: Supplies the required roles.
        allow_ragged_rows: Accept any row length. For spreadsheets, whose cells have fixed columns.

    Yields:
        (row number, cell by column name) pairs, without repeated header rows.

    Raises:
        InputError: A row has the wrong number of columns.
    """
    rows = _iter_nonblank_rows(file_name, numbered_rows)
    sample = list(islice(rows, SAMPLE_ROW_COUNT))
    if not sample:
        return
    header: RowCells = [None] * (
        max(len(cells) for _, cells in sample) if allow_ragged_rows else len(sample[0][1])
    )
    if source.header:
        index = _guess_header_index([cells for _, cells in sample], source, schema)
        header, sample = sample[index][1], sample[index + 1 :]
        if (
            schema.reader_version > 1
            and not allow_ragged_rows
            and _has_row_names(file_name, header, [cells for _, cells in sample])
        ):
            header = [None, *header]
    columns = _get_column_names(header)
    # A duplicate name gets trailing spaces, so that mapping a role to it can be rejected.
    columns = [column + " " * columns[:position].count(column) for position, column in enumerate(columns)]
    width = max(
        (position for position, cell in enumerate(header, 1) if not is_blank(cell)), default=len(header)
    )
    # Trailing empty cells are accepted if most rows have them. On one row they indicate a stray delimiter.
    allowed_lengths = {width, len(header), mode([len(header), *(len(cells) for _, cells in sample)])}
    for row_number, cells in chain(sample, rows):
        if not allow_ragged_rows and (
            len(cells) not in allowed_lengths
            or len(cells) < width
            or _count_nonblank_cells(cells[len(header) :])
        ):
            raise _build_width_error(file_name, row_number, len(cells), width, [cells for _, cells in sample])
        if cells != header:
            yield (
                row_number,
                {
                    column: cells[position] if position < len(cells) else None
                    for position, column in enumerate(columns)
                },
            )
