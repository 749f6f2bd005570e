"""H2 under method 1: an existing predictor ranks the target."""

from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.notes import register_reason
from probeshift.experiments.outcome import HypothesisOutcome, HypothesisTest, determine_verdict
from probeshift.experiments.pins import Pins
from probeshift.experiments.probe_stability.analysis import reasons
from probeshift.experiments.probe_stability.analysis.hypotheses.h2 import (
    ALL_UNDEFINED,
    TARGET_NAMES,
    UNDEFINED_RHO,
    H2Thresholds,
)
from probeshift.experiments.probe_stability.analysis.hypothesis import (
    get_benchmark,
)
from probeshift.experiments.probe_stability.analysis.method_1.hypothesis import Method1Hypothesis
from probeshift.experiments.probe_stability.plan_view import BenchmarkDraft, BenchmarkPlan
lazy from probeshift.experiments.probe_stability.analysis.method_1.context import Method1Context
lazy from probeshift.experiments.probe_stability.analysis.method_1.resampled_statistic import (
    ResampledStatistic,
)
lazy from probeshift.experiments.probe_stability.predictors.registry import list_existing_predictors
lazy from probeshift.stats.holm import apply_holm_correction

STATISTIC = register_reason("h2.statistic", "rho of an existing predictor with stability ({target})")
SUPPORTED = register_reason("h2.supported", "Above the threshold: {predictors}.")
CONTRADICTED = register_reason(
    "h2.contradicted", "No interval extends above the threshold; {predictor} has the highest upper bound."
)
INCONCLUSIVE = register_reason("h2.inconclusive", "The predictor with the highest rho is {predictor}.")


@register_hypothesis
class H2(Method1Hypothesis):
    id = "H2"
    title = "An existing predictor ranks stability"
    rationale = "A predictor is useful only if it ranks probes accurately, not merely better than chance."
    thresholds_schema = H2Thresholds

    def describe_rule(self, draft: BenchmarkDraft) -> str:
        settings, target = draft.hypotheses, get_benchmark(draft).target
        return (
            f"Supported if one of {', '.join(list_existing_predictors())} predicts low "
            f"{TARGET_NAMES.get(target, target)} with the {settings.confidence * 100:g}% interval of its rho "
            f"wholly above {self.get_threshold(draft):g} and Holm-adjusted p < {settings.alpha:g}."
        )

    def describe_statistic(self, draft: BenchmarkDraft) -> str:
        return STATISTIC.format(target=get_benchmark(draft).target)

    def list_holm_family(self, draft: BenchmarkDraft, pins: Pins) -> list[str]:
        return list_existing_predictors()

    def evaluate(self, context: Method1Context) -> HypothesisOutcome:
        if not context.target_correlations.has_strata:
            reason = context.explain_missing_strata(context.benchmark.target)
            return self.build_not_evaluable_outcome(context.plan, reason)
        plan, correlations = context.plan, context.target_correlations
        rho_by_predictor = {name: correlations.compute_mean(name) for name in self.get_frozen_family(plan)}
        if not any(rho_by_predictor.values()):
            return self.build_not_evaluable_outcome(plan, ALL_UNDEFINED.format())
        threshold = self.get_threshold(plan)
        adjusted_p_values = apply_holm_correction(
            [rho.compute_p_value_above(threshold) if rho else None for rho in rho_by_predictor.values()]
        )
        tests = [
            self._test_predictor(plan, name, rho, p_holm)
            for (name, rho), p_holm in zip(rho_by_predictor.items(), adjusted_p_values, strict=True)
        ]
        tests.sort(key=lambda test: (test.estimate is None, -(test.estimate or 0)))

        if supported := [test for test in tests if test.verdict == "supported"]:
            note = SUPPORTED.format(predictors=", ".join(test.name for test in supported))
            return self.build_outcome(plan, "supported", supported[0], tests, note)
        # A predictor that is not evaluable prevents a contradiction.
        if all(test.verdict == "contradicted" for test in tests):
            closest = max(tests, key=lambda test: (test.interval or (0, 0))[1])
            return self.build_outcome(
                plan, "contradicted", closest, tests, CONTRADICTED.format(predictor=closest.name)
            )
        return self.build_outcome(
            plan, "inconclusive", tests[0], tests, INCONCLUSIVE.format(predictor=tests[0].name)
        )

    def _test_predictor(
        self, plan: BenchmarkPlan, name: str, rho: ResampledStatistic | None, p_holm: float
    ) -> HypothesisTest:
        threshold = self.get_threshold(plan)
        if rho is None:
            return HypothesisTest(
                name=name, verdict="not evaluable", threshold=threshold, note=UNDEFINED_RHO.format()
            )
        estimate = rho.compute_interval(plan.hypotheses.confidence)
        return HypothesisTest(
            name=name,
            verdict=determine_verdict(
                supported=estimate.lower > threshold and p_holm < plan.hypotheses.alpha,
                contradicted=estimate.upper <= threshold,
            ),
            estimate=estimate.estimate,
            interval=estimate.interval,
            threshold=threshold,
            p=rho.compute_p_value_above(threshold),
            p_holm=p_holm,
            note=reasons.CONCEPT_COUNT.format(count=rho.concept_count),
        )
