"""Fragility (arXiv 2606.11375): the noise level at which a probe's cross-validated accuracy degrades."""

import math
from collections.abc import Callable

lazy import numpy as np
lazy import torch
lazy from scipy.optimize import brentq
lazy from scipy.special import ndtr

from probeshift.experiments.probe_stability.predictors.registry import register_predictor
lazy from probeshift.experiments.probe_stability.concept_arrays import FloatArray
lazy from probeshift.experiments.probe_stability.metrics import compute_balanced_accuracy
lazy from probeshift.experiments.probe_stability.probe_batch import predict_labels
lazy from probeshift.experiments.probe_stability.training_set import (
    CrossValidationFolds,
    TrainedProbe,
    TrainingSet,
)
lazy from probeshift.stats.seeds import derive_seed

# The total number of noisy rows to simulate when no closed form exists.
_SIMULATED_ROW_COUNT = 8192
_LOG_NOISE_BOUNDS = math.log(1e-6), math.log(1e6)

type CorrectProbabilityFunction = Callable[[float], FloatArray]


def _build_closed_form(training_set: TrainingSet, folds: CrossValidationFolds) -> CorrectProbabilityFunction:
    """Map sigma to each row's probability of being correct, Phi(margin / sigma), for a binary linear probe."""
    norms = torch.linalg.vector_norm(folds.probes.weights / training_set.scale, dim=2)
    distances = (
        (folds.probes.compute_scores(training_set.features)[:, 0] / norms.clamp(min=1e-30)).cpu().numpy()
    )
    margins = (distances.astype(float) * folds.held_out_masks).sum(0) * (2 * training_set.labels - 1)
    return lambda sigma: np.asarray(ndtr(margins / sigma))


def _build_simulation(training_set: TrainingSet, folds: CrossValidationFolds) -> CorrectProbabilityFunction:
    """Map sigma to each row's probability of being correct, using antithetic noise on the first layer."""
    probes, (fold_count, row_count) = folds.probes, folds.held_out_masks.shape
    max_fold_size = folds.held_out_masks.sum(1).max()
    row_indices = np.argsort(~folds.held_out_masks, axis=1, kind="stable")[:, :max_fold_size]
    valid_mask = np.take_along_axis(folds.held_out_masks, row_indices, axis=1)
    clean_activations = probes.apply_first_layer(training_set.features).take_along_dim(
        training_set.to_tensor(row_indices)[:, None], 2
    )[:, :, None]
    # The symmetric root of the units' noise covariance is unique, so every device draws the same noise.
    raw_weights = (probes.weights / training_set.scale).double()
    variances, eigenvectors = torch.linalg.eigh(raw_weights @ raw_weights.mT)
    covariance_root = ((eigenvectors * variances.clamp(min=0).sqrt()[:, None]) @ eigenvectors.mT).float()
    pair_count = math.ceil(_SIMULATED_ROW_COUNT / 2 / row_count)
    generator = torch.Generator().manual_seed(derive_seed(*training_set.seed_key, "fragility"))
    noise = covariance_root @ torch.randn(
        fold_count, covariance_root.shape[1], pair_count * max_fold_size, generator=generator
    ).to(covariance_root)
    noise = torch.cat([noise, -noise], 2).unflatten(2, (2 * pair_count, max_fold_size))
    labels = training_set.to_tensor(training_set.labels[row_indices])[:, None]

    def compute_correct_probabilities(sigma: float) -> FloatArray:
        scores = probes.apply_output_layer(clean_activations.add(noise, alpha=sigma).flatten(2))
        correct = (
            (predict_labels(scores).unflatten(1, (2 * pair_count, max_fold_size)) == labels).float().mean(1)
        )
        return np.bincount(row_indices[valid_mask], weights=correct.cpu().numpy()[valid_mask]).astype(float)

    return compute_correct_probabilities


@register_predictor(
    "fragility",
    display_name="Fragility",
    description="The relative activation noise at which cross-validated accuracy falls to chance plus a margin.",
    reference="arXiv 2606.11375",
    kind="existing",
    order=40,
)
def compute_fragility(probe: TrainedProbe) -> float:
    """Find the isotropic noise on the raw activations that reduces accuracy to chance + `fragility_margin`.

    Args:
        probe: The estimator and its training set.

    Returns:
        The noise's standard deviation over the activations' RMS. 0 if accuracy is already at that level, and
        NaN without cross-validation folds or a root within the search bounds.
    """
    training_set, folds = probe.training_set, probe.folds
    if folds is None:
        return np.nan
    min_accuracy = 1 / training_set.class_count + training_set.settings.predictors.fragility_margin
    if probe.cross_validated_accuracy <= min_accuracy:
        return 0.0
    rms = float((training_set.features * training_set.scale + training_set.mean).square().mean().sqrt())
    is_binary_linear = folds.probes.weights.shape[1] == 1
    build_function = _build_closed_form if is_binary_linear else _build_simulation
    compute_correct_probabilities = build_function(training_set, folds)

    def compute_excess_accuracy(log_noise: float) -> float:
        probabilities = compute_correct_probabilities(rms * math.exp(log_noise))
        return compute_balanced_accuracy(probabilities, training_set.labels) - min_accuracy

    if compute_excess_accuracy(_LOG_NOISE_BOUNDS[0]) <= 0:
        return 0.0
    if compute_excess_accuracy(_LOG_NOISE_BOUNDS[1]) >= 0:
        return np.nan
    return math.exp(brentq(compute_excess_accuracy, *_LOG_NOISE_BOUNDS, xtol=1e-4))
