"""H1: in-distribution accuracy overstates stability."""

from pydantic import Field

from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.members import build_member
from probeshift.experiments.notes import register_reason
from probeshift.experiments.outcome import HypothesisOutcome
from probeshift.experiments.probe_stability.analysis import reasons
from probeshift.experiments.probe_stability.analysis.hypothesis import (
    BenchmarkHypothesis,
)
from probeshift.experiments.probe_stability.plan_view import BenchmarkDraft
from probeshift.schema import Section
lazy from probeshift.experiments.probe_stability.analysis.context import AnalysisContext

STATISTIC = register_reason("h1.partial_statistic", "partial rho of ID accuracy with retention")
CONSTANT_ACCURACY = register_reason(
    "h1.constant_accuracy", "Every probe has the same ID accuracy, so rho is undefined."
)


class H1Thresholds(Section):
    max_rho: float = Field(
        default=0.5,
        gt=-1,
        lt=1,
        description="Accuracy overstates stability if its partial rho with retention is below this.",
    )


@register_hypothesis
class H1(BenchmarkHypothesis):
    """ID accuracy is cross-validated on the training split, so it has no item in common with retention."""

    id = "H1"
    title = "ID accuracy overstates stability"
    rationale = (
        "If in-distribution accuracy predicted accuracy under shift, no stability predictor would be needed."
    )
    thresholds_schema = H1Thresholds
    supported_if = "below"
    quantifier = "all"

    def describe_rule(self, draft: BenchmarkDraft) -> str:
        return (
            f"Supported if the {draft.hypotheses.confidence * 100:g}% interval of the partial rho between "
            f"ID accuracy and retention lies wholly below {self.get_threshold(draft):g}."
        )

    def describe_statistic(self, draft: BenchmarkDraft) -> str:
        return STATISTIC.format()

    def evaluate(self, context: AnalysisContext) -> HypothesisOutcome:
        plan = context.plan
        retention = context.cell_array.build_measure_array("retention")
        if not context.cell_array.list_usable_strata(retention, context.benchmark.min_concepts):
            return self.build_not_evaluable_outcome(plan, context.explain_missing_strata("retention"))
        rho = context.compute_rho(context.get_scores("id_accuracy"), retention)
        if rho is None:
            return self.build_not_evaluable_outcome(plan, CONSTANT_ACCURACY.format())
        threshold = self.get_threshold(plan)
        note = reasons.FAMILY_COUNT.format(concept_count=rho.concept_count, family_count=rho.family_count)
        member = build_member(
            "id_accuracy",
            rho.values[0],
            rho.compute_bounds(self.get_tails(plan, 1)),
            threshold=threshold,
            unit="partial rho",
            supported_if=self.supported_if,
            p=rho.compute_p_value(threshold, self.supported_if),
            note=note,
        )
        return self.combine_members(plan, [member]).model_copy(update={"note": note})
