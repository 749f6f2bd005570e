"""Accuracy at `deploy_n` over the swept noise scales. No hypothesis reads these results."""

from dataclasses import replace
from typing import Any

from probeshift.experiments.private_best_of_n.config import scale_sweep_values
from probeshift.experiments.private_best_of_n.records import SweepPoint
from probeshift.experiments.private_best_of_n.selection_probabilities.argmax import (
    compute_noisy_best_of_n_means,
)
from probeshift.experiments.private_best_of_n.selection_probabilities.interpolation import (
    Float64Array,
    InterpolationGrid,
)
from probeshift.experiments.private_best_of_n.selection_probabilities.prompts import (
    ACCURACY_INDEX,
    PROXY_REWARD_INDEX,
)
from probeshift.experiments.private_best_of_n.selection_probabilities.rejection_sampling import (
    compute_privitp_outcome,
)
from probeshift.experiments.private_best_of_n.selection_probabilities.thresholds import ThresholdSamples
from probeshift.experiments.private_best_of_n.simulation import PoolSimulation, round_array_for_storage
from probeshift.privacy import PrivITP
from probeshift.privacy.mechanism import NO_OVERRIDES, MechanismOverrides
from probeshift.stats.estimate import round_for_storage

SweepResult = tuple[dict[str, Any], Float64Array]
"""The identifying fields of a sweep point, and its means of shape (prompts, quantities)."""


def _sweep_privitp(
    simulation: PoolSimulation, sigmas: list[float], overrides: MechanismOverrides
) -> list[SweepResult]:
    settings, prompts, n = simulation.settings, simulation.prompt_set, simulation.settings.deploy_n
    privitp = simulation.privacy.build_mechanism("privitp", n, overrides)
    assert isinstance(privitp, PrivITP)
    grid = InterpolationGrid.from_scale(min(sigmas), prompts.reward_max)
    results: list[SweepResult] = []
    for beta in scale_sweep_values(settings.beta_sweep, simulation.privacy):
        threshold_distribution = ThresholdSamples.draw_samples(
            prompts.prompts, [n], beta, settings.threshold_draws
        ).project_onto_grid(grid)
        for sigma in sigmas:
            mechanism = replace(privitp, beta=beta).replace_sigma(sigma)
            means, steps = compute_privitp_outcome(prompts, mechanism, threshold_distribution)
            samples = round_for_storage(n + steps[simulation.reported_slice].mean())
            fields = {"sigma": sigma, "beta": beta, "samples": samples, "epsilon": mechanism.worst_epsilon}
            results.append(({"mechanism": "privitp", **fields}, means[:, 0]))
    return results


def run_noise_sweep(
    simulation: PoolSimulation, overrides: MechanismOverrides = NO_OVERRIDES
) -> tuple[list[SweepPoint], list[list[float]]]:
    """Sweep sigma for PrivBoN and its Gaussian ablation, and sigma and beta for PrivITP.

    Args:
        simulation: The pool and its settings.
        overrides: The mechanism classes of an earlier method version.

    Returns:
        The points at `deploy_n`, and PrivBoN's mean accuracy of shape (sigmas, values of n).
    """
    settings, reported_slice = simulation.settings, simulation.reported_slice
    n, sigmas = settings.deploy_n, scale_sweep_values(settings.sigma_sweep, simulation.privacy)
    results: list[SweepResult] = []
    privbon = simulation.privacy.build_mechanism("privbon", n, overrides)
    privbon_accuracy = []
    for sigma in sigmas:
        gumbel_means = compute_noisy_best_of_n_means(simulation.prompt_set, settings.n, sigma)
        privbon_accuracy.append(
            round_array_for_storage(gumbel_means[reported_slice, :, ACCURACY_INDEX].mean(axis=0))
        )
        epsilon = privbon.replace_sigma(sigma).worst_case_cost.epsilon
        fields = {"sigma": sigma, "samples": n}
        results.append(
            ({"mechanism": "privbon", "epsilon": epsilon, **fields}, gumbel_means[:, settings.n.index(n)])
        )
        results.append(
            ({"mechanism": "gaussian", **fields}, simulation.compute_gaussian_outcome([n], sigma).means[:, 0])
        )
    results += _sweep_privitp(simulation, sigmas, overrides)
    estimates = simulation.estimate_means([means[:, ACCURACY_INDEX] for _, means in results])
    points = [
        SweepPoint(
            **fields,
            accuracy=accuracy.estimate,
            accuracy_interval=accuracy.interval,
            dev_accuracy=round_for_storage(means[simulation.dev_slice, ACCURACY_INDEX].mean()),
            proxy_reward=round_for_storage(means[reported_slice, PROXY_REWARD_INDEX].mean()),
        )
        for (fields, means), accuracy in zip(results, estimates, strict=True)
    ]
    return sorted(points, key=lambda point: (point.mechanism, point.sigma)), privbon_accuracy
