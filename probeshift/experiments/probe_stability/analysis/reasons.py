"""The benchmark's reason codes, except those that belong to a single hypothesis."""

from probeshift.experiments.notes import register_reason
from probeshift.experiments.outcome import HypothesisOutcome

CONCEPT_COUNT = register_reason("benchmark.concept_count", "Estimated on {count} held-out concepts.")
FAMILY_COUNT = register_reason(
    "benchmark.family_count", "Estimated on {concept_count} held-out concepts in {family_count} families."
)
ALL_PLACEBOS_FAILED = register_reason("benchmark.placebo_failed", "No estimator passed the placebo test.")
NO_STRATUM = register_reason(
    "benchmark.no_stratum", "No shift type has {min_concepts} held-out concept families to rank by {measure}."
)
NO_STRATUM_AFTER_PLACEBO = register_reason(
    "benchmark.no_stratum_after_placebo",
    "No shift type has {min_concepts} held-out concept families to rank by rotation "
    "under an estimator that passed the placebo test.",
)
_PREDICTORS_SUPPORTED = register_reason(
    "benchmark.predictors_supported", "Above the threshold: {predictors}."
)
_PREDICTORS_CONTRADICTED = register_reason(
    "benchmark.predictors_contradicted",
    "No interval extends above the threshold; {predictor} has the highest upper end.",
)
_PREDICTORS_INCONCLUSIVE = register_reason(
    "benchmark.predictors_inconclusive", "No predictor is shown to exceed the threshold, but {predictor} may."
)


def describe_deciding_predictor(outcome: HypothesisOutcome) -> str:
    """Return the note of an evaluable outcome whose members are predictors."""
    if outcome.verdict == "supported":
        names = [member.name for member in outcome.tests if member.verdict == "supported"]
        return _PREDICTORS_SUPPORTED.format(predictors=", ".join(names))
    reason = _PREDICTORS_CONTRADICTED if outcome.verdict == "contradicted" else _PREDICTORS_INCONCLUSIVE
    return reason.format(predictor=outcome.headline_member or "")


LOW_ACCURACY = register_reason(
    "cell.low_accuracy", "Cross-validated training accuracy is below chance + min_accuracy_margin."
)
LOW_RELIABILITY = register_reason("cell.low_reliability", "The split-half cosine is below min_reliability.")
FIT_FAILURE = register_reason("cell.fit_failure", "The split-half probes could not be fitted.")

NO_RETENTION = register_reason(
    "exclusion.no_retention", "In-distribution accuracy is missing or within the required margin of chance."
)
TOKEN_LIMIT = register_reason("exclusion.token_limit", "A text exceeds the token limit.")
PLACEBO_FAILED = register_reason(
    "exclusion.placebo_failed",
    "The placebo rotation is {rotation:.3f}, outside placebo_tolerance = {tolerance:g}.",
)
PLACEBO_MISSING = register_reason(
    "exclusion.placebo_missing", "The placebo rotation is not measurable on any held-out concept."
)
CONSTANT_TARGET = register_reason(
    "exclusion.constant_target", "Every cell has the same value, so the rank correlation is undefined."
)
TOO_FEW_CONCEPTS = register_reason(
    "exclusion.too_few_concepts",
    "{count} held-out concept families are usable; min_concepts is {min_concepts}.",
)

PAC_NO_DEV_CONCEPTS = register_reason("pac.no_dev_concepts", "The plan has no dev concepts to tune PAC on.")
PAC_NO_VARIATION = register_reason(
    "pac.no_variation", "No stratum has two dev cells that differ in both {target} and the PAC components."
)
SINGLE_SHIFT_TYPE = register_reason("validation.single_shift_type", "Only one shift type is usable.")

_INCREASING = "Among these models the accuracy drop increases with size."
SCALING_TOO_FEW_CONCEPTS = register_reason(
    "scaling.too_few_concepts",
    "Fewer than min_concepts concept families have an accuracy drop at two model sizes.",
)
SCALING_DECREASING = register_reason(
    "scaling.decreasing",
    "Among these models the accuracy drop decreases with size. This is no evidence about other families or sizes.",
)
SCALING_NO_TREND = register_reason(
    "scaling.no_trend", "Among these models the accuracy drop has no significant trend with size."
)
SCALING_NO_COMPARISON = register_reason(
    "scaling.no_comparison", f"{_INCREASING} Mixed training could not be compared."
)
SCALING_NOT_REDUCED = register_reason(
    "scaling.not_reduced", f"{_INCREASING} Mixed training does not significantly reduce the slope."
)
SCALING_PARTLY_REDUCED = register_reason(
    "scaling.partly_reduced", f"{_INCREASING} Mixed training reduces the slope, which remains positive."
)
SCALING_FULLY_REDUCED = register_reason(
    "scaling.fully_reduced", f"{_INCREASING} Mixed training reduces the slope, which is then not significant."
)

_CELL = "{concept} under {shift} ({model}, layer {layer}, {pooling}, {estimator})"
CUSTOM_MEAN = register_reason("custom.mean", "{metric} of the selected cells")
CUSTOM_DIFFERENCE = register_reason("custom.difference", "paired difference in {metric}")
CUSTOM_CELL_COUNT = register_reason("custom.cell_count", "The mean of {count} cells.")
CUSTOM_LOW_ACCURACY = register_reason(
    "custom.low_accuracy", f"For {_CELL}, the probe is at chance: it failed the accuracy gate."
)
CUSTOM_LOW_RELIABILITY = register_reason(
    "custom.low_reliability", f"For {_CELL}, a split-half cosine is missing or below min_reliability."
)
CUSTOM_TOO_FEW_ROWS = register_reason(
    "custom.too_few_rows", f"For {_CELL}, the rows are too few to measure every jackknife replicate."
)
