"""Leaderboard entries that probe rows do not store."""

from probeshift.experiments.probe_stability.predictors.registry import PREDICTORS, Predictor

# The analysis fits PAC across dev concepts, from the stored `raptor` and `augmentation`.
PREDICTORS.register(
    "pac",
    Predictor(
        display_name="PAC",
        description="A weighted sum of standardized RAPTOR and augmentation scores, tuned on dev concepts.",
        reference=None,
        kind="composite",
    ),
    order=80,
)
# `GroundTruthEvaluator` computes the oracle per shift, since it requires shifted labels.
PREDICTORS.register(
    "mahalanobis",
    Predictor(
        display_name="Mahalanobis",
        description="The correlation between the main probe's scores and a shifted probe's, on shifted rows.",
        reference="arXiv 2602.20273",
        kind="oracle",
    ),
    order=3000,
)
