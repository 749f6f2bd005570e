"""Correctness checks for sampled replies."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from probeshift.errors import InputError
from probeshift.synthesis.answer_extraction import SpanParser, extract_answer
from probeshift.synthesis.letter_answers import parse_letter_span, parse_reference_letter
from probeshift.synthesis.math_answers import are_formulas_equal, parse_math_span, parse_reference_formula
from probeshift.synthesis.number_answers import parse_number_span, parse_reference_number

type AnswerChecker = Callable[[str], bool | None]
"""Returns whether a reply is correct, or None if it has no readable answer."""


def grade_reply(checker: AnswerChecker, text: str) -> dict[str, bool]:
    """Return a candidate's grade fields. A reply without a readable answer is incorrect and `unreadable`."""
    is_correct = checker(text)
    return {"correct": False, "unreadable": True} if is_correct is None else {"correct": is_correct}


@dataclass(frozen=True)
class Grader[Reference = Any, Answer = Any]:
    name: str
    answer_format: str
    instruction: str
    """Appended to the prompt to request a parsable final answer."""
    parse_reference: Callable[[str], Reference | None]
    parse_span: SpanParser[Answer]
    is_match: Callable[[Reference, Answer], bool]

    def build_checker(self, task_id: str, answer: str | None) -> AnswerChecker:
        """Build the correctness check for one task.

        Args:
            task_id: Used in error messages.
            answer: The reference answer.

        Returns:
            A function that returns whether a reply is correct, or None if it has no readable answer.

        Raises:
            InputError: `answer` is None or not in `answer_format`.
        """
        reference = None if answer is None else self.parse_reference(answer)
        if reference is None:
            problem = "has no answer" if answer is None else f"has the answer {answer[:60]!r}"
            raise InputError(
                f"Task {task_id} {problem}, but this grader expects {self.answer_format}.",
                "Correct the task, choose another --grader, or use --judge for open-ended tasks.",
            )

        def check_reply(text: str) -> bool | None:
            extracted = extract_answer(text, self.parse_span)
            return None if extracted is None else self.is_match(reference, extracted)

        return check_reply


_ENDING_INSTRUCTION = 'and end with "The answer is" and'
GRADERS: dict[str, Grader] = {
    grader.name: grader
    for grader in (
        Grader(
            "number",
            "a number such as 1234.5",
            f"Reason step by step, {_ENDING_INSTRUCTION} a number.",
            parse_reference_number,
            parse_number_span,
            lambda reference, readings: reference in readings,
        ),
        Grader(
            "letter",
            "a letter from A to J",
            f"Reason briefly, {_ENDING_INSTRUCTION} a letter.",
            parse_reference_letter,
            parse_letter_span,
            operator.eq,
        ),
        Grader(
            "math",
            "LaTeX",
            "Reason step by step, and put the final answer in \\boxed{}.",
            parse_reference_formula,
            parse_math_span,
            are_formulas_equal,
        ),
    )
}
