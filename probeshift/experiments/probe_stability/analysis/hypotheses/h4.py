"""H4: the best predictor overall stays near the best under every estimator, model and layer."""

from functools import partial
from typing import Any

from pydantic import Field
lazy import numpy as np

from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.members import build_member, get_member_tails
from probeshift.experiments.notes import join_notes, register_reason
from probeshift.experiments.outcome import HypothesisOutcome, HypothesisTest
from probeshift.experiments.pins import Pins
from probeshift.experiments.probe_stability.analysis.hypothesis import (
    BenchmarkHypothesis,
    select_comparison_axis,
)
from probeshift.experiments.probe_stability.plan_view import BenchmarkDraft
from probeshift.schema import Section
from probeshift.stats.intervals import compute_tail
lazy from probeshift.experiments.probe_stability.analysis.cell_array import AXES_BY_NAME
lazy from probeshift.experiments.probe_stability.analysis.context import AnalysisContext, RhoByLevel
lazy from probeshift.experiments.probe_stability.analysis.correlations import MeanCorrelation
lazy from probeshift.experiments.probe_stability.analysis.rankings import (
    MIN_RANKED_PREDICTORS,
    collect_rankings,
    list_rankings,
)
lazy from probeshift.experiments.probe_stability.analysis.regret import estimate_regret
lazy from probeshift.experiments.probe_stability.analysis.summary import ComparisonAxis
lazy from probeshift.stats.estimate import round_for_storage
lazy from probeshift.stats.rank_correlation import compute_mean_pairwise_tau

STATISTIC = register_reason(
    "h4.regret_statistic", "partial rho that the overall best predictor loses at its worst level"
)
TOO_FEW_LEVELS = register_reason(
    "h4.too_few_levels", "Fewer than two {axis} rank the same {min_predictors} or more predictors."
)
NO_RANKINGS = register_reason(
    "h4.no_comparable_levels", "No two estimators, models or layers have comparable rankings."
)
UNMEASURED_WINNER = register_reason(
    "h4.unmeasured_winner", "{predictor} is best under {level}, but is not measurable under all {axis}."
)
EXCLUDED_LEVELS = register_reason("h4.excluded_levels", "Not compared: {levels}.")
REGRET = register_reason(
    "h4.regret", "{winner} is best over the {level_count} {axis}, and loses most under {level}."
)
NO_REGRET = register_reason("h4.no_regret", "{winner} is best under each of the {level_count} {axis}.")
RANKING_AGREEMENT = register_reason(
    "h4.ranking_agreement", "Their rankings agree at a mean Kendall tau of {tau:z.2f}."
)
BEST_PREDICTOR = register_reason("h4.best_predictor", "{predictor} has the highest lower end.")
BLOCKED = register_reason(
    "h4.blocked",
    "The regret is small, but no predictor is shown to be better than chance, so there is no winner.",
)

_GATE_NAME = "a useful predictor"
_UNIT = "regret in partial rho"


class H4Thresholds(Section):
    max_regret: float = Field(
        default=0.1,
        gt=0,
        lt=1,
        description="The partial rho that the overall best predictor may lose under any estimator, model or layer.",
    )
    min_tau: float | None = Field(
        default=None,
        exclude=True,
        description="Method 1's threshold. Earlier drafts have it, and it has no effect.",
    )


