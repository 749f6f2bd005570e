"""A probe's sensitivity to off-concept text added to one class (adapted from P-StaT, arXiv 2511.19166)."""

lazy import numpy as np
lazy import torch

from probeshift.experiments.probe_stability.predictors.registry import register_predictor
lazy from probeshift.experiments.probe_stability.concept_arrays import BoolArray, IndexArray
lazy from probeshift.experiments.probe_stability.probe_batch import ProbeBatch, compute_mean_cosine
lazy from probeshift.experiments.probe_stability.training_set import TrainedProbe

# Each target class needs a fit with one output per class, so the unbounded cost is quadratic in the classes.
_MAX_TARGET_CLASSES = 10


def _refit_with_off_concept(
    probe: TrainedProbe, samples: BoolArray, target_classes: IndexArray, purpose: str
) -> ProbeBatch:
    """Fit `samples` [fits, rows] with the off-concept texts added to `target_classes` [fits]."""
    training_set = probe.training_set
    text_count, fraction = (
        len(training_set.off_concept_features),
        training_set.settings.predictors.pstat_share,
    )
    added_labels = np.repeat(np.unique(target_classes), text_count)
    class_row_counts = (samples & (training_set.labels == target_classes[:, None])).sum(1, keepdims=True)
    added_weights = (
        (added_labels == target_classes[:, None]) * class_row_counts * fraction / (1 - fraction) / text_count
    )
    # A fixed fraction of the class weight keeps the perturbation independent of the training set's size.
    features = torch.cat(
        [training_set.features, training_set.off_concept_features.repeat(len(added_labels) // text_count, 1)]
    )
    return probe.fitter.fit(
        features, np.r_[training_set.labels, added_labels], np.hstack([samples, added_weights]), purpose
    )


@register_predictor(
    "pstat",
    display_name="P-StaT",
    description="The cosine with the direction refitted after off-concept text is added to one class.",
    reference="arXiv 2511.19166",
    order=70,
)
def compute_pstat(probe: TrainedProbe) -> float:
    """Return the cosine with the main direction, averaged over target classes, or NaN without texts."""
    training_set = probe.training_set
    if not len(training_set.off_concept_features):
        return np.nan
    target_classes = (
        np.linspace(0, training_set.class_count - 1, min(training_set.class_count, _MAX_TARGET_CLASSES))
        .round()
        .astype(np.intp)
    )
    samples = np.ones((len(target_classes), len(training_set.labels)), dtype=bool)
    refitted = _refit_with_off_concept(probe, samples, target_classes, "pstat")
    return float(
        compute_mean_cosine(probe.compute_directions(probe.main), probe.compute_directions(refitted)).mean()
    )


def compute_pstat_flip_rate(probe: TrainedProbe) -> float:
    """Compute how often off-concept text changes an out-of-fold prediction.

    Args:
        probe: The estimator and its training set. Target classes are assigned to its folds round-robin.

    Returns:
        The fraction of changed predictions, or NaN without folds or off-concept texts.
    """
    training_set, folds = probe.training_set, probe.folds
    if folds is None or not len(training_set.off_concept_features):
        return np.nan
    target_classes = np.arange(len(folds.held_out_masks)) % training_set.class_count
    refitted = _refit_with_off_concept(probe, ~folds.held_out_masks, target_classes, "pstat flips")
    before, after = (
        probe.predict_out_of_fold(probes, folds.held_out_masks) for probes in (folds.probes, refitted)
    )
    return float(np.mean(before != after))
