"""`probe fit` and `probe apply`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from probeshift.cli import sources
from probeshift.cli.output import DeviceOption, JsonFlag, print_json, print_stderr, print_stdout
from probeshift.data.source_parsing import TableInput
from probeshift.text import pluralize
lazy from probeshift.api.probe_files import apply_probe_to_table, fit_probe_on_tables
lazy from probeshift.api.probes import load_probe
lazy from probeshift.data.formats import validate_new_path, validate_output_suffix, write_json_lines

app = typer.Typer(rich_markup_mode=None, no_args_is_help=True, help="Fit a probe, and apply it to new texts.")


@app.command("fit")
def fit_saved_probe(
    tables: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help=f"{sources.TABLE_HELP} {sources.CONCEPT_TABLE_HELP}"),
    ],
    model: Annotated[str, typer.Option(metavar="ID", help="A Hub id, ID@REVISION or a directory.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The safetensors file to create.")],
    concept: Annotated[
        str | None, typer.Option(help="The concept name, if the file contains several.")
    ] = None,
    depth: Annotated[float, typer.Option(help="Probe block round(depth x blocks).")] = 0.5,
    layer: Annotated[int | None, typer.Option(min=1, help="The block's number, in place of --depth.")] = None,
    pooling: Annotated[
        Literal["mean", "last", "assistant_mean"], typer.Option(help="How token states are pooled.")
    ] = "mean",
    estimator: Annotated[str, typer.Option(help="A built-in estimator.")] = "logistic",
    max_tokens: Annotated[int, typer.Option(help="The maximum text length.")] = 256,
    special_tokens: Annotated[
        Literal["stop", "parse", "text"],
        typer.Option(help="How to read a text that spells out a chat token."),
    ] = "stop",
    column: sources.ColumnOption = None,
    shift: sources.ShiftOption = None,
    sheet: sources.SheetOption = None,
    no_header: sources.NoHeaderFlag = False,
    encoding: sources.EncodingOption = None,
    device: DeviceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Fit a probe on all in-distribution rows of a concept, and save it."""
    probe = fit_probe_on_tables(
        [TableInput(table, column, sheet, no_header, shift, encoding) for table in tables],
        concept,
        out,
        model=model,
        depth=depth,
        layer=layer,
        pooling=pooling,
        estimator=estimator,
        max_tokens=max_tokens,
        special_tokens=special_tokens,
        device=device,
    )
    if as_json:
        print_json(probe.metadata)
    else:
        print_stdout(f"Wrote {out}: {probe!r}, fitted on {pluralize(probe.metadata.row_count, 'row')}.")


@app.command("apply")
def apply_saved_probe(
    probe_path: Annotated[Path, typer.Argument(metavar="PROBE", help="A saved probe.")],
    table: sources.TableArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The JSON Lines file to create. Default: stdout.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where the probe's model directory is now.")
    ] = None,
    column: sources.ColumnOption = None,
    sheet: sources.SheetOption = None,
    no_header: sources.NoHeaderFlag = False,
    encoding: sources.EncodingOption = None,
    device: DeviceOption = None,
) -> None:
    """Write each row's predicted class and class probabilities as JSON Lines, in input order."""
    if out:
        validate_output_suffix(out)
        validate_new_path(out)
    probe = load_probe(probe_path, model=model, device=device)
    records = apply_probe_to_table(probe, TableInput(table, column, sheet, no_header, encoding=encoding))
    if out:
        write_json_lines(out, records)
        print_stderr(f"Wrote {pluralize(len(records), 'row')} to {out}.")
    else:
        typer.echo("".join(f"{json.dumps(record)}\n" for record in records), nl=False)
