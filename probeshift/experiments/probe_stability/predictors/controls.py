"""Baselines that a useful predictor must outperform."""

from probeshift.experiments.probe_stability.predictors.registry import register_predictor
lazy from probeshift.experiments.probe_stability.splits import create_random_state
lazy from probeshift.experiments.probe_stability.training_set import TrainedProbe


@register_predictor(
    "id_accuracy",
    display_name="ID accuracy",
    description="The cross-validated balanced accuracy on the training set.",
    kind="control",
    order=2000,
)
def get_id_accuracy(probe: TrainedProbe) -> float:
    return probe.cross_validated_accuracy


@register_predictor(
    "n_over_d",
    display_name="Rows / width",
    description="The number of training rows divided by the activation width.",
    kind="control",
    depends_on_estimator=False,
    order=2010,
)
def compute_rows_per_dimension(probe: TrainedProbe) -> float:
    row_count, width = probe.training_set.features.shape
    return row_count / width


@register_predictor(
    "classes",
    display_name="Class count",
    description="The number of classes.",
    kind="control",
    depends_on_estimator=False,
    order=2020,
)
def get_class_count(probe: TrainedProbe) -> float:
    return probe.training_set.class_count


@register_predictor(
    "random", display_name="Random", description="A seeded uniform random number.", kind="control", order=2030
)
def draw_random_score(probe: TrainedProbe) -> float:
    return create_random_state(*probe.fitter.seed_key, "random").random_sample()
