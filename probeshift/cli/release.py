"""`answer` and `budget`: private selection and its budget status."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from probeshift.cli.output import DeviceOption, JsonFlag, print_json, print_stderr, print_stdout
from probeshift.errors import InputError
from probeshift.study.release_requests import REQUEST_SYNTAX, answer_requests
from probeshift.text import format_count, pluralize
lazy from probeshift.study.release import ReleaseContext, read_release_plan
lazy from probeshift.study.release_budget import (
    BudgetReport,
    adopt_budget,
    build_budget_report,
    initialize_budget,
    prune_requests,
    verify_ledger,
)

PlanArgument = Annotated[
    str, typer.Argument(metavar="NAME", help="The study's name, or the path of a frozen plan (vN.toml).")
]


def select_answers(
    name: PlanArgument,
    input_path: Annotated[
        Path | None,
        typer.Option("--input", metavar="FILE", help=f"Lines of {REQUEST_SYNTAX}. Default: stdin."),
    ] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Samples replies for requests without candidates.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Maximum tokens per --policy reply.")] = 256,
    device: DeviceOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="The output is always JSON Lines.")] = False,
) -> None:
    """Choose among each request's candidates privately, under the frozen budget."""
    if input_path is None and sys.stdin.isatty():
        raise InputError(
            "There are no requests to answer.", f"Pipe in lines of {REQUEST_SYNTAX}, or use --input."
        )
    with input_path.open("rb") if input_path else sys.stdin.buffer as lines:
        for response in answer_requests(
            name, lines, policy=policy, max_new_tokens=max_new_tokens, device=device
        ):
            print(json.dumps(response), flush=True)


def show_budget(
    name: PlanArgument,
    init: Annotated[
        bool,
        typer.Option(
            "--init",
            help="Create the ledger, or put this plan's budget in force. After a charge, only lower the total.",
        ),
    ] = False,
    adopt: Annotated[
        bool,
        typer.Option(
            "--adopt", help="Allow charges in a moved or restored state directory. Retire its source."
        ),
    ] = False,
    prune_days: Annotated[
        float | None,
        typer.Option(
            metavar="DAYS", min=0, help="Delete older stored answers. Their ids are then charged again."
        ),
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Recompute every hash and charge of the ledger.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the privacy budget spent by released heads and answers."""
    context = ReleaseContext.from_plan(read_release_plan(name))
    if adopt:
        adopt_budget(context)
    if init:
        initialize_budget(context)
    if prune_days is not None:
        print_stderr(f"Deleted {pluralize(prune_requests(context, prune_days), 'stored answer')}.")
    if verify:
        verify_ledger(context)
        print_stderr("Every hash and charge of the ledger is valid.")
    report = build_budget_report(context)
    if as_json:
        print_json(
            asdict(report.status)
            | {
                "ledger": report.ledger_path,
                "output_perturbation_tau": report.output_perturbation_tau,
                "needs_adoption": report.needs_adoption,
            }
        )
    else:
        for label, text in _describe_budget(report):
            print_stdout(f"{label:<13}{text}")


def _describe_budget(report: BudgetReport) -> Iterator[tuple[str, str]]:
    status = report.status
    relation = "replacing" if status.relation == "replace" else "adding or removing"
    yield "Guarantee", f"epsilon {status.total:g}, delta {status.delta:g}, for {relation} one {status.unit}"
    if status.limit < status.total:
        yield "Limit", f"charges stop at epsilon {status.limit:g}, which does not improve the guarantee"
    yield "Accounting", f"{status.rule}, with a proven sensitivity of {status.sensitivity:g}"
    yield "Epsilon", f"{status.spent:.6g} spent, {status.reserved:.6g} reserved, {status.left:.6g} left"
    if status.rho_left is not None:
        yield (
            "Rho",
            f"{status.rho_spent:.6g} spent, {status.rho_reserved:.6g} reserved, {status.rho_left:.6g} left",
        )
    yield "Queries", f"{format_count(status.answered)} answered at a charge; {status.describe_queries_left()}"
    if status.last_charge is not None and status.ceiling is not None:
        yield "Last charge", f"{status.last_charge:.6g}, with a per-query maximum of {status.ceiling:g}"
    yield "Mechanism", f"{status.mechanism}{': the budget is exhausted' if status.exhausted else ''}"
    yield "Data id", status.label
    yield "Ledger", str(report.ledger_path)
    if report.needs_adoption:
        yield "Location", "copied, moved or restored: every charge is refused until --adopt"
