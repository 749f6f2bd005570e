"""Directional agreement between probes fitted on subsamples."""

lazy import numpy as np
lazy import torch

from probeshift.experiments.probe_stability.predictors.registry import register_predictor
lazy from probeshift.experiments.probe_stability.training_set import TrainedProbe


@register_predictor(
    "raptor",
    display_name="RAPTOR",
    description="The mean absolute cosine over all pairs of probes fitted on subsamples, at a fixed ridge.",
    reference="arXiv 2602.00158",
    kind="existing",
    order=30,
)
def compute_raptor(probe: TrainedProbe) -> float:
    """Return the mean pairwise absolute cosine, or NaN if fewer than two subsamples contain every class."""
    training_set = probe.training_set
    settings = training_set.settings.predictors
    samples = training_set.draw_split_positions(settings.raptor_fits, "raptor") < settings.raptor_fraction
    samples = samples[training_set.has_all_classes(samples)]
    if len(samples) < 2:
        return np.nan
    directions = probe.compute_directions(probe.fit_samples(samples, "raptor")).transpose(0, 1)
    unit_vectors = directions / torch.linalg.vector_norm(directions, dim=2, keepdim=True)
    first, second = np.triu_indices(len(samples), 1)
    return float((unit_vectors @ unit_vectors.mT).mean(0).abs()[first, second].mean())
