"""H4 under method 1: the ranking of the predictors is consistent across estimators and across models."""

from typing import Any

from pydantic import Field
lazy import numpy as np

from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.notes import join_notes, register_reason
from probeshift.experiments.outcome import HypothesisOutcome, HypothesisTest, determine_verdict
from probeshift.experiments.pins import Pins
from probeshift.experiments.probe_stability.analysis.hypotheses.h4 import TOO_FEW_LEVELS
from probeshift.experiments.probe_stability.analysis.hypothesis import (
    get_benchmark,
)
from probeshift.experiments.probe_stability.analysis.method_1.hypothesis import Method1Hypothesis
from probeshift.experiments.probe_stability.plan_view import BenchmarkDraft, BenchmarkPlan
from probeshift.schema import Section
lazy from probeshift.experiments.probe_stability.analysis.context import RhoByLevel
lazy from probeshift.experiments.probe_stability.analysis.method_1.context import Method1Context
lazy from probeshift.experiments.probe_stability.analysis.method_1.resampled_statistic import (
    ResampledStatistic,
)
lazy from probeshift.experiments.probe_stability.analysis.rankings import (
    MIN_RANKED_PREDICTORS,
    collect_rankings,
    list_rankings,
)
lazy from probeshift.stats.rank_correlation import compute_mean_pairwise_tau

STATISTIC = register_reason("h4.statistic", "mean tau between predictor rankings")
RANKING_SIZE = register_reason(
    "h4.ranking_size", "{predictor_count} predictors, ranked under {level_count} {axis}."
)
NO_RANKINGS = register_reason("h4.no_rankings", "No pair of estimators or of models has comparable rankings.")
DECIDING_AXIS = register_reason("h4.deciding_axis", "The deciding axis is {axis}.")
SINGLE_AXIS = register_reason("h4.single_axis", "The only evaluable axis is {axis}.")
WIDE_INTERVAL = register_reason(
    "h4.wide_interval",
    "The rule uses the point estimate. An interval extends down to {lower:z.2f}, "
    "so agreement on other concepts is not established.",
)


class H4Thresholds(Section):
    min_tau: float = Field(
        default=0.6, gt=-1, lt=1, description="The minimum mean Kendall tau between predictor rankings."
    )


@register_hypothesis
class H4(Method1Hypothesis):
    id = "H4"
    title = "The ranking is robust"
    rationale = (
        "A recommended predictor is useful only if the ranking does not change with the estimator or model."
    )
    thresholds_schema = H4Thresholds

    def describe_rule(self, draft: BenchmarkDraft) -> str:
        return (
            "Supported if predictor rankings agree at a mean Kendall tau of at least "
            f"{self.get_threshold(draft):g}, across estimators and across models."
        )

    def describe_statistic(self, draft: BenchmarkDraft) -> str:
        return STATISTIC.format()

    def get_untestable_reason(self, draft: BenchmarkDraft, pins: Pins) -> str | None:
        if reason := super().get_untestable_reason(draft, pins):
            return reason
        benchmark = get_benchmark(draft)
        if len(benchmark.estimators) < 2 and len(benchmark.models) < 2:
            return "One estimator on one model gives no second ranking to compare."
        return None

    def build_summary_tables(self, context: Method1Context) -> dict[str, Any]:
        return {"rankings": list_rankings(context)}

    def evaluate(self, context: Method1Context) -> HypothesisOutcome:
        plan = context.plan
        if not context.target_correlations.has_strata:
            return self.build_not_evaluable_outcome(
                plan, context.explain_missing_strata(context.benchmark.target)
            )
        tests = [
            self._test_axis(plan, axis, rankings) for axis, rankings in collect_rankings(context).items()
        ]
        evaluable_tests = [test for test in tests if test.verdict != "not evaluable"]
        if not evaluable_tests:
            return self.build_not_evaluable_outcome(plan, NO_RANKINGS.format())
        verdict = determine_verdict(
            supported=all(test.verdict == "supported" for test in evaluable_tests),
            contradicted=any(test.verdict == "contradicted" for test in evaluable_tests),
        )
        deciding_test = min(evaluable_tests, key=lambda test: (test.verdict != verdict, test.estimate))
        note = (DECIDING_AXIS if len(evaluable_tests) > 1 else SINGLE_AXIS).format(axis=deciding_test.name)
        min_lower_bound = min(test.interval[0] for test in evaluable_tests if test.interval)
        if verdict == "supported" and min_lower_bound < deciding_test.threshold:
            note = join_notes(note, WIDE_INTERVAL.format(lower=min_lower_bound))
        return self.build_outcome(plan, verdict, deciding_test, tests, note)

    def _test_axis(
        self, plan: BenchmarkPlan, axis: str, rho_by_level: RhoByLevel[ResampledStatistic]
    ) -> HypothesisTest:
        threshold = self.get_threshold(plan)
        if not rho_by_level:
            note = TOO_FEW_LEVELS.format(axis=axis, min_predictors=MIN_RANKED_PREDICTORS)
            return HypothesisTest(name=axis, verdict="not evaluable", threshold=threshold, note=note)
        rankings = [list(ranking.values()) for ranking in rho_by_level.values()]
        predictor_count = len(rankings[0])
        tau = ResampledStatistic(
            values=compute_mean_pairwise_tau(
                [np.array([rho.values for rho in ranking]) for ranking in rankings]
            ),
            cluster_mask=np.any([rho.cluster_mask for ranking in rankings for rho in ranking], axis=0),
            max_magnitude=1 - 2 / (predictor_count**2 - predictor_count),
        )
        # Noise swaps predictors of similar rho, which lowers tau in every resample. The jackknife is unstable on
        # this step function, but the bootstrap interval alone would contradict a true H4 in most studies.
        estimate = tau.compute_interval(plan.hypotheses.confidence)
        return HypothesisTest(
            name=axis,
            verdict=determine_verdict(
                supported=estimate.estimate >= threshold, contradicted=estimate.upper < threshold
            ),
            estimate=estimate.estimate,
            interval=estimate.interval,
            threshold=threshold,
            note=RANKING_SIZE.format(predictor_count=predictor_count, level_count=len(rankings), axis=axis),
        )
