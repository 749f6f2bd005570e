"""`reward`: train, evaluate and release reward heads whose sensitivity is proven."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from probeshift.cli.output import (
    DeviceOption,
    JsonFlag,
    print_json,
    print_stderr,
    print_stdout,
    print_table,
    show_progress_bar,
)
from probeshift.cli.release import PlanArgument
from probeshift.cli.sources import ColumnOption, EncodingOption, NoHeaderFlag, SheetOption, TableArgument
from probeshift.data.source_parsing import TableInput
from probeshift.errors import InputError
from probeshift.text import format_count, pluralize
lazy from probeshift.models.model_spec import ModelSpec
lazy from probeshift.serving.state import PopulationDeclaration
lazy from probeshift.study.release import export_released_head, read_release_plan
lazy from probeshift.study.release_sizing import format_draft_tables
lazy from probeshift.study.reward_evaluation import HeadEvaluation
lazy from probeshift.study.reward_training import (
    PrivateHeadReport,
    PublicHeadReport,
    build_training_config,
    evaluate_public_table,
    train_private_table,
    train_public_table,
)

app = typer.Typer(
    help="Train, evaluate and release reward heads.", no_args_is_help=True, rich_markup_mode=None
)

EncoderOption = Annotated[
    str, typer.Option(metavar="ID", help="The public encoder: a Hub id or a directory.")
]
ShardsOption = Annotated[int | None, typer.Option(help="Average this many heads, one per shard.")]
UnitOption = Annotated[
    Literal["pair", "person"] | None,
    typer.Option(help="The protected unit. Default: person. Private pairs without annotators need `pair`."),
]
ReferenceOption = Annotated[
    str | None,
    typer.Option(metavar="POOL", help="A public pool of similar texts, to standardize the features."),
]
RidgeOption = Annotated[float, typer.Option(help="L2 penalty. A larger value lowers the sensitivity.")]
ClipOption = Annotated[float, typer.Option(help="Maximum norm of a pair's feature difference.")]
DepthOption = Annotated[float, typer.Option(help="Read the output of block round(depth x blocks).")]
PoolingOption = Annotated[Literal["mean", "last"], typer.Option(help="Pooling over a text's tokens.")]
MaxTokensOption = Annotated[int, typer.Option(help="Truncate prompt plus reply to this many tokens.")]
DtypeOption = Annotated[
    Literal["float32", "bfloat16"] | None,
    typer.Option(help="Default: float32, or bfloat16 on a GPU that supports it."),
]
_HEAD_OPTION_NAMES = ("depth", "pooling", "max_tokens", "ridge", "clip", "shards")


@app.command("train")
def train_head(
    context: typer.Context,
    table: TableArgument,
    model: EncoderOption,
    public: Annotated[bool, typer.Option("--public", help="The pairs are public; needs --out.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Output file for a public head.")] = None,
    epsilon: Annotated[float | None, typer.Option(help="The draft's total budget. Default: 8.")] = None,
    queries: Annotated[
        int | None, typer.Option(min=1, help="Size the noise of privbon and privitp for this many queries.")
    ] = None,
    mechanism: Annotated[
        Literal["output_perturbation", "privbon", "privitp"] | None,
        typer.Option(help="Default: output_perturbation, or privbon with --shards."),
    ] = None,
    data_id: Annotated[
        str | None, typer.Option(metavar="ID", help="Share the budget of these earlier private preferences.")
    ] = None,
    new_data: Annotated[
        bool, typer.Option("--new-data", help="No earlier private preferences have these people or pairs.")
    ] = False,
    shards: ShardsOption = None,
    unit: UnitOption = None,
    reference: ReferenceOption = None,
    ridge: RidgeOption = 0.01,
    clip: ClipOption = 0.25,
    depth: DepthOption = 0.5,
    pooling: PoolingOption = "mean",
    max_tokens: MaxTokensOption = 512,
    dtype: DtypeOption = None,
    device: DeviceOption = None,
    column: ColumnOption = None,
    sheet: SheetOption = None,
    no_header: NoHeaderFlag = False,
    encoding: EncodingOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Train a reward head on pairs (prompt, chosen, rejected, annotator). They are private unless --public."""
    if public != (out is not None):
        raise InputError(
            "--public and --out require each other.",
            "For public pairs pass --public and --out FILE. Otherwise pass neither: a private head is stored in "
            "the state directory.",
        )
    if public and (new_data or {data_id, epsilon, queries, mechanism} != {None}):
        raise InputError(
            "A public head has no budget.",
            "Omit --data-id, --new-data, --epsilon, --queries and --mechanism.",
        )
    if new_data and data_id is not None:
        raise InputError("--new-data and --data-id exclude each other.", "Pass one of them.")
    pairs = TableInput(table, column, sheet, no_header, encoding=encoding)
    report: PublicHeadReport | PrivateHeadReport
    with show_progress_bar("Encoding") as on_progress:
        training = build_training_config(
            ModelSpec(model, dtype, device),
            _get_head_options(context),
            unit=unit,
            reference_pool=reference,
            on_progress=on_progress,
        )
        if out:
            report = train_public_table(pairs, training, out)
        else:
            population = PopulationDeclaration(data_id, new_data)
            report = train_private_table(
                pairs, training, population, mechanism=mechanism, epsilon=epsilon, query_count=queries
            )
    if isinstance(report, PublicHeadReport):
        _print_public_head(report, as_json)
    else:
        _print_private_head(report, as_json)


