"""H3: PAC has a higher rho than both of its components."""

from typing import Any

from pydantic import Field

from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.members import build_member, convert_to_point_gate
from probeshift.experiments.notes import join_notes, register_reason
from probeshift.experiments.outcome import HypothesisOutcome, HypothesisTest
from probeshift.experiments.pins import Pins
from probeshift.experiments.probe_stability.analysis.hypothesis import (
    BenchmarkHypothesis,
    count_shifted_dev_concepts,
)
from probeshift.experiments.probe_stability.plan_view import BenchmarkDraft, BenchmarkPlan
from probeshift.schema import Section
lazy from probeshift.experiments.probe_stability.analysis.cell_array import propagate_nans
lazy from probeshift.experiments.probe_stability.analysis.context import AnalysisContext
lazy from probeshift.experiments.probe_stability.analysis.pac_comparison import compare_with_pac
lazy from probeshift.experiments.probe_stability.analysis.summary import PAC_COMPONENTS, PacComparison
lazy from probeshift.stats.holm import apply_holm_correction

STATISTIC = register_reason("h3.gain_statistic", "partial rho of PAC minus that of a component")
RANK_ERRORS = register_reason(
    "h3.rank_errors", "Rank error {pac_error:.3f} for PAC and {component_error:.3f} for {component}."
)
UNDEFINED_GAIN = register_reason(
    "h3.undefined_gain", "PAC or the component has no rho on their common cells."
)
POINT_GATE = register_reason("h3.point_gate", "This gate compares the value itself with its threshold.")
SUPPORTED = register_reason(
    "h3.gain_supported", "PAC outperforms both components, {component} by the smaller margin."
)
CONTRADICTED = register_reason(
    "h3.gain_contradicted", "PAC's gain over {component} is at most the threshold."
)
INCONCLUSIVE = register_reason("h3.gain_inconclusive", "PAC's gain over {component} is not established.")
BLOCKED = register_reason(
    "h3.blocked",
    "PAC's gain in rho exceeds the threshold against both components. Only the stricter test of rank errors "
    "blocks support ({gate}).",
)
DEMOTED = register_reason("h3.demoted", "PAC is listed as an ordinary predictor.")

# Smaller values would be rounded to 0.
_MIN_P_VALUE = 1e-12


class H3Thresholds(Section):
    min_gain: float = Field(
        default=0.02,
        ge=0,
        lt=1,
        description="The margin by which PAC's partial rho must exceed each component's.",
    )
    min_cliffs_delta: float = Field(
        default=0.33,
        ge=0,
        le=1,
        description="The Cliff's delta that PAC's rank errors must exceed against each component.",
    )


