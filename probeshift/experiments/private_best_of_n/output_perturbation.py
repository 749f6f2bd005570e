"""Output perturbation (Chaudhuri, Monteleoni and Sarwate 2011): noise added once to a head's weights."""

from collections.abc import Sequence
from typing import Any

from probeshift.data.pool import PoolPrompt
from probeshift.experiments.private_best_of_n.reward_scaling import PoolNotMeasurableError
from probeshift.experiments.private_best_of_n.selection_probabilities.argmax import compute_best_of_n_means
from probeshift.experiments.private_best_of_n.selection_probabilities.prompts import (
    ACCURACY_INDEX,
    PROXY_REWARD_INDEX,
)
from probeshift.experiments.private_best_of_n.simulation import PoolSimulation
from probeshift.privacy.accountants.zcdp import compute_zcdp_rho
from probeshift.serving.sensitivity import compute_output_perturbation_tau
from probeshift.stats.estimate import round_for_storage, round_significant_digits


def simulate_output_perturbation(
    simulation: PoolSimulation, held_out: Sequence[PoolPrompt]
) -> dict[str, Any]:
    """Simulate Best-of-N with a perturbed linear head.

    Weights w + tau z give a candidate the score r + tau (z . features). The pool stores draws of z . features.

    Args:
        simulation: The pool and its settings.
        held_out: The held-out prompts.

    Returns:
        The fields of a `BaselineRow`.

    Raises:
        PoolNotMeasurableError: The scores are not from a linear head, or the budget converts to rho = 0.
    """
    scaler, privacy = simulation.reward_scaler, simulation.privacy
    model = scaler.reward_model
    head = held_out[0].heads.get(model)
    if head is None or head.weight_sensitivity is None or model not in held_out[0].noise_projections:
        raise PoolNotMeasurableError("Output perturbation needs a pool scored by a linear head.")
    tau = compute_output_perturbation_tau(head.weight_sensitivity, privacy)
    if tau is None:
        raise PoolNotMeasurableError("The budget is too small to perturb the weights.")
    accuracy, proxy_reward = [], []
    for draw in range(held_out[0].noise_projections[model].shape[1]):
        noisy_prompts = (
            scaler.rank_by_scores(
                prompt.scores[model] + tau * prompt.noise_projections[model][:, draw], prompt
            )
            for prompt in held_out
        )
        means = compute_best_of_n_means(noisy_prompts, [simulation.settings.deploy_n]).mean(axis=(0, 1))
        accuracy.append(round_for_storage(means[ACCURACY_INDEX]))
        proxy_reward.append(round_for_storage(means[PROXY_REWARD_INDEX]))
    rho = compute_zcdp_rho(privacy.epsilon, privacy.delta)
    return {
        "rho": round_significant_digits(rho),
        "tau": round_significant_digits(tau),
        "accuracy": accuracy,
        "proxy_reward": proxy_reward,
    }
