"""The `probeshift` entry point. Command modules use lazy imports to minimize start-up time."""

import io
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from probeshift.cli import (
    audit,
    cache,
    data,
    explore,
    noise_planner,
    plan,
    pool,
    probe,
    release,
    report,
    results,
    reward,
    run,
    serve,
)
from probeshift.cli.output import print_stderr, print_stdout
from probeshift.errors import ExitCode, InputError, ProbeShiftError
from probeshift.version import __version__
lazy from probeshift_tui.app import run_app

app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": run.run_demo,
    "new": plan.create_draft,
    "explore": explore.explore_concept,
    "check": plan.validate_draft,
    "pilot": explore.pilot_draft,
    "freeze": plan.freeze_draft,
    "timestamp": plan.request_timestamp,
    "run": run.run_plan,
    "status": run.show_status,
    "rate": results.rate_rewrites,
    "results": results.show_results,
    "audit": audit.run_audit,
    "reproduce": audit.reproduce_sample,
    "amend": plan.amend_plan,
    "report": report.write_report,
    "answer": release.select_answers,
    "serve": serve.serve_answers,
    "budget": release.show_budget,
    "sigma": noise_planner.suggest_sigma,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)
app.command("batch", hidden=True)(run.run_batch)
data.app.command("locate")(plan.locate_data)
for name, group in {"data": data, "pool": pool, "probe": probe, "reward": reward, "cache": cache}.items():
    app.add_typer(group.app, name=name)


@app.callback(invoke_without_command=True)
def handle_global_options(
    context: typer.Context,
    no_tui: Annotated[
        bool,
        typer.Option(
            "--no-tui", help="With an optional NAME: run the frozen study, print its results, audit it."
        ),
    ] = False,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Freeze a study's hypotheses, run it, and audit the results against the plan.

    With no command, opens the app. Exit codes: 0 done, 1 violation, 2 bad input, 3 incomplete, 4 budget exhausted,
    5 internal error.
    """
    if version:
        print_stdout(f"probeshift {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        run.require_terminal()

        run_app(Path.cwd())


def _route_batch_arguments(arguments: list[str]) -> list[str]:
    """Translate `--no-tui NAME` to the hidden `batch` command, since the parser expects a command."""
    if "--no-tui" not in arguments or arguments[0] in typer.main.get_group(app).commands:
        return arguments
    return ["batch", *(argument for argument in arguments if argument != "--no-tui")]


def _validate_utf8_arguments(arguments: list[str]) -> None:
    """Reject arguments that cannot be stored in plans and commits, which are UTF-8."""
    for argument in arguments:
        try:
            argument.encode()
        except UnicodeEncodeError:
            raise InputError(f"{argument} is not UTF-8 text.", "Retype it, or rename the file.") from None


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and convert expected errors to a message and an exit code.

    Args:
        arguments: The command line without the program name. None reads `sys.argv`.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        _validate_utf8_arguments(arguments)
        app(_route_batch_arguments(arguments), prog_name="probeshift")
    except ProbeShiftError as error:
        print_stderr(f"Error: {error.message}\n{error.hint}".strip())
        sys.exit(error.exit_code)
    except OSError as error:
        print_stderr(
            f"Error: {error}\nCheck the path, its permissions and the free disk space, then try again."
        )
        sys.exit(ExitCode.BAD_INPUT)
    except Exception:
        # Python's own exit code for an uncaught exception is 1, which means a violation.
        print_stderr(f"{traceback.format_exc()}Internal error: this is a bug in ProbeShift, not a finding.")
        sys.exit(ExitCode.INTERNAL_ERROR)
