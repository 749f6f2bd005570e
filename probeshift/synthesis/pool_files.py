"""File-to-file pool operations: task generation, sampling, preference derivation and scoring."""

from dataclasses import dataclass, replace
from pathlib import Path

from probeshift.data.formats import validate_new_path, validate_output_suffix, write_json_lines
from probeshift.data.pool_rows import read_pool_rows, write_pool
from probeshift.data.pools import read_pool
from probeshift.data.source_parsing import TableInput, get_cwd_locations
from probeshift.data.tasks import read_tasks
from probeshift.endpoint.model import EndpointModel
from probeshift.errors import InputError
from probeshift.files import expand_user_path
from probeshift.synthesis.graders import GRADERS
from probeshift.synthesis.preference_pairs import SyntheticLabeler, derive_pairs, select_training_prompts
from probeshift.synthesis.task_lists import select_tasks
from probeshift.synthesis.word_problems import generate_word_problems
lazy from probeshift.models.batching import ProgressCallback
lazy from probeshift.models.model_spec import ModelSpec
lazy from probeshift.serving.heads import load_public_head
lazy from probeshift.synthesis.pool_sampling import PoolSummary, sample_pool
lazy from probeshift.synthesis.pool_scoring import PoolScorer, ScoringSummary
lazy from probeshift.synthesis.responses import SamplingSettings


@dataclass(frozen=True)
class PairSummary:
    """Counts of derived pairs, and of the prompts on each side of the split."""

    pairs: int
    training_prompts: int
    other_prompts: int


def _validate_outputs(*paths: Path) -> None:
    for path in paths:
        validate_output_suffix(path)
        validate_new_path(path)
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError(f"Both outputs are {paths[0]}.", "Use different paths for --out and --rest.")


def write_word_problems(output_path: Path, count: int, skip_count: int, seed: int) -> None:
    """Write `count` problems, after the first `skip_count` of the seed's sequence, to a new task file."""
    _validate_outputs(output_path)
    write_json_lines(output_path, generate_word_problems(skip_count + count, seed)[skip_count:])


def write_sampled_pool(
    table: TableInput,
    output_path: Path,
    policy: ModelSpec | EndpointModel,
    settings: SamplingSettings,
    grader_or_judge: str | ModelSpec,
    *,
    instruction: str | None,
    max_tasks: int | None,
    on_progress: ProgressCallback,
) -> PoolSummary:
    """Sample and grade replies to a table of tasks, and write the pool.

    Args:
        table: The tasks.
        output_path: A new JSON Lines file.
        policy: The model to sample from.
        settings: Sample count, token limit and seed.
        grader_or_judge: A key of `GRADERS`, or a judge model.
        instruction: Appended to each prompt. None selects the grader's.
        max_tasks: Size of a seeded subset of the tasks, or None for all.
        on_progress: Called with (completed, total).

    Returns:
        The pool's counts and base accuracy.

    Raises:
        InputError: The output exists, or a task or model is invalid.
    """
    _validate_outputs(output_path)
    locations = get_cwd_locations()
    task_table = read_tasks(table.to_data_source(locations), locations)
    tasks = select_tasks(task_table.tasks, max_tasks, settings.seed)
    if not isinstance(policy, EndpointModel):
        policy = policy.resolve_checkpoint_dtype()
    grader = (
        GRADERS[grader_or_judge]
        if isinstance(grader_or_judge, str)
        else grader_or_judge.resolve_checkpoint_dtype()
    )
    summary = sample_pool(tasks, output_path, policy, settings, grader, instruction, on_progress)
    return replace(summary, repeated_tasks=task_table.repeated_row_count)


def write_preference_pairs(
    table: TableInput,
    output_path: Path,
    labeler: SyntheticLabeler,
    train_fraction: float | None,
    remainder_path: Path | None,
) -> PairSummary:
    """Derive preference pairs from a pool's grades, and write them.

    Args:
        table: The pool.
        output_path: A new JSON Lines file.
        labeler: Pair count, noise, bias and seed.
        train_fraction: See `select_training_prompts`.
        remainder_path: A new file for the pool of the other prompts, or None.

    Returns:
        The pair and prompt counts.

    Raises:
        InputError: An output exists or would be empty, or the pool is invalid.
    """
    _validate_outputs(output_path, *([remainder_path] if remainder_path else []))
    locations = get_cwd_locations()
    source = table.to_pool_source(locations)
    pool = read_pool(source.model_copy(update={"missing_score": 0}), locations)  # Pairs use no scores.
    training_prompts = select_training_prompts(pool, train_fraction, labeler.seed)
    pairs = derive_pairs(training_prompts, labeler)
    remainder_count = len(pool.prompts) - len(training_prompts)
    if remainder_path:
        if not remainder_count:
            raise InputError("Every prompt is used for pairs, so --rest would be empty.", "Add --set-aside.")
        training_ids = {prompt.id for prompt in training_prompts}
        write_pool(
            remainder_path,
            (row for row in read_pool_rows(source, locations) if row["id"] not in training_ids),
        )
    write_json_lines(output_path, pairs)
    return PairSummary(len(pairs), len(training_prompts), remainder_count)


def write_scored_pool(
    table: TableInput,
    output_path: Path,
    scorer: ModelSpec | EndpointModel | Path,
    *,
    name: str | None,
    label: str | None,
    device: str | None,
    on_progress: ProgressCallback,
) -> tuple[str, ScoringSummary]:
    """Add one reward model's scores to a pool, and write it.

    Args:
        table: The pool.
        output_path: A new JSON Lines file, or the input file.
        scorer: A sequence-classification model, local or served, or the path of a public head.
        name: The key of the scores. None derives it from `scorer`.
        label: A classifier's label for a good reply.
        device: The device for a head's encoder.
        on_progress: Called with (completed, total).

    Returns:
        The key of the scores, and the candidate counts.

    Raises:
        InputError: The output exists, or the pool or scorer is invalid.
    """
    validate_output_suffix(output_path)
    if output_path.resolve() != expand_user_path(table.path).resolve():
        validate_new_path(output_path)
    locations = get_cwd_locations()
    source = table.to_pool_source(locations)
    if isinstance(scorer, Path):
        name = name or scorer.stem
        head = load_public_head(scorer)
    else:
        identifier = scorer.name if isinstance(scorer, EndpointModel) else scorer.identifier
        name = name or Path(identifier).resolve().name
    pool_scorer = PoolScorer(lambda: read_pool_rows(source, locations), name, on_progress)
    if isinstance(scorer, Path):
        rows = pool_scorer.score_with_head(head, device)
    else:
        rows = pool_scorer.score_with_model(scorer, label)
    write_pool(output_path, rows)
    return name, pool_scorer.summary
