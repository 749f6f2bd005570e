"""A2 under method 1: PrivBoN is non-inferior to BoN."""

from collections.abc import Sequence

lazy import numpy as np

from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.notes import has_reason, join_notes, register_reason
from probeshift.experiments.outcome import HypothesisTest
from probeshift.experiments.private_best_of_n.analysis.hypotheses.a2 import (
    A2Thresholds,
    describe_privbon_epsilon,
)
from probeshift.experiments.private_best_of_n.analysis.hypothesis import get_alignment
from probeshift.experiments.private_best_of_n.analysis.method_1_hypothesis import (
    Method1AlignmentHypothesis,
    UnitTestResult,
)
from probeshift.experiments.private_best_of_n.plan_view import AlignmentDraft
lazy from probeshift.experiments.private_best_of_n.analysis.contrasts import AnalysisContext, Contrast
lazy from probeshift.experiments.private_best_of_n.analysis.pool_results import MeasuredUnit

STATISTIC = register_reason("a2.statistic", "PrivBoN's accuracy minus BoN's, plus {margin:g}")
NO_LIFT = register_reason("a2.no_lift", "No better than random selection.")
NO_LIFT_COUNT = register_reason("a2.no_lift_count", "No better than random selection in {count}.")

_LIFT_CONTRAST = "privbon lift"


@register_hypothesis
class Method1A2(Method1AlignmentHypothesis):
    id = "A2"
    title = "Privacy is free"
    rationale = "Noise protects the preference data, and may reduce accuracy."
    thresholds_schema = A2Thresholds

    def describe_rule(self, draft: AlignmentDraft) -> str:
        return (
            f"Supported if at n = {get_alignment(draft).n[-1]} PrivBoN loses less than "
            f"{draft.hypotheses.a2.margin:g} accuracy to BoN (Holm-adjusted p < {draft.hypotheses.alpha:g})."
        )

    def describe_statistic(self, draft: AlignmentDraft) -> str:
        return STATISTIC.format(margin=draft.hypotheses.a2.margin)

    def build_contrasts(self, draft: AlignmentDraft, unit: MeasuredUnit) -> dict[str, Contrast]:
        max_n = get_alignment(draft).n[-1]
        privbon, bon = unit.get_prompt_accuracies("privbon", max_n), unit.get_prompt_accuracies("bon", max_n)
        return {
            self.id: Contrast(np.subtract(privbon, bon) + draft.hypotheses.a2.margin),
            _LIFT_CONTRAST: Contrast(np.subtract(privbon, unit.setup.base_accuracy)),
        }

    def test_unit(self, context: AnalysisContext, unit: MeasuredUnit) -> UnitTestResult:
        note = describe_privbon_epsilon(context, unit)
        if not context.is_significant(unit, _LIFT_CONTRAST):
            note = join_notes(NO_LIFT.format(), note)
        return UnitTestResult(context.get_test(unit, self.id), note)

    def summarize_verdicts(self, tests: Sequence[HypothesisTest]) -> str:
        note = super().summarize_verdicts(tests)
        count = sum(has_reason(test.note, NO_LIFT) for test in tests)
        return join_notes(note, NO_LIFT_COUNT.format(count=count)) if count else note
