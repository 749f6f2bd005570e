"""The base class of the benchmark's hypotheses."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar

from probeshift.data.pins import ConceptPin
from probeshift.data.shifts import get_stratum_shift_type
from probeshift.experiments.hypothesis import Hypothesis
from probeshift.experiments.members import combine_members, get_member_tails
from probeshift.experiments.outcome import Direction, HypothesisOutcome, HypothesisTest, Verdict
from probeshift.experiments.pins import Pins
from probeshift.experiments.probe_stability.config import BenchmarkSettings
from probeshift.experiments.probe_stability.plan_view import BenchmarkDraft, BenchmarkPlan
from probeshift.models.config import to_list
from probeshift.stats.intervals import Tails
lazy from probeshift.experiments.probe_stability.analysis.context import AnalysisContext
lazy from probeshift.experiments.probe_stability.analysis.summary import ComparisonAxis

# A type alias is evaluated lazily, so subclassing does not import NumPy.
type _Context = AnalysisContext


def get_benchmark(draft: BenchmarkDraft) -> BenchmarkSettings:
    """Return the `[benchmark]` table of `draft`.

    Raises:
        ValueError: `draft` has none.
    """
    if draft.benchmark is None:
        raise ValueError("draft.benchmark must not be None.")
    return draft.benchmark


def select_usable_concepts(benchmark: BenchmarkSettings, pins: Pins) -> tuple[list[ConceptPin], set[str]]:
    """Return the held-out concepts with a usable shift type, and those types: `min_concepts` families share each."""
    held_out_pins = [pin for pin in pins.concepts if pin.role == "held_out"]
    families_by_shift_type: dict[str, set[str]] = defaultdict(set)
    for pin in held_out_pins:
        for shift in pin.shifts:
            families_by_shift_type[get_stratum_shift_type(shift)].add(pin.get_family())
    shift_types = {
        name for name, families in families_by_shift_type.items() if len(families) >= benchmark.min_concepts
    }
    concepts = [
        pin for pin in held_out_pins if shift_types.intersection(map(get_stratum_shift_type, pin.shifts))
    ]
    return concepts, shift_types


def select_comparison_axis(draft: BenchmarkDraft) -> ComparisonAxis | None:
    """Return the first of layers, models and estimators that has several levels in `draft`, or None."""
    benchmark = get_benchmark(draft)
    level_counts: dict[ComparisonAxis, int] = {
        "layers": len(benchmark.activations.layers or to_list(benchmark.activations.depth)),
        "models": len(benchmark.models),
        "estimators": len(benchmark.estimators),
    }
    return next((axis for axis, count in level_counts.items() if count > 1), None)


def count_shifted_dev_concepts(pins: Pins) -> int:
    """Return the number of dev concepts that have a shift."""
    return sum(pin.role == "dev" and bool(pin.shifts) for pin in pins.concepts)


class BaseBenchmarkHypothesis[Context](Hypothesis[BenchmarkDraft, Context]):
    """A hypothesis about probe stability. `evaluate` is not called if the plan froze it as not evaluable."""

    display_order = 100
    supported_if: ClassVar[Direction] = "above"

    def applies_to(self, draft: BenchmarkDraft) -> bool:
        return draft.benchmark is not None

    def get_untestable_reason(self, draft: BenchmarkDraft, pins: Pins) -> str | None:
        benchmark = get_benchmark(draft)
        if any(select_usable_concepts(benchmark, pins)):
            return None
        return f"No shift type is shared by {benchmark.min_concepts} held-out concept families."

    @abstractmethod
    def describe_statistic(self, draft: BenchmarkDraft) -> str:
        """Return a note that names the estimated quantity."""

    def get_threshold(self, draft: BenchmarkDraft) -> float:
        """Return the headline threshold: by default the first of `list_threshold_keys`, or 0 without one."""
        keys = self.list_threshold_keys()
        return float(getattr(getattr(draft.hypotheses, self.table_name), keys[0])) if keys else 0.0

    def get_frozen_family(self, plan: BenchmarkPlan) -> list[str]:
        """Return the Holm family that `plan` froze, or an empty list if it froze none."""
        return plan.holm_families.get(self.id, [])

    def build_summary_tables(self, context: Context) -> dict[str, Any]:
        """Return the `BenchmarkSummary` fields that hold this hypothesis's supporting tables."""
        return {}

    def build_not_evaluable_outcome(self, plan: BenchmarkPlan, reason: str) -> HypothesisOutcome:
        """Return a `not evaluable` outcome whose note is `reason`."""
        return HypothesisOutcome(
            id=self.id,
            verdict="not evaluable",
            statistic=self.describe_statistic(plan),
            threshold=self.get_threshold(plan),
            supported_if=self.supported_if,
            note=reason,
            quantifier=plan.components.get_quantifier(self.id) if self.quantifier else None,
        )

    def build_outcome(
        self,
        plan: BenchmarkPlan,
        verdict: Verdict,
        deciding_test: HypothesisTest,
        tests: Sequence[HypothesisTest],
        note: str,
    ) -> HypothesisOutcome:
        """Return the outcome of `tests`, with the statistics of `deciding_test` as its headline."""
        return HypothesisOutcome(
            id=self.id,
            verdict=verdict,
            statistic=self.describe_statistic(plan),
            supported_if=self.supported_if,
            note=note,
            tests=list(tests),
            **deciding_test.model_dump(include={"estimate", "interval", "threshold", "p", "p_holm"}),
        )


class BenchmarkHypothesis(BaseBenchmarkHypothesis[_Context]):
    """A hypothesis of the current method. Build its members with `members.build_member`."""

    first_method_version = 2

    def get_tails(self, plan: BenchmarkPlan, member_count: int) -> Tails:
        """Return the tails of each member's interval, under the frozen quantifier."""
        quantifier = plan.components.get_quantifier(self.id)
        return get_member_tails(plan.hypotheses, quantifier, member_count, self.supported_if)

    def combine_members(self, plan: BenchmarkPlan, members: Sequence[HypothesisTest]) -> HypothesisOutcome:
        """Return the outcome of `members`, under the frozen quantifier and with no note."""
        quantifier = plan.components.get_quantifier(self.id)
        return combine_members(self.id, members, quantifier, statistic=self.describe_statistic(plan))
