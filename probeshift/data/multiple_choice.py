"""The options of multiple-choice tasks, and the conversion of their answers to letters."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from probeshift.data.prompts import parse_reference_answer
from probeshift.data.row import InputRow, decode_nested_cell, parse_rows, parse_text
from probeshift.data.table_schemas import normalize_column_name
from probeshift.errors import InputError

LETTERS = "ABCDEFGHIJ"

_OPTION_COLUMN_PATTERN = re.compile(r"(?:(?:option|choice|op)_?)?([a-j])|(?:option|choice|ending)_?(\d\d?)")
_LABEL_PATTERN = re.compile(r"\s*\(?([A-Ja-j]) ?[).:]\s*")
_INLINE_LABEL_PATTERN = re.compile(r"(?:^|[,;]?\s+)\(?([A-Ja-j]) ?[).:]\s*")
_ANSWER_COLUMNS = (
    "answerkey",
    "answer_key",
    "answer_index",
    "answer_idx",
    "correct",
    "correct_answer",
    "label",
)


class Options(NamedTuple):
    texts: list[str]
    labels: list[str] | None = None
    """The file's own labels, such as 1 to 4, if it has any."""


def _collect_option_columns(row: InputRow) -> list[Any]:
    """Return the cells of columns such as A, B, C or option_1, option_2, in order, without trailing blanks."""
    cell_by_index = {}
    for column, cell in row.get_unmapped_cells().items():
        if match := _OPTION_COLUMN_PATTERN.fullmatch(normalize_column_name(column)):
            cell_by_index[int(match[2]) if match[2] else LETTERS.index(match[1].upper())] = cell
    # Two columns `a` and `b` are more often a problem's operands.
    has_option_names = any(column.lower().startswith(("op", "choice", "ending")) for column in row.cells)
    first_index = min(cell_by_index, default=0)
    if first_index > 1 or sorted(cell_by_index) != list(range(first_index, first_index + len(cell_by_index))):
        return []
    cells = [cell_by_index[index] for index in sorted(cell_by_index)]
    if not has_option_names and not (len(cells) > 2 and _has_choice_answer(row)):
        return []
    while cells and cells[-1] in (None, ""):
        cells.pop()
    return cells


def _has_choice_answer(row: InputRow) -> bool:
    return "A" in row.cells or str(row.get_cell("answer")).strip().upper() in set(LETTERS)


def _split_inline_options(text: str) -> list[str] | None:
    """Split `a) 3, b) 4` at its labels, or return None unless they are consecutive letters."""
    prefix, *parts = _INLINE_LABEL_PATTERN.split(text.strip())
    return parts[1::2] if not prefix and LETTERS.startswith("".join(parts[::2]).upper()) else None


def parse_options(row: InputRow) -> Options | None:
    """Return a row's options, from a list, a mapping or one column per option, or None if it has none."""
    value = decode_nested_cell(row.get_cell("options")) or _collect_option_columns(row)
    if not value:
        return None
    labels = None
    if isinstance(value, str):
        value = _split_inline_options(value)
    elif isinstance(value, dict):
        labels, value = (
            (value.get("label"), value["text"]) if "text" in value else (list(value), list(value.values()))
        )
    elif isinstance(value, list) and all(isinstance(option, dict) and "text" in option for option in value):
        labels, value = [option.get("label") for option in value], [option["text"] for option in value]
    if not isinstance(value, list) or not 2 <= len(value) <= len(LETTERS):
        row.raise_row_error(
            f"the options are not a list of 2 to {len(LETTERS)} texts", 'Write them as ["first", "second"].'
        )
    try:
        texts = [(parse_text(option) or "").strip() for option in value]
    except ValueError as error:
        row.raise_row_error(f"an option {error}")
    prefixes = [match for match in map(_LABEL_PATTERN.match, texts) if match]
    if "".join(match[1].upper() for match in prefixes) == LETTERS[: len(texts)]:
        texts = [match.string[match.end() :] for match in prefixes]
    has_labels = isinstance(labels, list) and len(labels) == len(texts) and None not in labels
    return Options(texts, [str(label).strip().upper() for label in labels or []] if has_labels else None)


