"""Directional agreement between probes fitted on original and on augmented text."""

lazy import numpy as np
lazy import torch

from probeshift.experiments.probe_stability.predictors.registry import register_predictor
lazy from probeshift.experiments.probe_stability.probe_batch import compute_mean_cosine
lazy from probeshift.experiments.probe_stability.splits import has_all_classes
lazy from probeshift.experiments.probe_stability.training_set import TrainedProbe


@register_predictor(
    "augmentation",
    display_name="Augmentation",
    description="The mean cosine between the direction on the original text and on each augmented copy.",
    reference="arXiv 2511.04312",
    kind="existing",
    order=50,
)
def compute_augmentation_stability(probe: TrainedProbe) -> float:
    """Return the mean cosine over the augmented copies, or NaN if a copy lacks a class."""
    training_set = probe.training_set
    copies = training_set.augmented_copies
    row_indices = [np.flatnonzero(training_set.augmented_mask), *(copy.row_indices for copy in copies)]
    labels = training_set.labels[np.concatenate(row_indices)]
    samples = np.repeat(np.eye(len(row_indices), dtype=bool), [len(rows) for rows in row_indices], axis=1)
    if not has_all_classes(samples, labels, training_set.class_count).all():
        return np.nan
    original_features = training_set.features[training_set.to_tensor(row_indices[0])]
    features = torch.cat([original_features, *(copy.features for copy in copies)])
    directions = probe.compute_directions(probe.fitter.fit(features, labels, samples, "augmentation"))
    return float(compute_mean_cosine(directions[:1], directions[1:]).mean())
