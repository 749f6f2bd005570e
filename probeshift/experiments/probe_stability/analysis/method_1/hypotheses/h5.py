"""H5 under method 1: shifts preserve the label, according to an entailment model and a human rater."""

from collections.abc import Sequence

from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.notes import has_reason, join_notes, register_reason
from probeshift.experiments.outcome import HypothesisOutcome, HypothesisTest, determine_verdict
from probeshift.experiments.probe_stability.analysis.hypotheses.h5 import (
    NO_JUDGMENTS,
    PENDING,
    RATINGS_PENDING,
    BaseH5,
    H5Thresholds,
    estimate_entailment_rate,
    list_judged_shift_types,
)
from probeshift.experiments.probe_stability.plan_view import BenchmarkDraft, BenchmarkPlan
lazy from probeshift.experiments.probe_stability.analysis.context import AnyContext
lazy from probeshift.experiments.probe_stability.records import EntailmentRow, Rating
lazy from probeshift.stats.estimate import Estimate
lazy from probeshift.stats.proportion import estimate_proportion

AGREEMENT = register_reason("h5.agreement", "The human rater agreed on {agreed_count} of {rated_count}.")
JUDGMENT_COUNT = register_reason(
    "h5.judgment_count", "{judged_count} judged. The filter kept {kept_count} of {rewrite_count} rewrites."
)
WEAKEST_RATE = register_reason("h5.weakest_rate", "The lowest rate relative to its threshold is {test}.")


@register_hypothesis
class H5(BaseH5):
    first_method_version = 1

    def describe_rule(self, draft: BenchmarkDraft) -> str:
        thresholds: H5Thresholds = draft.hypotheses.h5
        return (
            "Supported if for each rewritten shift type the judge finds at least "
            f"{thresholds.min_entailment * 100:g}% of {thresholds.sample} rewrites entailed both ways, and a person, "
            f"blind, keeps the label on at least {thresholds.min_agreement * 100:g}% of {thresholds.ratings}."
        )

    def evaluate(self, context: AnyContext) -> HypothesisOutcome:
        return evaluate_h5(context.plan, context.entailment_rows, [])


def evaluate_h5(
    plan: BenchmarkPlan, entailment_rows: Sequence[EntailmentRow], ratings: Sequence[Rating]
) -> HypothesisOutcome:
    """Evaluate H5 under method 1.

    Args:
        plan: The frozen plan.
        entailment_rows: One row per judged shift type.
        ratings: Human ratings in chronological order. With too few, the human test is pending.
    """
    hypothesis = H5()
    if reason := plan.not_evaluable.get(H5.id) or hypothesis.get_untestable_reason(plan, plan.pins):
        return hypothesis.build_not_evaluable_outcome(plan, reason)
    rows = {row.shift_type: row for row in entailment_rows}
    shift_types = list_judged_shift_types(plan)
    tests = [test for name in shift_types for test in _test_shift_type(plan, name, rows.get(name), ratings)]
    margins = [(test.estimate - test.threshold, test) for test in tests if test.estimate is not None]
    if not margins:
        return hypothesis.build_not_evaluable_outcome(plan, NO_JUDGMENTS.format())
    _, weakest_test = min(margins, key=lambda pair: pair[0])
    verdict = determine_verdict(
        supported=all(test.verdict == "supported" for test in tests),
        contradicted=weakest_test.verdict == "contradicted",
    )
    note = WEAKEST_RATE.format(test=weakest_test.name)
    if any(has_reason(test.note, RATINGS_PENDING) for test in tests):
        note = join_notes(note, PENDING.format())
    return hypothesis.build_outcome(plan, verdict, weakest_test, tests, note)


def _test_shift_type(
    plan: BenchmarkPlan, shift_type: str, row: EntailmentRow | None, ratings: Sequence[Rating]
) -> list[HypothesisTest]:
    name, threshold = f"{shift_type}: judge", plan.hypotheses.h5.min_entailment
    rate = estimate_entailment_rate(plan, row) if row else None
    if row is None or rate is None:
        return [
            HypothesisTest(
                name=name, verdict="not evaluable", threshold=threshold, note=NO_JUDGMENTS.format()
            )
        ]
    note = JUDGMENT_COUNT.format(
        judged_count=len(row.judgements), kept_count=row.kept, rewrite_count=row.rewrites
    )
    return [_test_rate(name, rate, threshold, note), _test_human_agreement(plan, row, ratings)]


def _test_human_agreement(
    plan: BenchmarkPlan, row: EntailmentRow, ratings: Sequence[Rating]
) -> HypothesisTest:
    """Count only each rewrite's first rating, up to the planned number, to prevent optional stopping."""
    thresholds: H5Thresholds = plan.hypotheses.h5
    name = f"{row.shift_type}: person"
    judged_rewrites = {(judgment.concept, judgment.item, judgment.shift) for judgment in row.judgements}
    agreements: dict[tuple[str, str, str], bool] = {}
    for rating in ratings:
        if (rewrite := (rating.concept, rating.item, rating.shift)) in judged_rewrites:
            agreements.setdefault(rewrite, rating.chosen == rating.label)
    required_count = min(thresholds.ratings, len(judged_rewrites))
    if len(agreements) < required_count:
        note = RATINGS_PENDING.format(rated_count=len(agreements), required_count=required_count)
        return HypothesisTest(
            name=name, verdict="inconclusive", threshold=thresholds.min_agreement, note=note
        )
    agreed_count = sum(list(agreements.values())[:required_count])
    rate = estimate_proportion(agreed_count, required_count, plan.hypotheses.confidence)
    note = AGREEMENT.format(agreed_count=agreed_count, rated_count=required_count)
    return _test_rate(name, rate, thresholds.min_agreement, note)


def _test_rate(name: str, rate: Estimate, threshold: float, note: str) -> HypothesisTest:
    return HypothesisTest(
        name=name,
        verdict="supported" if rate.estimate >= threshold else "contradicted",
        estimate=rate.estimate,
        interval=rate.interval,
        threshold=threshold,
        note=note,
    )
