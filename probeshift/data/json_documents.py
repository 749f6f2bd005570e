"""Tables that are stored as one JSON document rather than as JSON Lines."""

from typing import Any

from probeshift.data.sources import DataSource
from probeshift.data.table_schemas import TableSchema


def _is_record_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(element, dict) for element in value)


def _transpose_columns(document: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return the rows of `{"text": [...]}` or of pandas' default `{"text": {"0": ...}}`, or else None."""
    columns = list(document.values())
    if all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        return [{name: column[key] for name, column in document.items()} for key in columns[0]]
    if all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return None


def list_document_records(document: Any, source: DataSource, schema: TableSchema) -> list[Any]:
    """Return the rows of a parsed JSON document.

    Args:
        document: An array of rows, an object with one entry per column, an object that wraps one array of
            rows, or a single row.
        source: Supplies the column mapping.
        schema: Supplies the required roles.

    Returns:
        The rows. The caller checks that each is an object.
    """
    if not isinstance(document, dict) or not document:
        return document if isinstance(document, list) else [document]
    if not schema.list_missing_role_groups(schema.match_columns(document, source.columns)):
        return _transpose_columns(document) or [document]
    record_lists = list(filter(_is_record_list, document.values()))
    return record_lists[0] if len(record_lists) == 1 else [document]
