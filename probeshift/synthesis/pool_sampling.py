"""Sampling and grading of a candidate pool."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from probeshift.data.multiple_choice import has_option_label
from probeshift.data.pool_rows import PoolRow, write_pool
from probeshift.data.tasks import Task
from probeshift.endpoint.model import EndpointModel
from probeshift.errors import InputError
from probeshift.synthesis.graders import AnswerChecker, Grader, grade_reply
from probeshift.synthesis.letter_answers import parse_reference_letter
from probeshift.synthesis.reply_store import open_reply_store
from probeshift.synthesis.responses import SampledPool, SamplingSettings, sample_replies
lazy from probeshift.models.batching import ProgressCallback
lazy from probeshift.models.model_spec import ModelSpec
lazy from probeshift.synthesis.endpoint_sampling import EndpointSampler
lazy from probeshift.synthesis.judge import add_judge_scores


@dataclass
class PoolSummary:
    prompts: int = 0
    candidates: int = 0
    base_accuracy: float = 0.0
    """The mean over prompts of `correct`, or of the judge's `gold`."""
    cut_off: int = 0
    """Candidates that reached the token limit. They are graded truncated."""
    unreadable: int = 0
    """Candidates without a readable answer. They are incorrect."""
    repeated_tasks: int = 0
    """Rows of the task table that were dropped as repeats."""
    skipped_tasks: dict[str, str] = field(default_factory=dict)
    has_unknown_top_k: bool = False
    """See `SampledPool` for these two fields."""

    def add_row(self, row: PoolRow) -> None:
        """Include one graded pool row in the counts and the mean."""
        candidates = row["candidates"]
        grade_sum = sum(candidate.get("gold", candidate.get("correct")) for candidate in candidates)
        self.prompts += 1
        self.candidates += len(candidates)
        self.base_accuracy += (grade_sum / len(candidates) - self.base_accuracy) / self.prompts
        self.unreadable += sum("unreadable" in candidate for candidate in candidates)
        self.cut_off += sum("cut_off" in candidate for candidate in candidates)


def sample_pool(
    tasks: Sequence[Task],
    output_path: Path,
    policy: ModelSpec | EndpointModel,
    sampling_settings: SamplingSettings,
    grader_or_judge: Grader | ModelSpec,
    instruction: str | None,
    on_progress: ProgressCallback,
) -> PoolSummary:
    """Sample replies to each task, grade them, and write one pool row per task, in task order.

    Args:
        tasks: The prompts and reference answers.
        output_path: The JSON Lines file to write.
        policy: The model to sample from.
        sampling_settings: Sample count, token limit and seed.
        grader_or_judge: A grader, or a judge model for open-ended tasks.
        instruction: Appended to each prompt for the policy only. None selects the grader's.
        on_progress: Called with (completed, total) replies, first for sampling and then for grading.

    Returns:
        The pool's counts and base accuracy.

    Raises:
        InputError: A task is incompatible with the grader or the policy.
        IncompleteError: The endpoint stayed unavailable.
    """
    # Validate the answers and resolve the judge before the expensive sampling.
    checkers: dict[str, AnswerChecker] = {}
    if isinstance(grader_or_judge, Grader):
        checkers = {task.id: grader_or_judge.build_checker(task.id, task.answer) for task in tasks}
        if grader_or_judge.name == "letter":
            _validate_options_in_prompts(tasks)
        grading_provenance: dict[str, Any] = {"grader": grader_or_judge.name}
        instruction = grader_or_judge.instruction if instruction is None else instruction
    else:
        grading_provenance = {"judge": grader_or_judge.provenance}
    provenance = {"instruction": instruction or "", **asdict(sampling_settings), **grading_provenance}
    prompts = {task.id: f"{task.prompt}\n\n{instruction}" if instruction else task.prompt for task in tasks}

    def build_row(task: Task) -> PoolRow:
        candidates = [
            {"text": text}
            | (grade_reply(checkers[task.id], text) if checkers else {})
            | ({} if is_finished else {"cut_off": True})
            for text, is_finished in pool.read_replies(task.id)
        ]
        sampled_with = {"policy": pool.policy_provenance, **provenance}
        return {"format": 1, **task._asdict(), "sampled_with": sampled_with, "candidates": candidates}

    def summarize_rows(rows: Iterable[PoolRow]) -> Iterator[PoolRow]:
        for row in rows:
            summary.add_row(row)
            on_progress(summary.candidates, len(sampled_tasks) * sampling_settings.count)
            yield row

    with _open_sampled_pool(policy, prompts, sampling_settings, output_path, on_progress) as pool:
        summary = PoolSummary(skipped_tasks=pool.skipped_tasks, has_unknown_top_k=pool.has_unknown_top_k)
        sampled_tasks = [task for task in tasks if task.id not in pool.skipped_tasks]
        rows: Iterator[PoolRow] = map(build_row, sampled_tasks)
        if not isinstance(grader_or_judge, Grader):
            rows = add_judge_scores(rows, grader_or_judge)
        write_pool(output_path, summarize_rows(rows))
    return summary


@contextmanager
def _open_sampled_pool(
    policy: ModelSpec | EndpointModel,
    prompts: Mapping[str, str],
    settings: SamplingSettings,
    output_path: Path,
    on_progress: ProgressCallback,
) -> Iterator[SampledPool]:
    """Sample every reply. An endpoint's replies stay on disk until the block has succeeded."""
    if isinstance(policy, EndpointModel):
        policy.create_client()  # Validate the URL before any file is created.
        with open_reply_store(output_path) as store:
            yield EndpointSampler(policy, store).sample_replies(prompts, settings, on_progress)
        return
    replies_by_task = {}
    for task_id, replies in sample_replies(policy, prompts, settings):
        replies_by_task[task_id] = [(reply.text, reply.is_finished) for reply in replies]
        on_progress(len(replies_by_task) * settings.count, len(prompts) * settings.count)
    yield SampledPool(policy.provenance, replies_by_task.__getitem__)


def _validate_options_in_prompts(tasks: Sequence[Task]) -> None:
    """Require the answer's letter in each prompt, since the policy does not receive other columns."""
    for task in tasks:
        letter = parse_reference_letter(str(task.answer))
        if not all(has_option_label(task.prompt, label) for label in {"A", "B", str(letter)}):
            raise InputError(
                f"Task {task.id} has the answer {letter}, but its prompt offers no option {letter}.",
                "Write the lettered options into the prompt, or map their list with --column options=NAME.",
            )
