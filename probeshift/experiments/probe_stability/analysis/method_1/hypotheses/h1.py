"""H1 under method 1: in-distribution accuracy overstates stability."""

from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.notes import register_reason
from probeshift.experiments.outcome import HypothesisOutcome, HypothesisTest, determine_verdict
from probeshift.experiments.probe_stability.analysis import reasons
from probeshift.experiments.probe_stability.analysis.hypotheses.h1 import CONSTANT_ACCURACY, H1Thresholds
from probeshift.experiments.probe_stability.analysis.method_1.hypothesis import Method1Hypothesis
from probeshift.experiments.probe_stability.plan_view import BenchmarkDraft
lazy from probeshift.experiments.probe_stability.analysis.method_1.context import Method1Context

STATISTIC = register_reason("h1.statistic", "rho of ID accuracy with retention")


@register_hypothesis
class H1(Method1Hypothesis):
    """ID accuracy is cross-validated on the training split, so it has no item in common with retention."""

    id = "H1"
    title = "ID accuracy overstates stability"
    rationale = (
        "If in-distribution accuracy predicted accuracy under shift, no stability predictor would be needed."
    )
    thresholds_schema = H1Thresholds
    supported_if = "below"

    def describe_rule(self, draft: BenchmarkDraft) -> str:
        return (
            f"Supported if the {draft.hypotheses.confidence * 100:g}% interval of rho between ID accuracy and "
            f"retention lies wholly below {self.get_threshold(draft):g}."
        )

    def describe_statistic(self, draft: BenchmarkDraft) -> str:
        return STATISTIC.format()

    def evaluate(self, context: Method1Context) -> HypothesisOutcome:
        plan = context.plan
        retention = context.cell_array.build_measure_array("retention")
        if not context.cell_array.list_usable_strata(retention, context.benchmark.min_concepts):
            return self.build_not_evaluable_outcome(plan, context.explain_missing_strata("retention"))
        rho = context.compute_rho(context.get_scores("id_accuracy"), retention)
        if rho is None:
            return self.build_not_evaluable_outcome(plan, CONSTANT_ACCURACY.format())
        threshold = self.get_threshold(plan)
        estimate = rho.compute_interval(plan.hypotheses.confidence)
        test = HypothesisTest(
            name="id_accuracy",
            verdict=determine_verdict(
                supported=estimate.upper < threshold, contradicted=estimate.lower >= threshold
            ),
            estimate=estimate.estimate,
            interval=estimate.interval,
            threshold=threshold,
            p=rho.compute_p_value_below(threshold),
        )
        note = reasons.CONCEPT_COUNT.format(count=rho.concept_count)
        return self.build_outcome(plan, test.verdict, test, [test], note)
