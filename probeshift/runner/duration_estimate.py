"""Duration estimates for two CPU cores and an empty cache."""

from collections.abc import Iterable

from probeshift.experiments.protocol import list_experiments
from probeshift.experiments.work_unit import BaseWorkUnit
from probeshift.plan.grid import list_work_units
from probeshift.plan.schema import Plan
from probeshift.storage.events import StageEstimate


def estimate_seconds(plan: Plan, units: Iterable[BaseWorkUnit]) -> float:
    """Estimate the total duration of `units`, which belong to `plan`."""
    experiments = {experiment.name: experiment for experiment in list_experiments(plan)}
    return sum(experiments[unit.experiment_name].estimate_unit_seconds(unit) for unit in units)


def estimate_stages(plan: Plan) -> list[StageEstimate]:
    """Return the unit count and estimated duration of each stage of `plan`, in execution order."""
    units_by_stage: dict[str, list[BaseWorkUnit]] = {}
    for unit in list_work_units(plan):
        units_by_stage.setdefault(unit.stage_name, []).append(unit)
    return [
        StageEstimate(name=name, units=len(units), seconds=estimate_seconds(plan, units))
        for name, units in units_by_stage.items()
    ]