@app.command("evaluate")
def evaluate_head(
    context: typer.Context,
    table: TableArgument,
    model: EncoderOption,
    held_out: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Public pairs to score. Default: a quarter of the prompts."),
    ] = None,
    epsilon: Annotated[
        list[float] | None, typer.Option(help="A total budget; repeatable. Default: 1, 3 and 8.")
    ] = None,
    queries: Annotated[
        list[int] | None,
        typer.Option(
            min=1, help="Size privbon and privitp for this many; repeatable. Default: 10 and 1,000."
        ),
    ] = None,
    shards: ShardsOption = None,
    unit: UnitOption = None,
    reference: ReferenceOption = None,
    ridge: RidgeOption = 0.01,
    clip: ClipOption = 0.25,
    depth: DepthOption = 0.5,
    pooling: PoolingOption = "mean",
    max_tokens: MaxTokensOption = 512,
    dtype: DtypeOption = None,
    device: DeviceOption = None,
    column: ColumnOption = None,
    sheet: SheetOption = None,
    no_header: NoHeaderFlag = False,
    encoding: EncodingOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show held-out accuracy against epsilon for each mechanism. The output is not private: use public pairs."""
    with show_progress_bar("Encoding") as on_progress:
        training = build_training_config(
            ModelSpec(model, dtype, device),
            _get_head_options(context),
            unit=unit,
            reference_pool=reference,
            on_progress=on_progress,
        )
        evaluation = evaluate_public_table(
            TableInput(table, column, sheet, no_header, encoding=encoding),
            held_out,
            training,
            sorted(set(epsilon or [1.0, 3.0, 8.0])),
            sorted(set(queries or [10, 1000])),
        )
    if as_json:
        print_json(evaluation)
    else:
        _print_evaluation(evaluation)


@app.command("release")
def release_head(
    name: PlanArgument,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The public head, a .safetensors file.")],
    as_json: JsonFlag = False,
) -> None:
    """Add noise to a linear head once, charge the budget, and write it. A repeat writes the same head for free."""
    head, charged_rho = export_released_head(read_release_plan(name), out)
    guarantee = head.metadata.release
    assert guarantee
    if as_json:
        print_json(
            {"path": out, "charged_rho": charged_rho, "unit": head.parameters.unit} | guarantee.model_dump()
        )
        return
    charge = f"Charged rho {charged_rho:.6g}" if charged_rho else "It was charged before, so this was free"
    print_stdout(f"Wrote the released head {out}, with N(0, {guarantee.tau:.3g}^2) on each weight. {charge}.")
    print_stdout(
        f"The file and any number of answers from it are private at epsilon {guarantee.epsilon:g}, "
        f"delta {guarantee.delta:g}, for replacing one {head.parameters.unit}."
    )


def _get_head_options(context: typer.Context) -> dict[str, object]:
    return {name: context.params[name] for name in _HEAD_OPTION_NAMES}


def _print_public_head(report: PublicHeadReport, as_json: bool) -> None:
    if as_json:
        print_json(report)
        return
    print_stdout(f"Wrote the public head {report.path}.")
    print_stdout(
        f"Replacing one {report.head.unit} changes a reward in [0, 1] by at most {report.sensitivity:.3g} (proven)."
    )


def _print_private_head(report: PrivateHeadReport, as_json: bool) -> None:
    release, privacy = report.release, report.privacy
    if as_json:
        print_json(
            {
                "release": release,
                "privacy": privacy,
                "output_perturbation_tau": report.output_perturbation_tau,
            }
        )
    else:
        print_stdout(format_draft_tables(release, privacy).rstrip())
    print_stderr(
        f"The private head is in the state directory, with a proven sensitivity of {privacy.sensitivity:g} "
        f"for one {privacy.unit}. {report.capacity}\n"
        f"To train on the same people again, pass --data-id {report.data_id}. Keep that id out of git.\n"
        "Replace these tables in a study's draft.toml, review the budget, freeze, "
        "and run `probeshift budget NAME --init`."
    )


def _print_evaluation(evaluation: HeadEvaluation) -> None:
    epsilons = list(dict.fromkeys(result.epsilon for result in evaluation.mechanisms))
    accuracies = {
        ("no privacy", "unlimited"): [evaluation.no_privacy] * len(epsilons),
        ("longer reply", "unlimited"): [evaluation.longer_reply] * len(epsilons),
    }
    for result in evaluation.mechanisms:
        query_count = format_count(result.queries) if result.queries else "unlimited"
        accuracies.setdefault((result.mechanism, query_count), []).append(result.accuracy)
    print_table(
        f"Percent of {pluralize(evaluation.held_out_pairs, 'held-out pair')} ranked right; random is 50",
        ["Selection", "Queries", *(f"epsilon {epsilon:g}" for epsilon in epsilons)],
        [[*labels, *(f"{100 * value:.1f}" for value in values)] for labels, values in accuracies.items()],
    )
    head = evaluation.head
    unit_count = f"{format_count(head.units)} units" if head.units else f"{head.shards} shards"
    print_stdout(
        f"Trained on {pluralize(evaluation.training_pairs, 'pair')} in {unit_count}, protecting a {head.unit} at "
        f"delta {evaluation.mechanisms[0].delta:g}. These figures are not private."
    )
