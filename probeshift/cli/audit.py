"""`audit` and `reproduce`."""

from pathlib import Path
from typing import Annotated

import typer
lazy from rich.text import Text

from probeshift.cli.output import (
    DeviceOption,
    JsonFlag,
    OptionalStudyNameArgument,
    StudyNameArgument,
    TrustPluginsFlag,
    print_json,
    print_stdout,
    print_table,
    show_progress_bar,
)
from probeshift.cli.results import VersionOption
from probeshift.errors import ExitCode
from probeshift.experiments.plugin_trust import trust_plugins
lazy from probeshift.audit.archive import audit_archive
lazy from probeshift.audit.findings import AUDIT_LIMITATIONS, AuditResult
lazy from probeshift.audit.study import audit_directory
lazy from probeshift.study.project import Project
lazy from probeshift.study.reproduce import reproduce_units

_STATUS_STYLES = {
    "violation": "bold red",
    "could not check": "yellow",
    "disclosed deviation": "yellow",
    "as registered": "green",
}
_MAX_DISPLAYED_DIFFERENCES = 10


def print_audit(result: AuditResult) -> None:
    """Print one table of findings per study, the overall status, and the audit's limitations."""
    for study in dict.fromkeys(finding.study for finding in result.findings):
        rows: list[list[str | Text]] = [
            [
                Text(finding.status, _STATUS_STYLES.get(finding.status, "dim")),
                finding.check,
                finding.planned,
                finding.found,
            ]
            for finding in result.findings
            if finding.study == study
        ]
        print_table(f"Audit of {study}", ["status", "check", "planned", "found"], rows)
    print_stdout(f"Audit: {result.status}.\n{result.examined.describe()}\nThe audit cannot detect:")
    print_stdout("\n".join(f"  - {limitation}" for limitation in AUDIT_LIMITATIONS))


def run_audit(
    name: OptionalStudyNameArgument = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on disclosed deviations too.")] = False,
    trust: Annotated[
        Path | None, typer.Option(metavar="PEM", help="A timestamp authority's root certificate.")
    ] = None,
    archive: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Audit a bundle, or any ZIP or tar file, of up to 1 GiB."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Diff the results against the plan. Exit 1 on a violation, 3 if something could not be checked."""

    result = (
        audit_archive(archive, name, trust)
        if archive
        else audit_directory(Project.open_for_reading().root, name, trust)
    )
    if as_json:
        print_json(result.to_json_dict())
    else:
        print_audit(result)
    raise typer.Exit(result.get_exit_code(strict))


def reproduce_sample(
    name: StudyNameArgument,
    sample: Annotated[int, typer.Option(metavar="K", min=1, help="The number of random work units.")] = 3,
    version: VersionOption = None,
    device: DeviceOption = None,
    trusts_plugins: TrustPluginsFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Recompute a sample of work units and compare them with the stored cells. Exit 1 if they differ."""

    with trust_plugins(trusts_plugins), show_progress_bar("Recomputing") as on_progress:
        study = Project.open_for_reading().get_study(name)
        result = reproduce_units(study, sample, version=version, device=device, on_progress=on_progress)
    if as_json:
        print_json(
            {
                "agrees": result.is_within_tolerance,
                "tolerance": result.tolerance,
                "differences": result.differences,
            }
        )
    else:
        for unit, differences in result.differences.items():
            verdict = f"{len(differences)} values differ" if differences else "agrees"
            print_stdout(f"{unit}: {verdict} (tolerance {result.tolerance:g})")
            for change in differences[:_MAX_DISPLAYED_DIFFERENCES]:
                print_stdout(f"  {change.field}: stored {change.before}, recomputed {change.after}")
    raise typer.Exit(ExitCode.SUCCESS if result.is_within_tolerance else ExitCode.VIOLATION)
