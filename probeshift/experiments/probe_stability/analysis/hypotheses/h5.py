"""H5: shifts preserve the label, according to an entailment model and a human rater."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field

from probeshift.data.shifts import get_shift_type
from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.members import build_member, get_member_tails
from probeshift.experiments.notes import has_reason, join_notes, register_reason
from probeshift.experiments.outcome import HypothesisOutcome, HypothesisTest, determine_verdict
from probeshift.experiments.pins import Pins
from probeshift.experiments.probe_stability.analysis.hypothesis import (
    BaseBenchmarkHypothesis,
)
from probeshift.experiments.probe_stability.plan_view import BenchmarkDraft, BenchmarkPlan
from probeshift.schema import Section
from probeshift.stats.intervals import Tails, round_estimate, round_interval
lazy from probeshift.experiments.probe_stability.analysis.context import AnyContext
lazy from probeshift.experiments.probe_stability.analysis.summary import EntailmentSummary
lazy from probeshift.experiments.probe_stability.grid import is_filter_model, list_judged_concepts
lazy from probeshift.experiments.probe_stability.ratings import RewriteKey, get_rewrite_key
lazy from probeshift.experiments.probe_stability.records import EntailmentRow, Rating
lazy from probeshift.stats.estimate import Estimate, round_for_storage
lazy from probeshift.stats.proportion import compute_exact_interval, estimate_proportion

# A type alias is evaluated lazily, so subclassing does not import NumPy.
type _Context = AnyContext

STATISTIC = register_reason("h5.statistic", "fraction of rewrites that preserve the label")
RATINGS_PENDING = register_reason(
    "h5.ratings_pending", "Ratings pending: {rated_count} of {required_count} rated."
)
NO_JUDGMENTS = register_reason("h5.no_judgments", "No rewrite was judged.")
ACCEPTED_COUNT = register_reason("h5.accepted_count", "{count} of {total_count}, needs {required_count}.")
JUDGE_RATE = register_reason(
    "h5.judge_rate",
    "{judge} found {entailed_count} of {judged_count} {shift_type} rewrites entailed ({rate:.1%}).",
)
RESTORED_COUNT = register_reason(
    "h5.restored_count",
    "The person gave the source label to {restored_count} of its {rejected_count} rejections.",
)
DECIDING_MEMBER = register_reason("h5.deciding_member", "{member}:")
PENDING = register_reason("h5.pending", "The human rating is pending.")

_UNIT = "fraction of rewrites"


class H5Thresholds(Section):
    min_entailment: float = Field(
        default=0.95,
        gt=0,
        le=1,
        description="The minimum fraction of rewrites that the judge accepts or the rater gives the source label.",
    )
    min_agreement: float = Field(
        default=0.9,
        gt=0,
        le=1,
        description="The minimum fraction of rewrites that a blind rater gives the source label.",
    )
    judge: str = Field(
        default="facebook/bart-large-mnli",
        description="The entailment model. It must differ from the model that filtered the rewrites.",
    )
    sample: int = Field(
        default=200, ge=1, le=100_000, description="The number of rewrites judged per shift type."
    )
    ratings: int = Field(
        default=50,
        ge=1,
        le=10_000,
        description="The size of the rater's random sample per shift type. The judge's rejections are rated as well.",
    )
    exempt: list[str] = Field(
        default=[], description="Concepts in a language that the judge does not support."
    )


class BaseH5(BaseBenchmarkHypothesis[_Context]):
    """What every method version's H5 shares."""

    id = "H5"
    title = "Shifts preserve the label"
    rationale = (
        "If a rewrite changes the label, the accuracy drop measures label noise, not probe instability."
    )
    thresholds_schema = H5Thresholds

    def list_threshold_keys(self) -> list[str]:
        return ["min_entailment", "min_agreement"]

    def describe_statistic(self, draft: BenchmarkDraft) -> str:
        return STATISTIC.format()

    def get_untestable_reason(self, draft: BenchmarkDraft, pins: Pins) -> str | None:
        thresholds: H5Thresholds = draft.hypotheses.h5
        if not list_judged_concepts(pins.concepts, []):
            return "No held-out concept has rewrites to judge."
        judged_concepts = list_judged_concepts(pins.concepts, thresholds.exempt)
        if not judged_concepts:
            return "Every held-out concept with rewrites is exempt from the judge."
        judge = thresholds.judge.partition("@")[0]
        if is_filter_model(judge, judged_concepts):
            return f"The judge, {judge}, also filtered the rewrites, so it would pass them all."
        return None

    def build_summary_tables(self, context: AnyContext) -> dict[str, Any]:
        summaries = [
            EntailmentSummary(
                shift_type=row.shift_type,
                rewrites=row.rewrites,
                kept=row.kept,
                kept_share=round_for_storage(row.kept / row.rewrites) if row.rewrites else None,
                judged=len(row.judgements),
                entailed=estimate_entailment_rate(context.plan, row),
            )
            for row in sorted(context.entailment_rows, key=lambda row: row.shift_type)
        ]
        return {"entailment": summaries}


