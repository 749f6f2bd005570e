"""Exploratory commands: `pilot` and `explore`."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from probeshift.cli import sources
from probeshift.cli.output import (
    DeviceOption,
    JsonFlag,
    StudyNameArgument,
    TrustPluginsFlag,
    print_json,
    print_report_table,
    print_stderr,
    print_stdout,
    print_table,
    show_progress_bar,
)
from probeshift.cli.plan import SetOption, find_study, parse_settings
from probeshift.data import source_parsing
from probeshift.data.source_parsing import TableInput
from probeshift.errors import HeldOutDataError, InputError
from probeshift.experiments.plugin_trust import trust_plugins
from probeshift.text import format_number, pluralize
lazy from probeshift.experiments.probe_stability.report.summary_tables import (
    build_cell_table,
    build_transfer_table,
    list_varying_site_columns,
)
lazy from probeshift.experiments.probe_stability.transfer.jackknife import RESAMPLING_DESCRIPTION
lazy from probeshift.schema import Record
lazy from probeshift.storage.paths import EXPOSURE_DIRECTORY
lazy from probeshift.study.explore import ExplorationResult, run_exploration
lazy from probeshift.study.pilot import run_pilot


def pilot_draft(
    name: StudyNameArgument,
    device: DeviceOption = None,
    trusts_plugins: TrustPluginsFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Run the draft on its dev concepts and dev prompts only. The pilot is recorded for the audit."""

    with trust_plugins(trusts_plugins), show_progress_bar("Pilot") as on_progress:
        report = run_pilot(find_study(name), device, on_progress)
    if as_json:
        return print_json(report)
    if report.cells:
        print_report_table(build_cell_table(report.cells, "Dev cells (exploratory)"))
    rows = [
        [
            pool.pool,
            pool.reward_model,
            mechanism,
            f"{point.sigma:g}",
            format_number(point.beta, 2),
            format_number(point.epsilon, 2),
            format_number(pool.base_accuracy),
            format_number(point.accuracy),
        ]
        for pool in report.pools
        for mechanism, point in pool.suggested.items()
    ]
    if rows:
        header = ["pool", "reward model", "mechanism", "sigma", "beta", "worst epsilon", "base", "accuracy"]
        print_table(
            "Suggested noise: the best on dev prompts within each maximum epsilon (exploratory)", header, rows
        )
    return print_stdout("A pilot is exploratory: it tests no hypothesis, and the audit lists it.")


def _confirm_held_out_access(error: HeldOutDataError) -> None:
    """Ask whether to proceed. Raise `error` without a terminal, and `InputError` if the user declines."""
    if not sys.stdin.isatty():
        raise error
    print_stderr(error.message)
    try:
        typer.confirm("Explore these rows anyway?", abort=True, err=True)
    except typer.Abort:
        raise InputError("Nothing was explored or recorded.") from None


def explore_concept(
    tables: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help=f"{sources.TABLE_HELP} {sources.CONCEPT_TABLE_HELP}"),
    ],
    model: Annotated[str, typer.Option(metavar="ID", help="A Hub id, ID@REVISION or a directory.")],
    concept: Annotated[
        str | None, typer.Option(help="The concept name, if the file contains several.")
    ] = None,
    settings: SetOption = None,
    column: sources.ColumnOption = None,
    shift: sources.ShiftOption = None,
    shift_by_length: sources.ShiftByLengthOption = None,
    sheet: sources.SheetOption = None,
    no_header: sources.NoHeaderFlag = False,
    allow_held_out: Annotated[
        bool, typer.Option("--allow-held-out", help="Explore rows that a study holds out, without asking.")
    ] = False,
    encoding: sources.EncodingOption = None,
    trusts_plugins: TrustPluginsFlag = False,
    device: DeviceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Compute one concept's cells with intervals. In a repository, its rows are recorded for the audit."""
    locations = source_parsing.get_cwd_locations()
    concept_sources = [
        source
        for table in tables
        for source in TableInput(
            table, column, sheet, no_header, shift, encoding, shift_by_length
        ).to_concept_sources(locations)
    ]

    def explore_source(is_held_out_allowed: bool) -> ExplorationResult:
        with trust_plugins(trusts_plugins), show_progress_bar("Exploring") as on_progress:
            return run_exploration(
                concept_sources,
                locations,
                model,
                parse_settings(settings),
                concept_name=concept,
                allow_held_out=is_held_out_allowed,
                device=device,
                on_progress=on_progress,
            )

    try:
        exploration = explore_source(allow_held_out)
    except HeldOutDataError as error:
        _confirm_held_out_access(error)
        exploration = explore_source(True)
    if exploration.dropped_row_count:
        print_stderr(
            f"Dropped {pluralize(exploration.dropped_row_count, 'row')}. `probeshift data check` gives the cause."
        )
    for root in exploration.recorded_project_roots:
        print_stderr(
            f"Recorded fingerprints of the explored rows in {root / EXPOSURE_DIRECTORY}, for the audit."
        )
    for study in exploration.recorded_study_names:
        print_stderr(f"Recorded as a pilot of {study}, which can no longer freeze this concept as held out.")
    pairs = list(zip(exploration.cells, exploration.intervals, strict=True))
    if as_json:
        cells = [cell.model_dump(exclude={"role"}) | {"intervals": estimates} for cell, estimates in pairs]
        tables_by_key: dict[str, Sequence[Record]] = {
            "transfer": exploration.transfer,
            "domain_matrix": exploration.domain_matrix,
        }
        records = {key: [record.model_dump() for record in table] for key, table in tables_by_key.items()}
        return print_json(
            {"exploratory": True, "cells": cells, **records, "intervals": RESAMPLING_DESCRIPTION}
        )
    title = f"{exploration.cells[0].concept} in {exploration.cells[0].model} (exploratory)"
    print_report_table(build_transfer_table(exploration.transfer, title))
    site_columns = list_varying_site_columns(exploration.cells)
    reasons = [
        f"{', '.join(str(getattr(cell, key)) for key in ('shift', *site_columns, 'estimator'))}: {cell.reason}"
        for cell in exploration.cells
        if cell.reason
    ]
    return print_stdout("\n".join([*reasons, RESAMPLING_DESCRIPTION]))
