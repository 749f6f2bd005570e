"""H2: an existing predictor ranks the target."""

from pydantic import Field

from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.members import build_member
from probeshift.experiments.notes import register_reason
from probeshift.experiments.outcome import HypothesisOutcome, HypothesisTest
from probeshift.experiments.pins import Pins
from probeshift.experiments.probe_stability.analysis import reasons
from probeshift.experiments.probe_stability.analysis.hypothesis import (
    BenchmarkHypothesis,
    get_benchmark,
)
from probeshift.experiments.probe_stability.plan_view import BenchmarkDraft, BenchmarkPlan
from probeshift.schema import Section
lazy from probeshift.experiments.probe_stability.analysis.context import AnalysisContext
lazy from probeshift.experiments.probe_stability.analysis.correlations import MeanCorrelation
lazy from probeshift.experiments.probe_stability.predictors.registry import list_existing_predictors
lazy from probeshift.stats.holm import apply_holm_correction

STATISTIC = register_reason(
    "h2.partial_statistic", "partial rho of an existing predictor with stability ({target})"
)
UNDEFINED_RHO = register_reason(
    "h2.undefined_rho",
    "The predictor is constant or defined on too few concepts. It remains in the Holm family.",
)
ALL_UNDEFINED = register_reason(
    "h2.all_undefined", "Every existing predictor is constant or defined on too few concepts."
)

TARGET_NAMES = {
    "accuracy_drop": "accuracy drop",
    "rotation_raw": "raw rotation",
    "rotation_covariance": "covariance rotation",
}


class H2Thresholds(Section):
    min_rho: float = Field(
        default=0.4, gt=-1, lt=1, description="The partial rho that an existing predictor must exceed."
    )


@register_hypothesis
class H2(BenchmarkHypothesis):
    id = "H2"
    title = "An existing predictor ranks stability"
    rationale = "A predictor is useful only if it ranks probes accurately, not merely better than chance."
    thresholds_schema = H2Thresholds
    quantifier = "any"

    def describe_rule(self, draft: BenchmarkDraft) -> str:
        target = get_benchmark(draft).target
        return (
            f"Supported if one of {', '.join(list_existing_predictors())} predicts low "
            f"{TARGET_NAMES.get(target, target)} with the interval of its partial rho, corrected for their number, "
            f"wholly above {self.get_threshold(draft):g}."
        )

    def describe_statistic(self, draft: BenchmarkDraft) -> str:
        return STATISTIC.format(target=get_benchmark(draft).target)

    def list_holm_family(self, draft: BenchmarkDraft, pins: Pins) -> list[str]:
        return list_existing_predictors()

    def evaluate(self, context: AnalysisContext) -> HypothesisOutcome:
        plan, correlations = context.plan, context.target_correlations
        if not correlations.has_strata:
            return self.build_not_evaluable_outcome(
                plan, context.explain_missing_strata(context.benchmark.target)
            )
        rho_by_predictor = {name: correlations.compute_mean(name) for name in self.get_frozen_family(plan)}
        if not any(rho_by_predictor.values()):
            return self.build_not_evaluable_outcome(plan, ALL_UNDEFINED.format())
        threshold = self.get_threshold(plan)
        adjusted_p_values = apply_holm_correction(
            [rho.compute_p_value(threshold, "above") if rho else None for rho in rho_by_predictor.values()]
        )
        members = [
            self._build_member(plan, name, rho, p_holm)
            for (name, rho), p_holm in zip(rho_by_predictor.items(), adjusted_p_values, strict=True)
        ]
        members.sort(key=lambda member: (member.estimate is None, -(member.estimate or 0)))
        outcome = self.combine_members(plan, members)
        return outcome.model_copy(update={"note": reasons.describe_deciding_predictor(outcome)})

    def _build_member(
        self, plan: BenchmarkPlan, name: str, rho: MeanCorrelation | None, p_holm: float
    ) -> HypothesisTest:
        threshold = self.get_threshold(plan)
        if rho is None:
            return build_member(
                name, None, None, threshold=threshold, unit="partial rho", note=UNDEFINED_RHO.format()
            )
        return build_member(
            name,
            rho.values[0],
            rho.compute_bounds(self.get_tails(plan, len(self.get_frozen_family(plan)))),
            threshold=threshold,
            unit="partial rho",
            p=rho.compute_p_value(threshold, "above"),
            p_holm=p_holm,
            note=reasons.FAMILY_COUNT.format(concept_count=rho.concept_count, family_count=rho.family_count),
        )