@register_hypothesis
class H5(BaseH5):
    """An acceptance check on a sample: counts decide support, and only an exact interval contradicts."""

    first_method_version = 2
    quantifier = "all"

    def describe_rule(self, draft: BenchmarkDraft) -> str:
        thresholds: H5Thresholds = draft.hypotheses.h5
        return (
            f"Supported if for each rewritten shift type at least {thresholds.min_entailment * 100:g}% of "
            f"{thresholds.sample} rewrites are entailed both ways according to the judge or keep their label "
            f"according to a person, blind, and that person keeps the label on at least "
            f"{thresholds.min_agreement * 100:g}% of a random {thresholds.ratings}."
        )

    def evaluate(self, context: AnyContext) -> HypothesisOutcome:
        return evaluate_h5(context.plan, context.entailment_rows, [])


def estimate_entailment_rate(plan: BenchmarkPlan, row: EntailmentRow) -> Estimate | None:
    """Return the judge's raw rate with Wilson's interval, or None if it judged nothing."""
    entailed = [judgment.entailed for judgment in row.judgements]
    return estimate_proportion(sum(entailed), len(entailed), plan.hypotheses.confidence) if entailed else None


def list_judged_shift_types(plan: BenchmarkPlan) -> list[str]:
    """Return the rewritten shift types of the concepts that the judge reads, sorted."""
    judged_concepts = list_judged_concepts(plan.pins.concepts, plan.hypotheses.h5.exempt)
    return sorted({get_shift_type(shift) for pin in judged_concepts for shift in pin.rewritten})


def evaluate_h5(
    plan: BenchmarkPlan, entailment_rows: Sequence[EntailmentRow], ratings: Sequence[Rating]
) -> HypothesisOutcome:
    """Evaluate H5 under the current method.

    Args:
        plan: The frozen plan.
        entailment_rows: One row per judged shift type.
        ratings: Human ratings in chronological order. Only a rewrite's first rating counts.

    Returns:
        An `inconclusive` outcome with no estimate until the whole sheet is rated.
    """
    hypothesis = H5()
    if reason := plan.not_evaluable.get(H5.id) or hypothesis.get_untestable_reason(plan, plan.pins):
        return hypothesis.build_not_evaluable_outcome(plan, reason)
    shift_types = list_judged_shift_types(plan)
    rows = {
        row.shift_type: row for row in entailment_rows if row.judgements and row.shift_type in shift_types
    }
    if not rows:
        return hypothesis.build_not_evaluable_outcome(plan, NO_JUDGMENTS.format())
    agreements = {get_rewrite_key(rating): rating.chosen == rating.label for rating in reversed(ratings)}
    tails = get_member_tails(plan.hypotheses, "all", 2 * len(shift_types))
    members = [
        member
        for name in shift_types
        for member in _build_members(plan, name, rows.get(name), agreements, tails)
    ]
    if pending_members := [member for member in members if has_reason(member.note, RATINGS_PENDING)]:
        headline = pending_members[0]
        note = join_notes(
            PENDING.format(), *(_describe_judge_rate(plan, rows[name]) for name in sorted(rows))
        )
    else:
        verdict_order = "contradicted", "inconclusive", "not evaluable", "supported"
        headline = min(
            members,
            key=lambda member: (
                verdict_order.index(member.verdict),
                (member.estimate or 0) - member.threshold,
            ),
        )
        note = join_notes(DECIDING_MEMBER.format(member=headline.name), headline.note)
    verdict = "inconclusive" if headline.verdict == "not evaluable" else headline.verdict
    return hypothesis.build_outcome(plan, verdict, headline, members, note).model_copy(
        update={"quantifier": H5.quantifier, "unit": _UNIT, "headline_member": headline.name}
    )


