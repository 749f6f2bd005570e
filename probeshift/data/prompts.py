"""The prompt and the reference answer of a row of tasks, candidates or preferences."""

from collections.abc import Sequence
from functools import lru_cache

from probeshift.data.messages import (
    Conversation,
    Message,
    format_transcript,
    is_message_list,
    parse_conversation,
)
from probeshift.data.row import InputRow, decode_nested_cell, parse_text
from probeshift.data.table_schemas import COLUMN_SEPARATOR, normalize_column_name

# Columns that hold part of the prompt: SVAMP's `Body`, Alpaca's `input`, SQuAD's and Dolly's `context`.
_CONTEXT_COLUMNS = ("body", "context", "passage", "paragraph", "article", "story", "input")


def parse_conversation_cell(row: InputRow, role: str) -> Conversation | None:
    """Return the message or the messages in the column of `role`, or None if it holds anything else."""
    value = decode_nested_cell(row.get_cell(role)) if row.reader_version > 1 else None
    messages = [value] if isinstance(value, dict) else value
    try:
        return parse_conversation(messages) if is_message_list(messages) else None
    except ValueError as error:
        row.raise_cell_error(role, error)


def format_prompt(messages: Sequence[Message]) -> str:
    """Return the content of a single user message, or else the transcript."""
    is_single_turn = len(messages) == 1 and messages[0].role == "user"
    return messages[0].content if is_single_turn else format_transcript(tuple(messages))


@lru_cache(maxsize=64)
def _list_context_columns(columns: tuple[str, ...]) -> list[str]:
    return [
        column for name in _CONTEXT_COLUMNS for column in columns if normalize_column_name(column) == name
    ]


def _parse_context(row: InputRow, column: str) -> str:
    value = decode_nested_cell(row.cells[column])
    is_text_list = isinstance(value, list) and all(isinstance(element, str) for element in value)
    try:
        if is_text_list and not isinstance(row.cells[column], str):
            return (parse_text(COLUMN_SEPARATOR.join(value)) or "").strip()
        return (parse_text(row.cells[column]) or "").strip()
    except ValueError as error:
        row.raise_row_error(
            f"column {column!r} may be part of the prompt, but {error}",
            f"Convert it to text, or exclude it with --column prompt={row.column_by_role['prompt']}.",
        )


def parse_prompt(row: InputRow) -> str | None:
    """Return a row's prompt as text, or None if it has none.

    Unless the prompt's column is named `prompt` or was mapped explicitly, context columns are included: after
    an `instruction`, and before a question.
    """
    conversation = parse_conversation_cell(row, "prompt")
    prompt = format_prompt(conversation) if conversation else row.get_text("prompt")
    if prompt is None or row.reader_version == 1 or "prompt" in row.explicit_roles:
        return prompt
    column_name = normalize_column_name(row.column_by_role["prompt"])
    if column_name == "prompt":
        return prompt
    contexts = [
        _parse_context(row, column)
        for column in _list_context_columns(tuple(row.cells))
        if column not in row.column_by_role.values()
    ]
    # A longer column that repeats the question is a formatted copy of it, such as a few-shot prompt.
    contexts = [context for context in contexts if context and prompt not in context]
    if column_name == "instruction":
        return COLUMN_SEPARATOR.join([prompt, *contexts])
    return COLUMN_SEPARATOR.join([*(context for context in contexts if context not in prompt), prompt])


def parse_reference_answer(row: InputRow) -> str | None:
    """Return a row's reference answer, which may be the only element of a list, or None if it has none."""
    cell = row.get_cell("answer")
    values = decode_nested_cell(cell) if row.reader_version > 1 else None
    # As text, [0, 1] is an interval.
    if not isinstance(values, list) or (
        isinstance(cell, str) and not (values and all(isinstance(value, str) for value in values))
    ):
        return (row.get_text("answer") or "").strip() or None
    try:
        answers = {(parse_text(value) or "").strip() for value in values}
    except ValueError as error:
        row.raise_cell_error("answer", error)
    if len(answers) > 1 and not isinstance(cell, str):
        row.raise_row_error(
            f"column {row.column_by_role['answer']!r} lists several answers, which could be alternatives or parts",
            "Keep one, or write the parts as one text, such as 2, 3.",
        )
    return cell.strip() if len(answers) > 1 else next(iter(answers), None) or None
