"""Copying the results of units whose inputs and method are unchanged from earlier plan versions."""

from probeshift.experiments.cell_tables import CellRow, UnitResult, read_cell_rows
from probeshift.plan.grid import get_unit_inputs, has_ledger, list_work_units
from probeshift.plan.schema import Plan
from probeshift.plan.serialization import read_plan
from probeshift.runner.worker import read_unit_result, write_unit_result
from probeshift.storage.manifest import get_effective_run
from probeshift.storage.paths import RunPaths, StudyPaths
from probeshift.storage.run_files import read_verified_file


def _has_all_fields(row: CellRow) -> bool:
    """Return False for a row that predates a field, since copying it would store the default as a result."""
    return row.model_dump(exclude_unset=True) == row.model_dump()


def reuse_units(study: StudyPaths, plan: Plan, run: RunPaths) -> int:
    """Copy each reusable unit from the newest complete run that contains it.

    Args:
        study: The study's paths.
        plan: The plan that `run` executes.
        run: The attempt whose work directory receives the results.

    Returns:
        The number of units copied.
    """
    missing_units = {unit.id: unit for unit in list_work_units(plan) if not read_unit_result(run, plan, unit)}
    reused_count = 0
    for version in range(plan.version - 1, 0, -1):
        effective_run = get_effective_run(study, version)
        if effective_run is None or effective_run[1].status != "complete":
            continue
        source_run, manifest = effective_run
        source_plan = read_plan(study.get_plan_file(version))
        rows_by_cell = read_cell_rows(source_run, manifest)
        ledger_lines = []
        if has_ledger(source_plan):
            ledger_lines = (
                read_verified_file(source_run, manifest, source_run.ledger_file).decode().splitlines()
            )
        for source_unit in list_work_units(source_plan):
            unit = missing_units.get(source_unit.id)
            if unit is None or get_unit_inputs(source_plan, source_unit) != get_unit_inputs(plan, unit):
                continue
            rows = [rows_by_cell[cell] for cell in unit.cell_ids]
            if not all(map(_has_all_fields, rows)):
                continue
            start, stop = manifest.ledger_lines.get(unit.id, (0, 0))
            result = UnitResult(
                unit=unit.id,
                plan_digest=plan.digest,
                rows=rows,
                ledger="".join(f"{line}\n" for line in ledger_lines[start:stop]),
                reused_from=manifest.reused.get(unit.id, source_run.id),
            )
            write_unit_result(run, result)
            del missing_units[unit.id]
            reused_count += 1
    return reused_count
