"""Grading of a pool whose replies were generated elsewhere."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from probeshift.data.formats import validate_new_path, validate_output_suffix
from probeshift.data.pool_rows import PoolRow, read_pool_rows_with_origin, write_pool
from probeshift.data.row import InputRow, parse_boolean, parse_rows, parse_text
from probeshift.data.source_parsing import TableInput, get_cwd_locations
from probeshift.data.table_schemas import POOL_SCHEMA
from probeshift.data.tasks import validate_decimal_points
from probeshift.errors import InputError
from probeshift.synthesis.graders import GRADERS, Grader, grade_reply
lazy from probeshift.models.batching import ProgressCallback


@dataclass
class GradingSummary:
    """The counts of `pool grade`. The field names are `--json` keys."""

    prompts: int = 0
    candidates: int = 0
    base_accuracy: float = 0.0
    """The mean over prompts of `correct`."""
    unreadable: int = 0
    """Replies without a readable answer. They are incorrect."""
    changed: int = 0
    """Replies whose earlier `correct` had the other value."""


def _validate_gradable(row: InputRow, pool_row: PoolRow) -> None:
    if pool_row.get("answer") is None:
        row.raise_row_error("there is no reference answer", "Add it, or map it with --column answer=NAME.")
    if all(candidate.get("text") is None for candidate in pool_row["candidates"]) and (
        "text" not in row.column_by_role
    ):
        row.raise_row_error("no candidate has a text", "Add them, or map them with --column text=NAME.")


def _grade_row(row: InputRow, pool_row: PoolRow, grader: Grader, summary: GradingSummary) -> PoolRow:
    checker = grader.build_checker(pool_row["id"], pool_row["answer"])
    candidates = []
    for number, candidate in enumerate(pool_row["candidates"], 1):
        try:
            text, was_correct = parse_text(candidate.get("text")), parse_boolean(candidate.get("correct"))
        except ValueError as error:
            row.raise_row_error(f"`text` or `correct` of candidate {number} {error}")
        grade = grade_reply(checker, text or "")
        summary.unreadable += "unreadable" in grade
        summary.changed += was_correct not in (None, grade["correct"])
        # A study would prefer a `gold` score to the new grade.
        fields = {"unmapped_gold" if key == "gold" else key: value for key, value in candidate.items()}
        fields.pop("unreadable", None)
        candidates.append(fields | grade)
    summary.prompts += 1
    summary.candidates += len(candidates)
    accuracy = sum(candidate["correct"] for candidate in candidates) / len(candidates)
    summary.base_accuracy += (accuracy - summary.base_accuracy) / summary.prompts
    return pool_row | {"graded_with": grader.name, "candidates": candidates}


def write_graded_pool(
    table: TableInput, output_path: Path, grader_name: str, on_progress: ProgressCallback
) -> GradingSummary:
    """Grade each reply against its prompt's `answer`, and write the nested pool in input order.

    Args:
        table: The pool, in any layout. Earlier grades are replaced, and other fields are kept.
        output_path: A new JSON Lines file.
        grader_name: A key of `GRADERS`.
        on_progress: Called with (completed, total) prompts.

    Returns:
        The counts and the base accuracy.

    Raises:
        InputError: The output exists, the pool is invalid, or an answer does not suit the grader.
    """
    validate_output_suffix(output_path)
    validate_new_path(output_path)
    locations, grader, summary = get_cwd_locations(), GRADERS[grader_name], GradingSummary()
    source = table.to_pool_source(locations)

    def read_rows() -> Iterator[tuple[InputRow, PoolRow]]:
        return read_pool_rows_with_origin(source, locations, allow_single_candidates=True)

    def get_answer(origin: tuple[InputRow, PoolRow]) -> tuple[int, str, str]:
        _validate_gradable(*origin)
        return origin[0].row_number, origin[1]["id"], origin[1]["answer"]

    # Validate every answer first: grading a large pool with the math grader takes long.
    answers = list(parse_rows(read_rows(), get_answer))
    validate_decimal_points({number: answer for number, _, answer in answers}, source, locations, POOL_SCHEMA)
    for row_number, prompt_id, answer in answers:
        try:
            grader.build_checker(prompt_id, answer)
        except InputError as error:
            raise InputError(
                f"{source.path}, row {row_number}: {error.message}", "Correct it, or choose another --grader."
            ) from None

    def grade_rows() -> Iterator[PoolRow]:
        for row, pool_row in read_rows():
            yield _grade_row(row, pool_row, grader, summary)
            on_progress(summary.prompts, len(answers))

    write_pool(output_path, grade_rows())
    return summary
