"""Normalization of nested, wide and flat (row per candidate) pool tables to one row per prompt."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from probeshift.data.formats import write_json_lines
from probeshift.data.locations import DataLocations
from probeshift.data.prompts import parse_conversation_cell, parse_prompt, parse_reference_answer
from probeshift.data.row import InputRow, decode_nested_cell, parse_number, parse_rows
from probeshift.data.sources import PoolSource
from probeshift.data.table_schemas import MAX_PROMPTS, POOL_SCHEMA, READER_VERSION
from probeshift.data.tables import read_table
from probeshift.data.tasks import derive_prompt_id
from probeshift.data.wide_pools import CANDIDATE_ROLES, SCORE_COLUMN_PATTERN, find_reply_role, split_wide_row
from probeshift.errors import InputError

PoolRow = dict[str, Any]


def _parse_nested_cell(row: InputRow, role: str, expected_type: type) -> Any:
    """Return a list or dict cell, parsing it as JSON if the format stores it as text."""
    value = row.get_cell(role)
    if isinstance(value, str):
        value = decode_nested_cell(value) if value.strip() not in ("", "null") else None
        if isinstance(value, str):
            row.raise_cell_error(role, "is not valid JSON")
    if value is not None and not isinstance(value, expected_type):
        row.raise_cell_error(role, f"is not {'a list' if expected_type is list else 'an object'}")
    return value


def _get_extra_fields(row: InputRow) -> dict[str, Any]:
    """Return the unmapped cells, prefixing any name that collides with a mapped role."""
    return {
        f"unmapped_{key}" if key in row.column_by_role else key: cell
        for key, cell in row.get_unmapped_cells().items()
    }


def _parse_prompt_fields(row: InputRow) -> PoolRow:
    prompt = parse_prompt(row)
    if row.get_name("id") is None and prompt is None:
        row.raise_row_error("neither an id nor a prompt")
    prompt_fields = {
        "id": row.get_name("id") or derive_prompt_id(prompt or ""),
        "prompt": prompt,
        "answer": parse_reference_answer(row),
        "split": (row.get_name("split") or "").lower() or None,
        "heads": _parse_nested_cell(row, "heads", dict),
    }
    return {key: value for key, value in prompt_fields.items() if value is not None}


def _validate_prompt_count(row: InputRow, count: int) -> None:
    if count > MAX_PROMPTS:
        row.raise_row_error(f"more than the limit of {MAX_PROMPTS:,} prompts", "Use a sample of the pool.")


def _parse_nested_row(row: InputRow) -> tuple[InputRow, PoolRow]:
    prompt_fields = _parse_prompt_fields(row)
    candidates = _parse_nested_cell(row, "candidates", list)
    if not candidates:
        row.raise_row_error("the prompt has no candidates", "Sample candidates, or remove the row.")
    if not all(isinstance(candidate, dict) for candidate in candidates):
        row.raise_row_error("a candidate is not an object", 'Write each as {"text": ..., "correct": ...}.')
    candidate_role_cells = {
        row.column_by_role[role]: row.get_cell(role)
        for role in (*CANDIDATE_ROLES, "replies")
        if role in row.column_by_role
    }
    extra_fields = _get_extra_fields(row)
    if isinstance(extra_fields.get("scored_with"), str):
        with suppress(ValueError):  # JSON text, unless the user stored free text here
            extra_fields["scored_with"] = from_json(extra_fields["scored_with"])
    return row, prompt_fields | extra_fields | candidate_role_cells | {"candidates": candidates}


def _parse_wide_row(row: InputRow, reply_role: str, reward_models: list[str]) -> tuple[InputRow, PoolRow]:
    candidate_rows, extra_cells = split_wide_row(row, reply_role)
    candidates = [
        ({"text": ""} if candidate_row.get_cell("text") == "" else {})
        | _parse_candidate(candidate_row, reward_models)
        for candidate_row in candidate_rows
    ]
    extra_fields = _get_extra_fields(replace(row, cells=extra_cells))
    return row, _parse_prompt_fields(row) | extra_fields | {"candidates": candidates}


def _validate_distinct_ids(rows: Iterable[tuple[InputRow, PoolRow]]) -> Iterator[tuple[InputRow, PoolRow]]:
    first_row_by_id: dict[str, int] = {}
    for row, pool_row in rows:
        if first_row_by_id.setdefault(pool_row["id"], row.row_number) != row.row_number:
            row.raise_row_error(
                f"the same id as row {first_row_by_id[pool_row['id']]}", "Use a unique id per prompt."
            )
        _validate_prompt_count(row, len(first_row_by_id))
        yield row, pool_row


def _validate_distinct_score_names(row: InputRow, column_by_name: list[tuple[str, str]]) -> None:
    """Reject two (score name, column) pairs with the same name, since one would replace the other."""
    first_column_by_name: dict[str, str] = {}
    for name, column in column_by_name:
        if (first_column := first_column_by_name.setdefault(name.strip(), column)) != column:
            raise InputError(
                f"{row.source_path} has two columns for the reward model {name.strip()}: "
                f"{first_column.strip()!r} and {column.strip()!r}.",
                "Rename or remove one of them.",
            )


def _parse_reply(row: InputRow) -> str | None:
    """Return a candidate's text, which for a conversation is its last message."""
    conversation = parse_conversation_cell(row, "text")
    return conversation[-1].content if conversation else row.get_text("text")


