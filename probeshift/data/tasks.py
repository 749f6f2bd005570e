"""Reader for tasks: the prompts that candidate answers are sampled for."""

import hashlib
import re
from typing import NamedTuple

from probeshift.data.locations import DataLocations
from probeshift.data.multiple_choice import Options, append_options, parse_options, resolve_answer_letters
from probeshift.data.prompts import parse_prompt, parse_reference_answer
from probeshift.data.row import InputRow, parse_rows
from probeshift.data.sources import DataSource
from probeshift.data.table_schemas import TASK_SCHEMA, TableSchema
from probeshift.data.tables import get_delimiter, read_table
from probeshift.errors import InputError

_COMMA_NUMBER_PATTERN = re.compile(r"-?\d+(\.\d{3})*,\d+")
_ZERO_THOUSANDS_PATTERN = re.compile(r"-?0,\d{3,}")


class Task(NamedTuple):
    id: str
    prompt: str
    answer: str | None
    """None for an open-ended task."""


class TaskTable(NamedTuple):
    tasks: list[Task]
    repeated_row_count: int
    """Rows that were dropped because they repeat a task."""


def derive_prompt_id(prompt: str) -> str:
    """Return an id from the prompt's hash, which is independent of row order."""
    return hashlib.sha256(prompt.encode()).hexdigest()[:16]


def validate_decimal_points(
    answer_by_row: dict[int, str | None], source: DataSource, locations: DataLocations, schema: TableSchema
) -> None:
    """Reject an answer whose comma may be a decimal comma: `0,125`, or `3,125` in a semicolon-separated file.

    Args:
        answer_by_row: The reference answers by row number.
        source: The table that they are from.
        locations: Resolves `source.path`.
        schema: The table's schema.

    Raises:
        InputError: An answer is ambiguous.
    """
    answers = {
        row_number: answer
        for row_number, answer in answer_by_row.items()
        if answer and _COMMA_NUMBER_PATTERN.fullmatch(answer)
    }
    uses_semicolons = bool(answers) and get_delimiter(source, locations, schema) == ";"
    for row_number, answer in answers.items():
        if uses_semicolons or _ZERO_THOUSANDS_PATTERN.fullmatch(answer):
            raise InputError(
                f"{source.path}, row {row_number}: the answer {answer[:40]!r} is ambiguous, since its comma "
                "could be a decimal comma or a separator.",
                "Write numbers as 1234.5, and lists with a space after each comma.",
            )


def _parse_row(row: InputRow) -> tuple[InputRow, str, str | None, Options | None]:
    prompt = parse_prompt(row)
    if prompt is None or prompt.isspace():
        row.raise_cell_error("prompt", "is empty")
    return row, prompt, parse_reference_answer(row), parse_options(row)


def read_tasks(source: DataSource, locations: DataLocations) -> TaskTable:
    """Read a table of tasks. Options are appended to the prompt, and their answer becomes a letter.

    Args:
        source: The table and its column mapping.
        locations: Resolves `source.path`.

    Returns:
        The tasks in file order, without repeats. A multiple-choice question that has no id and recurs with
        another answer, as in published benchmarks, is dropped entirely.

    Raises:
        InputError: The table is invalid, or two different tasks have the same id.
    """
    rows = list(parse_rows(read_table(source, locations, TASK_SCHEMA), _parse_row))
    answer_by_row = {row.row_number: answer for row, _, answer, options in rows if options is None}
    validate_decimal_points(answer_by_row, source, locations, TASK_SCHEMA)
    letter_by_row = resolve_answer_letters([(row, options) for row, _, _, options in rows if options])
    tasks: dict[str, tuple[int, Task]] = {}
    conflicting_ids = set()
    for row, question, answer, options in rows:
        prompt = append_options(question, options) if options else question
        explicit_id = row.get_name("id")
        task = Task(
            explicit_id or derive_prompt_id(prompt), prompt, letter_by_row.get(row.row_number, answer)
        )
        first_row_number, first_task = tasks.setdefault(task.id, (row.row_number, task))
        if first_task != task and options and not explicit_id:
            conflicting_ids.add(task.id)
        elif first_task != task:
            row.raise_row_error(
                f"the same id as row {first_row_number}, with another prompt or answer"
                if explicit_id
                else f"the same prompt as row {first_row_number}, with another answer",
                "Use a unique id per task." if explicit_id else "Remove the incorrect row.",
            )
    distinct_tasks = [task for _, task in tasks.values() if task.id not in conflicting_ids]
    if not distinct_tasks:
        raise InputError(
            f"{source.path}: every question recurs with another answer.", "Check the answer column."
        )
    return TaskTable(distinct_tasks, len(rows) - len(distinct_tasks))
