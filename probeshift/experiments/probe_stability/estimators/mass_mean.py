"""The mass-mean probe."""

from probeshift.experiments.probe_stability.estimators.registry import register_estimator
lazy from probeshift.experiments.probe_stability.fit_problem import FitProblem
lazy from probeshift.experiments.probe_stability.probe_batch import ProbeBatch
lazy from probeshift.linalg.class_means import compute_class_means


@register_estimator(
    "mass_mean",
    display_name="Mass-mean",
    description="The nearest class mean: for two classes, their difference with a threshold at the midpoint.",
    reference="arXiv 2310.06824",
    seconds_per_value=2e-8,
    order=20,
)
def fit_mass_mean_probes(problem: FitProblem) -> ProbeBatch:
    """Fit one nearest-mean probe per row of `problem.weights`."""
    means, _ = compute_class_means(problem.features, problem.labels, problem.weights, problem.class_count)
    midpoint = means.mean(1, keepdim=True)
    offsets = means - midpoint
    biases = -(offsets * (midpoint + offsets / 2)).sum(2)
    if problem.class_count == 2:
        return ProbeBatch(offsets.diff(dim=1), biases.diff(dim=1))
    return ProbeBatch(offsets, biases)
