"""Baselines for the plan's PrivITP: PrivBoN at equal sigma and rho at `compare_n`, and equal gain at `deploy_n`."""

import math
from collections.abc import Sequence
from typing import Any

from scipy.optimize import brentq

from probeshift.experiments.private_best_of_n.config import MIN_NOISE_FRACTION
from probeshift.experiments.private_best_of_n.records import MatchedBaseline
from probeshift.experiments.private_best_of_n.selection_probabilities.argmax import (
    compute_noisy_best_of_n_means,
)
from probeshift.experiments.private_best_of_n.selection_probabilities.interpolation import Float64Array
from probeshift.experiments.private_best_of_n.selection_probabilities.prompts import (
    ACCURACY_INDEX,
    PROXY_REWARD_INDEX,
    ExpectedOutcome,
)
from probeshift.experiments.private_best_of_n.simulation import PoolSimulation, round_array_for_storage
from probeshift.privacy import PrivBoN, PrivITP
from probeshift.privacy.mechanism import NO_OVERRIDES, MechanismOverrides
from probeshift.stats.estimate import round_for_storage, round_significant_digits

# A proxy gain below this fraction of reward_max is dominated by rounding error.
_MIN_GAIN_FRACTION = 1e-4


def _compute_privbon_means(simulation: PoolSimulation, sigma: float, n: int) -> Float64Array:
    return compute_noisy_best_of_n_means(simulation.prompt_set, [n], sigma)[simulation.reported_slice, 0]


def _build_baseline(simulation: PoolSimulation, privbon: PrivBoN, sigma: float, n: int) -> MatchedBaseline:
    means, cost = _compute_privbon_means(simulation, sigma, n), privbon.replace_sigma(sigma).worst_case_cost
    return MatchedBaseline(
        sigma=sigma,
        epsilon=round_significant_digits(cost.epsilon),
        rho=round_significant_digits(cost.rho),
        proxy_reward=round_for_storage(means[:, PROXY_REWARD_INDEX].mean()),
        prompt_accuracy=round_array_for_storage(means[:, ACCURACY_INDEX]),
    )


def _find_sigma_for_proxy_reward(simulation: PoolSimulation, target: float) -> float | None:
    """Return the sigma at which PrivBoN's proxy reward, which decreases in sigma, equals `target`."""
    reward_max = simulation.reward_scaler.reward_max
    base_means = simulation.prompt_set.compute_base_policy_means()[simulation.reported_slice]
    if target - base_means[:, PROXY_REWARD_INDEX].mean() < _MIN_GAIN_FRACTION * reward_max:
        return None

    def compute_residual(log_sigma: float) -> float:
        means = _compute_privbon_means(simulation, math.exp(log_sigma), simulation.settings.deploy_n)
        return float(means[:, PROXY_REWARD_INDEX].mean() - target)

    # Evaluation is slower at small sigma, so extend the bracket downward one halving at a time.
    min_log_sigma, low = math.log(MIN_NOISE_FRACTION * reward_max), math.log(reward_max / 4)
    high = math.log(reward_max / _MIN_GAIN_FRACTION)
    while compute_residual(low) < 0:
        if low == min_log_sigma:
            return None
        low, high = max(low - math.log(2), min_log_sigma), low
    return round_significant_digits(math.exp(brentq(compute_residual, low, high, xtol=1e-6)))


def compute_matched_baselines(
    simulation: PoolSimulation,
    outcome: ExpectedOutcome,
    rules: Sequence[str],
    overrides: MechanismOverrides = NO_OVERRIDES,
) -> dict[str, Any]:
    """Match PrivBoN's sigma to PrivITP.

    Args:
        simulation: The pool and its settings.
        outcome: The expected outcome of the plan's PrivITP.
        rules: The accounting rules under which queries are counted.
        overrides: The mechanism classes of an earlier method version.

    Returns:
        The fields of a `MatchRow`.
    """
    privacy, settings = simulation.privacy, simulation.settings
    compare_n = settings.get_compare_n()
    compare_index, deploy_index = settings.n.index(compare_n), settings.n.index(settings.deploy_n)
    privbon = privacy.build_mechanism("privbon", compare_n, overrides)
    privitp = privacy.build_mechanism("privitp", compare_n, overrides)
    assert isinstance(privbon, PrivBoN) and isinstance(privitp, PrivITP)
    # rho is linear in the number of steps, so the mean step gives the mean cost.
    mean_rho = float(privitp.compute_rhos(outcome.steps[simulation.reported_slice, compare_index].mean()))
    rho_sigma = round_significant_digits(privbon.sigma * math.sqrt(privbon.rho / mean_rho))
    fields: dict[str, Any] = {
        "privitp_worst_epsilon": privitp.worst_epsilon,
        "privitp_mean_rho": round_significant_digits(mean_rho),
        "equal_sigma": _build_baseline(simulation, privbon, privitp.sigma_reward, compare_n),
    }
    if rho_sigma >= MIN_NOISE_FRACTION * privacy.reward_max:
        fields["equal_rho"] = _build_baseline(simulation, privbon, rho_sigma, compare_n)
    if gain_sigma := _find_sigma_for_proxy_reward(
        simulation, outcome.means[simulation.reported_slice, deploy_index, PROXY_REWARD_INDEX].mean()
    ):
        cost = privbon.replace_sigma(gain_sigma).worst_case_cost
        fields["equal_gain"] = _build_baseline(simulation, privbon, gain_sigma, settings.deploy_n)
        fields["equal_gain_queries"] = {
            rule: privacy.create_accountant(rule).count_worst_case_queries(cost) for rule in rules
        }
    return fields
