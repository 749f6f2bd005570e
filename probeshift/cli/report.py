"""`report`."""

from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from probeshift.cli.output import (
    DeviceOption,
    JsonFlag,
    StudyNameArgument,
    TrustPluginsFlag,
    print_json,
    print_stderr,
    print_stdout,
    show_progress_bar,
)
from probeshift.cli.results import VersionOption
from probeshift.errors import ExitCode
from probeshift.experiments.plugin_trust import trust_plugins
lazy from probeshift.study.project import Project
lazy from probeshift.study.report import BundleOptions, ReportOutput, generate_report


def _print_report_paths(output: ReportOutput) -> None:
    print_stdout(f"Wrote {len(output.files)} files to {output.folder}")
    print_stdout(
        "  report.html, report.md, report.tex   the full report\n  plan.txt   the plan, to paste into a registry"
    )
    print_stdout("  macros.tex, tables/, figures/, csv/   its parts, for a paper")
    if output.bundle:
        print_stdout(f"Anonymous bundle: {output.bundle}")
    if output.no_results:
        print_stdout(f"It holds no results. {output.no_results}")
    print_stdout(f"Audit: {output.audit}.")


def write_report(
    name: StudyNameArgument,
    version: VersionOption = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: reports/NAME-vN, which git ignores.")
    ] = None,
    bundle: Annotated[
        bool, typer.Option("--bundle", help="Also create an anonymous archive for reviewers.")
    ] = False,
    history: Annotated[
        bool, typer.Option("--with-history", help="Bundle the study's commits, anonymized.")
    ] = False,
    activations: Annotated[
        bool,
        typer.Option(
            "--with-activations", help="Bundle the concepts' texts, activations, probes and splits."
        ),
    ] = False,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="Allow this text in the bundle despite the anonymity check."),
    ] = None,
    device: DeviceOption = None,
    trusts_plugins: TrustPluginsFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Write HTML, Markdown, LaTeX, CSV and figures. Exit 1, with every result marked, if the audit fails."""

    study = Project.open_for_reading().get_study(name)
    with (
        trust_plugins(trusts_plugins),
        show_progress_bar("Bundling activations")
        if activations
        else nullcontext(lambda completed, total: None) as on_progress,
    ):
        options = BundleOptions(history, activations, allow or (), device, on_progress)
        output = generate_report(study, version, out, options if bundle or history or activations else None)
    if as_json:
        print_json({"html": output.folder / "report.html", **asdict(output)})
    else:
        _print_report_paths(output)
    if output.audit == "violation":
        print_stderr(f"The study fails its audit. The report in {output.folder} lists the violations.")
        raise typer.Exit(ExitCode.VIOLATION)
