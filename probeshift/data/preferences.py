"""Reader for preference pairs. They are private by default, so error messages never quote a value."""

import re
from itertools import takewhile
from typing import NamedTuple

from probeshift.data.groups import normalize_text
from probeshift.data.locations import DataLocations
from probeshift.data.messages import Conversation, Message, format_transcript
from probeshift.data.prompts import format_prompt, parse_conversation_cell, parse_prompt
from probeshift.data.row import InputRow, parse_rows
from probeshift.data.sources import DataSource
from probeshift.data.table_schemas import (
    COLUMN_SEPARATOR,
    PREFERENCE_SCHEMA,
    READER_VERSION,
    normalize_column_name,
)
from probeshift.data.tables import read_table
from probeshift.errors import InputError

_TURN_PATTERN = re.compile(r"(?:\A\s*|\n\n)(Human|User|Assistant):")
_PROMPT_COLUMN_PATTERN = re.compile(
    r"(\w+_)?(prompt|question|instruction|query|input|context|history|post|body|conversation|message|task)s?"
    r"(_text)?"
)


class PreferencePair(NamedTuple):
    prompt: str
    chosen: str
    rejected: str
    annotator: str | None = None


def _parse_transcript(text: str) -> Conversation | None:
    """Parse HH-RLHF's `Human: ... Assistant: ...`, or return None if `text` is no such transcript."""
    prefix, *parts = _TURN_PATTERN.split(text)
    if prefix or len(parts) < 4:
        return None
    return tuple(
        Message("assistant" if speaker == "Assistant" else "user", content.strip())
        for speaker, content in zip(parts[::2], parts[1::2], strict=True)
    )


def _parse_turns(row: InputRow, role: str) -> Conversation:
    """Return the conversation in the column of `role`. Plain text is a single assistant message."""
    if conversation := parse_conversation_cell(row, role):
        return conversation
    text = row.get_required_text(role)
    return (None if "prompt" in row.column_by_role else _parse_transcript(text)) or (
        Message("assistant", text),
    )


def _format_reply(turns: Conversation) -> str:
    if turns[0].role != "assistant":
        return format_transcript(turns)
    return COLUMN_SEPARATOR.join([turns[0].content, *([format_transcript(turns[1:])] if turns[1:] else [])])


def _validate_no_prompt_column(row: InputRow) -> None:
    """Reject a row without a prompt if an unmapped column's name suggests that it holds one."""
    for column in row.get_unmapped_cells():
        if _PROMPT_COLUMN_PATTERN.fullmatch(normalize_column_name(column)):
            raise InputError(
                f"{row.source_path} has no column for prompt, but {column!r} could be it.",
                f"Map it with --column prompt={column}, or rename it to use empty prompts.",
            )


def _parse_pair(row: InputRow) -> tuple[int, PreferencePair]:
    chosen, rejected = _parse_turns(row, "chosen"), _parse_turns(row, "rejected")
    turn_pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    shared_turns = [turn for turn, _ in takewhile(lambda turns: turns[0] == turns[1], turn_pairs)]
    prompt = parse_prompt(row) or ""
    if shared_turns:
        shared_prompt = format_prompt(shared_turns)
        is_included = normalize_text(prompt) in normalize_text(shared_prompt)
        prompt = shared_prompt if is_included else COLUMN_SEPARATOR.join([prompt, shared_prompt])
    elif "prompt" not in row.column_by_role:
        _validate_no_prompt_column(row)
    replies = (_format_reply(turns[len(shared_turns) :]) for turns in (chosen, rejected))
    return row.row_number, PreferencePair(prompt, next(replies), next(replies), row.get_category("annotator"))


def read_preferences(
    source: DataSource, locations: DataLocations, reader_version: int = READER_VERSION
) -> list[PreferencePair]:
    """Read a table of preference pairs. If both sides are conversations, their common turns are the prompt.

    Args:
        source: The table and its column mapping.
        locations: Resolves `source.path`.
        reader_version: The reading rules.

    Returns:
        The pairs in file order.

    Raises:
        InputError: The table is invalid, or only some rows have an annotator. A per-person guarantee would
            not cover the others.
    """
    schema = PREFERENCE_SCHEMA.select_reader_version(reader_version)
    numbered_pairs = list(parse_rows(read_table(source, locations, schema), _parse_pair))
    unannotated_rows = [row_number for row_number, pair in numbered_pairs if pair.annotator is None]
    if 0 < len(unannotated_rows) < len(numbered_pairs):
        raise InputError(
            f"{source.path}, row {unannotated_rows[0]}: the annotator is empty.",
            "Set it in every row or in none.",
        )
    return [pair for _, pair in numbered_pairs]
