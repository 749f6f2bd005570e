"""Inference-time pessimism (ITP) without noise."""

from probeshift.experiments.private_best_of_n.simulator import SIMULATORS, CurveInputs, Simulator
lazy from probeshift.experiments.private_best_of_n.selection_probabilities.prompts import ExpectedOutcome
lazy from probeshift.experiments.private_best_of_n.selection_probabilities.rejection_sampling import (
    compute_itp_outcome,
)


class ITPSimulator(Simulator):
    name = "itp"
    display_name = "ITP"
    stores_dev_prompt_accuracy = True  # Method 1's A4 requires that ITP has a lift on the dev prompts.

    def compute_outcome(self, inputs: CurveInputs) -> ExpectedOutcome:
        return compute_itp_outcome(inputs.prompt_set, inputs.itp_thresholds)


SIMULATORS.register(ITPSimulator.name, ITPSimulator(), order=30)
