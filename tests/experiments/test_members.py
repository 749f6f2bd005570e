"""The interval convention: tails, rounding, member verdicts and the headline."""

import math
import random
from types import SimpleNamespace

import pytest
from scipy import stats

from probeshift.experiments.members import build_member, combine_members, get_member_tails
from probeshift.experiments.outcome import HypothesisOutcome
from probeshift.stats.intervals import (
    Tails,
    compute_critical_value,
    compute_tail_probability,
    round_estimate,
    round_interval,
)

SETTINGS = SimpleNamespace(alpha=0.05, confidence=0.95)


def build_rho_member(name, lower, upper, **options):
    return build_member(name, (lower + upper) / 2, (lower, upper), threshold=0.4, unit="rho", **options)


def get_expected_verdict(result):
    lower, upper = result.interval
    if result.supported_if == "above":
        is_supported, is_contradicted = lower > result.threshold, upper <= result.threshold
    else:
        is_supported, is_contradicted = upper < result.threshold, lower >= result.threshold
    return "supported" if is_supported else "contradicted" if is_contradicted else "inconclusive"


@pytest.mark.parametrize(
    ("quantifier", "direction", "expected"),
    [
        ("any", "above", Tails(0.01, 0.025)),
        ("all", "above", Tails(0.025, 0.01)),
        ("any", "below", Tails(0.025, 0.01)),
        ("all", "below", Tails(0.01, 0.025)),
    ],
)
def test_only_the_deciding_end_is_corrected(quantifier, direction, expected):
    tails = get_member_tails(SETTINGS, quantifier, 5, direction)
    assert (tails.lower, tails.upper) == pytest.approx((expected.lower, expected.upper))


def test_critical_value_matches_student_t_and_inverts_the_p_value():
    critical_value = compute_critical_value(20, 0.01)
    assert critical_value == pytest.approx(stats.t.isf(0.01, 19) * math.sqrt(19 / 17))
    assert compute_tail_probability(20, critical_value) == pytest.approx(0.01)
    assert compute_critical_value(3, 0.01) == math.inf


def test_rounding_is_outward_and_keeps_significant_digits():
    assert round_interval(0.40049, 0.50001) == (0.4, 0.501)
    assert round_interval(-0.00012341, 0.1 + 0.2) == (-0.000124, 0.3)
    assert round_interval(1e-17, math.inf) == (0, math.inf)
    assert round_estimate(0.00012341) == 0.000123


def test_member_verdict_uses_the_rounded_interval():
    assert build_rho_member("a", 0.4004, 0.9).verdict == "inconclusive"
    assert build_rho_member("a", 0.401, 0.9).verdict == "supported"
    assert build_rho_member("a", 0.1, 0.4).verdict == "contradicted"


def test_headline_takes_the_extreme_ends():
    members = [build_rho_member("a", 0.1, 0.9), build_rho_member("b", 0.5, 0.6)]
    assert combine_members("H", members, "any", statistic="").interval == (0.5, 0.9)
    assert combine_members("H", members, "all", statistic="").interval == (0.1, 0.6)


def test_failed_gate_blocks_support_and_round_trips_through_json():
    members = [build_rho_member("a", 0.5, 0.9), build_rho_member("gate", 0.1, 0.2, is_gate=True)]
    outcome = combine_members("H", members, "any", statistic="")
    assert (outcome.verdict, outcome.headline_member) == ("inconclusive", "gate")
    assert outcome.model_dump(mode="json")["interval"] == [0.1, None]
    assert HypothesisOutcome.model_validate_json(outcome.model_dump_json()) == outcome


def test_random_outcomes_follow_their_members_and_their_headline_interval():
    generator = random.Random(0)
    for _ in range(3000):
        is_mixed, direction = generator.random() < 0.5, generator.choice(["above", "below"])
        members = []
        for index in range(generator.randint(1, 5)):
            lower, upper = sorted(generator.randint(-2, 4) / 10 for _ in range(2))
            members.append(
                build_member(
                    str(index),
                    lower,
                    (lower, upper) if generator.random() < 0.85 else None,
                    threshold=generator.choice([0, 0.2]) if is_mixed else 0.1,
                    unit="rho",
                    supported_if=generator.choice(["above", "below"]) if is_mixed else direction,
                    is_gate=index > 0 and generator.random() < 0.2,
                )
            )
        quantifier = generator.choice(["any", "all"])
        outcome = combine_members("H", members, quantifier, statistic="")
        verdicts = [member.verdict for member in members if not member.is_gate]
        supports, contradicts = (any, all) if quantifier == "any" else (all, any)
        gates_pass = all(member.verdict == "supported" for member in members if member.is_gate)
        expected = "not evaluable" if set(verdicts) == {"not evaluable"} else "inconclusive"
        if gates_pass and supports(verdict == "supported" for verdict in verdicts):
            expected = "supported"
        if contradicts(verdict == "contradicted" for verdict in verdicts):
            expected = "contradicted"
        assert outcome.verdict == expected
        for result in (outcome, *members):
            assert result.verdict == "not evaluable" or result.verdict == get_expected_verdict(result)
