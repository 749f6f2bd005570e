"""A3: PrivITP is more accurate than PrivBoN at equal sigma."""

lazy import numpy as np

from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.notes import join_notes, register_reason
from probeshift.experiments.private_best_of_n.analysis import reasons
from probeshift.experiments.private_best_of_n.analysis.hypothesis import (
    AlignmentHypothesis,
    MemberResult,
    get_alignment,
)
from probeshift.experiments.private_best_of_n.plan_view import AlignmentDraft
lazy from probeshift.experiments.private_best_of_n.analysis.contrasts import (
    EQUAL_RHO_CONTRAST,
    AnalysisContext,
)
lazy from probeshift.experiments.private_best_of_n.analysis.pool_results import MeasuredUnit
lazy from probeshift.experiments.private_best_of_n.analysis.prompt_intervals import estimate_mean
lazy from probeshift.stats.intervals import Tails

STATISTIC = register_reason("a3.difference", "PrivITP's accuracy minus PrivBoN's at equal sigma and n = {n}")
EPSILON = register_reason(
    "a3.epsilon",
    "Epsilon per query is at most {privitp_epsilon:,.4g} for PrivITP and {privbon_epsilon:.3g} for PrivBoN "
    "({basis} sensitivity).",
)
EQUAL_COST = register_reason("a3.equal_rho", "At equal zCDP cost the difference is {difference:+z.3g}.")


def describe_matched_costs(context: AnalysisContext, unit: MeasuredUnit) -> str | None:
    """Return the note with both epsilons and the equal-cost difference, or None without an equal-sigma row."""
    matches = unit.matches
    if matches.equal_sigma is None or matches.privitp_worst_epsilon is None:
        return None
    note = EPSILON.format(
        privitp_epsilon=matches.privitp_worst_epsilon,
        privbon_epsilon=matches.equal_sigma.epsilon,
        basis=context.get_sensitivity_basis(unit),
    )
    if equal_cost_test := context.get_test(unit, EQUAL_RHO_CONTRAST):
        return join_notes(note, EQUAL_COST.format(difference=equal_cost_test.mean.estimate))
    return note


@register_hypothesis
class A3(AlignmentHypothesis):
    id = "A3"
    title = "PrivITP beats PrivBoN at equal sigma"
    rationale = (
        "PrivITP is more complex and has a higher privacy cost per query, so it should be more accurate."
    )

    def describe_rule(self, draft: AlignmentDraft) -> str:
        return (
            f"Supported if, for every pool and reward model at n = {get_alignment(draft).get_compare_n()} and "
            "equal sigma, the interval of PrivITP's accuracy minus PrivBoN's lies above 0."
        )

    def describe_statistic(self, draft: AlignmentDraft) -> str:
        return STATISTIC.format(n=get_alignment(draft).get_compare_n())

    def estimate_member(self, context: AnalysisContext, unit: MeasuredUnit, tails: Tails) -> MemberResult:
        n = context.settings.get_compare_n()
        privitp, privbon = unit.get_prompt_accuracies("privitp", n), unit.matches.equal_sigma
        if not privitp or privbon is None:
            return MemberResult(None, reasons.NOT_STORED.format(n=n))
        estimate = estimate_mean(np.subtract(privitp, privbon.prompt_accuracy), 0, tails)
        return MemberResult(estimate, describe_matched_costs(context, unit) or "")
