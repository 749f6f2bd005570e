"""Class separation in the training set."""

from probeshift.experiments.probe_stability.predictors.registry import register_predictor
lazy from probeshift.experiments.probe_stability.training_set import TrainedProbe
lazy from probeshift.linalg.class_means import compute_class_means


@register_predictor(
    "dispersion",
    display_name="Dispersion",
    description="The log of the between-class variance over K - 1 times the total variance.",
    reference="arXiv 2303.15488",
    kind="existing",
    depends_on_estimator=False,
    order=60,
)
def compute_dispersion(probe: TrainedProbe) -> float:
    """Return log(sum_k (n_k/n) |mu_k - mu|^2 / ((K - 1) tr Sigma)) on the training rows."""
    training_set, class_count = probe.training_set, probe.training_set.class_count
    features = training_set.features - training_set.features.mean(0)
    uniform_weights = features.new_full((1, len(features)), 1 / len(features))
    labels = training_set.to_tensor(training_set.labels)
    means, class_fractions = compute_class_means(features, labels, uniform_weights, class_count)
    between_variance = (class_fractions * means.square().sum(2)).sum()
    return float((between_variance / ((class_count - 1) * features.square().sum(1).mean())).log())
