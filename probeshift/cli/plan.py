"""Plan commands: `new`, `check`, `freeze`, `amend`, `timestamp` and `data locate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from probeshift.cli import sources
from probeshift.cli.output import (
    JsonFlag,
    StudyNameArgument,
    print_json,
    print_stderr,
    print_stdout,
    print_table,
)
from probeshift.data import source_parsing
from probeshift.data.source_parsing import TableInput
from probeshift.errors import InputError
lazy from probeshift.study.check import check_draft
lazy from probeshift.study.data_locations import locate_external_data
lazy from probeshift.study.draft import DraftOptions, write_new_draft
lazy from probeshift.study.draft_file import parse_setting_value
lazy from probeshift.study.freeze import FreezeResult, amend_study, freeze_study, list_pending_changes
lazy from probeshift.study.project import Project, Study
lazy from probeshift.study.timestamp import timestamp_plan

SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Any setting, such as privacy.privbon.sigma=0.3. Repeatable."
    ),
]


def find_study(name: str | None) -> Study:
    """Return the study `name` of the enclosing repository, or its only study if `name` is None."""
    return Project.require_enclosing().get_study(name)


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    """Parse `--set KEY=VALUE` arguments into values by dotted key."""
    return {
        key: parse_setting_value(key, text)
        for key, text in source_parsing.parse_key_value_pairs("--set", assignments).items()
    }


def create_draft(
    name: StudyNameArgument,
    preset: Annotated[
        str, typer.Option(metavar="demo|starter|paper", help="The initial settings.")
    ] = "starter",
    only: Annotated[
        str | None, typer.Option(metavar="benchmark|alignment", help="Include only this experiment.")
    ] = None,
    concepts: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH",
            help=f"A concept table, or a directory of them. {sources.CONCEPT_TABLE_HELP} Repeatable.",
        ),
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="A Hub id, ID@REVISION or a directory. Repeatable.")
    ] = None,
    activations: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TABLE=FILE",
            help="A table's activations from elsewhere: .npy, .npz or .safetensors. --model is then only a name. "
            "Repeatable.",
        ),
    ] = None,
    pool: Annotated[list[str] | None, typer.Option(metavar="PATH", help="A scored pool. Repeatable.")] = None,
    settings: SetOption = None,
    column: sources.ColumnOption = None,
    shift: sources.ShiftOption = None,
    shift_by_length: sources.ShiftByLengthOption = None,
    sheet: sources.SheetOption = None,
    no_header: sources.NoHeaderFlag = False,
    encoding: sources.EncodingOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a commented draft. Data and models that you specify replace the preset's."""

    study = Project.require_for_new_study().create_study(name)
    if not concepts and (shift or shift_by_length is not None):
        raise InputError("--shift and --shift-by-length require --concepts.", "Add it, or remove them.")
    if not (concepts or pool) and (column or sheet or no_header or encoding):
        raise InputError(
            "--column, --sheet, --no-header and --encoding require --concepts or --pool.",
            "Add one, or remove them.",
        )
    concept_columns, pool_columns = source_parsing.split_column_options(column, bool(concepts), bool(pool))
    tables = [
        TableInput(path, concept_columns, sheet, no_header, shift, encoding, shift_by_length)
        for path in concepts or []
    ]
    # With both kinds of table, --sheet and --no-header describe the concepts.
    pool_layout = (None, False) if concepts else (sheet, no_header)
    pool_tables = [TableInput(path, pool_columns, *pool_layout, encoding=encoding) for path in pool or []]
    options = DraftOptions(
        preset=preset,
        only_experiment=only,
        concepts=[source for table in tables for source in table.to_concept_sources(study.locations)],
        models=model or [],
        activation_files=source_parsing.parse_key_value_pairs("--activations", activations),
        pools=[table.to_pool_source(study.locations) for table in pool_tables],
        settings=parse_settings(settings),
    )
    write_new_draft(study, options)
    if as_json:
        print_json({"study": name, "draft": study.get_relative_path(study.draft_file)})
    else:
        print_stdout(
            f"Wrote {study.get_relative_path(study.draft_file)}. Edit it, then run `probeshift check {name}`."
        )


def validate_draft(name: StudyNameArgument, as_json: JsonFlag = False) -> None:
    """Validate the draft and its data, and print its hypotheses and estimated cost."""

    result = check_draft(find_study(name))
    if as_json:
        return print_json(result)
    for hypothesis in result.claims:
        print_stdout(f"{hypothesis.id} {hypothesis.title}. {hypothesis.rule}")
    print_stdout("\n" + "\n".join(result.facts))
    for warning in result.warnings:
        print_stderr(f"Warning: {warning}")
    return print_stdout(f"\nThe draft is valid. Freeze it with `probeshift freeze {name}`.")


def _print_freeze_result(result: FreezeResult, as_json: bool) -> None:

    plan = result.plan
    warnings = result.warnings
    for warning in warnings:
        print_stderr(f"Warning: {warning}")
    if as_json:
        summary = {
            "study": plan.name,
            "version": plan.version,
            "digest": plan.digest,
            "commit": result.commit,
        }
        return print_json(summary | {"changes": result.changes, "warnings": warnings})
    if result.changes:
        print_table(
            "Changes",
            ["field", "before", "after"],
            ([change.field, change.before, change.after] for change in result.changes),
        )
    return print_stdout(
        f"Froze version {plan.version} of {plan.name} in commit {result.commit[:10]}.\n{plan.digest}"
    )


def freeze_draft(name: StudyNameArgument, as_json: JsonFlag = False) -> None:
    """Resolve, hash and commit the plan, and print its digest."""

    _print_freeze_result(freeze_study(find_study(name)), as_json)


def amend_plan(
    name: StudyNameArgument,
    reason: Annotated[str, typer.Option(help="Why the plan changes. The audit shows it.")] = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would change.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Freeze the draft as the next version, as a disclosed deviation."""

    if not dry_run:
        return _print_freeze_result(amend_study(find_study(name), reason), as_json)
    changes = list_pending_changes(find_study(name))
    if as_json:
        return print_json({"changes": changes})
    return print_stdout(
        "\n".join(f"{change.field}: {change.before} -> {change.after}" for change in changes)
        or "Nothing would change."
    )


def request_timestamp(
    name: StudyNameArgument,
    authority: Annotated[str, typer.Option(metavar="URL", help="An RFC 3161 timestamp authority.")],
    as_json: JsonFlag = False,
) -> None:
    """Obtain an RFC 3161 timestamp for the frozen plan."""

    time = timestamp_plan(find_study(name), authority)
    if as_json:
        print_json({"study": name, "time": time})
    else:
        print_stdout(f"The authority stamped {name} at {time.isoformat(timespec='seconds')}.")


def locate_data(
    name: StudyNameArgument,
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="A table, a directory of tables, or a model directory.")
    ],
    as_json: JsonFlag = False,
) -> None:
    """Register the local path of a study's external or moved data. Files are matched by digest."""

    result = locate_external_data(find_study(name), path)
    if as_json:
        print_json(result)
    else:
        print_stdout(
            "\n".join(f"{external_name} is {local_path}" for external_name, local_path in result.items())
        )
