"""The measured effect of a shift on a probe, for one estimator and one seed."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from probeshift.experiments.probe_stability.comparisons import ShiftComparison
from probeshift.experiments.probe_stability.concept_arrays import BoolArray, FloatArray, IndexArray
from probeshift.experiments.probe_stability.metrics import compute_auroc, compute_balanced_accuracy
from probeshift.experiments.probe_stability.probe_batch import (
    ProbeBatch,
    center_outputs,
    compute_mean_cosine,
    predict_labels,
)
from probeshift.experiments.probe_stability.seed_split import SeedSplit
from probeshift.experiments.probe_stability.training_set import TrainedProbe
from probeshift.linalg.matmul import matmul


@dataclass(frozen=True)
class ShiftEffect:
    scalars: dict[str, float]
    """Values by `ShiftRow` field name. Undefined values are omitted."""
    cosines: FloatArray
    """[splits, 3]: r_id, r_shift and cross."""
    covariance_cosines: FloatArray


def _compute_half_cosines(reference: Tensor, shifted: Tensor) -> FloatArray:
    """Return cosines [splits, 3] from directions [splits x 2, outputs, n] that alternate halves A and B."""
    id_a, id_b, shifted_a, shifted_b = reference[::2], reference[1::2], shifted[::2], shifted[1::2]
    # Compare only opposite halves: the same half has the same items, and therefore correlated noise.
    cross = (compute_mean_cosine(id_a, shifted_b) + compute_mean_cosine(id_b, shifted_a)) / 2
    return (
        torch.stack([compute_mean_cosine(id_a, id_b), compute_mean_cosine(shifted_a, shifted_b), cross], 1)
        .double()
        .cpu()
        .numpy()
    )


class GroundTruthEvaluator:
    """Evaluates one probe on the evaluation rows of one seed."""

    def __init__(self, split: SeedSplit, probe: TrainedProbe) -> None:
        self.split, self.probe, self.labels = split, probe, split.concept_arrays.labels
        self.scores = probe.main.compute_scores(split.features)[0]
        self.predicted_labels = predict_labels(self.scores).cpu().numpy()

    def measure_shift_effects(
        self, placebo_samples: BoolArray, comparisons: list[ShiftComparison]
    ) -> tuple[FloatArray, dict[str, ShiftEffect]]:
        """Measure the placebo and every shift.

        Args:
            placebo_samples: [splits, 4, rows], from `draw_placebo_samples`.
            comparisons: One per measurable shift.

        Returns:
            The placebo's cosines [splits, 3], and the effects by shift name.
        """
        # Batching the samples that draw on the same rows is several times faster than separate fits.
        in_distribution = [
            placebo_samples[:, :2],
            placebo_samples[:, 2:],
            *(comparison.sample_masks[:, :2] for comparison in comparisons),
        ]
        placebo_id, placebo_shifted, *references = self._fit_sample_sets(in_distribution, "reference")
        mixed = self._fit_sample_sets([comparison.mixed_training_mask for comparison in comparisons], "mixed")
        effects = {
            comparison.shift: self._measure_effect(comparison, reference, mixed_probe)
            for comparison, reference, mixed_probe in zip(comparisons, references, mixed, strict=True)
        }
        return self._compute_cosines(placebo_id, placebo_shifted)[0], effects

    def _fit_sample_sets(
        self, sample_sets: list[BoolArray] | list[BoolArray | None], purpose: str
    ) -> list[ProbeBatch | None]:
        """Return the probes for each set of masks [..., rows], or None for an empty set."""
        row_count = len(self.labels)
        flat_masks = [
            np.empty((0, row_count), bool) if masks is None else masks.reshape(-1, row_count)
            for masks in sample_sets
        ]
        if not any(map(len, flat_masks)):
            return [None] * len(sample_sets)
        probes = self.probe.fitter.fit(self.split.features, self.labels, np.concatenate(flat_masks), purpose)
        bounds = pairwise(accumulate(map(len, flat_masks), initial=0))
        return [probes[start:end] if end > start else None for start, end in bounds]

    def _compute_cosines(
        self, reference: ProbeBatch | None, shifted: ProbeBatch | None
    ) -> tuple[FloatArray, FloatArray]:
        """Return the Euclidean cosines, and the cosines under the training covariance, both [splits, 3]."""
        if reference is None or shifted is None:
            return np.empty((0, 3)), np.empty((0, 3))
        sides = self.probe.compute_directions(reference), self.probe.compute_directions(shifted)
        training_features = self.probe.training_set.features
        return _compute_half_cosines(*sides), _compute_half_cosines(
            *(matmul(side, training_features.T) for side in sides)
        )

    def _compute_accuracy(self, predicted: IndexArray, rows: IndexArray) -> float:
        return compute_balanced_accuracy(
            (predicted[rows] == self.labels[rows]).astype(float), self.labels[rows]
        )

    def score_rows(self, rows: IndexArray) -> tuple[float, float]:
        """Return the main probe's balanced accuracy and AUROC on `rows`, or NaNs if they lack a class."""
        if len(np.unique(self.labels[rows])) < self.probe.training_set.class_count:
            return np.nan, np.nan
        scores = self.scores.cpu().numpy()[:, rows]
        return self._compute_accuracy(self.predicted_labels, rows), compute_auroc(scores, self.labels[rows])

    def _measure_effect(
        self, comparison: ShiftComparison, reference: ProbeBatch | None, mixed: ProbeBatch | None
    ) -> ShiftEffect:
        (shifted,) = self._fit_sample_sets([comparison.sample_masks[:, 2:]], f"shifted {comparison.shift}")
        scalars = {}
        for side, rows in ("id", comparison.reference_rows), ("ood", comparison.shifted_rows):
            scalars[f"{side}_accuracy"], scalars[f"{side}_auroc"] = self.score_rows(rows)
        sources = self.split.concept_arrays.source_row_indices[comparison.shifted_rows]
        if (paired := sources >= 0).any():
            flips = (
                self.predicted_labels[comparison.shifted_rows[paired]]
                != self.predicted_labels[sources[paired]]
            )
            scalars["flip_rate"] = float(flips.mean())
        if shifted is not None:
            scalars["mahalanobis"] = self._compute_score_correlation(comparison, shifted)
        if mixed is not None:
            predicted = predict_labels(mixed.compute_scores(self.split.features)[0]).cpu().numpy()
            id_accuracy, ood_accuracy = (
                self._compute_accuracy(predicted, rows)
                for rows in (comparison.reference_rows, comparison.shifted_rows)
            )
            scalars["mixed_drop"] = id_accuracy - ood_accuracy
        return ShiftEffect(scalars, *self._compute_cosines(reference, shifted))

    def _compute_score_correlation(self, comparison: ShiftComparison, shifted: ProbeBatch) -> float:
        """Correlate the main probe's scores with each shifted probe's, on the other half (arXiv 2602.20273)."""
        rows, to_tensor = comparison.shifted_rows, self.probe.training_set.to_tensor
        held_out_weights = to_tensor(
            comparison.sample_masks[:, [3, 2]][..., rows].reshape(len(shifted), 1, len(rows))
        ).float()

        def center_scores(scores: Tensor) -> Tensor:
            scores = center_outputs(scores)
            return (
                scores
                - (scores * held_out_weights).sum(2, keepdim=True) / held_out_weights.sum(2, keepdim=True)
            ) * held_out_weights

        shifted_scores = shifted.compute_scores(self.split.features.index_select(0, to_tensor(rows)))
        return float(
            compute_mean_cosine(
                center_scores(self.scores[None, :, to_tensor(rows)]), center_scores(shifted_scores)
            ).mean()
        )
