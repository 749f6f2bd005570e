"""A1 under method 1: best-of-n accuracy peaks below the largest n."""

lazy import numpy as np

from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.notes import join_notes, register_reason
from probeshift.experiments.pins import Pins
from probeshift.experiments.private_best_of_n.analysis.hypotheses.a1 import EXCEEDS_POOL_SIZE, SINGLE_N_REASON
from probeshift.experiments.private_best_of_n.analysis.hypothesis import get_alignment
from probeshift.experiments.private_best_of_n.analysis.method_1_hypothesis import (
    Method1AlignmentHypothesis,
    UnitTestResult,
)
from probeshift.experiments.private_best_of_n.plan_view import AlignmentDraft
lazy from probeshift.experiments.private_best_of_n.analysis.contrasts import AnalysisContext, Contrast
lazy from probeshift.experiments.private_best_of_n.analysis.pool_results import MeasuredUnit
lazy from probeshift.experiments.private_best_of_n.records import select_best_n

STATISTIC = register_reason("a1.statistic", "BoN's accuracy at its best n minus at the largest")
BEST_N = register_reason("a1.best_n", "The best n on dev prompts is {best_n}; the largest is {max_n}.")
NEGLIGIBLE_DIFFERENCE = register_reason(
    "a1.negligible_difference", "The accuracies differ by less than 0.001."
)


@register_hypothesis
class Method1A1(Method1AlignmentHypothesis):
    id = "A1"
    title = "Best-of-n hacks the reward"
    rationale = "With many candidates, the highest score may be an error of the reward model."

    def describe_rule(self, draft: AlignmentDraft) -> str:
        return (
            f"Supported if BoN is more accurate at the best n on dev prompts than at n = {get_alignment(draft).n[-1]} "
            f"(Holm-adjusted p < {draft.hypotheses.alpha:g})."
        )

    def describe_statistic(self, draft: AlignmentDraft) -> str:
        return STATISTIC.format()

    def get_untestable_reason(self, draft: AlignmentDraft, pins: Pins) -> str | None:
        if reason := super().get_untestable_reason(draft, pins):
            return reason
        return SINGLE_N_REASON if len(get_alignment(draft).n) < 2 else None

    def build_contrasts(self, draft: AlignmentDraft, unit: MeasuredUnit) -> dict[str, Contrast]:
        n_values = get_alignment(draft).n
        at_best_n = unit.get_prompt_accuracies(
            "bon", select_best_n(n_values, unit.curves["bon"].dev_accuracy)
        )
        return {self.id: Contrast(np.subtract(at_best_n, unit.get_prompt_accuracies("bon", n_values[-1])))}

    def test_unit(self, context: AnalysisContext, unit: MeasuredUnit) -> UnitTestResult:
        n_values, test = context.settings.n, context.get_test(unit, self.id)
        if len(n_values) == 1:
            return UnitTestResult(None, SINGLE_N_REASON)
        best_n, max_n = select_best_n(n_values, unit.curves["bon"].dev_accuracy), n_values[-1]
        notes = [BEST_N.format(best_n=best_n, max_n=max_n)]
        if max_n > unit.setup.smallest_pool:
            notes.append(EXCEEDS_POOL_SIZE.format(pool_size=unit.setup.smallest_pool))
        if test and best_n != max_n and abs(test.mean.estimate) < 0.001:
            notes.append(NEGLIGIBLE_DIFFERENCE.format())
        return UnitTestResult(test, join_notes(*notes))
