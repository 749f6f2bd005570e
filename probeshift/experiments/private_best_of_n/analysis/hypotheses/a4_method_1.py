"""A4 under method 1: PrivITP retains most of the lift of ITP."""

lazy import numpy as np

from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.notes import register_reason
from probeshift.experiments.pins import Pins
from probeshift.experiments.private_best_of_n.analysis.hypotheses.a4 import A4Thresholds
from probeshift.experiments.private_best_of_n.analysis.hypothesis import get_alignment, list_usable_pools
from probeshift.experiments.private_best_of_n.analysis.method_1_hypothesis import (
    Method1AlignmentHypothesis,
    UnitTestResult,
)
from probeshift.experiments.private_best_of_n.plan_view import AlignmentDraft
lazy from probeshift.experiments.private_best_of_n.analysis.contrasts import AnalysisContext, Contrast
lazy from probeshift.experiments.private_best_of_n.analysis.pool_results import MeasuredUnit

STATISTIC = register_reason("a4.statistic", "PrivITP's lift minus {min_fraction:g} of ITP's")
NO_DEV_LIFT = register_reason("a4.no_dev_lift", "ITP has no significant lift on dev prompts.")
NO_HELD_OUT_LIFT = register_reason("a4.no_held_out_lift", "ITP has no lift on held-out prompts.")
RETAINED_LIFT = register_reason(
    "a4.retained_lift", "PrivITP retains {fraction:z.0%} of ITP's lift of {itp_lift:.3f}."
)

_DEV_LIFT_CONTRAST = "itp lift"


@register_hypothesis
class Method1A4(Method1AlignmentHypothesis):
    id = "A4"
    title = "PrivITP retains ITP's lift"
    rationale = "The paper reports that PrivITP retains 84 to 98% of the lift of its noiseless counterpart."
    thresholds_schema = A4Thresholds

    def describe_rule(self, draft: AlignmentDraft) -> str:
        return (
            f"Supported if at n = {get_alignment(draft).deploy_n} PrivITP keeps more than "
            f"{draft.hypotheses.a4.min_share * 100:g}% of ITP's lift (Holm-adjusted p < {draft.hypotheses.alpha:g})."
        )

    def describe_statistic(self, draft: AlignmentDraft) -> str:
        return STATISTIC.format(min_fraction=draft.hypotheses.a4.min_share)

    def get_untestable_reason(self, draft: AlignmentDraft, pins: Pins) -> str | None:
        if reason := super().get_untestable_reason(draft, pins):
            return reason
        if all(len(pool.dev) < 2 for pool in list_usable_pools(pins)):
            return "No pool has two dev prompts to show that ITP has a lift."
        return None

    def build_contrasts(self, draft: AlignmentDraft, unit: MeasuredUnit) -> dict[str, Contrast]:
        n, setup = get_alignment(draft).deploy_n, unit.setup
        itp_lift = np.subtract(unit.get_prompt_accuracies("itp", n), setup.base_accuracy)
        privitp_lift = np.subtract(unit.get_prompt_accuracies("privitp", n), setup.base_accuracy)
        dev_lift = np.subtract(unit.curves["itp"].dev_prompt_accuracy, setup.dev_base_accuracy)
        return {
            self.id: Contrast(privitp_lift - draft.hypotheses.a4.min_share * itp_lift),
            _DEV_LIFT_CONTRAST: Contrast(dev_lift, "dev"),
        }

    def test_unit(self, context: AnalysisContext, unit: MeasuredUnit) -> UnitTestResult:
        if not context.is_significant(unit, _DEV_LIFT_CONTRAST):
            return UnitTestResult(None, NO_DEV_LIFT.format())
        n, test = context.settings.deploy_n, context.get_test(unit, self.id)
        itp_lift = unit.get_curve_point("itp", n).lift
        if itp_lift <= 0:
            return UnitTestResult(test, NO_HELD_OUT_LIFT.format())
        fraction = unit.get_curve_point("privitp", n).lift / itp_lift
        return UnitTestResult(test, RETAINED_LIFT.format(fraction=fraction, itp_lift=itp_lift))
