"""One work unit of a confirmatory run: all rows of one pool and reward model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from probeshift.data.pool import HeadGuarantees, Pool, PoolPrompt
from probeshift.experiments.cell_ids import build_cell_id
from probeshift.experiments.methods import get_method
from probeshift.experiments.private_best_of_n.config import MechanismName
from probeshift.experiments.private_best_of_n.deployment import (
    compute_privitp_costs,
    simulate_deployment,
    write_ledger,
)
from probeshift.experiments.private_best_of_n.grid import PoolWorkUnit, list_alignment_parts
from probeshift.experiments.private_best_of_n.matched_baselines import compute_matched_baselines
from probeshift.experiments.private_best_of_n.output_perturbation import simulate_output_perturbation
from probeshift.experiments.private_best_of_n.plan_view import AlignmentPlan, list_private_mechanisms
from probeshift.experiments.private_best_of_n.records import (
    AlignmentRow,
    BaselineRow,
    CurveRow,
    DeploymentRow,
    MatchRow,
    SetupRow,
    SweepRow,
    get_sensitivity_basis,
)
from probeshift.experiments.private_best_of_n.reward_scaling import (
    PoolNotMeasurableError,
    get_head_guarantees,
)
from probeshift.experiments.private_best_of_n.selection_probabilities.prompts import (
    ACCURACY_INDEX,
    PROXY_REWARD_INDEX,
    ExpectedOutcome,
)
from probeshift.experiments.private_best_of_n.simulation import PoolSimulation, round_array_for_storage
from probeshift.experiments.private_best_of_n.simulator import SIMULATORS
from probeshift.experiments.private_best_of_n.sweeps import run_noise_sweep
from probeshift.privacy.ledger import OpenEvent
from probeshift.privacy.mechanism import MechanismOverrides
from probeshift.stats.estimate import round_for_storage

RowFields = dict[str, Any]

_ROW_TYPES: dict[str, type[AlignmentRow]] = {
    "setup": SetupRow,
    "sweeps": SweepRow,
    "matches": MatchRow,
    "baseline": BaselineRow,
    "deployment": DeploymentRow,
}


def _build_unmeasurable_fields(error: PoolNotMeasurableError) -> RowFields:
    return {"status": "not measurable", "reason": str(error)}


def _build_setup_fields(
    simulation: PoolSimulation, held_out: Sequence[PoolPrompt], head: HeadGuarantees | None
) -> RowFields:
    scaler, base_means = simulation.reward_scaler, simulation.prompt_set.compute_base_policy_means()
    scores = np.concatenate([prompt.scores[scaler.reward_model] for prompt in held_out])
    return {
        "bounds": scaler.bounds,
        "gold_bounds": scaler.gold_bounds,
        "clipped_share": round_for_storage(
            np.mean((scores < scaler.bounds[0]) | (scores > scaler.bounds[1]))
        ),
        "missing_share": round_for_storage(np.isnan(scores).mean()),
        "smallest_pool": min(len(prompt.true_reward) for prompt in held_out),
        "head_sensitivity": head and scaler.scale_sensitivity(head.raw_sensitivity),
        "base_proxy_reward": round_for_storage(
            base_means[simulation.reported_slice, PROXY_REWARD_INDEX].mean()
        ),
        "base_accuracy": round_array_for_storage(base_means[simulation.reported_slice, ACCURACY_INDEX]),
        "dev_base_accuracy": round_array_for_storage(base_means[simulation.dev_slice, ACCURACY_INDEX]),
        **_build_regret_fields(simulation),
    }


def _build_regret_fields(simulation: PoolSimulation) -> RowFields:
    """Return the per-prompt inputs of the regret bound. The optimal policy is uniform on the best candidates."""
    fields: dict[str, list[float]] = {"best_accuracy": [], "coverage": [], "reward_error": []}
    for prompt in simulation.prompt_set.prompts[simulation.reported_slice]:
        true_rewards = prompt.values[ACCURACY_INDEX]
        errors = prompt.rewards / simulation.reward_scaler.reward_max - true_rewards
        fields["best_accuracy"].append(round_for_storage(true_rewards.max()))
        fields["coverage"].append(round_for_storage(1 / np.mean(true_rewards == true_rewards.max())))
        fields["reward_error"].append(round_for_storage(np.mean(errors**2) ** 0.5))
    return fields


def _build_accuracy_fields(
    simulation: PoolSimulation, mechanism: MechanismName, outcome: ExpectedOutcome
) -> RowFields:
    """Return the fields of a `CurveRow` that the hypotheses read."""
    n, compare_n = simulation.settings.n, simulation.settings.get_compare_n()
    dev, held_out = (
        outcome.means[prompt_slice, :, ACCURACY_INDEX]
        for prompt_slice in (simulation.dev_slice, simulation.reported_slice)
    )
    dev_accuracy = round_array_for_storage(dev.mean(axis=0))
    simulator = SIMULATORS.get(mechanism)
    stored_n = simulator.list_stored_n(simulation.settings, dev_accuracy)
    return {
        "dev_accuracy": dev_accuracy,
        "prompt_accuracy": {
            str(count): round_array_for_storage(held_out[:, n.index(count)]) for count in stored_n
        },
        "dev_prompt_accuracy": round_array_for_storage(dev[:, n.index(compare_n)])
        if simulator.stores_dev_prompt_accuracy
        else [],
        "prompt_curves": list(map(round_array_for_storage, held_out.T))
        if simulator.stores_prompt_curves
        else [],
    }


def _build_deployment_fields(
    simulation: PoolSimulation,
    unit: PoolWorkUnit,
    plan: AlignmentPlan,
    proven: bool,
    ledger_directory: Path,
    overrides: MechanismOverrides,
) -> RowFields:
    deployments, ledgers = [], []
    for name in list_private_mechanisms(plan):
        mechanism = plan.privacy.build_mechanism(name, simulation.settings.deploy_n, overrides)
        open_event = OpenEvent.from_settings(simulation.privacy, build_cell_id(unit.id, name), proven=proven)
        ledgers.append(write_ledger(simulation, mechanism, open_event, ledger_directory / f"{name}.jsonl"))
        deployments += simulate_deployment(simulation, mechanism, plan.components.accounting_rules)
    return {"deployments": deployments, "ledgers": ledgers, **compute_privitp_costs(simulation, overrides)}


def _compute_row_fields(
    pool: Pool, unit: PoolWorkUnit, plan: AlignmentPlan, ledger_directory: Path, overrides: MechanismOverrides
) -> dict[str, RowFields]:
    if not unit.pool.held_out:
        raise PoolNotMeasurableError(f"The pool {pool.name} has no held-out prompt.", "Add prompts.")
    simulation = PoolSimulation.from_pool(pool, unit.reward_model, plan, unit.pool.dev, unit.pool.held_out)
    held_out = pool.select_prompts(unit.pool.held_out)
    head = get_head_guarantees(held_out[0], unit.reward_model, plan.privacy)
    parts = {"setup": _build_setup_fields(simulation, held_out, head)}
    proven = get_sensitivity_basis(plan.privacy, parts["setup"]["head_sensitivity"]) == "proven"
    parts["deployment"] = _build_deployment_fields(
        simulation, unit, plan, proven, ledger_directory, overrides
    )

    outcomes = simulation.compute_outcomes(plan.components.mechanisms)
    gaussian = simulation.compute_gaussian_outcome(simulation.settings.n, plan.privacy.privbon.sigma)
    gaussian_curve, *curves = simulation.build_curves([gaussian, *outcomes.values()])
    for (mechanism, outcome), curve in zip(outcomes.items(), curves, strict=True):
        parts[mechanism] = {"points": curve, **_build_accuracy_fields(simulation, mechanism, outcome)}
    points, privbon_accuracy = run_noise_sweep(simulation, overrides)
    parts["sweeps"] = {"points": points, "privbon_accuracy": privbon_accuracy, "gaussian": gaussian_curve}
    parts["matches"] = compute_matched_baselines(
        simulation, outcomes["privitp"], plan.components.accounting_rules, overrides
    )
    try:
        parts["baseline"] = simulate_output_perturbation(simulation, held_out)
    except PoolNotMeasurableError as error:
        parts["baseline"] = _build_unmeasurable_fields(error)
    return parts


def simulate_pool(
    pool: Pool,
    unit: PoolWorkUnit,
    plan: AlignmentPlan,
    ledger_directory: Path,
) -> list[AlignmentRow]:
    """Simulate the mechanisms and accounting rules that `plan` registers.

    Args:
        pool: The scored candidate pool.
        unit: The pool's pin and the reward model.
        plan: The frozen plan. Its method version selects the cost functions.
        ledger_directory: Receives one `MECHANISM.jsonl` per private mechanism, if the unit is measurable.

    Returns:
        The rows, in the order of the unit's cells.

    Raises:
        InputError: The plan lists a mechanism or rule that is not registered.
    """
    for name in list_private_mechanisms(plan):
        (ledger_directory / f"{name}.jsonl").unlink(missing_ok=True)
    overrides = get_method(plan.method_version).mechanism_overrides
    try:
        parts = _compute_row_fields(pool, unit, plan, ledger_directory, overrides)
    except PoolNotMeasurableError as error:
        parts = dict.fromkeys(list_alignment_parts(plan), _build_unmeasurable_fields(error))
    rows: list[AlignmentRow] = []
    for part in list_alignment_parts(plan):
        fields = {
            "cell": build_cell_id(unit.id, part),
            "pool": unit.pool.name,
            "reward_model": unit.reward_model,
        }
        if part not in _ROW_TYPES:
            fields["mechanism"] = part
        rows.append(_ROW_TYPES.get(part, CurveRow).model_validate(fields | parts[part]))
    return rows
