"""`run`, `status`, `demo` and the hidden `batch` command."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from probeshift.cli.audit import print_audit
from probeshift.cli.output import (
    DeviceOption,
    JsonFlag,
    OptionalStudyNameArgument,
    StudyNameArgument,
    TrustPluginsFlag,
    print_json,
    print_stderr,
    print_stdout,
)
from probeshift.cli.plan import find_study
from probeshift.errors import IncompleteError, InputError
from probeshift.experiments.plugin_trust import trust_plugins
from probeshift.text import format_duration
lazy from probeshift.audit.study import audit_study
lazy from probeshift.cli.results_text import print_results
lazy from probeshift.cli.watch import show_run_progress
lazy from probeshift.plan.results import read_results
lazy from probeshift.study.demo import set_up_demo
lazy from probeshift.study.project import Project, Study
lazy from probeshift.study.run import abandon_run, prepare_run, run_shard, run_study, submit_run
lazy from probeshift.study.status import StudyStatus, get_status
lazy from probeshift_tui.app import run_app

_DEFAULT_SHARD_COUNT = 4

NoTuiFlag = Annotated[
    bool, typer.Option("--no-tui", help="Run, print the results and audit, without the app.")
]


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if match is None:
        raise InputError(f"--shard {text} is not of the form I/N.", "Number shards from 1, as in 1/4 to 4/4.")
    return int(match[1]), int(match[2])


def _run_locally(study: Study, device: str | None, shard: str | None = None) -> None:

    try:
        with show_run_progress(study):
            if shard is not None:
                run_shard(study, *_parse_shard(shard), device)
            else:
                run_study(study, device)
    except KeyboardInterrupt:
        raise IncompleteError(
            "The run was stopped.", f"Finished units are kept; `probeshift run {study.name}` resumes."
        ) from None


def run_plan(
    name: StudyNameArgument,
    device: DeviceOption = None,
    prepare: Annotated[
        bool, typer.Option("--prepare", help="Only commit the attempt and fetch the models.")
    ] = False,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Run only shard I (1-based) of N of a prepared run.")
    ] = None,
    slurm: Annotated[
        bool, typer.Option("--slurm", help="Prepare, then queue shards and a finishing job.")
    ] = False,
    shards: Annotated[
        int | None,
        typer.Option(min=1, help=f"The number of --slurm array tasks. Default: {_DEFAULT_SHARD_COUNT}."),
    ] = None,
    sbatch: Annotated[
        list[str] | None,
        typer.Option(metavar="OPTION", help="Passed to sbatch, as in --sbatch=--gres=gpu:1. Repeatable."),
    ] = None,
    abandon: Annotated[
        bool, typer.Option("--abandon", help="Record the unfinished attempt as abandoned.")
    ] = False,
    reason: Annotated[str, typer.Option(help="The reason for --abandon.")] = "",
    trusts_plugins: TrustPluginsFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Run or resume the frozen plan, and commit its results."""
    study = find_study(name)
    if sum([prepare, shard is not None, slurm, abandon]) > 1:
        raise InputError(
            "--prepare, --shard, --slurm and --abandon are mutually exclusive.", "Pass only one."
        )
    if ((sbatch or shards) and not slurm) or (reason and not abandon):
        raise InputError(
            "--shards and --sbatch require --slurm, and --reason requires --abandon.",
            "Add the flag, or remove the option.",
        )

    with trust_plugins(trusts_plugins):
        if abandon:
            print_stderr(f"Abandoned run {abandon_run(study, reason).id}.")
        elif prepare:
            run_paths = prepare_run(study)
            if get_status(study).state != "complete":
                print_stderr(f"Run {run_paths.id} is prepared. After its shards, a plain run finishes it.")
        elif slurm:
            job_ids = submit_run(study, shards or _DEFAULT_SHARD_COUNT, sbatch or [], device)
            print_stderr(f"Queued Slurm jobs: {', '.join(job_ids) or 'none needed'}.")
        else:
            _run_locally(study, device, shard)
    status = get_status(study)
    if as_json:
        print_json(status)
    else:
        print_stdout(_format_status(status))


def _format_status(status: StudyStatus) -> str:
    version = f" v{status.version}" if status.version else ""
    progress = f", {status.units_done} of {status.units} units" if status.units else ""
    remaining = "" if status.seconds_left is None else f", about {format_duration(status.seconds_left)} left"
    cause = f"\n  {status.cause}" if status.cause else ""
    return f"{status.name}{version}: {status.state}{progress}{remaining}. Next: {status.next_step}{cause}"


def show_status(
    name: OptionalStudyNameArgument = None,
    as_json: JsonFlag = False,
) -> None:
    """Print each study's state, progress and next step."""

    project = Project.open_for_reading()
    statuses = [
        get_status(study) for study in ([project.get_study(name)] if name else project.list_studies())
    ]
    if as_json:
        print_json({"studies": statuses})
    else:
        print_stdout(
            "\n".join(map(_format_status, statuses))
            or "No studies yet. Start one with `probeshift new NAME`."
        )


def run_batch(
    name: OptionalStudyNameArgument = None,
    device: DeviceOption = None,
    trusts_plugins: TrustPluginsFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Run or resume the frozen study, print its results, and audit it."""
    with trust_plugins(trusts_plugins):
        _run_and_audit(find_study(name), device, as_json)


def _run_and_audit(study: Study, device: str | None, as_json: bool) -> None:
    _run_locally(study, device)

    results, audit = read_results(study), audit_study(study)
    if as_json:
        print_json(results.to_json() | {"audit": audit.to_json_dict()})
    else:
        print_results(results)
        print_audit(audit)
    raise typer.Exit(audit.get_exit_code())


def require_terminal() -> None:
    """Raise InputError unless both stdin and stdout are terminals."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InputError(
            "The app needs a terminal.", "Add --no-tui, or see `probeshift --help` for the commands."
        )


def run_demo(
    directory: Annotated[Path, typer.Argument(metavar="[DIR]", help="The directory to create.")] = Path(
        "probeshift-demo"
    ),
    no_tui: NoTuiFlag = False,
    device: DeviceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Draft, freeze, run and audit a study on built-in data, in a new repository. A second call resumes."""
    if not (no_tui or as_json):
        require_terminal()
    print_stderr(f"Setting up the demo in {directory}. The first run downloads three small models.")

    study = set_up_demo(directory)
    if no_tui or as_json:
        _run_and_audit(study, device, as_json)
    else:
        run_app(study.root, study.name, start_run=True)
