"""Fitting one estimator on many samples of the same rows."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from probeshift.experiments.probe_stability.concept_arrays import BoolArray, FloatArray, IndexArray
from probeshift.experiments.probe_stability.config import ProbeSettings
from probeshift.experiments.probe_stability.estimators.registry import ESTIMATORS
from probeshift.experiments.probe_stability.fit_problem import FitProblem
from probeshift.experiments.probe_stability.probe_batch import ProbeBatch
from probeshift.experiments.probe_stability.splits import SeedKey
from probeshift.stats.seeds import derive_seed


@dataclass(frozen=True)
class ProbeFitter:
    """An estimator bound to one cell and seed."""

    estimator: str
    class_count: int
    settings: ProbeSettings
    seed_key: SeedKey

    def fit(
        self, features: Tensor, labels: IndexArray, samples: BoolArray | FloatArray, purpose: str
    ) -> ProbeBatch:
        """Fit one probe per sample, with equal total weight for every class.

        Accuracy is balanced, and a penalized fit to imbalanced classes would predict the majority class.

        Args:
            features: [rows, width].
            labels: [rows].
            samples: [fits, rows], masks or weights. Every sample must contain every class.
            purpose: Selects the fit's random stream, together with `seed_key`.

        Returns:
            One probe per sample.

        Raises:
            InputError: `estimator` is not registered.
        """
        estimator = ESTIMATORS.get(self.estimator)
        used_rows = np.flatnonzero(samples.any(0))
        device = features.device
        targets = torch.as_tensor(labels[used_rows], device=device)
        weights = torch.as_tensor(samples[:, used_rows].astype(np.float32, order="C"), device=device)
        class_totals = weights.new_zeros(len(weights), self.class_count).index_add_(1, targets, weights)
        weights /= class_totals[:, targets] * self.class_count
        if len(used_rows) < len(features):
            features = features.index_select(0, torch.as_tensor(used_rows, device=device))
        seed = derive_seed(*self.seed_key, purpose)
        return estimator.fit(FitProblem(features, targets, weights, self.class_count, self.settings, seed))
