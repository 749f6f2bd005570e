"""The base classes of the alignment hypotheses, which have one member per pool and reward model."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, get_args

from probeshift.data.pins import PoolPin
from probeshift.experiments.components import Quantifier
from probeshift.experiments.hypothesis import Hypothesis
from probeshift.experiments.notes import join_notes
from probeshift.experiments.outcome import HypothesisOutcome, HypothesisTest, Verdict
from probeshift.experiments.pins import Pins
from probeshift.experiments.private_best_of_n.analysis import reasons
from probeshift.experiments.private_best_of_n.config import (
    MIN_HELD_OUT_PROMPTS,
    AlignmentSettings,
    get_simulation_rejection_reason,
)
from probeshift.experiments.private_best_of_n.plan_view import AlignmentDraft
lazy from probeshift.experiments.members import build_member, combine_members, get_member_tails
lazy from probeshift.experiments.private_best_of_n.analysis.contrasts import AnalysisContext, Contrast
lazy from probeshift.experiments.private_best_of_n.analysis.pool_results import MeasuredUnit, UnitResult
lazy from probeshift.experiments.private_best_of_n.analysis.prompt_intervals import PromptEstimate
lazy from probeshift.stats.holm import apply_holm_correction
lazy from probeshift.stats.intervals import Tails

# Base classes and dataclass fields are evaluated on import. A type alias defers the lazy import.
type _Context = AnalysisContext
type _Estimate = PromptEstimate


@dataclass(frozen=True)
class MemberResult:
    """The estimate of one pool and reward model."""

    estimate: _Estimate | None
    """None if the member is not evaluable, in which case `note` gives the reason."""
    note: str = ""


def get_alignment(draft: AlignmentDraft) -> AlignmentSettings:
    """Return the `[alignment]` table of `draft`.

    Raises:
        ValueError: `draft` has none.
    """
    if draft.alignment is None:
        raise ValueError("draft.alignment must not be None.")
    return draft.alignment


def list_usable_pools(pins: Pins) -> list[PoolPin]:
    """Return the pools that have a reward model, a dev prompt and a held-out prompt."""
    return [pool for pool in pins.pools if pool.reward_models and pool.dev and pool.held_out]


def format_member_name(pool_name: str, reward_model: str) -> str:
    """Return the name of a pool and reward model in `HypothesisOutcome.tests`."""
    return f"{pool_name}: {reward_model}"


class BaseAlignmentHypothesis(Hypothesis[AlignmentDraft, _Context]):
    """The behavior that every method version shares."""

    display_order = 200

    @abstractmethod
    def describe_statistic(self, draft: AlignmentDraft) -> str:
        """Return a note that names the estimated quantity."""

    def build_contrasts(self, draft: AlignmentDraft, unit: MeasuredUnit) -> dict[str, Contrast]:
        """Return the contrasts to bootstrap for `unit`, under names that no other hypothesis uses."""
        return {}

    def applies_to(self, draft: AlignmentDraft) -> bool:
        return draft.alignment is not None

    def get_untestable_reason(self, draft: AlignmentDraft, pins: Pins) -> str | None:
        if reason := get_simulation_rejection_reason(draft.privacy):
            return reason
        if not list_usable_pools(pins):
            return "No scored pool has both a dev prompt and a held-out prompt."
        return None

    def list_holm_family(self, draft: AlignmentDraft, pins: Pins) -> list[str]:
        return [format_member_name(pool.name, model) for pool in pins.pools for model in pool.reward_models]

    def summarize_verdicts(self, tests: Sequence[HypothesisTest]) -> str:
        """Return the note that counts `tests` by verdict."""
        counts = Counter(test.verdict for test in tests)
        text = ", ".join(f"{counts[verdict]} {verdict}" for verdict in get_args(Verdict) if counts[verdict])
        return reasons.VERDICT_COUNTS.format(test_count=len(tests), counts=text)


class AlignmentHypothesis(BaseAlignmentHypothesis):
    """A hypothesis that a quantity, estimated over held-out prompts, exceeds a threshold."""

    first_method_version = 2
    quantifier: ClassVar[Quantifier | None] = "all"
    quantity: ClassVar[str] = "accuracy"
    """The unit of the members' estimates."""
    compares_accuracy: ClassVar[bool] = True
    """Whether a member needs a prompt on which the selection changes the accuracy."""

    def get_threshold(self, draft: AlignmentDraft) -> float:
        """Return the value that a member's interval must exceed."""
        return 0.0

    @abstractmethod
    def estimate_member(self, context: AnalysisContext, unit: MeasuredUnit, tails: Tails) -> MemberResult:
        """Return the estimate of `unit`, with an interval whose ends have the error probabilities `tails`."""

    def build_gates(self, context: AnalysisContext) -> list[HypothesisTest]:
        """Return the members that can block support but never contradict."""
        return []

    def get_untestable_reason(self, draft: AlignmentDraft, pins: Pins) -> str | None:
        if reason := super().get_untestable_reason(draft, pins):
            return reason
        max_count = max(len(pool.held_out) for pool in list_usable_pools(pins))
        if max_count < MIN_HELD_OUT_PROMPTS:
            return f"A pool needs {MIN_HELD_OUT_PROMPTS} held-out prompts, and the largest has {max_count}."
        return None

    def evaluate(self, context: AnalysisContext) -> HypothesisOutcome:
        plan = context.plan
        quantifier, statistic = plan.components.get_quantifier(self.id), self.describe_statistic(plan)
        tails = get_member_tails(plan.hypotheses, quantifier, len(context.unit_results))
        members = self.build_members(
            context, partial(self.estimate_member, context, tails=tails), self.get_threshold(plan)
        )
        if not members:
            note = plan.not_evaluable.get(self.id, reasons.NOT_MEASURABLE.format())
            return HypothesisOutcome(
                id=self.id,
                verdict="not evaluable",
                statistic=statistic,
                threshold=self.get_threshold(plan),
                note=note,
            )
        if not any(member.interval for member in members):
            note = join_notes(*dict.fromkeys(member.note for member in members))
            return combine_members(self.id, members, quantifier, statistic=statistic, note=note)
        note = self.summarize_verdicts(members) if len(members) > 1 else ""
        members += self.build_gates(context)
        return combine_members(self.id, members, quantifier, statistic=statistic, note=note)

    def build_members(
        self,
        context: AnalysisContext,
        estimate_unit: Callable[[MeasuredUnit], MemberResult],
        threshold: float,
        gate_name: str = "",
    ) -> list[HypothesisTest]:
        """Return one member per pool and reward model.

        Args:
            context: The stored rows.
            estimate_unit: Called for each work unit that is evaluable.
            threshold: The value that each interval must exceed.
            gate_name: If set, the members are gates and their names end with it.
        """
        results = [self._estimate_if_evaluable(context, unit, estimate_unit) for unit in context.unit_results]
        holm_p_values = apply_holm_correction(
            [result.estimate.p if result.estimate else None for result in results]
        )
        return [
            build_member(
                format_member_name(unit.unit.pool.name, unit.unit.reward_model)
                + (f", {gate_name}" if gate_name else ""),
                result.estimate.estimate if result.estimate else None,
                result.estimate.interval if result.estimate else None,
                threshold=threshold,
                unit=gate_name or self.quantity,
                is_gate=bool(gate_name),
                p=result.estimate.p if result.estimate else None,
                p_holm=p_holm,
                note=result.note,
            )
            for unit, result, p_holm in zip(context.unit_results, results, holm_p_values, strict=True)
        ]

    def _estimate_if_evaluable(
        self,
        context: AnalysisContext,
        unit: UnitResult,
        estimate_unit: Callable[[MeasuredUnit], MemberResult],
    ) -> MemberResult:
        if self.id in context.plan.not_evaluable:
            return MemberResult(None, context.plan.not_evaluable[self.id])
        if not isinstance(unit, MeasuredUnit):
            return MemberResult(None, unit.reason)
        if (prompt_count := len(unit.setup.base_accuracy)) < MIN_HELD_OUT_PROMPTS:
            return MemberResult(
                None, reasons.TOO_FEW_PROMPTS.format(count=prompt_count, min_count=MIN_HELD_OUT_PROMPTS)
            )
        if self.compares_accuracy and set(unit.setup.base_accuracy) <= {0, 1}:
            return MemberResult(None, reasons.UNIFORM_CANDIDATES.format())
        return estimate_unit(unit)
