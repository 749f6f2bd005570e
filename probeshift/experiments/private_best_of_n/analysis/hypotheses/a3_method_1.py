"""A3 under method 1: PrivITP is more accurate than PrivBoN at equal sigma."""

lazy import numpy as np

from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.notes import register_reason
from probeshift.experiments.private_best_of_n.analysis.hypotheses.a3 import describe_matched_costs
from probeshift.experiments.private_best_of_n.analysis.hypothesis import get_alignment
from probeshift.experiments.private_best_of_n.analysis.method_1_hypothesis import (
    Method1AlignmentHypothesis,
    UnitTestResult,
)
from probeshift.experiments.private_best_of_n.plan_view import AlignmentDraft
lazy from probeshift.experiments.private_best_of_n.analysis.contrasts import (
    AnalysisContext,
    Contrast,
)
lazy from probeshift.experiments.private_best_of_n.analysis.pool_results import MeasuredUnit

STATISTIC = register_reason("a3.statistic", "PrivITP's accuracy minus PrivBoN's at equal sigma")
NO_BASELINE = register_reason("a3.no_baseline", "The stored rows have no PrivBoN baseline at equal sigma.")


@register_hypothesis
class Method1A3(Method1AlignmentHypothesis):
    id = "A3"
    title = "PrivITP outperforms PrivBoN"
    rationale = (
        "PrivITP is more complex and has a higher privacy cost per query, so it should be more accurate."
    )

    def describe_rule(self, draft: AlignmentDraft) -> str:
        return (
            f"Supported if at n = {get_alignment(draft).deploy_n} and equal sigma PrivITP is more accurate than "
            f"PrivBoN (Holm-adjusted p < {draft.hypotheses.alpha:g})."
        )

    def describe_statistic(self, draft: AlignmentDraft) -> str:
        return STATISTIC.format()

    def build_contrasts(self, draft: AlignmentDraft, unit: MeasuredUnit) -> dict[str, Contrast]:
        if unit.matches.equal_sigma is None:
            return {}
        privitp = unit.get_prompt_accuracies("privitp", get_alignment(draft).deploy_n)
        return {self.id: Contrast(np.subtract(privitp, unit.matches.equal_sigma.prompt_accuracy))}

    def test_unit(self, context: AnalysisContext, unit: MeasuredUnit) -> UnitTestResult:
        note = describe_matched_costs(context, unit)
        if note is None:
            return UnitTestResult(None, NO_BASELINE.format())
        return UnitTestResult(context.get_test(unit, self.id), note)
