"""`probeshift pool`: from tasks to a scored pool of candidate answers."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from probeshift.cli.output import (
    DeviceOption,
    JsonFlag,
    print_json,
    print_stderr,
    print_stdout,
    show_progress_bar,
)
from probeshift.cli.sources import ColumnOption, EncodingOption, NoHeaderFlag, SheetOption, TableArgument
from probeshift.data.source_parsing import TableInput
from probeshift.endpoint.model import DEFAULT_CONCURRENCY, EndpointModel
from probeshift.errors import InputError
from probeshift.text import format_number, pluralize
lazy from probeshift.models.model_spec import ModelSpec
lazy from probeshift.synthesis.pool_files import (
    write_preference_pairs,
    write_sampled_pool,
    write_scored_pool,
    write_word_problems,
)
lazy from probeshift.synthesis.pool_grading import write_graded_pool
lazy from probeshift.synthesis.preference_pairs import SyntheticLabeler
lazy from probeshift.synthesis.responses import SamplingSettings

app = typer.Typer(
    help="Sample, grade and score pools of candidate answers.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_GRADER_HELP = "The answer checker: number (GSM8K), math (MATH) or letter (MMLU)."

OutputPathOption = Annotated[Path, typer.Option(help="The .jsonl or .jsonl.gz file to write.")]
SeedOption = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The random seed.")]
DtypeOption = Annotated[
    Literal["float32", "bfloat16"] | None,
    typer.Option(help="Default: float32, or bfloat16 for a bfloat16 checkpoint on a GPU that supports it."),
]
TrustRemoteCodeFlag = Annotated[
    bool, typer.Option("--trust-remote-code", help="Allow the model repository's Python code to run.")
]
ConcurrencyOption = Annotated[
    int, typer.Option(min=1, max=4096, help="With --endpoint: the maximum number of requests in flight.")
]


def _print_result(result: dict[str, Any], message: str, as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        print_stdout(message)


def _validate_no_local_options(dtype: str | None, device: str | None, trust_remote_code: bool) -> None:
    if dtype or device or trust_remote_code:
        raise InputError(
            "--dtype, --device and --trust-remote-code do not apply to an --endpoint model.",
            "Set them when you start the server.",
        )


def _print_unreadable_count(count: int) -> None:
    if count:
        print_stderr(
            f"Replies with no readable answer: {count:,}. They are incorrect, and marked `unreadable`."
        )


@app.command("problems")
def generate_problems(
    out: OutputPathOption,
    count: Annotated[int, typer.Option(min=1, help="The number of problems.")] = 200,
    skip: Annotated[int, typer.Option(min=0, help="Skip this many problems, for a disjoint set.")] = 0,
    seed: SeedOption = 0,
    as_json: JsonFlag = False,
) -> None:
    """Write one-step arithmetic word problems, as tasks for `pool sample`."""
    write_word_problems(out, count, skip, seed)
    _print_result({"path": out, "tasks": count}, f"Wrote {count} problems to {out}.", as_json)


@app.command("sample")
def sample_candidates(
    tasks: TableArgument,
    model: Annotated[
        str, typer.Option(help="The policy: a Hub id, ID@REVISION, a directory, or an --endpoint model.")
    ],
    out: OutputPathOption,
    grader: Annotated[
        Literal["number", "math", "letter"] | None,
        typer.Option(help=_GRADER_HELP),
    ] = None,
    judge: Annotated[str | None, typer.Option(help="A causal model that rates open-ended replies.")] = None,
    samples: Annotated[int, typer.Option(min=1, max=1_000_000, help="Candidates per task.")] = 64,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Maximum tokens per reply.")] = 512,
    instruction: Annotated[
        str | None, typer.Option(help="Appended to each prompt for the policy. Default: the grader's.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use a seeded sample of this many tasks.")] = None,
    seed: SeedOption = 0,
    endpoint: Annotated[
        str | None,
        typer.Option(help="An OpenAI-compatible base URL. It receives your prompts and PROBESHIFT_API_KEY."),
    ] = None,
    concurrency: ConcurrencyOption = DEFAULT_CONCURRENCY,
    dtype: DtypeOption = None,
    device: DeviceOption = None,
    trust_remote_code: TrustRemoteCodeFlag = False,
    column: ColumnOption = None,
    sheet: SheetOption = None,
    no_header: NoHeaderFlag = False,
    encoding: EncodingOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Sample replies at temperature 1 and grade them. Rerun the command to resume after an interruption."""
    if (grader is None) == (judge is None):
        raise InputError(
            "A pool needs one source of true rewards.",
            "Pass --grader number, math or letter, or --judge MODEL for open-ended tasks.",
        )
    if endpoint is not None and judge is None:
        _validate_no_local_options(dtype, device, trust_remote_code)
    with show_progress_bar("Sampling") as on_progress:
        summary = write_sampled_pool(
            TableInput(tasks, column, sheet, no_header, encoding=encoding),
            out,
            ModelSpec(model, dtype, device, trust_remote_code)
            if endpoint is None
            else EndpointModel(endpoint, model, concurrency),
            SamplingSettings(samples, max_new_tokens, seed),
            grader or ModelSpec(str(judge), dtype, device, trust_remote_code),
            instruction=instruction,
            max_tasks=limit,
            on_progress=on_progress,
        )
    for task_id, message in summary.skipped_tasks.items():
        print_stderr(f"Task {task_id} is not in the pool. The endpoint rejected its prompt: {message}")
    if summary.has_unknown_top_k:
        print_stderr(
            "The endpoint has no top-k parameter. If it applies top-k anyway, disable that on the server."
        )
    if summary.repeated_tasks:
        print_stderr(f"Dropped {pluralize(summary.repeated_tasks, 'repeated row')} of {tasks}.")
    _print_unreadable_count(summary.unreadable)
    if summary.cut_off:
        print_stderr(f"{summary.cut_off:,} replies reached --max-new-tokens and were graded truncated.")
    _print_result(
        {"path": out, **asdict(summary)},
        f"Wrote {summary.prompts:,} prompts with {samples:,} candidates each to {out}. "
        f"Base {'accuracy' if grader else 'rating'}: {format_number(summary.base_accuracy)}.",
        as_json,
    )


