"""The work units and cells that a plan requires of the alignment experiment."""

from dataclasses import dataclass
from typing import override

from probeshift.data.pins import PoolPin
from probeshift.experiments.cell_ids import build_cell_id
from probeshift.experiments.private_best_of_n.plan_view import AlignmentPlan
from probeshift.experiments.work_unit import BaseWorkUnit, get_table_file_name


def list_alignment_parts(plan: AlignmentPlan) -> list[str]:
    """Return the last component of each cell id of a work unit: one curve per mechanism that `plan` registers."""
    return ["setup", *plan.components.mechanisms, "sweeps", "matches", "baseline", "deployment"]


@dataclass(frozen=True)
class PoolWorkUnit(BaseWorkUnit):
    """One pool under one reward model."""

    experiment_name = "alignment"
    runs_in_worker_process = False

    pool: PoolPin
    reward_model: str

    @property
    @override
    def stage_name(self) -> str:
        return f"Selection: {self.pool.name}"


def list_pool_units(plan: AlignmentPlan) -> list[PoolWorkUnit]:
    """Return one unit for each pool and reward model of `plan`."""
    units: list[PoolWorkUnit] = []
    for pool in plan.pins.pools:
        for reward_model in pool.reward_models:
            unit_id = build_cell_id("alignment", pool.name, reward_model)
            cells = tuple(build_cell_id(unit_id, part) for part in list_alignment_parts(plan))
            units.append(
                PoolWorkUnit(unit_id, get_table_file_name("pool", pool.name), cells, pool, reward_model)
            )
    return units
