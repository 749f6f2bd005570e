"""Pools with one row per prompt and parallel lists, or numbered columns, for its candidates."""

import re
from dataclasses import replace
from typing import Any

from probeshift.data.cell_grids import is_blank
from probeshift.data.messages import is_message_list
from probeshift.data.row import InputRow, decode_nested_cell
from probeshift.data.table_schemas import POOL_SCHEMA, normalize_column_name

SCORE_COLUMN_PATTERN = re.compile(r"(?:scores?|reward)[:._ ]\s*(.+)", re.IGNORECASE)
CANDIDATE_ROLES = ("text", "correct", "gold", "scores", "score", "noise")

_NUMBERED_COLUMN_PATTERN = re.compile(r"(?P<prefix>.*?)[ _-]?(?P<number>\d{1,6})(?:[ _-](?P<suffix>\D+))?")
_ROLE_BY_PLURAL = {"rewards": "score", "correctness": "correct"}
_REPLY_ROLES = ("candidates", "text", "replies")


def _is_reply_list(cell: Any) -> bool:
    value = decode_nested_cell(cell)
    return (
        isinstance(value, list)
        and any(isinstance(element, str) for element in value)
        and all(isinstance(element, str | None) for element in value)
    ) or (isinstance(value, list) and bool(value) and all(map(is_message_list, value)))


def find_reply_role(row: InputRow) -> str | None:
    """Return the role whose column holds a list of replies or the first numbered one, or None if none does."""
    if row.reader_version == 1:
        return None
    # Beside a single grade, text such as ["a", "b"] is one reply.
    has_single_grade = any(
        not is_blank(row.get_cell(role)) and not isinstance(decode_nested_cell(row.get_cell(role)), list)
        for role in ("correct", "gold")
    )
    for role in _REPLY_ROLES:
        if _is_reply_list(cell := row.get_cell(role)) and not (has_single_grade and isinstance(cell, str)):
            return role
    is_only_reply_column = row.column_by_role.keys() & _REPLY_ROLES == {"replies"}
    return "replies" if is_only_reply_column and not has_single_grade else None


def _gather_numbered_columns(row: InputRow) -> InputRow:
    """Replace each family of numbered columns, such as response_1 and response_2, with one list."""
    first_match = _NUMBERED_COLUMN_PATTERN.fullmatch(row.column_by_role["replies"])
    if first_match is None:
        row.raise_cell_error("replies", "is not a list of replies")
    cell_by_number_by_stem: dict[str, dict[int, Any]] = {}
    stem_by_column: dict[str, str] = {}
    for column, cell in row.cells.items():
        if match := _NUMBERED_COLUMN_PATTERN.fullmatch(column):
            is_reply_attribute = match["suffix"] and match["prefix"] == first_match["prefix"]
            stem = (
                match["suffix"]
                if is_reply_attribute
                else "_".join(filter(None, match.group("prefix", "suffix")))
            )
            cell_by_number_by_stem.setdefault(stem_by_column.setdefault(column, stem), {})[
                int(match["number"])
            ] = cell
    replies = cell_by_number_by_stem[stem_by_column[row.column_by_role["replies"]]]
    families = {
        stem: cells for stem, cells in cell_by_number_by_stem.items() if cells.keys() <= replies.keys()
    }
    # A prompt with fewer candidates leaves its last columns blank.
    numbers = sorted(replies)
    while numbers and all(is_blank(cells.get(numbers[-1])) for cells in families.values()):
        numbers.pop()
    cells = {
        column: cell for column, cell in row.cells.items() if stem_by_column.get(column, "") not in families
    }
    cells |= {stem: [family.get(number) for number in numbers] for stem, family in families.items()}
    column_by_role = {
        role: columns[0] for role, columns in POOL_SCHEMA.match_columns(families, {}).items() if columns
    }
    mapped_columns = {
        role: column if column in cells else stem_by_column.get(column, column)
        for role, column in row.column_by_role.items()
    }
    column_by_role = {
        role: column for role, column in column_by_role.items() if column not in mapped_columns.values()
    }
    return replace(row, cells=cells, column_by_role=column_by_role | mapped_columns)


def split_wide_row(row: InputRow, reply_role: str) -> tuple[list[InputRow], dict[str, Any]]:
    """Split one prompt's row into one row per candidate.

    Args:
        row: A row with parallel lists or numbered columns.
        reply_role: The result of `find_reply_role` for the table's first row.

    Returns:
        The candidates' rows, and the unmapped cells that describe the prompt.

    Raises:
        InputError: A list's length differs from the number of replies, or a `scores` list is not mapped.
    """
    if reply_role == "replies" and not isinstance(decode_nested_cell(row.get_cell("replies")), list):
        row = _gather_numbered_columns(row)
    reply_column = row.column_by_role[reply_role]
    cells = {column: decode_nested_cell(cell) for column, cell in row.cells.items()}
    if not isinstance(replies := cells.get(reply_column), list) or not replies:
        row.raise_cell_error(reply_role, "is not a list of replies")
    column_by_role = {
        role: column
        for column in row.get_unmapped_cells()
        if (role := _ROLE_BY_PLURAL.get(normalize_column_name(column)))
    }
    column_by_role |= {role: column for role, column in row.column_by_role.items() if role in CANDIDATE_ROLES}
    column_by_role["text"] = reply_column
    if scores_column := column_by_role.get("scores"):
        scores = cells.get(scores_column)
        if isinstance(scores, dict):
            del cells[column_by_role.pop("scores")]
            cells |= {f"score:{name}": values for name, values in scores.items() if values is not None}
        elif isinstance(scores, list) and not all(isinstance(score, dict | None) for score in scores):
            row.raise_row_error(
                f"column {scores_column!r} could hold correctness or reward scores",
                f"Choose with --column correct={scores_column} or --column score={scores_column}.",
            )
    prompt_columns = set(row.column_by_role.values()) - set(column_by_role.values())
    lists, extra_cells = {}, {}
    for column, value in cells.items():
        if column in prompt_columns or value is None:
            continue
        if isinstance(value, list) and len(value) == len(replies):
            lists[column] = value
        elif column in column_by_role.values() or (
            SCORE_COLUMN_PATTERN.fullmatch(column) and isinstance(value, list)
        ):
            row.raise_row_error(
                f"column {column!r} is not a list with one value for each reply in {reply_column!r}",
                f"If it is the reference answer, pass --column answer={column}. Otherwise correct it.",
            )
        else:
            extra_cells[column] = row.cells.get(column, value)
    candidate_rows = [
        replace(row, cells=dict(zip(lists, values, strict=True)), column_by_role=column_by_role)
        for values in zip(*lists.values(), strict=True)
    ]
    return candidate_rows, extra_cells