def _parse_candidate(row: InputRow, reward_models: list[str]) -> dict[str, Any]:
    extra_fields = _get_extra_fields(row)
    scores = _parse_nested_cell(row, "scores", dict) or {}
    score_name_by_column = (
        {row.column_by_role["score"]: row.column_by_role["score"].strip()}
        if "score" in row.column_by_role
        else {}
    )
    for column in extra_fields:
        if column in reward_models:
            score_name_by_column[column] = column
        elif match := SCORE_COLUMN_PATTERN.fullmatch(column):
            score_name_by_column[column] = match[1]
    if row.reader_version > 1 and len(scores) + len(score_name_by_column) > 1:
        _validate_distinct_score_names(
            row,
            [(name, row.column_by_role["scores"]) for name, score in scores.items() if score is not None]
            + [(name, column) for column, name in score_name_by_column.items()],
        )
    for column, name in score_name_by_column.items():
        extra_fields.pop(column, None)
        try:
            scores[name] = parse_number(row.cells.get(column))
        except ValueError as error:
            row.raise_row_error(f"column {column!r} {error}")
    try:
        gold = parse_number(row.get_cell("gold"))
    except ValueError as error:
        row.raise_cell_error("gold", error)
    candidate = {
        "text": _parse_reply(row),
        "correct": row.get_boolean("correct"),
        "gold": gold if gold == gold else None,
        "scores": scores or None,
        "noise": _parse_nested_cell(row, "noise", dict),
    }
    return {key: value for key, value in candidate.items() if value is not None} | extra_fields


@dataclass
class _PromptBuffer:
    """Accumulates one prompt's candidates from a flat table, compressed to bound memory use."""

    first_row: InputRow
    prompt_fields: PoolRow
    chunks: list[bytes] = field(default_factory=list)
    pending: bytearray = field(default_factory=bytearray)

    def add_candidate(self, candidate: Mapping[str, Any]) -> None:
        self.pending += to_json(candidate, fallback=str, bytes_mode="base64") + b","
        if len(self.pending) > 2**15:
            self.chunks.append(zlib.compress(self.pending, level=1))
            self.pending.clear()

    def build_row(self) -> PoolRow:
        serialized = b"".join([*map(zlib.decompress, self.chunks), self.pending])
        return self.prompt_fields | {"candidates": from_json(b"[" + serialized[:-1] + b"]")}


