"""The grid: the work units of a plan's experiments, and the cells that each unit must store."""

from probeshift.experiments.protocol import AnyExperiment, list_experiments
from probeshift.experiments.work_unit import BaseWorkUnit
from probeshift.plan.schema import Plan


def list_work_units(plan: Plan) -> list[BaseWorkUnit]:
    """Return the units of `plan` in execution order, starting with those that run in the main process."""
    units = [unit for experiment in list_experiments(plan) for unit in experiment.list_work_units()]
    return sorted(units, key=lambda unit: unit.runs_in_worker_process)


def get_unit_experiment(plan: Plan, unit: BaseWorkUnit) -> AnyExperiment:
    """Return the experiment of `plan` that `unit` belongs to."""
    return next(
        experiment for experiment in list_experiments(plan) if experiment.name == unit.experiment_name
    )


def get_unit_inputs(plan: Plan, unit: BaseWorkUnit) -> tuple[object, ...]:
    """Return every value that the rows of `unit` depend on. An amended plan reuses units with equal inputs."""
    return (
        plan.method_version,
        plan.seed,
        unit.cell_ids,
        *get_unit_experiment(plan, unit).get_unit_inputs(unit),
    )


def has_ledger(plan: Plan) -> bool:
    """Return whether a run of `plan` stores ledger.jsonl."""
    return any(experiment.writes_ledger for experiment in list_experiments(plan))
