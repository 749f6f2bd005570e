"""The input of a predictor: one seed's training set, and the probes fitted on it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from probeshift.experiments.probe_stability.concept_arrays import BoolArray, FloatArray, IndexArray
from probeshift.experiments.probe_stability.config import BenchmarkSettings
from probeshift.experiments.probe_stability.fitting import ProbeFitter
from probeshift.experiments.probe_stability.metrics import compute_balanced_accuracy
from probeshift.experiments.probe_stability.probe_batch import ProbeBatch, predict_labels
from probeshift.experiments.probe_stability.splits import (
    SeedKey,
    create_random_state,
    draw_split_positions,
    has_all_classes,
)


@dataclass(frozen=True)
class AugmentedCopy:
    row_indices: IndexArray
    """The indices of the augmented training rows."""
    features: Tensor


@dataclass(frozen=True)
class TrainingSet:
    """Standardized copies of the training rows, with no reference to evaluation or shifted rows."""

    settings: BenchmarkSettings
    seed_key: SeedKey
    """The plan's seed, the concept and the seed index. It omits the model, so samples match across models."""
    class_count: int
    features: Tensor
    """[rows, width]"""
    labels: IndexArray
    mean: Tensor
    scale: Tensor
    """With `mean`, the scaler [width] for every fit of this seed."""
    augmented_mask: BoolArray
    augmented_copies: list[AugmentedCopy]
    off_concept_features: Tensor
    planned_groups: IndexArray
    planned_labels: IndexArray
    retained_row_mask: BoolArray
    """The planned rows within the model's token limit. Samples are drawn before this mask is applied."""

    def draw_split_positions(self, draw_count: int, purpose: str) -> FloatArray:
        """Draw stratified positions in (0, 1) for the training rows, as in `splits.draw_split_positions`.

        Args:
            draw_count: The number of independent draws.
            purpose: Selects the random stream. No call advances another call's stream.

        Returns:
            [draws, rows].
        """
        random_state = create_random_state(*self.seed_key, purpose)
        return draw_split_positions(self.planned_groups, self.planned_labels, draw_count, random_state)[
            :, self.retained_row_mask
        ]

    def has_all_classes(self, samples: BoolArray) -> BoolArray:
        """Return a mask [...] of the `samples` [..., rows] that contain every class."""
        return has_all_classes(samples, self.labels, self.class_count)

    def to_tensor(self, array: BoolArray | IndexArray | FloatArray) -> Tensor:
        """Convert `array` to a tensor on the device of `features`."""
        return torch.as_tensor(array, device=self.features.device)


@dataclass(frozen=True)
class CrossValidationFolds:
    probes: ProbeBatch
    held_out_masks: BoolArray
    """[folds, rows]: every row is held out of exactly one of the probes."""


@dataclass(frozen=True)
class TrainedProbe:
    """One estimator on one training set. Fits are computed on first use."""

    training_set: TrainingSet
    fitter: ProbeFitter

    @property
    def features(self) -> FloatArray:
        """A copy of the standardized training activations [rows, width]."""
        return self.training_set.features.cpu().numpy().copy()

    @property
    def labels(self) -> IndexArray:
        """A copy of the training labels [rows], from 0."""
        return self.training_set.labels.copy()

    @property
    def directions(self) -> FloatArray:
        """A copy of the main probe's directions [outputs, width]. Two classes have one output."""
        return self.compute_directions(self.main)[0].cpu().numpy().copy()

    def fit_samples(self, samples: BoolArray, purpose: str) -> ProbeBatch:
        """Fit one probe per mask in `samples` [fits, rows], with the random stream named `purpose`."""
        return self.fitter.fit(self.training_set.features, self.training_set.labels, samples, purpose)

    def compute_directions(self, probes: ProbeBatch) -> Tensor:
        """Return the directions [fits, outputs, width] of `probes`, averaged over the training rows."""
        return probes.compute_directions(self.training_set.features)

    @cached_property
    def main(self) -> ProbeBatch:
        """The probe fitted on all training rows."""
        return self.fit_samples(np.ones((1, len(self.training_set.labels)), dtype=bool), "main")

    @cached_property
    def folds(self) -> CrossValidationFolds | None:
        """The cross-validation probes, or None if a fold's training rows lack a class."""
        fold_indices = (
            self.training_set.draw_split_positions(1, "folds") * self.training_set.settings.protocol.folds
        ).astype(int)
        held_out_masks = fold_indices == np.unique(fold_indices)[:, None]
        if not self.training_set.has_all_classes(~held_out_masks).all():
            return None
        return CrossValidationFolds(self.fit_samples(~held_out_masks, "folds"), held_out_masks)

    def predict_out_of_fold(self, probes: ProbeBatch, held_out_masks: BoolArray) -> IndexArray:
        """Predict each training row with the probe that held it out.

        Args:
            probes: One probe per fold.
            held_out_masks: [folds, rows].

        Returns:
            The predicted labels [rows].
        """
        predicted = predict_labels(probes.compute_scores(self.training_set.features)).cpu().numpy()
        return np.asarray((predicted * held_out_masks).sum(0))

    @cached_property
    def cross_validated_accuracy(self) -> float:
        """The balanced out-of-fold accuracy, or NaN without folds."""
        if self.folds is None:
            return np.nan
        predicted, labels = (
            self.predict_out_of_fold(self.folds.probes, self.folds.held_out_masks),
            self.training_set.labels,
        )
        return compute_balanced_accuracy((predicted == labels).astype(float), labels)
