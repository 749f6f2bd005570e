"""`probeshift data`: commands on data files."""

from typing import Annotated, Literal

import typer

from probeshift.cli.output import JsonFlag, print_json, print_stdout, print_table
from probeshift.cli.shifts import filter_rewrites, rewrite_concepts
from probeshift.cli.sources import (
    CONCEPT_TABLE_HELP,
    TABLE_HELP,
    ColumnOption,
    EncodingOption,
    NoHeaderFlag,
    SheetOption,
    ShiftByLengthOption,
    ShiftOption,
)
from probeshift.data.source_parsing import TableInput
from probeshift.errors import InputError
from probeshift.text import format_number, pluralize
lazy from probeshift.data.check import ConceptValidationReport, ShiftSummary
lazy from probeshift.data.table_check import TableReports, check_tables

app = typer.Typer(
    help="Check data files, and prepare concept files.", no_args_is_help=True, rich_markup_mode=None
)
app.command("rewrite")(rewrite_concepts)
app.command("filter")(filter_rewrites)

_MAX_DISPLAYED_CLASSES = 8


def _format_shift_row(summary: ShiftSummary) -> list[str]:
    counts = [f"{label} {count}" for label, count in summary.labels.items()]
    if len(counts) > _MAX_DISPLAYED_CLASSES:
        sizes = summary.labels.values()
        counts = [f"{len(counts)} classes of {min(sizes)} to {max(sizes)} rows"]
    return [
        summary.shift + (" (rewrites)" if summary.rewritten else ""),
        str(summary.rows),
        str(summary.failed_filter),
        f"{summary.median_words:g}",
        str(summary.most_words),
        ", ".join(counts),
    ]


def _print_concept(concept: ConceptValidationReport) -> None:
    print_table(
        f"{concept.name}: {concept.rows:,} rows in {concept.groups:,} groups",
        ["Shift", "Rows", "Failed filter", "Median words", "Max words", "Labels"],
        map(_format_shift_row, concept.shifts),
    )
    if shortcuts := concept.shortcuts:
        print_stdout(
            f"Balanced accuracy from length alone {format_number(shortcuts.length, 2)}, "
            f"from words alone {format_number(shortcuts.bag_of_words, 2)}, "
            f"by chance {format_number(shortcuts.chance, 2)}."
        )
    else:
        print_stdout("There are too few rows to test whether length or words alone predict the label.")
    for level, issues in (("Error", concept.errors), ("Warning", concept.warnings)):
        for issue in issues:
            print_stdout(f"{level}: {issue.message} {issue.hint}")
    print_stdout()


def _print_summary(summary: str, warnings: list[str]) -> None:
    print_stdout("\n".join([summary, *(f"Warning: {warning}" for warning in warnings), ""]))


def _print_other_tables(reports: TableReports) -> None:
    for pool in reports.pools:
        _print_summary(
            f"{pool.path}: a pool of {pluralize(pool.prompts, 'prompt')} and "
            f"{pluralize(pool.candidates, 'candidate')}. Scores: {', '.join(pool.reward_models) or 'none'}."
            + (f" Base accuracy: {format_number(pool.base_accuracy)}." if pool.digest else ""),
            pool.warnings,
        )
    for tasks in reports.tasks:
        _print_summary(
            f"{tasks.path}: {pluralize(tasks.tasks, 'task')}, {tasks.answered:,} with an answer.\n"
            f"First prompt: {tasks.first_prompt!r:.600}\nIts answer: {tasks.first_answer!r:.200}",
            tasks.warnings,
        )
    for preferences in reports.preferences:
        _print_summary(
            f"{preferences.path}: {pluralize(preferences.pairs, 'preference pair')} on "
            f"{pluralize(preferences.prompts, 'prompt')}, with {pluralize(preferences.annotators, 'annotator id')}.",
            preferences.warnings,
        )


@app.command("check")
def check_data(
    tables: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help=f"{TABLE_HELP} Or a directory of tables. {CONCEPT_TABLE_HELP}",
        ),
    ],
    kind: Annotated[
        Literal["concepts", "pools", "tasks", "preferences"] | None,
        typer.Option(help="The kind of every table. Default: detected from each table's columns."),
    ] = None,
    column: ColumnOption = None,
    shift: ShiftOption = None,
    shift_by_length: ShiftByLengthOption = None,
    sheet: SheetOption = None,
    no_header: NoHeaderFlag = False,
    encoding: EncodingOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Check concepts for imbalance, duplicates and label shortcuts. Validate pools, tasks and preferences."""

    result = check_tables(
        [TableInput(table, column, sheet, no_header, shift, encoding, shift_by_length) for table in tables],
        kind,
    )
    if as_json:
        print_json(result)
    else:
        for concept in result.concepts:
            _print_concept(concept)
        _print_other_tables(result)
        for overlap in result.shared:
            print_stdout(
                f"Warning: {' and '.join(overlap.concepts)} share {overlap.texts:,} of their texts, "
                "so a study cannot have one in dev and the other held out."
            )
    if invalid_concepts := [concept for concept in result.concepts if concept.errors]:
        first_issue = invalid_concepts[0].errors[0]
        names = ", ".join(concept.name for concept in invalid_concepts)
        raise InputError(
            f"Validation failed for {names}. In {invalid_concepts[0].path}, {first_issue.message}",
            first_issue.hint,
        )