def _describe_judge_rate(plan: BenchmarkPlan, row: EntailmentRow) -> str:
    entailed_count = sum(judgment.entailed for judgment in row.judgements)
    return JUDGE_RATE.format(
        judge=plan.hypotheses.h5.judge,
        entailed_count=entailed_count,
        judged_count=len(row.judgements),
        shift_type=row.shift_type,
        rate=round_for_storage(entailed_count / len(row.judgements)),
    )


def _build_members(
    plan: BenchmarkPlan,
    shift_type: str,
    row: EntailmentRow | None,
    agreements: Mapping[RewriteKey, bool],
    tails: Tails,
) -> list[HypothesisTest]:
    """Return the judge's member, with its rejections decided by the person, and the person's member."""
    thresholds: H5Thresholds = plan.hypotheses.h5
    judge_member, person_member = (
        build_member(
            f"{shift_type}: {name}", None, None, threshold=threshold, unit=_UNIT, note=NO_JUDGMENTS.format()
        )
        for name, threshold in (("judge", thresholds.min_entailment), ("person", thresholds.min_agreement))
    )
    if row is None:
        return [judge_member, person_member]
    rejections = [
        agreements.get(get_rewrite_key(judgment)) for judgment in row.judgements if not judgment.entailed
    ]
    sample = [agreements.get(get_rewrite_key(judgment)) for judgment in row.judgements[: thresholds.ratings]]
    judge_note = _describe_judge_rate(plan, row)
    if rejections and None not in rejections:
        restored = RESTORED_COUNT.format(
            restored_count=rejections.count(True), rejected_count=len(rejections)
        )
        judge_note = join_notes(judge_note, restored)
    return [
        _apply_acceptance_rule(judge_member, rejections, len(row.judgements), tails, judge_note),
        _apply_acceptance_rule(person_member, sample, len(sample), tails, ""),
    ]


def _apply_acceptance_rule(
    member: HypothesisTest, agreements: list[bool | None], total_count: int, tails: Tails, note: str
) -> HypothesisTest:
    """Return `member` for `total_count` rewrites, of which the person decides `agreements`. None is unrated."""
    if unrated_count := agreements.count(None):
        pending = RATINGS_PENDING.format(
            rated_count=len(agreements) - unrated_count, required_count=len(agreements)
        )
        return member.model_copy(update={"verdict": "inconclusive", "note": join_notes(note, pending)})
    count = total_count - agreements.count(False)
    required_count = math.ceil(round(member.threshold * total_count, 9))
    interval = round_interval(*compute_exact_interval(count, total_count, tails))
    counts = ACCEPTED_COUNT.format(count=count, total_count=total_count, required_count=required_count)
    return member.model_copy(
        update={
            "verdict": determine_verdict(
                supported=count >= required_count, contradicted=interval[1] < member.threshold
            ),
            "estimate": round_estimate(count / total_count),
            "interval": interval,
            "note": join_notes(counts, note),
        }
    )
