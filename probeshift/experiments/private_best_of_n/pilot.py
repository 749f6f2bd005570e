"""Exploratory simulation on the dev prompts of one pool, for choosing sigma and beta before the freeze."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from probeshift.data.pool import Pool
from probeshift.experiments.private_best_of_n.config import MechanismName
from probeshift.experiments.private_best_of_n.plan_view import AlignmentDraft
from probeshift.experiments.private_best_of_n.records import CurvePoint, IntervalBounds, SweepPoint
from probeshift.experiments.private_best_of_n.selection_probabilities.prompts import ACCURACY_INDEX
from probeshift.experiments.private_best_of_n.simulation import PoolSimulation
from probeshift.experiments.private_best_of_n.sweeps import run_noise_sweep
from probeshift.privacy.config import PrivateMechanismName
from probeshift.privacy.mechanism import MECHANISMS
from probeshift.schema import Record
from probeshift.stats.estimate import round_for_storage


class PoolPilotResult(Record):
    """Results on the dev prompts. The suggestions are selected on the same prompts, so they are optimistic."""

    exploratory: Literal[True] = True
    pool: str
    reward_model: str
    prompts: int
    bounds: IntervalBounds
    base_accuracy: float
    curves: dict[MechanismName, list[CurvePoint]]
    sweeps: list[SweepPoint]
    suggested: dict[PrivateMechanismName, SweepPoint]
    """By mechanism, the most accurate sweep point that passes the freeze checks, if any does."""


def _can_freeze_point(simulation: PoolSimulation, point: SweepPoint) -> bool:
    privacy = simulation.privacy
    mechanism = privacy.build_mechanism(point.mechanism, simulation.settings.deploy_n)
    cost = (
        replace(mechanism, **point.model_dump(include={"beta"}, exclude_none=True))
        .replace_sigma(point.sigma)
        .worst_case_cost
    )
    return cost.epsilon <= privacy.get_max_query_epsilon(
        point.mechanism
    ) and privacy.create_accountant().can_admit_query(0, cost)


def run_pool_pilot(
    pool: Pool, dev_ids: Sequence[str], reward_model: str, draft: AlignmentDraft
) -> PoolPilotResult:
    """Simulate all registered mechanisms on the dev prompts only.

    Args:
        pool: The scored candidate pool.
        dev_ids: The ids of the dev prompts.
        reward_model: The name of the scores to use.
        draft: The study's settings.

    Returns:
        The curves, the sweeps and the suggested settings.

    Raises:
        InputError: The dev prompts cannot be simulated.
    """
    simulation = PoolSimulation.from_pool(pool, reward_model, draft, dev_ids, held_out_ids=[])
    outcomes = simulation.compute_outcomes()
    points, _ = run_noise_sweep(simulation)
    suggested: dict[PrivateMechanismName, SweepPoint] = {}
    # Later points overwrite earlier ones, so accuracy ties go to the largest sigma, which costs least.
    for point in sorted(points, key=lambda point: (point.accuracy, point.sigma)):
        if point.mechanism in MECHANISMS and _can_freeze_point(simulation, point):
            suggested[point.mechanism] = point
    return PoolPilotResult(
        pool=pool.name,
        reward_model=reward_model,
        prompts=len(dev_ids),
        bounds=simulation.reward_scaler.bounds,
        base_accuracy=round_for_storage(
            simulation.prompt_set.compute_base_policy_means()[:, ACCURACY_INDEX].mean()
        ),
        curves=dict(zip(outcomes, simulation.build_curves(list(outcomes.values())), strict=True)),
        sweeps=points,
        suggested=suggested,
    )
