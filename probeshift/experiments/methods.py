"""Method versions: the analysis and privacy-cost functions that a plan's `method_version` selects.

`Method` calls the current code. When a release changes a number, register `Method(N + 1)` and replace version N
with a subclass that overrides only the functions whose numbers differ.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from probeshift.errors import UnknownComponentError
lazy from probeshift.experiments.outcome import HypothesisOutcome
lazy from probeshift.experiments.private_best_of_n.analysis.summarize import summarize_alignment
lazy from probeshift.experiments.private_best_of_n.analysis.summary import AlignmentSummary
lazy from probeshift.experiments.private_best_of_n.plan_view import AlignmentPlan
lazy from probeshift.experiments.private_best_of_n.records import AlignmentRow
lazy from probeshift.experiments.probe_stability.analysis.context import AnalysisContext, AnyContext
lazy from probeshift.experiments.probe_stability.analysis.hypotheses.h5 import evaluate_h5
lazy from probeshift.experiments.probe_stability.analysis.method_1.context import Method1Context
lazy from probeshift.experiments.probe_stability.analysis.method_1.hypotheses.h5 import (
    evaluate_h5 as evaluate_method_1_h5,
)
lazy from probeshift.experiments.probe_stability.analysis.summarize import BenchmarkRow, summarize_benchmark
lazy from probeshift.experiments.probe_stability.analysis.summary import BenchmarkSummary
lazy from probeshift.experiments.probe_stability.plan_view import BenchmarkPlan
lazy from probeshift.experiments.probe_stability.records import EntailmentRow, Rating, ReplicateRow
lazy from probeshift.experiments.probe_stability.transfer.summarize import add_transfer_results
lazy from probeshift.privacy.mechanism import Mechanism


@dataclass(frozen=True)
class Method:
    """The functions that compute one method version's numbers."""

    rates_judge_rejections: ClassVar[bool] = True
    """Whether H5's rating sheet has the judge's rejections as well as the random sample."""

    version: int
    mechanism_overrides: Mapping[str, type[Mechanism]] = field(default_factory=dict)
    """By name, the mechanism classes whose privacy costs in this version differ from the registered ones."""

    def get_benchmark_context_class(self) -> type[AnyContext]:
        """Return the class that defines the benchmark's strata and correlations."""
        return AnalysisContext

    def summarize_benchmark(self, plan: BenchmarkPlan, rows: Sequence[BenchmarkRow]) -> BenchmarkSummary:
        """Return the benchmark's verdicts and tables for the stored `rows`."""
        return summarize_benchmark(plan, rows, self.get_benchmark_context_class())

    def add_transfer_results(
        self, summary: BenchmarkSummary, plan: BenchmarkPlan, rows: Sequence[ReplicateRow]
    ) -> BenchmarkSummary:
        """Return `summary` with the intervals and custom verdicts that follow from the replicate `rows`."""
        return add_transfer_results(summary, plan, rows)

    def summarize_alignment(self, plan: AlignmentPlan, rows: Iterable[AlignmentRow]) -> AlignmentSummary:
        """Return the alignment experiment's verdicts and tables for the stored `rows`."""
        return summarize_alignment(plan, rows)

    def evaluate_ratings(
        self, plan: BenchmarkPlan, rows: Sequence[EntailmentRow], ratings: Sequence[Rating]
    ) -> HypothesisOutcome:
        """Return H5's outcome with the human `ratings`, which are collected after results.json is stored."""
        return evaluate_h5(plan, rows, ratings)


class Method1(Method):
    """The functions of release 0.1.1 whose numbers differ from the current ones."""

    rates_judge_rejections = False

    def get_benchmark_context_class(self) -> type[AnyContext]:
        return Method1Context

    def evaluate_ratings(
        self, plan: BenchmarkPlan, rows: Sequence[EntailmentRow], ratings: Sequence[Rating]
    ) -> HypothesisOutcome:
        return evaluate_method_1_h5(plan, rows, ratings)

    def summarize_alignment(self, plan: AlignmentPlan, rows: Iterable[AlignmentRow]) -> AlignmentSummary:
        return summarize_alignment(plan, rows, require_equal_delta=False)


METHODS: dict[int, Method] = {1: Method1(1), 2: Method(2)}


def get_method(version: int) -> Method:
    """Return the method that a plan's `method_version` names.

    Raises:
        UnknownComponentError: `version` is not in `METHODS`. The message lists the known versions.
    """
    if version not in METHODS:
        raise UnknownComponentError(
            f"Unknown method version {version}; this release has {', '.join(map(str, sorted(METHODS)))}.",
            "If a later release froze the plan, upgrade ProbeShift.",
        )
    return METHODS[version]


def get_current_method_version() -> int:
    """Return the version under which new plans freeze and new attempts run."""
    return max(METHODS)
