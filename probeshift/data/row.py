"""Table rows, and cell parsers whose results are independent of the file format."""

import ast
import math
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import Any, NoReturn

from pydantic_core import from_json

from probeshift.data.table_schemas import MAX_NAME_CHARACTERS, MAX_TEXT_CHARACTERS, READER_VERSION
from probeshift.errors import InputError

_INTEGRAL_FLOAT_PATTERN = re.compile(r"(-?[0-9]+)\.0+")
_BOOLEAN_BY_TOKEN = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MISSING_CATEGORY_MARKERS = {"NA", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"}
_MISSING_NUMBER_MARKERS = {"", "na", "n/a", "#n/a", "null", "none"}
_NESTED_CELL_PATTERN = re.compile(r"\s*(\[.*\]|\{.*\})\s*", re.DOTALL)
_STRING_LITERAL_PATTERN = re.compile(
    r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(?P<gap>\s+(?=['"{]))?"""
)
_LAYOUT_SAMPLE_ROW_COUNT = 1000
_ROW_HINT = "Correct that row, or remove it."
_LAYOUT_HINT = (
    "That is the file's layout, not an error in one row. "
    "Map the intended column with --column ROLE=NAME, or convert the column."
)


class RowError(InputError):
    """A `problem` in one row of a table."""

    def __init__(self, message: str, hint: str = "", source_path: str = "", problem: str = "") -> None:
        super().__init__(message, hint)
        self.source_path, self.problem = source_path, problem


def parse_rows[Row, Parsed](rows: Iterable[Row], parse_row: Callable[[Row], Parsed]) -> Iterator[Parsed]:
    """Parse each row, and report a problem that all rows have as one of the file's layout.

    Args:
        rows: The table's rows.
        parse_row: Raises `RowError` for an invalid row.

    Yields:
        The result for each row.

    Raises:
        InputError: A row is invalid. If the first is, up to 1,000 rows are checked for the same problem.
    """
    iterator = iter(rows)
    for first_row in islice(iterator, 1):
        try:
            yield parse_row(first_row)
        except RowError as error:
            raise _generalize_row_error(error, iterator, parse_row) from None
    yield from map(parse_row, iterator)


def _generalize_row_error[Row](
    error: RowError, remaining_rows: Iterator[Row], parse_row: Callable[[Row], object]
) -> InputError:
    """Return a layout error if `remaining_rows` all have the problem of `error`, or else `error`."""
    row_count = 1
    try:
        for row in islice(remaining_rows, _LAYOUT_SAMPLE_ROW_COUNT - 1):
            try:
                parse_row(row)
            except RowError as other_error:
                if other_error.problem != error.problem:
                    return error
                row_count += 1
            else:
                return error
    except InputError:
        return error
    if row_count == 1:
        return error
    scope = "every row" if row_count < _LAYOUT_SAMPLE_ROW_COUNT else f"each of the first {row_count:,} rows"
    return InputError(
        f"{error.source_path}, in {scope}: {error.problem}.",
        _LAYOUT_HINT if error.hint == _ROW_HINT else error.hint,
    )


def decode_nested_cell(value: Any) -> Any:
    """Decode a list or an object that a flat format stores as JSON or as a Python literal, as pandas does.

    Any other value is returned unchanged.
    """
    if isinstance(value, str) and _NESTED_CELL_PATTERN.fullmatch(value):
        with suppress(ValueError):
            return from_json(value)
        if len(value) <= MAX_TEXT_CHARACTERS:
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                with warnings.catch_warnings(action="ignore"):
                    decoded = ast.literal_eval(_STRING_LITERAL_PATTERN.sub(_insert_comma, value.strip()))
                return decoded if isinstance(decoded, list | dict) else value
    return value


def _insert_comma(match: re.Match[str]) -> str:
    """NumPy prints arrays without commas, and Python would concatenate their adjacent strings."""
    return match[0] + ("," if match["gap"] else "")


@dataclass(frozen=True)
class InvalidCell:
    """A spreadsheet cell without a usable value. Reading it is an error; in an unused column it is ignored."""

    display_text: str
    problem: str

    def __str__(self) -> str:
        return self.display_text


UNLABELED_CELL = InvalidCell("-1", "is -1, which marks an unlabeled row in a Hugging Face dataset")


def parse_text(value: Any) -> str | None:
    """Convert a scalar cell to text, or None if missing. Its ValueError never quotes the value."""
    if isinstance(value, str):
        if len(value) > MAX_TEXT_CHARACTERS:
            raise ValueError(f"is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters")
        return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value
    if value is None or value != value:
        return None
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | Decimal):
        return parse_name(str(value))
    if isinstance(value, InvalidCell):
        raise ValueError(value.problem)
    raise ValueError(f"contains a {type(value).__name__}, not text or a number")


def parse_name(value: Any) -> str | None:
    """Parse a label or id, normalizing `1.0` to `1` since spreadsheets and data frames convert integers."""
    name = (parse_text(value) or "").strip()
    if len(name) > MAX_NAME_CHARACTERS:
        raise ValueError(f"is longer than the limit of {MAX_NAME_CHARACTERS:,} characters for a name")
    match = _INTEGRAL_FLOAT_PATTERN.fullmatch(name) if name.endswith("0") else None
    return match[1] if match else name or None


def parse_boolean(value: Any) -> bool | None:
    """Parse true/false, yes/no or 1/0. Return None if missing, and raise ValueError otherwise."""
    if value is None or isinstance(value, bool):
        return value
    token = (parse_name(value) or "").lower()
    if token not in _BOOLEAN_BY_TOKEN and token not in _MISSING_NUMBER_MARKERS:
        raise ValueError("is not true or false (or 1 or 0)")
    return _BOOLEAN_BY_TOKEN.get(token)


def parse_number(value: Any) -> float:
    """Parse a finite number. Return NaN if missing, and raise ValueError otherwise."""
    if value is None or (isinstance(value, str) and value.strip().lower() in _MISSING_NUMBER_MARKERS):
        return math.nan
    if isinstance(value, InvalidCell):
        raise ValueError(value.problem)
    try:
        number = float(value)
    except TypeError, ValueError, OverflowError:
        raise ValueError("is not a number in the format 1234.5") from None
    if math.isinf(number):
        raise ValueError("is infinite")
    return number


@dataclass(slots=True)
class InputRow:
    """One table row. Its getters take a role, and raise an InputError that names the row and column."""

    source_path: str
    row_number: int
    """The 1-based spreadsheet row, or the line number in a JSON Lines file."""
    cells: dict[str, Any]
    """Keyed by the file's column names."""
    column_by_role: dict[str, str]
    """The column name mapped to each role."""
    explicit_roles: Collection[str] = ()
    """The roles that the user mapped."""
    reader_version: int = READER_VERSION

    def raise_row_error(self, message: str, hint: str = _ROW_HINT) -> NoReturn:
        """Raise InputError with `message` and `hint`, naming the file and the row number."""
        raise RowError(
            f"{self.source_path}, row {self.row_number}: {message}.", hint, self.source_path, message
        ) from None

    def raise_cell_error(self, role: str, problem: object) -> NoReturn:
        """Raise InputError with `problem`, naming the row and the column of `role`."""
        self.raise_row_error(f"column {self.column_by_role.get(role, role)!r} {problem}")

    def get_cell(self, role: str) -> Any:
        """Return the raw value in the column of `role`, or None if there is none."""
        return self.cells.get(self.column_by_role[role]) if role in self.column_by_role else None

    def get_text(self, role: str) -> str | None:
        """Return the text for `role`, or None if it is empty; raise InputError if it is invalid."""
        try:
            return parse_text(self.get_cell(role)) or None
        except ValueError as error:
            self.raise_cell_error(role, error)

    def get_required_text(self, role: str) -> str:
        """Return the text for `role`; raise InputError if it is blank or invalid."""
        text = self.get_text(role)
        if text is None or text.isspace():
            self.raise_cell_error(role, "is empty")
        return text

    def get_name(self, role: str) -> str | None:
        """Return the name for `role`, or None if it is absent; raise InputError if it is invalid."""
        value = self.get_cell(role)
        try:
            return None if value is None else parse_name(value)
        except ValueError as error:
            self.raise_cell_error(role, error)

    def get_category(self, role: str) -> str | None:
        """Like `get_name`, but reject missing-value markers, which would otherwise link unrelated rows."""
        name = self.get_name(role)
        if name in _MISSING_CATEGORY_MARKERS:
            self.raise_row_error(
                f"column {self.column_by_role[role]!r} contains a missing-value marker",
                "Leave the cell empty if it is missing. If it is a real value, rename it.",
            )
        return name

    def get_boolean(self, role: str) -> bool | None:
        """Return the optional boolean for `role`; raise InputError if it is invalid."""
        try:
            return parse_boolean(self.get_cell(role))
        except ValueError as error:
            self.raise_cell_error(role, error)

    def get_unmapped_cells(self) -> dict[str, Any]:
        """Return the cells whose columns are not mapped to a role."""
        mapped_columns = self.column_by_role.values()
        return {column: value for column, value in self.cells.items() if column not in mapped_columns}
