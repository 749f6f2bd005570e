"""The interval convention of method 2: a verdict follows from a printed interval and a threshold alone.

A hypothesis computes each member's interval with the tails of `get_member_tails`, passes it to `build_member`,
and returns `combine_members` of the results. A point gate has no interval, and its estimate decides.
"""

import math
from collections.abc import Sequence
from typing import Protocol, SupportsFloat

from probeshift.experiments.components import Quantifier
from probeshift.experiments.outcome import Direction, HypothesisOutcome, HypothesisTest, Verdict
from probeshift.stats.intervals import Tails, compute_tail, round_estimate, round_interval

_UNBOUNDED = (-math.inf, math.inf)


class ErrorRates(Protocol):
    """The shared settings of the `[hypotheses]` table."""

    @property
    def alpha(self) -> float: ...
    @property
    def confidence(self) -> float: ...


def get_member_tails(
    settings: ErrorRates, quantifier: Quantifier, member_count: int, supported_if: Direction = "above"
) -> Tails:
    """Return the tails of each member's interval.

    Args:
        settings: The plan's `[hypotheses]` table.
        quantifier: One member can support an `any` hypothesis, and one can contradict an `all` hypothesis.
        member_count: The number of members, including those that are not evaluable and excluding gates.
        supported_if: The side of the threshold that supports the hypothesis.
    """
    corrected = compute_tail(member_count, settings.alpha, settings.confidence)
    uncorrected = compute_tail(1, settings.alpha, settings.confidence)
    if (quantifier == "any") == (supported_if == "above"):
        return Tails(corrected, uncorrected)
    return Tails(uncorrected, corrected)


def _compute_margins(
    interval: tuple[float, float], threshold: float, supported_if: Direction | None
) -> tuple[float, float]:
    """Return the distances of both ends from `threshold`, ascending, and positive on the supporting side."""
    lower, upper = interval
    if supported_if == "below":
        return threshold - upper, threshold - lower
    return lower - threshold, upper - threshold


def derive_verdict(interval: tuple[float, float], threshold: float, supported_if: Direction) -> Verdict:
    """Return `supported` if `interval` is strictly beyond `threshold`, and `contradicted` if no part of it is."""
    min_margin, max_margin = _compute_margins(interval, threshold, supported_if)
    if min_margin > 0:
        return "supported"
    return "contradicted" if max_margin <= 0 else "inconclusive"


def build_member(
    name: str,
    estimate: SupportsFloat | None,
    interval: tuple[SupportsFloat, SupportsFloat] | None,
    *,
    threshold: float,
    unit: str,
    supported_if: Direction = "above",
    is_gate: bool = False,
    p: float | None = None,
    p_holm: float | None = None,
    note: str = "",
) -> HypothesisTest:
    """Round a member test as it is printed, and derive its verdict from the rounded interval.

    Args:
        name: The member's name, unique in its hypothesis.
        estimate: The point estimate, or None if the member is not evaluable.
        interval: The unrounded ends, which may be infinite, or None if the member is not evaluable.
        threshold: In the unit of `estimate`.
        unit: The quantity, such as `rho`, `accuracy` or `ratio`.
        supported_if: The side of `threshold` that supports the hypothesis.
        is_gate: A gate can block support but never contradicts, so its interval is made one-sided.
        p: The raw p-value for the supporting direction. It is displayed and decides nothing.
        p_holm: The Holm-adjusted p-value, likewise.
        note: Details, or the reason why the member is not evaluable.
    """
    member = HypothesisTest(
        name=name,
        verdict="not evaluable",
        threshold=threshold,
        supported_if=supported_if,
        unit=unit,
        is_gate=is_gate,
        note=note,
    )
    if estimate is None or interval is None:
        return member
    lower, upper = round_interval(*interval)
    if is_gate:
        lower, upper = (lower, math.inf) if supported_if == "above" else (-math.inf, upper)
    return member.model_copy(
        update={
            "verdict": derive_verdict((lower, upper), threshold, supported_if),
            "estimate": round_estimate(estimate),
            "interval": (lower, upper),
            "p": p,
            "p_holm": p_holm,
        }
    )


