"""A2: PrivBoN is non-inferior to BoN, and better than random selection."""

from pydantic import Field
lazy import numpy as np

from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.methods import get_method
from probeshift.experiments.notes import register_reason
from probeshift.experiments.outcome import HypothesisTest
from probeshift.experiments.private_best_of_n.analysis.hypothesis import (
    AlignmentHypothesis,
    MemberResult,
    get_alignment,
)
from probeshift.experiments.private_best_of_n.plan_view import AlignmentDraft
from probeshift.schema import Section
lazy from probeshift.experiments.members import get_member_tails
lazy from probeshift.experiments.private_best_of_n.analysis.contrasts import AnalysisContext
lazy from probeshift.experiments.private_best_of_n.analysis.pool_results import MeasuredUnit
lazy from probeshift.experiments.private_best_of_n.analysis.prompt_intervals import estimate_mean
lazy from probeshift.stats.intervals import Tails

STATISTIC = register_reason("a2.difference", "PrivBoN's accuracy minus BoN's at n = {n}")
EPSILON = register_reason("a2.epsilon", "Epsilon {epsilon:.3g} per query ({basis} sensitivity).")


class A2Thresholds(Section):
    margin: float = Field(
        default=0.02,
        ge=0,
        lt=1,
        description="The non-inferiority margin: the accuracy that PrivBoN may lose to BoN.",
    )


def describe_privbon_epsilon(context: AnalysisContext, unit: MeasuredUnit) -> str:
    """Return the note that gives PrivBoN's epsilon per query, which does not depend on n."""
    overrides = get_method(context.plan.method_version).mechanism_overrides
    mechanism = context.plan.privacy.build_mechanism("privbon", n=1, overrides=overrides)
    return EPSILON.format(
        epsilon=mechanism.worst_case_cost.epsilon, basis=context.get_sensitivity_basis(unit)
    )


@register_hypothesis
class A2(AlignmentHypothesis):
    id = "A2"
    title = "PrivBoN is no worse than BoN"
    rationale = "Noise protects the preference data, and may reduce accuracy."
    thresholds_schema = A2Thresholds

    def describe_rule(self, draft: AlignmentDraft) -> str:
        return (
            f"Supported if, for every pool and reward model at n = {get_alignment(draft).n[-1]}, the interval of "
            f"PrivBoN's accuracy minus BoN's lies above {self.get_threshold(draft):g} and that of PrivBoN's lift "
            "above 0."
        )

    def describe_statistic(self, draft: AlignmentDraft) -> str:
        return STATISTIC.format(n=get_alignment(draft).n[-1])

    def get_threshold(self, draft: AlignmentDraft) -> float:
        return 0.0 - float(draft.hypotheses.a2.margin)

    def estimate_member(self, context: AnalysisContext, unit: MeasuredUnit, tails: Tails) -> MemberResult:
        privbon, bon = (
            unit.get_prompt_accuracies(name, context.settings.n[-1]) for name in ("privbon", "bon")
        )
        # BoN returns one candidate at a large n, so any prompt's accuracy can differ by 1.
        estimate = estimate_mean(
            np.subtract(privbon, bon), self.get_threshold(context.plan), tails, min_deviation=1
        )
        return MemberResult(estimate, describe_privbon_epsilon(context, unit))

    def build_gates(self, context: AnalysisContext) -> list[HypothesisTest]:
        """Require a lift: under a useless reward model both mechanisms equal random selection."""
        tails = get_member_tails(context.plan.hypotheses, "all", 1)

        def estimate_lift(unit: MeasuredUnit) -> MemberResult:
            privbon = unit.get_prompt_accuracies("privbon", context.settings.n[-1])
            return MemberResult(estimate_mean(np.subtract(privbon, unit.setup.base_accuracy), 0, tails))

        return self.build_members(context, estimate_lift, 0.0, "PrivBoN's lift")
