"""The base class of method 1's alignment hypotheses: one Holm-corrected test per pool and reward model."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from probeshift.experiments.notes import join_notes
from probeshift.experiments.outcome import HypothesisOutcome, HypothesisTest, Verdict
from probeshift.experiments.pins import Pins
from probeshift.experiments.private_best_of_n.analysis import reasons
from probeshift.experiments.private_best_of_n.analysis.hypothesis import (
    BaseAlignmentHypothesis,
    format_member_name,
    list_usable_pools,
)
from probeshift.experiments.private_best_of_n.plan_view import AlignmentDraft
lazy from probeshift.experiments.private_best_of_n.analysis.contrasts import AnalysisContext
lazy from probeshift.experiments.private_best_of_n.analysis.pool_results import MeasuredUnit, UnitResult
lazy from probeshift.stats.bootstrap import MeanTestResult
lazy from probeshift.stats.holm import apply_holm_correction

# Dataclass fields are evaluated on import. A type alias defers the lazy import.
type _MeanTest = MeanTestResult


@dataclass(frozen=True)
class UnitTestResult:
    """The uncorrected test of one pool and reward model."""

    test: _MeanTest | None
    """None if the test is not evaluable, in which case `note` gives the reason."""
    note: str


class Method1AlignmentHypothesis(BaseAlignmentHypothesis):
    """A hypothesis that the mean of a paired contrast is positive for every pool and reward model."""

    resamples_prompts: ClassVar[bool] = True
    """Whether the tested contrast is paired over held-out prompts."""

    @abstractmethod
    def test_unit(self, context: AnalysisContext, unit: MeasuredUnit) -> UnitTestResult:
        """Return the uncorrected test of `unit`."""

    def get_untestable_reason(self, draft: AlignmentDraft, pins: Pins) -> str | None:
        if reason := super().get_untestable_reason(draft, pins):
            return reason
        if self.resamples_prompts and all(len(pool.held_out) < 2 for pool in list_usable_pools(pins)):
            return "No pool has two held-out prompts to resample."
        return None

    def evaluate(self, context: AnalysisContext) -> HypothesisOutcome:
        units = context.unit_results
        names = [format_member_name(result.unit.pool.name, result.unit.reward_model) for result in units]
        results = [self._test_unit_if_evaluable(context, unit) for unit in units]
        tests = _build_holm_corrected_tests(names, results, context.plan.hypotheses.alpha)
        return self.aggregate_tests(self.describe_statistic(context.plan), tests)

    def aggregate_tests(self, statistic: str, tests: list[HypothesisTest]) -> HypothesisOutcome:
        """Return the outcome with the verdict common to all evaluable `tests`, or else `inconclusive`.

        The headline is the test with the largest p-value among those with that verdict. There is no
        headline if one test is supported and another is contradicted.
        """
        evaluable_tests = [test for test in tests if test.verdict != "not evaluable"]
        verdicts = {test.verdict for test in evaluable_tests}
        outcome = HypothesisOutcome(
            id=self.id, verdict="not evaluable", statistic=statistic, threshold=0.0, tests=tests
        )
        if not evaluable_tests:
            return outcome.model_copy(
                update={"note": join_notes(*dict.fromkeys(test.note for test in tests))}
            )
        if {"supported", "contradicted"} <= verdicts:
            note = join_notes(reasons.CONFLICTING_TESTS.format(), self.summarize_verdicts(tests))
            return outcome.model_copy(update={"verdict": "inconclusive", "note": note})
        verdict = evaluable_tests[0].verdict if len(verdicts) == 1 else "inconclusive"
        headline_test = max(
            (test for test in evaluable_tests if test.verdict == verdict),
            key=lambda test: (test.p or 0, -abs(test.estimate or 0)),
        )
        note = headline_test.note
        if len(tests) > 1:
            note = join_notes(
                self.summarize_verdicts(tests), reasons.HEADLINE_TEST.format(test=headline_test.name), note
            )
        headline = headline_test.model_dump(include={"verdict", "estimate", "interval", "p", "p_holm"})
        return outcome.model_copy(update={**headline, "note": note})

    def _test_unit_if_evaluable(self, context: AnalysisContext, unit: UnitResult) -> UnitTestResult:
        if self.id in context.plan.not_evaluable:
            return UnitTestResult(None, context.plan.not_evaluable[self.id])
        if not isinstance(unit, MeasuredUnit):
            return UnitTestResult(None, unit.reason)
        if self.resamples_prompts and len(unit.unit.pool.held_out) < 2:
            return UnitTestResult(None, reasons.SINGLE_PROMPT.format())
        if self.resamples_prompts and set(unit.setup.base_accuracy) <= {0, 1}:
            return UnitTestResult(None, reasons.UNIFORM_CANDIDATES.format())
        return self.test_unit(context, unit)


def _build_holm_corrected_tests(
    names: Sequence[str], results: Sequence[UnitTestResult], alpha: float
) -> list[HypothesisTest]:
    """Apply Holm's correction in each direction. A contradicted test reports the negative direction."""
    positive_p_values = apply_holm_correction(
        [result.test.p_positive if result.test else None for result in results]
    )
    negative_p_values = apply_holm_correction(
        [result.test.p_negative if result.test else None for result in results]
    )
    tests = []
    for name, result, p_positive, p_negative in zip(
        names, results, positive_p_values, negative_p_values, strict=True
    ):
        if result.test is None:
            tests.append(HypothesisTest(name=name, verdict="not evaluable", threshold=0.0, note=result.note))
            continue
        verdict: Verdict = "supported" if p_positive < alpha else "inconclusive"
        p, p_holm = result.test.p_positive, p_positive
        if p_negative < alpha:
            verdict, p, p_holm = "contradicted", result.test.p_negative, p_negative
        mean = result.test.mean
        tests.append(
            HypothesisTest(
                name=name,
                verdict=verdict,
                estimate=mean.estimate,
                interval=mean.interval,
                threshold=0.0,
                p=p,
                p_holm=p_holm,
                note=join_notes(result.note, _explain_interval_mismatch(verdict, mean.interval)),
            )
        )
    return tests


def _explain_interval_mismatch(verdict: Verdict, interval: tuple[float, float]) -> str:
    """Return a note if `interval` alone implies a different verdict, or else an empty string."""
    includes_zero = interval[0] <= 0 <= interval[1]
    if verdict != "inconclusive" and includes_zero:
        return reasons.MARGINAL.format()
    if verdict == "inconclusive" and not includes_zero:
        return reasons.UNCORRECTED_INTERVAL.format()
    return ""
