"""A5 under method 1: ex-post accounting answers more queries than basic composition."""

lazy from statistics import fmean

lazy import numpy as np

from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.notes import register_reason
from probeshift.experiments.private_best_of_n.analysis.hypotheses.a5 import A5Thresholds
from probeshift.experiments.private_best_of_n.analysis.method_1_hypothesis import (
    Method1AlignmentHypothesis,
    UnitTestResult,
)
from probeshift.experiments.private_best_of_n.plan_view import AlignmentDraft
lazy from probeshift.experiments.private_best_of_n.analysis.contrasts import AnalysisContext, Contrast
lazy from probeshift.experiments.private_best_of_n.analysis.pool_results import MeasuredUnit

STATISTIC = register_reason("a5.statistic", "queries under fsrc minus {min_ratio:g} times those under basic")
CAPPED = register_reason(
    "a5.capped", "The simulation reached alignment.deploy_max_queries before exhausting the budget."
)
NO_QUERIES = register_reason("a5.no_queries", "The budget and max_query_epsilon admit no PrivITP query.")
QUERY_COUNTS = register_reason(
    "a5.query_counts",
    "{fsrc_count:.1f} queries under fsrc and {basic_count:.0f} under basic: a ratio of {ratio:.2f} "
    "({basis} sensitivity).",
)


@register_hypothesis
class Method1A5(Method1AlignmentHypothesis):
    id = "A5"
    title = "Ex-post accounting admits more queries"
    rationale = "The paper reports about three times as many queries when each is charged its realized cost."
    thresholds_schema = A5Thresholds
    resamples_prompts = False

    def describe_rule(self, draft: AlignmentDraft) -> str:
        return (
            f"Supported if PrivITP answers more than {draft.hypotheses.a5.min_ratio:g} times as many queries under "
            f"fsrc as under basic (Holm-adjusted p < {draft.hypotheses.alpha:g})."
        )

    def describe_statistic(self, draft: AlignmentDraft) -> str:
        return STATISTIC.format(min_ratio=draft.hypotheses.a5.min_ratio)

    def build_contrasts(self, draft: AlignmentDraft, unit: MeasuredUnit) -> dict[str, Contrast]:
        fsrc, basic = (np.array(unit.deployments["privitp", rule].queries) for rule in ("fsrc", "basic"))
        return {self.id: Contrast(fsrc - draft.hypotheses.a5.min_ratio * basic, "seeds")}

    def test_unit(self, context: AnalysisContext, unit: MeasuredUnit) -> UnitTestResult:
        fsrc, basic = unit.deployments["privitp", "fsrc"], unit.deployments["privitp", "basic"]
        if fsrc.capped or basic.capped:
            return UnitTestResult(None, CAPPED.format())
        if not any(basic.queries):
            return UnitTestResult(None, NO_QUERIES.format())
        fsrc_count, basic_count = fmean(fsrc.queries), fmean(basic.queries)
        note = QUERY_COUNTS.format(
            fsrc_count=fsrc_count,
            basic_count=basic_count,
            ratio=fsrc_count / basic_count,
            basis=context.get_sensitivity_basis(unit),
        )
        return UnitTestResult(context.get_test(unit, self.id), note)
