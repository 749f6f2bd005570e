"""A5: PrivITP's realized epsilon is far below its worst case."""

lazy from statistics import fmean

from pydantic import Field
lazy import numpy as np

from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.notes import register_reason
from probeshift.experiments.private_best_of_n.analysis.hypothesis import (
    AlignmentHypothesis,
    MemberResult,
    get_alignment,
)
from probeshift.experiments.private_best_of_n.plan_view import AlignmentDraft
from probeshift.schema import Section
from probeshift.stats.estimate import round_significant_digits
lazy from probeshift.experiments.private_best_of_n.analysis.contrasts import AnalysisContext
lazy from probeshift.experiments.private_best_of_n.analysis.pool_results import MeasuredUnit
lazy from probeshift.experiments.private_best_of_n.analysis.prompt_intervals import estimate_ratio
lazy from probeshift.stats.intervals import Tails

STATISTIC = register_reason("a5.ratio", "PrivITP's worst-case cost over its mean realized cost at n = {n}")
NO_COSTS = register_reason("a5.no_costs", "The run stored no realized epsilon per prompt.")
EPSILONS = register_reason(
    "a5.epsilons",
    "Epsilon per query is {worst:.3g} at worst and {mean:.3g} on average ({basis} sensitivity).",
)


class A5Thresholds(Section):
    min_ratio: float = Field(
        default=2.0,
        gt=0,
        description="The ratio of worst-case to mean realized epsilon that must be exceeded.",
    )


@register_hypothesis
class A5(AlignmentHypothesis):
    id = "A5"
    title = "Ex-post accounting admits more queries"
    rationale = "The paper reports about three times as many queries when each is charged its realized cost."
    thresholds_schema = A5Thresholds
    quantity = "ratio"
    compares_accuracy = False

    def describe_rule(self, draft: AlignmentDraft) -> str:
        return (
            f"Supported if, for every pool and reward model at n = {get_alignment(draft).deploy_n}, the interval of "
            f"PrivITP's worst-case cost over its mean realized cost lies above {self.get_threshold(draft):g}."
        )

    def describe_statistic(self, draft: AlignmentDraft) -> str:
        return STATISTIC.format(n=get_alignment(draft).deploy_n)

    def get_threshold(self, draft: AlignmentDraft) -> float:
        return float(draft.hypotheses.a5.min_ratio)

    def estimate_member(self, context: AnalysisContext, unit: MeasuredUnit, tails: Tails) -> MemberResult:
        worst, realized = unit.deployment.privitp_worst_epsilon, unit.deployment.privitp_prompt_epsilon
        if not worst or not realized:
            return MemberResult(None, NO_COSTS.format())
        estimate = estimate_ratio(
            np.ones(len(realized)), np.divide(realized, worst), self.get_threshold(context.plan), tails
        )
        note = EPSILONS.format(
            worst=worst,
            mean=round_significant_digits(fmean(realized)),
            basis=context.get_sensitivity_basis(unit),
        )
        return MemberResult(estimate, note)