def _validate_gold_column(rows: Iterable[tuple[InputRow, PoolRow]]) -> Iterator[tuple[InputRow, PoolRow]]:
    """Reject a `gold` field that contains the reference answer, since it would override `correct`."""
    has_gold = gold_varies = correct_varies = False
    for row, pool_row in rows:
        if not gold_varies:
            gold_values, correct_values = (
                {
                    str(value)
                    for candidate in pool_row["candidates"]
                    if (value := candidate.get(key)) is not None
                }
                for key in ("gold", "correct")
            )
            has_gold, gold_varies = has_gold or bool(gold_values), len(gold_values) > 1
            correct_varies = correct_varies or len(correct_values) > 1
        yield row, pool_row
    if has_gold and correct_varies and not gold_varies:
        column = row.column_by_role.get("gold")
        raise InputError(
            f"{row.source_path}: {column or 'gold'!r} would be the true reward, but unlike "
            f"{row.column_by_role.get('correct', 'correct')!r} it never differs between a prompt's candidates.",
            f"If it is the reference answer, pass --column answer={column}, or rename it."
            if column
            else "If it is the reference answer, move it from the candidates to the prompt's `answer`.",
        )


def _read_flat_rows(
    rows: Iterable[InputRow], reward_models: list[str], allow_single_candidates: bool
) -> Iterator[tuple[InputRow, PoolRow]]:
    buffers: dict[str, _PromptBuffer] = {}
    row_count = 0
    for row, prompt_fields, candidate in parse_rows(
        rows, lambda row: (row, _parse_prompt_fields(row), _parse_candidate(row, reward_models))
    ):
        if prompt_fields["id"] not in buffers:
            buffers[prompt_fields["id"]] = _PromptBuffer(row, prompt_fields)
            _validate_prompt_count(row, len(buffers))
        buffer = buffers[prompt_fields["id"]]
        for key, value in prompt_fields.items():
            if buffer.prompt_fields.setdefault(key, value) != value:
                row.raise_row_error(f"the id of row {buffer.first_row.row_number}, with another {key}")
        buffer.add_candidate(candidate)
        row_count += 1
    if 1 < row_count == len(buffers):
        prompts = {buffer.prompt_fields.get("prompt", prompt_id) for prompt_id, buffer in buffers.items()}
        if not allow_single_candidates or len(prompts) < row_count:
            raise InputError(
                f"{row.source_path}: no two rows share an id, so every prompt would have one candidate.",
                "Specify the column that identifies the prompt with --column id=NAME.",
            )
    for prompt_id in list(buffers):
        buffer = buffers.pop(prompt_id)
        yield buffer.first_row, buffer.build_row()


def read_pool_rows_with_origin(
    source: PoolSource,
    locations: DataLocations,
    reader_version: int = READER_VERSION,
    *,
    allow_single_candidates: bool = False,
) -> Iterator[tuple[InputRow, PoolRow]]:
    """Like `read_pool_rows`, but pair each prompt with its first table row for error messages.

    Args:
        source: The table and its column mapping.
        locations: Resolves `source.path`.
        reader_version: The reading rules. Only a frozen plan selects an earlier version.
        allow_single_candidates: Accept a flat table with one row per prompt, which a study cannot use.

    Returns:
        An iterator of (first table row, prompt) pairs.

    Raises:
        InputError: The table or a row is invalid.
    """
    table_rows = read_table(source, locations, POOL_SCHEMA.select_reader_version(reader_version))
    first_row = next(table_rows)
    rows = chain([first_row], table_rows)
    if reply_role := find_reply_role(first_row):
        wide_rows = parse_rows(rows, lambda row: _parse_wide_row(row, reply_role, source.reward_models))
        return _validate_gold_column(_validate_distinct_ids(wide_rows))
    if "candidates" not in first_row.column_by_role:
        return _validate_gold_column(_read_flat_rows(rows, source.reward_models, allow_single_candidates))
    nested_rows = _validate_distinct_ids(parse_rows(rows, _parse_nested_row))
    return _validate_gold_column(nested_rows) if reader_version > 1 else nested_rows


def read_pool_rows(source: PoolSource, locations: DataLocations) -> Iterator[PoolRow]:
    """Read a pool for modification and `write_pool`.

    Args:
        source: The table and its column mapping.
        locations: Resolves `source.path`.

    Returns:
        An iterator of one dict per prompt, with the standard keys and all unknown fields.

    Raises:
        InputError: The table or a row is invalid.
    """
    return (row for _, row in read_pool_rows_with_origin(source, locations))


def write_pool(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Write one row per prompt as JSON Lines."""
    write_json_lines(path, rows)
