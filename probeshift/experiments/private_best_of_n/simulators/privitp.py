"""Simulation of PrivITP."""

from collections.abc import Sequence

lazy import numpy as np

from probeshift.experiments.private_best_of_n.simulator import (
    SIMULATORS,
    CurveInputs,
    PrivateSimulator,
    SimulatedQuery,
    draw_candidate_batch,
)
from probeshift.privacy.mechanisms.privitp import PrivITP, compute_itp_threshold
lazy from probeshift.experiments.private_best_of_n.selection_probabilities.interpolation import (
    InterpolationGrid,
)
lazy from probeshift.experiments.private_best_of_n.selection_probabilities.prompts import (
    ExpectedOutcome,
    RankedPrompt,
)
lazy from probeshift.experiments.private_best_of_n.selection_probabilities.rejection_sampling import (
    compute_privitp_outcome,
)


class PrivITPSimulator(PrivateSimulator[PrivITP]):
    name = PrivITP.name

    def compute_outcome(self, inputs: CurveInputs) -> ExpectedOutcome:
        mechanism = inputs.privacy.build_mechanism(self.name, inputs.n[-1])
        assert isinstance(mechanism, PrivITP)
        grid = InterpolationGrid.from_scale(mechanism.sigma_threshold, mechanism.reward_max)
        return compute_privitp_outcome(
            inputs.prompt_set, mechanism, inputs.itp_thresholds.project_onto_grid(grid)
        )

    def simulate_query_batch(
        self, prompts: Sequence[RankedPrompt], mechanism: PrivITP, n: int, rng: np.random.Generator
    ) -> list[SimulatedQuery]:
        # Column 0 is the fallback, columns 1 to n are tested, and the last n determine the threshold.
        rewards, true_rewards = draw_candidate_batch(prompts, 1 + 2 * n, rng)
        exact_thresholds = compute_itp_threshold(rewards[:, n + 1 :], mechanism.beta)
        thresholds = mechanism.clamp_threshold(rng.normal(exact_thresholds, mechanism.sigma_threshold))
        noisy_rewards = rng.normal(rewards[:, 1 : n + 1], mechanism.sigma_reward)
        is_accepted = noisy_rewards > rng.uniform(
            thresholds[:, None], mechanism.max_acceptance_threshold, noisy_rewards.shape
        )
        steps = np.where(is_accepted.any(axis=1), is_accepted.argmax(axis=1) + 1, 0)
        accuracies = true_rewards[np.arange(len(steps)), steps].tolist()
        costs, accepted_at = (
            mechanism.compute_costs(thresholds, steps),
            [step or None for step in steps.tolist()],
        )
        return list(map(SimulatedQuery, accuracies, costs, thresholds.tolist(), accepted_at, strict=True))


SIMULATORS.register(PrivITPSimulator.name, PrivITPSimulator(), order=40)
