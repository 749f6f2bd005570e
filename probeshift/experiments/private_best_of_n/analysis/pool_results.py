"""Group the stored rows by pool and reward model, and validate their shapes against the plan."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product

from probeshift.experiments.cell_ids import build_cell_id
from probeshift.experiments.private_best_of_n.analysis import reasons
from probeshift.experiments.private_best_of_n.config import AlignmentSettings, MechanismName
from probeshift.experiments.private_best_of_n.grid import PoolWorkUnit, list_alignment_parts, list_pool_units
from probeshift.experiments.private_best_of_n.plan_view import AlignmentPlan, list_private_mechanisms
from probeshift.experiments.private_best_of_n.records import (
    AlignmentRow,
    BaselineRow,
    CurvePoint,
    CurveRow,
    DeploymentRecord,
    DeploymentRow,
    MatchRow,
    SetupRow,
    SweepRow,
    select_best_n,
)
from probeshift.privacy.config import AccountingRule, PrivateMechanismName


@dataclass(frozen=True)
class MeasuredUnit:
    """The complete rows of one pool and reward model."""

    unit: PoolWorkUnit
    setup: SetupRow
    curves: dict[MechanismName, CurveRow]
    sweeps: SweepRow
    matches: MatchRow
    baseline: BaselineRow
    deployment: DeploymentRow
    deployments: dict[tuple[PrivateMechanismName, AccountingRule], DeploymentRecord]

    def get_prompt_accuracies(self, mechanism: MechanismName, n: int) -> list[float]:
        """Return the accuracy per held-out prompt, or an empty list if it is not stored for `n`."""
        row = self.curves[mechanism]
        if row.prompt_curves:
            return row.prompt_curves[[point.n for point in row.points].index(n)]
        return row.prompt_accuracy.get(str(n), [])

    def get_curve_point(self, mechanism: MechanismName, n: int) -> CurvePoint:
        """Return the point of the curve of `mechanism` at `n`."""
        return next(point for point in self.curves[mechanism].points if point.n == n)


@dataclass(frozen=True)
class UnmeasuredUnit:
    """A work unit whose rows are missing, malformed or not measurable."""

    unit: PoolWorkUnit
    reason: str


UnitResult = MeasuredUnit | UnmeasuredUnit


def _has_planned_shape(result: MeasuredUnit, plan: AlignmentPlan, settings: AlignmentSettings) -> bool:
    """Return whether every list has the length that the plan implies."""
    n, matches, sweeps = settings.n, result.matches, result.sweeps
    axes = [sweeps.gaussian, *(row.points for row in result.curves.values())]
    rows_by_n = [result.curves["bon"].dev_accuracy, *sweeps.privbon_accuracy]
    if any([point.n for point in axis] != n for axis in axes) or any(len(row) != len(n) for row in rows_by_n):
        return False
    prompt_curves = result.curves["bon"].prompt_curves
    if any(len(row.prompt_curves) not in (0, len(n)) for row in result.curves.values()):
        return False
    held_out_rows = [
        result.setup.base_accuracy,
        result.get_prompt_accuracies("bon", select_best_n(n, result.curves["bon"].dev_accuracy)),
        result.get_prompt_accuracies("bon", n[-1]),
        result.get_prompt_accuracies("privbon", n[-1]),
        result.get_prompt_accuracies("itp", settings.get_compare_n()),
        result.get_prompt_accuracies("privitp", settings.get_compare_n()),
        *(baseline.prompt_accuracy for baseline in (matches.equal_sigma, matches.equal_rho) if baseline),
        *([matches.equal_gain.prompt_accuracy] if matches.equal_gain else []),
    ]
    # Method 1 runs lack these lists.
    setup = result.setup
    regret_rows = [setup.best_accuracy, setup.coverage, setup.reward_error]
    held_out_rows += [*prompt_curves, *(regret_rows if any(regret_rows) else [])]
    if prompt_epsilons := result.deployment.privitp_prompt_epsilon:
        held_out_rows.append(prompt_epsilons)
    dev_rows = [result.setup.dev_base_accuracy, result.curves["itp"].dev_prompt_accuracy]
    seed_counts = [
        len(row)
        for deployment in result.deployments.values()
        for row in (deployment.queries, deployment.spent, deployment.accuracy)
    ]
    return (
        all(len(row) == len(result.unit.pool.held_out) > 0 for row in held_out_rows)
        and all(len(row) == len(result.unit.pool.dev) > 0 for row in dev_rows)
        and set(result.deployments)
        == set(product(list_private_mechanisms(plan), plan.components.accounting_rules))
        and set(seed_counts) == {settings.deploy_seeds}
        and len(sweeps.privbon_accuracy) == len(settings.sigma_sweep)
    )


def _build_unit_result(
    unit: PoolWorkUnit,
    rows_by_cell: dict[str, AlignmentRow],
    plan: AlignmentPlan,
    settings: AlignmentSettings,
) -> UnitResult:
    rows = {part: rows_by_cell.get(build_cell_id(unit.id, part)) for part in list_alignment_parts(plan)}
    curves = {name: row for name in plan.components.mechanisms if isinstance(row := rows[name], CurveRow)}
    match rows["setup"], rows["sweeps"], rows["matches"], rows["baseline"], rows["deployment"]:
        case SetupRow(status="not measurable", reason=reason), *_:
            return UnmeasuredUnit(unit, reason or reasons.NOT_MEASURABLE.format())
        case (
            SetupRow() as setup,
            SweepRow() as sweeps,
            MatchRow() as matches,
            BaselineRow() as baseline,
            DeploymentRow() as deployment,
        ) if len(curves) == len(plan.components.mechanisms):
            deployments = {
                (deployment.mechanism, deployment.rule): deployment for deployment in deployment.deployments
            }
            result = MeasuredUnit(unit, setup, curves, sweeps, matches, baseline, deployment, deployments)
            return (
                result
                if _has_planned_shape(result, plan, settings)
                else UnmeasuredUnit(unit, reasons.INVALID_SHAPE.format())
            )
    return UnmeasuredUnit(unit, reasons.MISSING_CELLS.format())


def collect_unit_results(
    plan: AlignmentPlan, settings: AlignmentSettings, rows: Iterable[AlignmentRow]
) -> list[UnitResult]:
    """Return one result per pool and reward model in `plan`, whichever `rows` are stored."""
    rows_by_cell = {row.cell: row for row in rows}
    return [_build_unit_result(unit, rows_by_cell, plan, settings) for unit in list_pool_units(plan)]