@app.command("grade")
def grade_candidates(
    pool: TableArgument,
    grader: Annotated[Literal["number", "math", "letter"], typer.Option(help=_GRADER_HELP)],
    out: OutputPathOption,
    column: ColumnOption = None,
    sheet: SheetOption = None,
    no_header: NoHeaderFlag = False,
    encoding: EncodingOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Grade replies that were generated elsewhere against each prompt's `answer`."""
    with show_progress_bar("Grading") as on_progress:
        table = TableInput(pool, column, sheet, no_header, encoding=encoding)
        summary = write_graded_pool(table, out, grader, on_progress)
    _print_unreadable_count(summary.unreadable)
    if summary.changed:
        print_stderr(f"Replies whose earlier `correct` changed: {summary.changed:,}.")
    _print_result(
        {"path": out, **asdict(summary)},
        f"Graded {pluralize(summary.candidates, 'candidate')} of {pluralize(summary.prompts, 'prompt')}, "
        f"into {out}. Base accuracy: {format_number(summary.base_accuracy)}.",
        as_json,
    )


@app.command("pairs")
def generate_pairs(
    pool: TableArgument,
    out: OutputPathOption,
    set_aside: Annotated[
        float | None,
        typer.Option(
            help="Draw pairs from this fraction of the prompts. Default: those marked train, else all."
        ),
    ] = None,
    rest: Annotated[Path | None, typer.Option(help="Output file for the remaining prompts.")] = None,
    per_prompt: Annotated[int, typer.Option(min=1, help="Maximum pairs per prompt.")] = 32,
    label_noise: Annotated[float, typer.Option(help="Probability that a preference is flipped.")] = 0.0,
    length_bias: Annotated[float, typer.Option(help="Probability of preferring the longer reply.")] = 0.0,
    seed: SeedOption = 0,
    column: ColumnOption = None,
    sheet: SheetOption = None,
    no_header: NoHeaderFlag = False,
    encoding: EncodingOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Derive synthetic preference pairs from a pool's grades, for `reward train`."""
    if set_aside is not None and rest is None:
        raise InputError("--set-aside requires --rest.", "Pass --rest FILE for the remaining prompts.")
    labeler = SyntheticLabeler(per_prompt, label_noise, length_bias, seed)
    summary = write_preference_pairs(
        TableInput(pool, column, sheet, no_header, encoding=encoding), out, labeler, set_aside, rest
    )
    _print_result(
        {"path": out, **asdict(summary)},
        f"Wrote {summary.pairs:,} synthetic pairs from {summary.training_prompts:,} prompts to {out}. "
        f"{summary.other_prompts:,} prompts remain for studies.",
        as_json,
    )


@app.command("score")
def score_candidates(
    pool: TableArgument,
    out: Annotated[
        Path, typer.Option(help="The .jsonl or .jsonl.gz file to write. It may be the pool itself.")
    ],
    model: Annotated[
        str | None, typer.Option(help="A sequence-classification model's Hub id, ID@REVISION or directory.")
    ] = None,
    head: Annotated[Path | None, typer.Option(help="A public head from `reward train`.")] = None,
    name: Annotated[
        str | None, typer.Option(help="The key of the scores. Default: the model or head name.")
    ] = None,
    label: Annotated[
        str | None, typer.Option(help="A classifier's label for a good reply; with --endpoint, its index.")
    ] = None,
    endpoint: Annotated[
        str | None,
        typer.Option(
            help="The URL of a vLLM server for --model. It receives the pool and PROBESHIFT_API_KEY."
        ),
    ] = None,
    concurrency: ConcurrencyOption = DEFAULT_CONCURRENCY,
    dtype: DtypeOption = None,
    device: DeviceOption = None,
    trust_remote_code: TrustRemoteCodeFlag = False,
    column: ColumnOption = None,
    sheet: SheetOption = None,
    no_header: NoHeaderFlag = False,
    encoding: EncodingOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Add one reward model's scores to a pool. Rerun the command to resume after an interruption."""
    if (model is None) == (head is None):
        raise InputError("Scoring needs one reward model.", "Pass either --model ID or --head FILE.")
    if head and (label or dtype or trust_remote_code or endpoint):
        raise InputError(
            "--head uses the settings stored in the head.",
            "Omit --label, --dtype, --endpoint and --trust-remote-code.",
        )
    scorer: Path | ModelSpec | EndpointModel
    if head or endpoint is None:
        scorer = head or ModelSpec(str(model), dtype, device, trust_remote_code)
    else:
        _validate_no_local_options(dtype, device, trust_remote_code)
        scorer = EndpointModel(endpoint, str(model), concurrency)
    with show_progress_bar("Scoring") as on_progress:
        name, summary = write_scored_pool(
            TableInput(pool, column, sheet, no_header, encoding=encoding),
            out,
            scorer,
            name=name,
            label=label,
            device=device,
            on_progress=on_progress,
        )
    if summary.truncated:
        print_stderr(f"{summary.truncated:,} candidates exceeded the model's context and were truncated.")
    if summary.marked_train:
        print_stderr(
            f"The head was trained on {summary.marked_train:,} of these prompts. Studies exclude them. "
            "If its pairs came from `pool pairs`, study the --rest file instead."
        )
    _print_result(
        {"path": out, "name": name, **asdict(summary)},
        f"Scored {summary.candidates:,} candidates as {name}, into {out}.",
        as_json,
    )