def convert_to_point_gate(gate: HypothesisTest) -> HypothesisTest:
    """Remove the interval of a gate that compares a single value with its threshold.

    Args:
        gate: A gate from `build_member`, whose `interval` argument had that value at both ends.

    Returns:
        The gate with the same verdict, which now follows from `estimate`. Where rounding to nearest would pass
        a gate that failed, `estimate` is rounded toward the failing side.
    """
    if gate.interval is None:
        return gate
    point_gate = gate.model_copy(update={"interval": None})
    if gate.verdict != "supported" and _get_member_margins(point_gate)[0] > 0:
        return point_gate.model_copy(update={"estimate": next(filter(math.isfinite, gate.interval))})
    return point_gate


def _is_point_gate(member: HypothesisTest) -> bool:
    return member.interval is None and member.estimate is not None


def _get_member_margins(member: HypothesisTest) -> tuple[float, float]:
    if member.interval is None and member.estimate is not None:
        point = member.estimate, member.estimate
        return _compute_margins(point, member.threshold, member.supported_if)[0], math.inf
    return _compute_margins(member.interval or _UNBOUNDED, member.threshold, member.supported_if)


def _select_deciding_member(members: Sequence[HypothesisTest], quantifier: Quantifier) -> HypothesisTest:
    """Return a member whose own verdict is the combined one, preferring a member that is evaluable."""
    select = min if quantifier == "all" else max
    by_min_margin = select(members, key=lambda member: _get_member_margins(member)[0])
    by_max_margin = select(members, key=lambda member: _get_member_margins(member)[1])
    if by_min_margin.verdict == "supported":
        return by_min_margin
    if by_max_margin.verdict == "contradicted":
        return by_max_margin
    blocking = [member for member in members if member.verdict == "inconclusive"]
    if not blocking:
        return next(member for member in members if member.verdict == "not evaluable")
    return select(blocking, key=lambda member: _get_member_margins(member)[0])


def _build_headline(members: Sequence[HypothesisTest], quantifier: Quantifier) -> HypothesisTest:
    """Return the deciding member, with the extreme ends of all `members` if they share one scale."""
    deciding = _select_deciding_member(members, quantifier)
    if len({(member.unit, member.threshold, member.supported_if) for member in members}) > 1:
        return deciding
    select = min if (quantifier == "all") == (deciding.supported_if == "above") else max
    lower_ends, upper_ends = zip(*(member.interval or _UNBOUNDED for member in members), strict=True)
    estimate = select(member.estimate for member in members if member.estimate is not None)
    return deciding.model_copy(
        update={"estimate": estimate, "interval": (select(lower_ends), select(upper_ends))}
    )


def combine_members(
    hypothesis_id: str,
    members: Sequence[HypothesisTest],
    quantifier: Quantifier,
    *,
    statistic: str,
    note: str = "",
) -> HypothesisOutcome:
    """Return the outcome of a hypothesis, whose verdict follows from its headline interval.

    The headline interval is [min L, min U] for `all` and [max L, max U] for `any`, mirrored where smaller is
    better. Members on different scales are compared by their distances from their thresholds, and the headline
    is the member that decides. A gate becomes the headline if it alone blocks support.

    Args:
        hypothesis_id: The outcome's id.
        members: Results of `build_member`, at least one of which is not a gate.
        quantifier: The plan's frozen quantifier. It does not apply to gates, all of which must pass.
        statistic: A note that names the quantity of the members that are not gates.
        note: The outcome's note.

    Returns:
        An outcome whose `headline_member` names the member that decides or blocks. It is `not evaluable` if
        no member other than a gate is evaluable.
    """
    tests = [member for member in members if not member.is_gate]
    is_evaluable = any(member.interval for member in tests)
    headline = _build_headline(tests, quantifier) if is_evaluable else tests[0]
    supported_if: Direction = headline.supported_if or "above"
    verdict: Verdict = "not evaluable"
    if is_evaluable:
        verdict = derive_verdict(headline.interval or _UNBOUNDED, headline.threshold, supported_if)
    failed_gates = [member for member in members if member.is_gate and member.verdict != "supported"]
    if verdict == "supported" and failed_gates:
        verdict, headline = "inconclusive", _select_deciding_member(failed_gates, "all")
    return HypothesisOutcome(
        id=hypothesis_id,
        verdict=verdict,
        statistic=statistic,
        estimate=headline.estimate,
        interval=(headline.interval or _UNBOUNDED) if is_evaluable and not _is_point_gate(headline) else None,
        threshold=headline.threshold,
        supported_if=headline.supported_if or "above",
        p=headline.p,
        p_holm=headline.p_holm,
        note=note,
        tests=list(members),
        quantifier=quantifier,
        unit=headline.unit,
        headline_member=headline.name if is_evaluable else None,
    )