def has_option_label(prompt: str, letter: str) -> bool:
    """Return whether `prompt` has `letter` as a label: `A.`, `A)`, `(a)`, or in a list such as "A or B"."""
    lower = letter.lower()
    pattern = (
        rf"(?<!\w){letter}(?: ?[).:\]]|(?:,| or|/) ?[A-J]\b)|\b[A-J](?:,|,? or|/) ?{letter}\b"
        rf"|(?<!\w){lower} ?\)|^\W*(?:{letter}\s+[-\u2013]|{lower}[.:])\s"
    )
    return bool(re.search(pattern, prompt, re.MULTILINE))


def append_options(question: str, options: Options) -> str:
    """Return `question` followed by one lettered line per option, unless it already lists them."""
    lettered_options = list(zip(LETTERS, options.texts, strict=False))
    if all(text in question and has_option_label(question, letter) for letter, text in lettered_options):
        return question
    return "\n".join([question, *(f"{letter}. {text}" for letter, text in lettered_options)])


def _find_by_label(answer: str, options: Options) -> int | None:
    label = answer.strip("().").upper()
    labels = options.labels or list(LETTERS[: len(options.texts)])
    return labels.index(label) if label in labels else None


def _find_by_index(answer: str, options: Options) -> int | None:
    return int(answer) if answer in map(str, range(len(options.texts))) else None


def _find_by_text(answer: str, options: Options) -> int | None:
    return options.texts.index(answer) if options.texts.count(answer) == 1 else None


def _get_answer(row: InputRow) -> str | None:
    """Return the answer of a multiple-choice row, whose column may also be named `label` or `answerKey`."""
    if "answer" in row.column_by_role:
        return parse_reference_answer(row)
    column_by_name = {normalize_column_name(column): column for column in row.cells}
    columns = [column_by_name[name] for name in _ANSWER_COLUMNS if name in column_by_name]
    if not columns:
        return None
    return parse_reference_answer(replace(row, column_by_role=row.column_by_role | {"answer": columns[0]}))


def resolve_answer_letters(rows: Sequence[tuple[InputRow, Options]]) -> dict[int, str]:
    """Convert the answers of multiple-choice rows to letters, under one convention for the entire table.

    Args:
        rows: Each row with its options. An answer is a letter, a 0-based index, or an option's text.

    Returns:
        The letter by row number, for each row that has an answer.

    Raises:
        InputError: No convention fits every row, or both indices and texts do.
    """
    answered_rows = [(row, options, answer) for row, options in rows if (answer := _get_answer(row))]
    finders: tuple[Callable[[str, Options], int | None], ...] = (
        _find_by_label,
        _find_by_index,
        _find_by_text,
    )
    readings = [[find(answer, options) for _, options, answer in answered_rows] for find in finders]
    indices = min(readings, key=lambda reading: reading.count(None))
    _, by_index, by_text = readings
    # In JSON, a number beside options that are strings can only be an index.
    is_typed_index = all(
        type(row.get_cell("answer")) is int and not isinstance(row.get_cell("options"), str | None)
        for row, _, _ in answered_rows
    )
    if indices is by_index and None not in by_text and by_text != by_index and not is_typed_index:
        raise InputError(
            f"{rows[0][0].source_path}: each answer could be an option's index or its text.",
            "Write the answers as letters.",
        )

    def format_letter(row_and_index: tuple[InputRow, int | None]) -> tuple[int, str]:
        row, index = row_and_index
        if index is None:
            row.raise_row_error(
                "the answer is not the letter, the 0-based index or the text of one of the options",
                "Use one of these forms in all rows.",
            )
        return row.row_number, LETTERS[index]

    return dict(parse_rows(zip((row for row, _, _ in answered_rows), indices, strict=True), format_letter))
