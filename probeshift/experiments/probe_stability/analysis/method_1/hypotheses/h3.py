"""H3 under method 1: PAC has a lower rank error than both of its components."""

from typing import Any

from pydantic import Field
lazy import numpy as np

from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.notes import join_notes, register_reason
from probeshift.experiments.outcome import HypothesisOutcome, HypothesisTest, determine_verdict
from probeshift.experiments.pins import Pins
from probeshift.experiments.probe_stability.analysis.hypotheses.h3 import RANK_ERRORS
from probeshift.experiments.probe_stability.analysis.hypothesis import count_shifted_dev_concepts
from probeshift.experiments.probe_stability.analysis.method_1.hypothesis import Method1Hypothesis
from probeshift.experiments.probe_stability.plan_view import BenchmarkDraft, BenchmarkPlan
from probeshift.schema import Section
lazy from probeshift.experiments.probe_stability.analysis.context import AnyContext
lazy from probeshift.experiments.probe_stability.analysis.method_1.context import Method1Context
lazy from probeshift.experiments.probe_stability.analysis.method_1.resampled_statistic import (
    ResampledStatistic,
    build_cluster_counts,
)
lazy from probeshift.experiments.probe_stability.analysis.pac_comparison import compare_with_pac
lazy from probeshift.experiments.probe_stability.analysis.summary import PAC_COMPONENTS, PacComparison
lazy from probeshift.stats.bootstrap import Float64Array
lazy from probeshift.stats.effect_sizes import (
    compute_cliffs_delta,
)
lazy from probeshift.stats.estimate import Estimate
lazy from probeshift.stats.holm import apply_holm_correction

NO_IMPROVEMENT_NOTE = "PAC is no better than its best component."

STATISTIC = register_reason("h3.statistic", "Cliff's delta of PAC over a component")
COHENS_D = register_reason("h3.cohens_d", "Cohen's d is {value:.2f}.")
REVERSED_TEST = register_reason(
    "h3.reversed_test", "The p-values test that the component has the lower error."
)
SUPPORTED = register_reason(
    "h3.supported", "PAC outperforms both components, {component} by the smaller margin."
)
CONTRADICTED = register_reason("h3.contradicted", NO_IMPROVEMENT_NOTE + " {component} outperforms it.")
INCONCLUSIVE = register_reason(
    "h3.inconclusive", NO_IMPROVEMENT_NOTE + " The comparison with {component} does not meet the rule."
)


class H3Thresholds(Section):
    min_cliffs_delta: float = Field(
        default=0.33, ge=0, le=1, description="The minimum Cliff's delta of PAC over each of its components."
    )


@register_hypothesis
class H3(Method1Hypothesis):
    id = "H3"
    title = "PAC outperforms its components"
    rationale = (
        "A composite predictor justifies its cost only if it outperforms each component by a clear margin."
    )
    thresholds_schema = H3Thresholds

    def describe_rule(self, draft: BenchmarkDraft) -> str:
        return (
            "Supported if PAC has less rank error than both raptor and augmentation, each with Holm-adjusted "
            f"p < {draft.hypotheses.alpha:g} and Cliff's delta of at least {self.get_threshold(draft):g}."
        )

    def describe_statistic(self, draft: BenchmarkDraft) -> str:
        return STATISTIC.format()

    def get_untestable_reason(self, draft: BenchmarkDraft, pins: Pins) -> str | None:
        if reason := super().get_untestable_reason(draft, pins):
            return reason
        if not count_shifted_dev_concepts(pins):
            return "PAC is tuned on dev concepts with shifts, and the plan has none."
        return None

    def list_holm_family(self, draft: BenchmarkDraft, pins: Pins) -> list[str]:
        return list(PAC_COMPONENTS)

    def build_summary_tables(self, context: Method1Context) -> dict[str, Any]:
        comparisons = [
            compare_with_pac(context, name, _estimate_cliffs_delta)
            for name in self.get_frozen_family(context.plan)
        ]
        return {"pac_comparisons": list(filter(None, comparisons))}

    def evaluate(self, context: Method1Context) -> HypothesisOutcome:
        plan = context.plan
        if context.pac.reason:
            return self.build_not_evaluable_outcome(plan, context.pac.reason)
        components = self.get_frozen_family(plan)
        comparisons = [compare_with_pac(context, name, _estimate_cliffs_delta) for name in components]
        if not any(comparisons):
            return self.build_not_evaluable_outcome(
                plan, context.explain_missing_strata(context.benchmark.target)
            )
        pac_p_values = apply_holm_correction([row.p_pac_better if row else None for row in comparisons])
        component_p_values = apply_holm_correction(
            [row.p_part_better if row else None for row in comparisons]
        )
        tests = [
            self._test_component(plan, comparison, pac_p_holm, component_p_holm)
            if comparison
            else HypothesisTest(name=name, verdict="not evaluable", threshold=self.get_threshold(plan))
            for name, comparison, pac_p_holm, component_p_holm in zip(
                components, comparisons, pac_p_values, component_p_values, strict=True
            )
        ]
        verdict = determine_verdict(
            supported=all(test.verdict == "supported" for test in tests),
            contradicted=any(test.verdict == "contradicted" for test in tests),
        )
        deciding_test = min(tests, key=lambda test: (test.verdict != verdict, test.estimate or 0))
        reason = {"supported": SUPPORTED, "contradicted": CONTRADICTED}.get(verdict, INCONCLUSIVE)
        return self.build_outcome(
            plan, verdict, deciding_test, tests, reason.format(component=deciding_test.name)
        )

    def _test_component(
        self, plan: BenchmarkPlan, comparison: PacComparison, pac_p_holm: float, component_p_holm: float
    ) -> HypothesisTest:
        delta, threshold = comparison.cliffs_delta, self.get_threshold(plan)
        is_better = pac_p_holm < plan.hypotheses.alpha and delta.estimate >= threshold
        is_worse = component_p_holm < plan.hypotheses.alpha and -delta.estimate >= threshold
        notes = [
            RANK_ERRORS.format(
                pac_error=comparison.pac_error,
                component_error=comparison.part_error,
                component=comparison.part,
            )
        ]
        if comparison.cohens_d is not None:
            notes.append(COHENS_D.format(value=comparison.cohens_d))
        if is_worse:
            notes.append(REVERSED_TEST.format())
        return HypothesisTest(
            name=comparison.part,
            verdict=determine_verdict(supported=is_better, contradicted=is_worse),
            estimate=delta.estimate,
            interval=delta.interval,
            threshold=threshold,
            p=comparison.p_part_better if is_worse else comparison.p_pac_better,
            p_holm=component_p_holm if is_worse else pac_p_holm,
            note=join_notes(*notes),
        )


def _estimate_cliffs_delta(context: AnyContext, first: Float64Array, second: Float64Array) -> Estimate:
    counts = build_cluster_counts(len(first), context.bootstrap.resample_count, context.bootstrap.seed)
    delta = ResampledStatistic(compute_cliffs_delta(first, second, counts), np.ones(len(first), dtype=bool))
    return delta.compute_interval(context.plan.hypotheses.confidence)
