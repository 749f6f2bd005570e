"""`data rewrite` and `data filter`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from probeshift.cli.output import (
    DeviceOption,
    JsonFlag,
    print_json,
    print_stdout,
    print_table,
    show_progress_bar,
)
from probeshift.cli.sources import (
    ColumnOption,
    EncodingOption,
    NoHeaderFlag,
    SheetOption,
    ShiftOption,
    TableArgument,
)
from probeshift.data.source_parsing import TableInput
from probeshift.errors import InputError
lazy from probeshift.models.model_spec import ModelSpec
lazy from probeshift.synthesis.concept_files import write_filtered_concepts, write_rewritten_concepts
lazy from probeshift.synthesis.entailment_filter import FilterYield
lazy from probeshift.synthesis.rewrite import Rewriter, RewriteSettings
lazy from probeshift.synthesis.rewrite_endpoint import EndpointRewriter, Pricing
lazy from probeshift.synthesis.rewrite_local import LocalRewriter

DEFAULT_FILTER_MODEL = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"

OutputOption = Annotated[Path, typer.Option("--output", "-o", help="The JSON Lines file to write.")]
ForceFlag = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]


def rewrite_concepts(
    table: TableArgument,
    model: Annotated[str, typer.Option(help="The generator: a Hub id, a directory, or an --endpoint model.")],
    output: OutputOption,
    make: Annotated[
        list[str],
        typer.Option(help="paraphrase, length:longer, length:shorter or domain:STYLE. Repeatable."),
    ] = ["paraphrase"],  # noqa: B006 (Typer reads the default and never changes it)
    preserve: Annotated[
        str | None,
        typer.Option(help="A description of the property to preserve. Default: the concept's name."),
    ] = None,
    endpoint: Annotated[
        str | None,
        typer.Option(help="An OpenAI-compatible base URL. It receives your texts and PROBESHIFT_API_KEY."),
    ] = None,
    max_spend: Annotated[
        float | None, typer.Option(help="With --endpoint: the spending cap for this output, across resumes.")
    ] = None,
    price: Annotated[
        tuple[float, float] | None,
        typer.Option(
            metavar="IN OUT", help="With --endpoint: the price per million input and output tokens."
        ),
    ] = None,
    filter_model: Annotated[
        str, typer.Option("--filter", help="The entailment model.")
    ] = DEFAULT_FILTER_MODEL,
    max_new_tokens: Annotated[int, typer.Option(min=1, max=100_000, help="Maximum tokens per reply.")] = 256,
    seed: Annotated[int, typer.Option(help="The random seed.")] = 0,
    device: DeviceOption = None,
    column: ColumnOption = None,
    shift: ShiftOption = None,
    sheet: SheetOption = None,
    no_header: NoHeaderFlag = False,
    encoding: EncodingOption = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Add rewritten shifts to a concept file. Rerun the command to resume after an interruption."""
    if not (endpoint is None) == (max_spend is None) == (price is None):
        raise InputError(
            "--endpoint, --max-spend and --price must be used together.",
            "Pass all three (--max-spend 0 --price 0 0 for a free server), or none for a local model.",
        )

    def create_rewriter() -> Rewriter:
        if endpoint is None or max_spend is None or price is None:
            return LocalRewriter(ModelSpec(model, device=device), max_new_tokens)
        return EndpointRewriter(endpoint, model, Pricing(max_spend, *price), max_new_tokens)

    with show_progress_bar("Rewriting") as on_progress:
        result = write_rewritten_concepts(
            TableInput(table, column, sheet, no_header, shift, encoding),
            output,
            RewriteSettings(make, preserve, seed),
            create_rewriter,
            ModelSpec(filter_model, device=device),
            overwrite=force,
            on_progress=on_progress,
        )
    if as_json:
        print_json(
            {
                "output": output,
                "yields": result.yields,
                "drafts": result.draft_counts,
                "spent": result.total_cost,
            }
        )
        return
    _print_yields(result.yields, output)
    print_stdout(
        f"Drafts: {', '.join(f'{count} {outcome}' for outcome, count in result.draft_counts.items())}."
    )
    if endpoint:
        print_stdout(f"Spent {result.total_cost:.4f} of {max_spend:g}.")


def filter_rewrites(
    table: TableArgument,
    output: OutputOption,
    model: Annotated[str, typer.Option(help="The entailment model.")] = DEFAULT_FILTER_MODEL,
    exempt: Annotated[
        list[str] | None, typer.Option(help="Skip this concept, as for an unsupported language. Repeatable.")
    ] = None,
    device: DeviceOption = None,
    column: ColumnOption = None,
    shift: ShiftOption = None,
    sheet: SheetOption = None,
    no_header: NoHeaderFlag = False,
    encoding: EncodingOption = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Mark each rewrite with whether it and its source entail each other."""
    with show_progress_bar("Filtering") as on_progress:
        yields = write_filtered_concepts(
            TableInput(table, column, sheet, no_header, shift, encoding),
            output,
            ModelSpec(model, device=device),
            exempt=exempt or (),
            overwrite=force,
            on_progress=on_progress,
        )
    if as_json:
        print_json({"output": output, "yields": yields})
    else:
        _print_yields(yields, output)


def _print_yields(yields: Sequence[FilterYield], output: Path) -> None:
    print_table(
        f"Wrote {output}",
        ["concept", "shift", "label", "texts", "kept", "yield"],
        (
            [row.concept, row.shift, row.label, str(row.texts), str(row.kept), f"{row.kept / row.texts:.0%}"]
            for row in yields
        ),
    )