@register_hypothesis
class H4(BenchmarkHypothesis):
    id = "H4"
    title = "The best predictor is robust"
    rationale = "A recommendation is useful only if it holds when the estimator, model or layer changes."
    thresholds_schema = H4Thresholds
    supported_if = "below"
    quantifier = "all"

    def list_threshold_keys(self) -> list[str]:
        return ["max_regret"]

    def describe_rule(self, draft: BenchmarkDraft) -> str:
        return (
            "Supported if, across estimators, models and layers, the interval of the partial rho that the overall "
            f"best predictor loses at its worst level lies wholly below {self.get_threshold(draft):g}, "
            "and some predictor's interval lies wholly above 0."
        )

    def describe_statistic(self, draft: BenchmarkDraft) -> str:
        return STATISTIC.format()

    def get_untestable_reason(self, draft: BenchmarkDraft, pins: Pins) -> str | None:
        if reason := super().get_untestable_reason(draft, pins):
            return reason
        if select_comparison_axis(draft) is None:
            return "One estimator on one layer of one model gives no second ranking to compare."
        return None

    def build_summary_tables(self, context: AnalysisContext) -> dict[str, Any]:
        return {"rankings": list_rankings(context)}

    def evaluate(self, context: AnalysisContext) -> HypothesisOutcome:
        plan = context.plan
        if not context.target_correlations.has_strata:
            return self.build_not_evaluable_outcome(
                plan, context.explain_missing_strata(context.benchmark.target)
            )
        rankings = collect_rankings(context)
        if not (total_level_count := sum(map(len, rankings.values()))):
            return self.build_not_evaluable_outcome(plan, NO_RANKINGS.format())
        members = [
            self._build_axis_member(context, axis, rho_by_level, total_level_count)
            for axis, rho_by_level in rankings.items()
        ]
        outcome = self.combine_members(plan, [*members, _build_gate(context)])
        notes = {member.name: member.note for member in members} | {_GATE_NAME: BLOCKED.format()}
        return outcome.model_copy(update={"note": notes[outcome.headline_member or members[0].name]})

    def _build_axis_member(
        self,
        context: AnalysisContext,
        axis: ComparisonAxis,
        rho_by_level: RhoByLevel[MeanCorrelation],
        total_level_count: int,
    ) -> HypothesisTest:
        plan = context.plan
        build_regret_member = partial(
            build_member, axis, threshold=self.get_threshold(plan), unit=_UNIT, supported_if="below"
        )
        if not rho_by_level:
            note = TOO_FEW_LEVELS.format(axis=axis, min_predictors=MIN_RANKED_PREDICTORS)
            return build_regret_member(None, None, note=note)
        levels, rankings = list(rho_by_level), list(rho_by_level.values())
        full_rho_by_level = context.compute_rho_by_level(AXES_BY_NAME[axis])
        for level, ranking in rho_by_level.items():
            # Omitting a level's best predictor would hide the regret at that level.
            full_ranking = full_rho_by_level[level]
            names = [*ranking, *(name for name in context.candidate_predictors if name in full_ranking)]
            best = names[int(np.argmax([full_ranking[name].estimate for name in names]))]
            if best not in ranking:
                note = UNMEASURED_WINNER.format(predictor=best, level=level, axis=axis)
                return build_regret_member(None, None, note=note)
        unit_mask = np.any([rho.unit_mask for ranking in rankings for rho in ranking.values()], axis=0)
        values = np.array([[rho.values for rho in ranking.values()] for ranking in rankings])
        regret = estimate_regret(
            values.swapaxes(0, 1)[..., np.r_[True, unit_mask]],
            total_level_count,
            partial(compute_tail, alpha=plan.hypotheses.alpha, confidence=plan.hypotheses.confidence),
        )
        winner, level_count = list(rankings[0])[regret.winner_index], len(levels)
        note = NO_REGRET.format(winner=winner, level_count=level_count, axis=axis)
        if round_for_storage(regret.estimate):
            note = REGRET.format(
                winner=winner, level_count=level_count, axis=axis, level=levels[regret.level_index]
            )
        if excluded_levels := [level for level in full_rho_by_level if level not in rho_by_level]:
            note = join_notes(note, EXCLUDED_LEVELS.format(levels=", ".join(excluded_levels)))
        tau = round_for_storage(compute_mean_pairwise_tau(list(values[..., :1]))[0])
        return build_regret_member(
            regret.estimate,
            (regret.lower, regret.upper),
            note=join_notes(note, RANKING_AGREEMENT.format(tau=tau)),
        )


def _build_gate(context: AnalysisContext) -> HypothesisTest:
    """Require a predictor better than chance, since equally useless predictors have no regret."""
    rho_by_predictor = {
        name: rho
        for name in context.candidate_predictors
        if (rho := context.target_correlations.compute_mean(name))
    }
    tails = get_member_tails(context.plan.hypotheses, "any", len(context.candidate_predictors))
    bounds = {name: rho.compute_bounds(tails) for name, rho in rho_by_predictor.items()}
    best = max(bounds, key=lambda name: round_for_storage(bounds[name][0]))
    return build_member(
        _GATE_NAME,
        rho_by_predictor[best].values[0],
        bounds[best],
        threshold=0,
        unit="partial rho",
        is_gate=True,
        p=rho_by_predictor[best].compute_p_value(0, "above"),
        note=BEST_PREDICTOR.format(predictor=best),
    )
