"""`results` and `rate`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from probeshift.cli.output import (
    JsonFlag,
    StudyNameArgument,
    print_json,
    print_stderr,
    print_stdout,
)
from probeshift.cli.plan import find_study
from probeshift.errors import InputError
lazy from probeshift.cli.results_text import print_results
lazy from probeshift.plan.results import read_results
lazy from probeshift.study.project import Project
lazy from probeshift.study.rating import RatingSheet

VersionOption = Annotated[int | None, typer.Option(min=1, help="A version of the plan. Default: the latest.")]


def show_results(
    name: StudyNameArgument,
    version: VersionOption = None,
    cells: Annotated[bool, typer.Option("--cells", help="Also print every cell.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Print what a complete run studied, its findings, and the tests and tables behind them."""

    results = read_results(Project.open_for_reading().get_study(name), version)
    if as_json:
        print_json(results.to_json())
    else:
        print_results(results, cells)


def _prompt_for_ratings(sheet: RatingSheet) -> None:
    if not sys.stdin.isatty():
        raise InputError(
            "Rating needs a terminal and a person.", "Or fill in a sheet: --export FILE, then --import FILE."
        )
    pending = sheet.list_pending_questions()
    for question_number, question in enumerate(pending, start=sheet.question_count - len(pending) + 1):
        options = {"0": None} | {str(number): label for number, label in enumerate(question.labels, start=1)}
        print_stderr(f"\n[{question_number}/{sheet.question_count}] {question.concept}: {question.text}")
        print_stderr(
            "   ".join(f"{key} {label or 'none fits'}" for key, label in options.items()) + "   q stop"
        )
        while (answer := typer.prompt("Your label", err=True).strip()) not in (*options, "q"):
            print_stderr("Type one of the numbers, or q.")
        if answer == "q":
            return
        sheet.record_rating(question, options[answer])


def rate_rewrites(
    name: StudyNameArgument,
    export_path: Annotated[
        Path | None, typer.Option("--export", metavar="FILE", help="Write the unrated rewrites as CSV.")
    ] = None,
    import_path: Annotated[
        Path | None,
        typer.Option("--import", metavar="FILE", help="Import ratings from a completed CSV sheet."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Record the blinded human ratings for H5. Ratings are immutable."""

    sheet = RatingSheet(find_study(name))
    if import_path:
        print_stderr(f"Imported {sheet.import_csv(import_path)} new ratings.")
    if export_path:
        print_stderr(
            f"Wrote {sheet.export_csv(export_path)} rewrites to {export_path}. A person fills in your_label."
        )
    try:
        if not (import_path or export_path):
            _prompt_for_ratings(sheet)
    except typer.Abort:  # Ctrl+C or Ctrl+D at the prompt is equivalent to q.
        print_stderr("")
    finally:
        sheet.commit_ratings()
    rated_count = sheet.question_count - len(sheet.list_pending_questions())
    if as_json:
        print_json({"rated": rated_count, "needed": sheet.question_count})
    else:
        print_stdout(f"{rated_count} of {sheet.question_count} rewrites are rated.")
