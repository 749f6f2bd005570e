"""Conversion of stored records to tables and CSV. New record fields appear automatically."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from probeshift.document.blocks import ReportBlock, ReportRow, TableBlock
from probeshift.document.table import TextTable
from probeshift.stats.estimate import Estimate
from probeshift.text import format_csv, format_interval, format_number, format_p_value

# These values can be too small for three decimal places.
_GENERAL_FORMAT_KEYS = {
    "alpha",
    "beta",
    "delta",
    "deviation",
    "head_sensitivity",
    "privbon_sigma",
    "sigma",
    "threshold",
}
_HEADERS = {
    "p": "raw p",
    "p_holm": "Holm p",
    "sensitivity_basis": "sensitivity",
    "cliffs_delta": "Cliff's delta",
}
_HEADER_WORDS = {
    "id": "ID",
    "ood": "shifted",
    "auroc": "AUROC",
    "pac": "PAC",
    "privbon": "PrivBoN",
    "privitp": "PrivITP",
}


def _format_header(key: str) -> str:
    if key.endswith("_interval"):
        return "interval"
    return _HEADERS.get(key) or " ".join(_HEADER_WORDS.get(word, word) for word in key.split("_"))


def _format_cell(key: str, value: Any) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case float() if key.split("_")[0] == "p":
            return format_p_value(value)
        case float():
            return (
                f"{value:g}"
                if key in _GENERAL_FORMAT_KEYS
                else format_number(value, 1 if key == "queries" else 3)
            )
        case Estimate():
            return f"{format_number(value.estimate)} {format_interval(value.interval)}"
        case tuple((lower, upper)):
            return format_interval((lower, upper), 0 if isinstance(lower, int) else 3)
        case list():
            return ", ".join(value)
    return str(value)


def convert_to_rows(records: Iterable[BaseModel | ReportRow], *excluded_keys: str) -> list[ReportRow]:
    """Convert `records` to dictionaries, omitting `excluded_keys`."""
    return [
        {key: value for key, value in dict(record).items() if key not in excluded_keys} for record in records
    ]


def build_table_block(
    name: str,
    title: str,
    records: Iterable[BaseModel | ReportRow],
    note: str = "",
    columns: Sequence[str] = (),
    headers: Mapping[str, str] | None = None,
) -> TableBlock:
    """Build a table from records.

    Args:
        name: The stem of the table's file names.
        title: The caption.
        records: One record per row. The CSV file contains all of their fields.
        note: The text below the table.
        columns: The fields to display, by default all. Empty columns are omitted, except p-values.
        headers: Overrides the header derived from a field's name.

    Returns:
        The formatted table with its unrounded rows.
    """
    rows = convert_to_rows(records)
    keys = list(columns or dict.fromkeys(key for row in rows for key in row))
    nonempty_keys = [
        key for key in keys if key in ("p", "p_holm") or any(row.get(key) not in (None, "") for row in rows)
    ]
    cells = [[_format_cell(key, row.get(key)) for key in nonempty_keys] for row in rows]
    header = [(headers or {}).get(key) or _format_header(key) for key in nonempty_keys]
    return TableBlock(name, TextTable(title, header, cells, note), rows)


def apply_display_names(block: ReportBlock, formatters: Mapping[str, Callable[[str], str]]) -> ReportBlock:
    """Apply `formatters`, keyed by column header, to a table's cells. Its CSV rows keep the stored names."""
    if not isinstance(block, TableBlock):
        return block
    rows = [
        [formatters.get(header, str)(cell) for header, cell in zip(block.table.header, row, strict=True)]
        for row in block.table.rows
    ]
    return replace(block, table=replace(block.table, rows=rows))


def _flatten_row(row: ReportRow) -> Iterator[tuple[str, object]]:
    for key, value in row.items():
        stem = key.removesuffix("_interval")
        if isinstance(value, Estimate):
            yield key, value.estimate
            value = value.interval
        if isinstance(value, tuple):
            yield from zip((f"{stem}_lower", f"{stem}_upper"), value, strict=True)
        else:
            yield key, "; ".join(value) if isinstance(value, list) else value


def render_csv(rows: Sequence[ReportRow]) -> str:
    """Render `rows` as CSV with one number per column: an interval becomes NAME_lower and NAME_upper."""
    flat_rows = [dict(_flatten_row(row)) for row in rows]
    interval_keys = {key for row in rows for key, value in row.items() if isinstance(value, tuple)}
    longest_first = sorted(flat_rows, key=len, reverse=True)
    header = [
        key for key in dict.fromkeys(key for row in longest_first for key in row) if key not in interval_keys
    ]
    return format_csv(header, ([row.get(key) for key in header] for row in flat_rows))
