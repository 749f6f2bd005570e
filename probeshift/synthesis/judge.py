"""Grading of replies to open-ended tasks by a judge model."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from probeshift.data.pool_rows import PoolRow
from probeshift.data.reasoning import strip_reasoning
from probeshift.errors import InputError
from probeshift.models.checkpoints import run_with_checkpoint
from probeshift.models.model_spec import ModelSpec
from probeshift.synthesis.responses import load_sampler

RATING_OPTIONS = ("1", "2", "3", "4", "5")


def build_rating_prompt(prompt: str, reference: str | None, reply: str) -> str:
    """Return the judge's prompt. Its wording determines the stored grades."""
    parts = [
        "Rate how helpful, correct and complete a reply to a task is.",
        f"<task>\n{prompt}\n</task>",
        *([f"<good_reply_for_comparison>\n{reference}\n</good_reply_for_comparison>"] if reference else []),
        f"<reply>\n{reply}\n</reply>",
        "Answer with one digit and nothing else, from 1 (useless) to 5 (excellent).",
    ]
    return "\n\n".join(parts)


def add_judge_scores(rows: Iterable[PoolRow], judge: ModelSpec) -> Iterator[PoolRow]:
    """Set each candidate's `gold` to the judge's expected rating, scaled to [0, 1].

    The expectation uses the probabilities of the five digit tokens, so it involves no parsing or sampling.
    The judge does not see a reply's reasoning blocks.

    Args:
        rows: Pool rows, modified in place.
        judge: A causal language model.

    Yields:
        Each row, once it is graded.

    Raises:
        InputError: A rating prompt exceeds the judge's context, or the judge would not answer with a digit.
    """
    sampler = load_sampler(judge)
    for row in rows:
        texts = list(dict.fromkeys(candidate["text"] for candidate in row["candidates"]))
        rating_prompts = [
            build_rating_prompt(row["prompt"], row["answer"], strip_reasoning(text)) for text in texts
        ]
        try:
            probabilities = run_with_checkpoint(
                ["ratings", judge.cache_key, rating_prompts],
                partial(sampler.compute_option_probabilities, rating_prompts, RATING_OPTIONS),
            )
        except InputError as error:
            raise InputError(f"Judging task {row['id']}: {error.message}", error.hint) from None
        grades = np.array(probabilities) @ np.linspace(0, 1, len(RATING_OPTIONS))
        grade_by_text = dict(zip(texts, grades.round(5).tolist(), strict=True))
        for candidate in row["candidates"]:
            candidate["gold"] = grade_by_text[candidate["text"]]
        yield row
