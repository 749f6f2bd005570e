"""A4: PrivITP retains most of the lift of ITP."""

from pydantic import Field
lazy import numpy as np

from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.notes import register_reason
from probeshift.experiments.private_best_of_n.analysis import reasons
from probeshift.experiments.private_best_of_n.analysis.hypothesis import (
    AlignmentHypothesis,
    MemberResult,
    get_alignment,
)
from probeshift.experiments.private_best_of_n.plan_view import AlignmentDraft
from probeshift.schema import Section
from probeshift.stats.estimate import round_for_storage
lazy from probeshift.experiments.private_best_of_n.analysis.contrasts import AnalysisContext
lazy from probeshift.experiments.private_best_of_n.analysis.pool_results import MeasuredUnit
lazy from probeshift.experiments.private_best_of_n.analysis.prompt_intervals import estimate_ratio
lazy from probeshift.stats.intervals import Tails

STATISTIC = register_reason("a4.ratio", "PrivITP's lift over ITP's at n = {n}")
NO_LIFT = register_reason("a4.no_lift", "ITP has no significant lift to retain: {itp_lift:z.3g}.")
LIFTS = register_reason("a4.lifts", "The lifts are {privitp_lift:z.3g} and {itp_lift:.3g}.")


class A4Thresholds(Section):
    min_share: float = Field(
        default=0.8, gt=0, le=1, description="The fraction of ITP's lift that PrivITP must retain."
    )


@register_hypothesis
class A4(AlignmentHypothesis):
    id = "A4"
    title = "PrivITP retains ITP's lift"
    rationale = "The paper reports that PrivITP retains 84 to 98% of the lift of its noiseless counterpart."
    thresholds_schema = A4Thresholds
    quantity = "ratio"

    def describe_rule(self, draft: AlignmentDraft) -> str:
        return (
            f"Supported if, for every pool and reward model at n = {get_alignment(draft).get_compare_n()}, the "
            f"interval of PrivITP's lift over ITP's lies above {self.get_threshold(draft):g}."
        )

    def describe_statistic(self, draft: AlignmentDraft) -> str:
        return STATISTIC.format(n=get_alignment(draft).get_compare_n())

    def get_threshold(self, draft: AlignmentDraft) -> float:
        return float(draft.hypotheses.a4.min_share)

    def estimate_member(self, context: AnalysisContext, unit: MeasuredUnit, tails: Tails) -> MemberResult:
        n = context.settings.get_compare_n()
        accuracies = [unit.get_prompt_accuracies(name, n) for name in ("privitp", "itp")]
        if not all(accuracies):
            return MemberResult(None, reasons.NOT_STORED.format(n=n))
        privitp_lifts, itp_lifts = np.subtract(accuracies, unit.setup.base_accuracy)
        estimate = estimate_ratio(privitp_lifts, itp_lifts, self.get_threshold(context.plan), tails)
        itp_lift = round_for_storage(itp_lifts.mean())
        if estimate is None:
            return MemberResult(None, NO_LIFT.format(itp_lift=itp_lift))
        return MemberResult(
            estimate, LIFTS.format(privitp_lift=round_for_storage(privitp_lifts.mean()), itp_lift=itp_lift)
        )
