"""Reading one sheet of an Excel workbook."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

import openpyxl

from probeshift.data.cell_grids import (
    SAMPLE_ROW_COUNT,
    NumberedRecords,
    RowCells,
    find_header_index,
    is_blank,
    parse_grid_records,
)
from probeshift.data.formats import validate_row_count, validate_size
from probeshift.data.row import InvalidCell
from probeshift.data.sources import DataSource
from probeshift.data.table_schemas import MAX_WORKBOOK_BYTES, TableSchema
from probeshift.errors import InputError

_MERGED_RANGE_PATTERN = re.compile(rb'mergeCell ref="([A-Z]+[0-9]+:[A-Z]+[0-9]+)"')
_FORMULA_CELL_PATTERN = re.compile(
    rb'<c ([^>]*\br="[A-Z]+[0-9]+"[^>]*)>\s*<f\b[^>]*(?:/>|>[^<]*</f>)\s*(?:<v>([^<]*)</v>)?(<is>)?'
)
_ERROR_CELL = InvalidCell("#ERROR", "contains an Excel error value, such as #N/A")
_UNCOMPUTED_FORMULA_CELL = InvalidCell(
    "#FORMULA", "contains a formula without a stored value, which saving the workbook in Excel computes"
)


def _select_sheet(file_name: str, workbook: Any, source: DataSource, schema: TableSchema) -> Any:
    """Return the requested sheet, or the only one with the required columns, or the only nonempty one."""
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    for sheet in sheets.values():
        sheet.reset_dimensions()  # Some programs store incorrect dimensions, which would drop rows.
    if source.sheet in sheets:
        return sheets[source.sheet]
    visible_titles = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"]
    sample_rows = {title: list(islice(sheets[title].values, SAMPLE_ROW_COUNT)) for title in visible_titles}
    nonempty_titles = [title for title, rows in sample_rows.items() if not all(map(is_blank, chain(*rows)))]
    matching_titles = [
        title
        for title in nonempty_titles
        if source.header and find_header_index(sample_rows[title], source, schema) is not None
    ]
    candidate_titles = matching_titles or nonempty_titles or visible_titles[:1]
    if source.sheet is None and len(candidate_titles) == 1:
        return sheets[candidate_titles[0]]
    raise InputError(
        f"{file_name} has several sheets."
        if source.sheet is None
        else f"{file_name} has no sheet {source.sheet!r}.",
        f"Choose one with --sheet, or `sheet` in the plan: {', '.join(nonempty_titles)}.",
    )


def _find_uncomputed_formulas(xml: bytes, has_placeholder_values: bool) -> dict[int, list[int]]:
    """Return the column indices of formulas without a stored value, by row number."""
    columns_by_row: dict[int, list[int]] = {}
    for match in _FORMULA_CELL_PATTERN.finditer(xml):
        attributes, value, inline_text = match.groups()
        is_text = inline_text or b't="str"' in attributes
        if not (value or is_text) or (has_placeholder_values and value == b"0"):
            reference = attributes.partition(b'r="')[2].partition(b'"')[0].decode()
            row_number, column_number = openpyxl.utils.coordinate_to_tuple(reference)
            columns_by_row.setdefault(row_number, []).append(column_number - 1)
    return columns_by_row


def _find_merged_ranges(xml: bytes) -> dict[int, list[tuple[int, int]]]:
    """Return (column index, last row) of merged ranges by first row. Read-only mode omits them."""
    ranges: dict[int, list[tuple[int, int]]] = {}
    for reference in _MERGED_RANGE_PATTERN.findall(xml):
        column, first_row, _, last_row = openpyxl.utils.range_boundaries(reference.decode())
        ranges.setdefault(first_row, []).append((column - 1, last_row))
    return ranges


def _iter_sheet_rows(
    file_name: str, sheet: Any, schema: TableSchema, has_placeholder_values: bool
) -> Iterator[tuple[int, RowCells]]:
    """Yield (row number, cells), copying a vertically merged cell's value to each row that it spans."""
    with sheet._get_source() as stream:
        xml = stream.read()
    merged_ranges = _find_merged_ranges(xml)
    formula_columns = (
        _find_uncomputed_formulas(xml, has_placeholder_values) if schema.reader_version > 1 else {}
    )
    del xml
    active_merges: dict[int, tuple[int, Any]] = {}
    for row_number, row in enumerate(sheet.iter_rows(), 1):
        validate_row_count(file_name, row_number, schema)
        cells = [_ERROR_CELL if cell.data_type == "e" else cell.value for cell in row]
        for column in formula_columns.get(row_number, []):
            cells[column] = _UNCOMPUTED_FORMULA_CELL
        for column, last_row in merged_ranges.get(row_number, []):
            active_merges[column] = (last_row, cells[column] if column < len(cells) else None)
        for column, (last_row, value) in active_merges.items():
            if row_number <= last_row:
                cells += [None] * (column + 1 - len(cells))
                cells[column] = value
        yield row_number, [_unescape_cell(cell) for cell in cells]


def _unescape_cell(cell: Any) -> Any:
    """Decode `_x000D_`, Excel's escape for a carriage return, which openpyxl does not decode."""
    return cell.replace("_x000D_", "\r") if isinstance(cell, str) else cell


def read_workbook_records(path: Path, source: DataSource, schema: TableSchema) -> NumberedRecords:
    """Parse one sheet of a workbook.

    Args:
        path: An .xlsx or .xlsm file.
        source: Supplies `sheet`, `header` and the column mapping.
        schema: Supplies the required roles and size limits.

    Yields:
        (row number, cell by column name) pairs.

    Raises:
        InputError: The file is corrupt or too large, or the sheet is unknown or ambiguous.
    """
    warnings.filterwarnings("ignore", module="openpyxl")  # Its warnings are about styles.
    try:
        with zipfile.ZipFile(path) as archive:
            validate_size(
                path.name, sum(member.file_size for member in archive.infolist()), MAX_WORKBOOK_BYTES
            )
            # XlsxWriter stores 0 for every formula, and asks Excel to compute them on opening.
            has_placeholder_values = "xl/workbook.xml" in archive.namelist() and (
                b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
            )
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
            sheet = _select_sheet(path.name, workbook, source, schema)
            rows = _iter_sheet_rows(path.name, sheet, schema, has_placeholder_values)
            yield from parse_grid_records(path.name, rows, source, schema, allow_ragged_rows=True)
    except zipfile.BadZipFile, zlib.error, EOFError, LookupError, SyntaxError, TypeError, ValueError:
        raise InputError(
            f"{path.name} is not a valid Excel workbook.", "Save it again as .xlsx, with no password."
        ) from None
