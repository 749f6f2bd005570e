"""Best-of-N without noise."""

from probeshift.experiments.private_best_of_n.config import AlignmentSettings
from probeshift.experiments.private_best_of_n.records import select_best_n
from probeshift.experiments.private_best_of_n.simulator import SIMULATORS, CurveInputs, Simulator
lazy from probeshift.experiments.private_best_of_n.selection_probabilities.argmax import (
    compute_best_of_n_means,
)
lazy from probeshift.experiments.private_best_of_n.selection_probabilities.prompts import ExpectedOutcome


class BoNSimulator(Simulator):
    name = "bon"
    display_name = "BoN"
    stores_prompt_curves = True  # A1 compares every n with the largest.

    def compute_outcome(self, inputs: CurveInputs) -> ExpectedOutcome:
        return ExpectedOutcome.from_means(compute_best_of_n_means(inputs.prompt_set.prompts, inputs.n))

    def list_stored_n(self, settings: AlignmentSettings, dev_accuracy: list[float]) -> list[int]:
        return [select_best_n(settings.n, dev_accuracy), settings.n[-1]]


SIMULATORS.register(BoNSimulator.name, BoNSimulator(), order=10)
