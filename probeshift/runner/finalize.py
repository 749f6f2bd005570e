"""Merging unit results into the cell tables, the ledger and results.json, and committing them."""

from dataclasses import dataclass, field
from pathlib import Path

from probeshift.errors import IncompleteError
from probeshift.experiments.cell_tables import CellRow, serialize_cell_table
from probeshift.experiments.protocol import list_experiments
from probeshift.plan.grid import has_ledger, list_work_units
from probeshift.plan.results import summarize_rows
from probeshift.plan.schema import Plan
from probeshift.runner.attempts import find_unfinished_attempt
from probeshift.runner.worker import read_unit_result
from probeshift.storage.manifest import Manifest, compute_file_digest, get_utc_timestamp
from probeshift.storage.paths import RunPaths, StudyPaths
from probeshift.storage.repository import Repository


@dataclass
class _MergedUnits:
    rows_by_file_name: dict[str, list[CellRow]] = field(default_factory=dict)
    ledger_lines: list[str] = field(default_factory=list)
    ledger_line_ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    source_run_ids: dict[str, str] = field(default_factory=dict)
    """For each reused unit, the run that computed it."""
    environments: list[dict[str, str]] = field(default_factory=list)


def _merge_unit_results(plan: Plan, run: RunPaths) -> _MergedUnits:
    merged = _MergedUnits()
    for unit in list_work_units(plan):
        result = read_unit_result(run, plan, unit)
        if result is None:
            raise IncompleteError(
                f"The result of unit {unit.id} is missing.", f"Run `probeshift run {plan.name}` again."
            )
        merged.rows_by_file_name.setdefault(unit.table_file_name, []).extend(result.rows)
        if lines := result.ledger.splitlines(keepends=True):
            start = len(merged.ledger_lines)
            merged.ledger_line_ranges[unit.id] = (start, start + len(lines))
            merged.ledger_lines += lines
        if result.reused_from:
            merged.source_run_ids[unit.id] = result.reused_from
        elif result.environment not in merged.environments:
            merged.environments.append(result.environment)
    return merged


def finalize_run(study: StudyPaths, plan: Plan, run: RunPaths, manifest: Manifest) -> None:
    """Analyze the stored units of `run` and commit its files with a `complete` manifest.

    Args:
        study: The study's paths.
        plan: The plan that `run` executes.
        run: The attempt to complete.
        manifest: The manifest that was committed when the attempt started.

    Raises:
        IncompleteError: A unit result is missing, or the attempt is not in progress on the current branch.
    """
    merged = _merge_unit_results(plan, run)
    tables = merged.rows_by_file_name
    rows = sorted((row for table in tables.values() for row in table), key=lambda row: row.cell)
    files: dict[Path, str] = {
        run.cells_directory / name: serialize_cell_table(table) for name, table in tables.items()
    }
    files[run.results_file] = summarize_rows(plan, rows).serialize()
    if has_ledger(plan):
        files[run.ledger_file] = "".join(merged.ledger_lines)
    completion_fields = {
        "status": "complete",
        "ended": get_utc_timestamp(),
        "environments": merged.environments,
        "reused": merged.source_run_ids,
        "ledger_lines": merged.ledger_line_ranges,
        "files": {
            path.relative_to(run.directory).as_posix(): compute_file_digest(text.encode())
            for path, text in files.items()
        },
    }
    for experiment in list_experiments(plan):
        files |= experiment.build_inherited_files(
            study, run, merged.source_run_ids, experiment.select_rows(rows)
        )
    if find_unfinished_attempt(study, plan.version) != (run, manifest):
        raise IncompleteError(
            f"The branch changed during the run, and {run.id} is not in progress on the current branch.",
            f"Finished units are kept. Switch back, then run `probeshift run {study.name}` again.",
        )
    # The manifest is written last, so that a run is never marked complete before its files exist.
    files[run.manifest_file] = manifest.model_copy(update=completion_fields).to_json_text()
    Repository(study.root).commit_files(files, f"Complete run {run.id} of {study.name}\n\n{plan.digest}")
