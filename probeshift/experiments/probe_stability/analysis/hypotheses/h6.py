"""H6: a predictor helps to choose among the probes of one concept."""

from typing import Any

from probeshift.experiments.hypothesis import register_hypothesis
from probeshift.experiments.members import build_member
from probeshift.experiments.notes import register_reason
from probeshift.experiments.outcome import HypothesisOutcome, HypothesisTest
from probeshift.experiments.pins import Pins
from probeshift.experiments.probe_stability.analysis import reasons
from probeshift.experiments.probe_stability.analysis.hypothesis import (
    BenchmarkHypothesis,
    count_shifted_dev_concepts,
    get_benchmark,
    select_comparison_axis,
)
from probeshift.experiments.probe_stability.plan_view import BenchmarkDraft
from probeshift.stats.intervals import Tails
lazy from probeshift.experiments.probe_stability.analysis.cell_array import propagate_nans
lazy from probeshift.experiments.probe_stability.analysis.context import AnalysisContext
lazy from probeshift.experiments.probe_stability.analysis.selection import (
    AxisSelection,
    list_probe_selections,
)
lazy from probeshift.experiments.probe_stability.analysis.summary import ComparisonAxis
lazy from probeshift.experiments.probe_stability.predictors.registry import list_existing_predictors
lazy from probeshift.stats.bootstrap import Float64Array
lazy from probeshift.stats.bounded_mean import estimate_bounded_mean
lazy from probeshift.stats.estimate import round_for_storage
lazy from probeshift.stats.holm import apply_holm_correction
lazy from probeshift.stats.jackknife import BootstrapSettings

STATISTIC = register_reason(
    "h6.statistic",
    "within-concept tau of a predictor with shifted accuracy across {axis}, minus the default's",
)
TAU = register_reason(
    "h6.tau",
    "Tau is {tau:z.2f} for the predictor and {default_tau:z.2f} for the default, over {family_count} families.",
)
TOO_FEW_FAMILIES = register_reason(
    "h6.too_few_families",
    "Fewer than {min_concepts} held-out families have a score and a shifted accuracy under two {axis} "
    "that the dev concepts also measure.",
)

_UNIT = "gain in tau"


@register_hypothesis
class H6(BenchmarkHypothesis):
    """A few dev concepts can order the levels worse than chance, so a member must also exceed a tau of 0."""

    id = "H6"
    title = "A predictor helps to choose a probe"
    rationale = (
        "A practitioner has one concept, and must choose its layer, model or estimator without shifted data."
    )
    quantifier = "any"

    def describe_rule(self, draft: BenchmarkDraft) -> str:
        return (
            f"Supported if one of {', '.join(list_existing_predictors())} orders a concept's "
            f"{_get_axis(draft)} by shifted accuracy better than both chance and their order on dev concepts, "
            "with the interval of its gain in Kendall's tau, corrected for their number, wholly above 0."
        )

    def describe_statistic(self, draft: BenchmarkDraft) -> str:
        return STATISTIC.format(axis=_get_axis(draft))

    def get_untestable_reason(self, draft: BenchmarkDraft, pins: Pins) -> str | None:
        min_concepts = get_benchmark(draft).min_concepts
        if (
            len({pin.get_family() for pin in pins.concepts if pin.role == "held_out" and pin.shifts})
            < min_concepts
        ):
            return f"Fewer than {min_concepts} held-out concept families have shifts."
        if select_comparison_axis(draft) is None:
            return "One estimator on one layer of one model gives no probes to choose among."
        if not count_shifted_dev_concepts(pins):
            return "The default choice comes from dev concepts with shifts, and the plan has none."
        return None

    def list_holm_family(self, draft: BenchmarkDraft, pins: Pins) -> list[str]:
        return list_existing_predictors()

    def build_summary_tables(self, context: AnalysisContext) -> dict[str, Any]:
        return {"selection": list_probe_selections(context)}

    def evaluate(self, context: AnalysisContext) -> HypothesisOutcome:
        plan, names = context.plan, self.get_frozen_family(context.plan)
        axis, tails = _get_axis(plan), self.get_tails(plan, len(names))
        selection = AxisSelection(context, axis)
        reason = TOO_FEW_FAMILIES.format(min_concepts=context.benchmark.min_concepts, axis=axis)
        members = []
        for name in names:
            scores = propagate_nans(selection.get_scores(name), selection.default_scores)
            taus, gains = (
                selection.compute_tau(scores),
                selection.compute_tau(scores, selection.default_scores),
            )
            members.append(
                _build_predictor_member(name, taus, gains, tails, context.bootstrap)
                if len(gains) >= context.benchmark.min_concepts
                else build_member(name, None, None, threshold=0, unit=_UNIT, note=reason)
            )
        if not any(member.interval for member in members):
            return self.build_not_evaluable_outcome(plan, reason)
        members = [
            member.model_copy(update={"p_holm": p_holm}) if member.interval else member
            for member, p_holm in zip(
                members, apply_holm_correction([member.p for member in members]), strict=True
            )
        ]
        members.sort(key=lambda member: (member.estimate is None, -(member.estimate or 0)))
        outcome = self.combine_members(plan, members)
        return outcome.model_copy(update={"note": reasons.describe_deciding_predictor(outcome)})


def _get_axis(draft: BenchmarkDraft) -> ComparisonAxis:
    return select_comparison_axis(draft) or "estimators"


def _build_predictor_member(
    name: str, taus: Float64Array, gains: Float64Array, tails: Tails, bootstrap: BootstrapSettings
) -> HypothesisTest:
    """Return the smaller of the gain over chance, `taus`, and over the default, `gains`. Both are family means."""
    tau = estimate_bounded_mean(taus, 1, tails, bootstrap)
    gain = estimate_bounded_mean(gains, 2, tails, bootstrap)
    lower_ends, upper_ends = zip(tau.interval, gain.interval, strict=True)
    return build_member(
        name,
        min(taus.mean(), gains.mean()),
        (min(lower_ends), min(upper_ends)),
        threshold=0,
        unit=_UNIT,
        p=max(tau.p_positive, gain.p_positive),
        note=TAU.format(
            tau=round_for_storage(taus.mean()),
            default_tau=round_for_storage(taus.mean() - gains.mean()),
            family_count=len(gains),
        ),
    )