@register_hypothesis
class H3(BenchmarkHypothesis):
    id = "H3"
    title = "PAC outperforms its components"
    rationale = (
        "A composite predictor justifies its cost only if it outperforms each component by a clear margin."
    )
    thresholds_schema = H3Thresholds
    quantifier = "all"

    def describe_rule(self, draft: BenchmarkDraft) -> str:
        return (
            "Supported if, against both raptor and augmentation, the interval of PAC's gain in partial rho lies "
            f"wholly above {self.get_threshold(draft):g}, and its rank errors are lower with Holm-adjusted "
            f"p < {draft.hypotheses.alpha:g} and Cliff's delta above {draft.hypotheses.h3.min_cliffs_delta:g}."
        )

    def describe_statistic(self, draft: BenchmarkDraft) -> str:
        return STATISTIC.format()

    def get_untestable_reason(self, draft: BenchmarkDraft, pins: Pins) -> str | None:
        if reason := super().get_untestable_reason(draft, pins):
            return reason
        if (count := count_shifted_dev_concepts(pins)) < 2:
            return f"PAC is tuned by ranking at least 2 dev concepts with shifts, and the plan has {count}."
        return None

    def list_holm_family(self, draft: BenchmarkDraft, pins: Pins) -> list[str]:
        return list(PAC_COMPONENTS)

    def build_summary_tables(self, context: AnalysisContext) -> dict[str, Any]:
        comparisons = [compare_with_pac(context, name) for name in self.get_frozen_family(context.plan)]
        return {"pac_comparisons": list(filter(None, comparisons))}

    def evaluate(self, context: AnalysisContext) -> HypothesisOutcome:
        plan = context.plan
        if context.pac.reason:
            return self.build_not_evaluable_outcome(plan, context.pac.reason)
        comparisons = [compare_with_pac(context, name) for name in self.get_frozen_family(plan)]
        if not any(comparisons):
            return self.build_not_evaluable_outcome(
                plan, context.explain_missing_strata(context.benchmark.target)
            )
        adjusted_p_values = apply_holm_correction([row.p_pac_better if row else None for row in comparisons])
        gates = [
            convert_to_point_gate(gate)
            for comparison, p_holm in zip(comparisons, adjusted_p_values, strict=True)
            if comparison
            for gate in _build_gates(plan, comparison, p_holm)
        ]
        outcome = self.combine_members(plan, [*self._build_gain_members(context), *gates])
        return outcome.model_copy(update={"note": _describe_outcome(outcome)})

    def _build_gain_members(self, context: AnalysisContext) -> list[HypothesisTest]:
        plan, components = context.plan, self.get_frozen_family(context.plan)
        scores = {name: context.get_scores(name) for name in ("pac", *components)}
        stability = propagate_nans(context.compute_stability(context.benchmark.target), *scores.values())
        pac_rho, *component_rhos = map(context.correlate_scores(scores, stability).compute_mean, scores)
        gains = [pac_rho.subtract(rho) if pac_rho and rho else None for rho in component_rhos]
        threshold, tails = self.get_threshold(plan), self.get_tails(plan, len(components))
        p_values = [gain.compute_p_value(threshold, "above") if gain else None for gain in gains]
        return [
            build_member(
                name,
                gain.values[0] if gain else None,
                gain.compute_bounds(tails) if gain else None,
                threshold=threshold,
                unit="gain in partial rho",
                p=p,
                p_holm=p_holm,
                note="" if gain else UNDEFINED_GAIN.format(),
            )
            for name, gain, p, p_holm in zip(
                components, gains, p_values, apply_holm_correction(p_values), strict=True
            )
        ]


def _build_gates(plan: BenchmarkPlan, comparison: PacComparison, p_holm: float) -> list[HypothesisTest]:
    delta, p_value = comparison.cliffs_delta.estimate, max(p_holm, _MIN_P_VALUE)
    rank_errors = RANK_ERRORS.format(
        pac_error=comparison.pac_error, component_error=comparison.part_error, component=comparison.part
    )
    return [
        build_member(
            f"{comparison.part}: Cliff's delta",
            delta,
            (delta, delta),
            threshold=plan.hypotheses.h3.min_cliffs_delta,
            unit="Cliff's delta",
            is_gate=True,
            note=join_notes(rank_errors, POINT_GATE.format()),
        ),
        build_member(
            f"{comparison.part}: Wilcoxon",
            p_value,
            (p_value, p_value),
            threshold=plan.hypotheses.alpha,
            unit="Holm-adjusted p",
            supported_if="below",
            is_gate=True,
            p=comparison.p_pac_better,
            p_holm=p_holm,
            note=POINT_GATE.format(),
        ),
    ]


def _describe_outcome(outcome: HypothesisOutcome) -> str:
    headline = next((member for member in outcome.tests if member.name == outcome.headline_member), None)
    if headline is None:
        return UNDEFINED_GAIN.format()
    if outcome.verdict == "supported":
        return SUPPORTED.format(component=headline.name)
    if headline.is_gate:
        return join_notes(BLOCKED.format(gate=headline.name), DEMOTED.format())
    reason = CONTRADICTED if outcome.verdict == "contradicted" else INCONCLUSIVE
    return join_notes(reason.format(component=headline.name), DEMOTED.format())
