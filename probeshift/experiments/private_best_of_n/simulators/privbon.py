"""Simulation of PrivBoN."""

from collections.abc import Sequence

lazy import numpy as np

from probeshift.experiments.private_best_of_n.config import AlignmentSettings
from probeshift.experiments.private_best_of_n.simulator import (
    SIMULATORS,
    CurveInputs,
    PrivateSimulator,
    SimulatedQuery,
    draw_candidate_batch,
)
from probeshift.privacy import PrivBoN
lazy from probeshift.experiments.private_best_of_n.selection_probabilities.argmax import (
    compute_noisy_best_of_n_means,
)
lazy from probeshift.experiments.private_best_of_n.selection_probabilities.prompts import (
    ExpectedOutcome,
    RankedPrompt,
)


class PrivBoNSimulator(PrivateSimulator[PrivBoN]):
    name = PrivBoN.name

    def compute_outcome(self, inputs: CurveInputs) -> ExpectedOutcome:
        sigma = inputs.privacy.privbon.sigma
        return ExpectedOutcome.from_means(compute_noisy_best_of_n_means(inputs.prompt_set, inputs.n, sigma))

    def list_stored_n(self, settings: AlignmentSettings, dev_accuracy: list[float]) -> list[int]:
        return [settings.n[-1]]

    def simulate_query_batch(
        self, prompts: Sequence[RankedPrompt], mechanism: PrivBoN, n: int, rng: np.random.Generator
    ) -> list[SimulatedQuery]:
        rewards, true_rewards = draw_candidate_batch(prompts, n, rng)
        selected = (rewards + rng.gumbel(0, mechanism.sigma, rewards.shape)).argmax(axis=1)
        accuracies = true_rewards[np.arange(len(selected)), selected].tolist()
        return [SimulatedQuery(accuracy, mechanism.worst_case_cost) for accuracy in accuracies]


SIMULATORS.register(PrivBoNSimulator.name, PrivBoNSimulator(), order=20)
