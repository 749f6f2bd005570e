"""What a grid can decide, estimated from its size before any cell is computed."""

import math
from dataclasses import dataclass

lazy from scipy.special import nctdtr

from probeshift.experiments.members import get_member_tails
from probeshift.experiments.probe_stability.analysis.hypothesis import select_usable_concepts
from probeshift.experiments.probe_stability.plan_view import BenchmarkPlan
from probeshift.stats.intervals import Tails, compute_critical_value, compute_tail

_TRUE_RHOS = (0.0, 0.2, 0.6, 0.7, 0.8, 0.9)
# The deviation of Fisher's z times the square root of the family count, by the number of shift types.
_Z_DEVIATIONS = {1: 0.9, 2: 0.7, 3: 0.6}
# Likewise for the difference between two predictors' rho, at one level against all levels. The example study
# has a median of 0.26 across estimators and 0.42 across models.
_INTERACTION_DEVIATION = 0.3


@dataclass(frozen=True)
class DecisionProbabilities:
    """The probability of each verdict, by the true rho."""

    supported: dict[float, float]
    contradicted: dict[float, float]


@dataclass(frozen=True)
class BenchmarkPower:
    concept_count: int
    family_count: int
    required_rho: float
    """The smallest observed rho at which H2's best predictor is supported."""
    power_by_rho: dict[float, float]
    """The probability that H2 is supported, by the true rho of its best predictor."""
    decisions: dict[str, DecisionProbabilities]
    """For H1 and H2, if the plan tests them. H2's other predictors are assumed to be clearly worse."""
    h4_half_width: float | None
    """The expected distance of H4's upper end from a regret of 0, or None if the plan does not test H4."""


def _compute_exceedance_probabilities(
    family_count: int, deviation: float, threshold: float, tails: Tails
) -> tuple[dict[float, float], dict[float, float]]:
    """Return the probability that the interval is above `threshold`, and below it, by true rho on that side."""
    above: dict[float, float] = {}
    below: dict[float, float] = {}
    for rho in _TRUE_RHOS:
        distance = (math.atanh(rho) - math.atanh(threshold)) / deviation
        critical_value = compute_critical_value(family_count, tails.lower if distance > 0 else tails.upper)
        # SciPy returns NaN where the probability underflows.
        miss_probability = float(nctdtr(family_count - 1, abs(distance), critical_value))
        if distance:
            (above if distance > 0 else below)[rho] = (
                1.0 if math.isnan(miss_probability) else 1 - miss_probability
            )
    return above, below


def estimate_power(plan: BenchmarkPlan) -> BenchmarkPower | None:
    """Approximate the probability of a decision, from sd(Fisher's z) = c / sqrt(families).

    Args:
        plan: A resolved plan of the current method.

    Returns:
        None if the grid has no usable stratum, or the plan tests none of H1, H2 and H4.
    """
    concepts, shift_types = (
        select_usable_concepts(plan.benchmark, plan.pins) if plan.benchmark else ([], set())
    )
    tested_ids = {entry.id for entry in plan.components.hypotheses} - plan.not_evaluable.keys()
    if not concepts or not tested_ids & {"H1", "H2", "H4"}:
        return None
    settings, family_count = plan.hypotheses, len({pin.get_family() for pin in concepts})
    deviation = _Z_DEVIATIONS[min(3, len(shift_types))] / math.sqrt(family_count)
    h1_above, h1_below = _compute_exceedance_probabilities(
        family_count, deviation, settings.h1.max_rho, get_member_tails(settings, "all", 1)
    )
    h2_tails = get_member_tails(settings, "any", len(plan.holm_families.get("H2", [])))
    h2_above, h2_below = _compute_exceedance_probabilities(
        family_count, deviation, settings.h2.min_rho, h2_tails
    )
    decisions = {
        "H1": DecisionProbabilities(h1_below, h1_above),
        "H2": DecisionProbabilities(h2_above, h2_below),
    }
    required_z = (
        math.atanh(settings.h2.min_rho) + compute_critical_value(family_count, h2_tails.lower) * deviation
    )
    h4_critical_value = compute_critical_value(
        family_count, compute_tail(3, settings.alpha, settings.confidence)
    )
    h4_half_width = h4_critical_value * _INTERACTION_DEVIATION / math.sqrt(family_count)
    return BenchmarkPower(
        concept_count=len(concepts),
        family_count=family_count,
        required_rho=math.tanh(required_z),
        power_by_rho=h2_above,
        decisions={key: value for key, value in decisions.items() if key in tested_ids},
        h4_half_width=h4_half_width if "H4" in tested_ids else None,
    )


def _format_probabilities(verdict: str, probability_by_rho: dict[float, float]) -> list[str]:
    text = ", ".join(f"{probability:.0%} at {rho:g}" for rho, probability in probability_by_rho.items())
    return [f"{verdict} {text}"] if text else []


def describe_power(power: BenchmarkPower) -> list[str]:
    """Return one sentence for what H2 needs, and one for each hypothesis in `power.decisions`."""
    sentences = []
    if "H2" in power.decisions:
        sentences.append(
            f"With {power.concept_count} held-out concepts in {power.family_count} families, "
            f"H2 needs an observed rho near {power.required_rho:.2f}."
        )
    for hypothesis_id, decision in power.decisions.items():
        clauses = _format_probabilities("supported", decision.supported)
        clauses += _format_probabilities("contradicted", decision.contradicted)
        sentences.append(f"{hypothesis_id}'s approximate power, by true rho: {'; '.join(clauses)}.")
    return sentences


def list_power_warnings(plan: BenchmarkPlan, power: BenchmarkPower | None) -> list[str]:
    """Return a warning if H4's interval is expected to be wider than its threshold."""
    if power is None or power.h4_half_width is None or power.h4_half_width < plan.hypotheses.h4.max_regret:
        return []
    return [
        f"H4 is unlikely to be decided with {power.family_count} held-out families: even with no regret, its "
        f"interval would reach about {power.h4_half_width:.2f}, and max_regret is "
        f"{plan.hypotheses.h4.max_regret:g}. Add concepts from other corpora."
    ]
