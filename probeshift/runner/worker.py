"""Running units resumably: each result is written atomically to its own file and is never recomputed."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from probeshift.errors import IncompleteError, InputError, format_error
from probeshift.experiments.cell_tables import UnitResult
from probeshift.experiments.work_unit import BaseWorkUnit
from probeshift.files import write_atomically
from probeshift.plan.schema import Plan
from probeshift.runner.duration_estimate import estimate_stages
from probeshift.runner.executor import UnitExecutor
from probeshift.runner.parallel import UnitFailure, compute_units
from probeshift.storage.events import EventLog
from probeshift.storage.json_records import read_record
from probeshift.storage.paths import RunPaths, create_ignored_directory


def read_unit_result(run: RunPaths, plan: Plan, unit: BaseWorkUnit) -> UnitResult | None:
    """Return the stored result of `unit`, or None if it is missing, corrupt or from another plan."""
    try:
        result = read_record(UnitResult, run.get_unit_file(unit.id))
    except FileNotFoundError, InputError:
        return None
    return result if (result.unit, result.plan_digest) == (unit.id, plan.digest) else None


def write_unit_result(run: RunPaths, result: UnitResult) -> None:
    """Write `result` atomically to the work directory of `run`."""
    write_atomically(run.get_unit_file(result.unit), result.model_dump_json())


@contextmanager
def open_event_log(run: RunPaths, plan: Plan) -> Iterator[EventLog]:
    """Open this process's event log, and end it with a `finished`, `cancelled` or `error` event."""
    create_ignored_directory(run.work_directory)
    log = EventLog(run.events_directory, estimate_stages(plan))
    try:
        yield log
    except KeyboardInterrupt:
        log.write_event("cancelled", "Cancelled. Finished units are kept.")
        raise
    except Exception as error:
        log.write_event("error", format_error(error))
        raise
    else:
        log.write_event("finished")
    finally:
        log.close()


def run_missing_units(
    run: RunPaths, units: Sequence[BaseWorkUnit], executor: UnitExecutor, log: EventLog
) -> None:
    """Compute and store each of `units` that has no stored result.

    Args:
        run: The attempt whose work directory stores the results.
        units: The units of the run or of one shard.
        executor: Computes the units.
        log: Receives a `done` or `failed` event for each unit.

    Raises:
        IncompleteError: At least one unit failed. The other units are computed first.
    """
    missing_units = []
    for unit in units:
        if read_unit_result(run, executor.plan, unit):
            log.write_event("done", unit=unit.id, stage=unit.stage_name, computed=False)
        else:
            missing_units.append(unit)
    if stored_count := len(units) - len(missing_units):
        log.write_event("note", f"{stored_count} of {len(units)} units are already done.")
    failure_messages = []
    with closing(compute_units(executor, run, missing_units)) as outcomes:
        for unit, outcome in outcomes:
            if isinstance(outcome, UnitFailure):
                failure_messages.append(f"{unit.id}: {outcome.message}")
                log.write_event("failed", f"Failed {failure_messages[-1]}", unit=unit.id)
                write_atomically(run.get_unit_file(unit.id).with_suffix(".error"), outcome.traceback_text)
            else:
                write_unit_result(run, outcome)
                log.write_event("done", f"Done {unit.id}", unit=unit.id, stage=unit.stage_name)
    if failure_messages:
        raise IncompleteError(
            f"{len(failure_messages)} of {len(units)} units failed. The first was {failure_messages[0]}",
            f"Finished units are kept; `probeshift run {executor.plan.name}` retries the rest.",
        )
