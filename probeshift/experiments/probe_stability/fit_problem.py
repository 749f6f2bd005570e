"""The input of an estimator."""

from dataclasses import dataclass

from torch import Tensor

from probeshift.experiments.probe_stability.config import ProbeSettings

_MAX_WORKING_ARRAY_SIZE = 2**23


@dataclass(frozen=True)
class FitProblem:
    """A batch of weighted classification problems on the same rows."""

    features: Tensor
    """[rows, width], float32, standardized with the training set's mean and scale."""
    labels: Tensor
    """[rows], from 0 to `class_count` - 1."""
    weights: Tensor
    """[fits, rows]. In each fit, every class sums to 1 / `class_count`, and an excluded row has weight 0."""
    class_count: int
    settings: ProbeSettings
    seed: int

    def split_weights(self, elements_per_fit: int) -> tuple[Tensor, ...]:
        """Split `weights` into chunks of fits, to bound a working array with `elements_per_fit` per fit."""
        return tuple(self.weights.split(max(1, _MAX_WORKING_ARRAY_SIZE // elements_per_fit)))
