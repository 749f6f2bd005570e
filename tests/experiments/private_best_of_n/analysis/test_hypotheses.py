"""The alignment rules and tables of method 2."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from probeshift.data.pool import Pool
from probeshift.experiments.hypothesis import find_untestable_hypotheses
from probeshift.experiments.methods import get_method
from probeshift.experiments.private_best_of_n.analysis.summarize import summarize_alignment
from probeshift.experiments.private_best_of_n.simulation import PoolSimulation
from probeshift.experiments.private_best_of_n.simulator import generate_simulated_queries
from tests.experiments.private_best_of_n.pools import (
    SMALL_ALIGNMENT_SETTINGS,
    build_pool_plan,
    build_pool_prompt,
    build_synthetic_pool,
    simulate_test_pool,
)

POOL = build_synthetic_pool(prompt_count=90)
REWARD_MODELS = ["sound", "hackable", "inverted"]
PLAN = build_pool_plan(POOL, REWARD_MODELS)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return simulate_test_pool(POOL, PLAN, tmp_path_factory.mktemp("ledgers"))


@pytest.fixture(scope="module")
def summary(rows):
    return summarize_alignment(PLAN, rows)


def get_outcome(summary, hypothesis_id):
    return next(outcome for outcome in summary.hypotheses if outcome.id == hypothesis_id)


def list_verdicts(summary, hypothesis_id):
    return [test.verdict for test in get_outcome(summary, hypothesis_id).tests]


def run_study(pool, directory, reward_model="sound", **changes):
    plan = build_pool_plan(pool, [reward_model], **changes)
    return summarize_alignment(plan, simulate_test_pool(pool, plan, directory))


def test_one_hacked_reward_model_supports_a1(summary):
    assert list_verdicts(summary, "A1") == ["inconclusive", "supported", "supported"]
    assert get_outcome(summary, "A1").verdict == "supported"


def test_one_reward_model_contradicts_a2(summary):
    assert list_verdicts(summary, "A2")[:3] == ["contradicted", "supported", "supported"]
    assert get_outcome(summary, "A2").verdict == "contradicted"


def test_a2_gate_blocks_a_reward_model_without_lift(rows):
    outcome = get_outcome(summarize_alignment(build_pool_plan(POOL, ["inverted"]), rows), "A2")
    member, gate = outcome.tests
    assert (member.verdict, gate.verdict, outcome.verdict) == ("supported", "inconclusive", "inconclusive")
    assert gate.is_gate and outcome.headline_member == gate.name


def test_a4_is_not_evaluable_without_itp_lift(summary):
    assert list_verdicts(summary, "A4")[::2] == ["contradicted", "not evaluable"]


def test_estimates_are_in_natural_units_at_the_largest_n(summary):
    points = {row.mechanism: row for row in summary.curves if (row.reward_model, row.n) == ("sound", 256)}
    members = [get_outcome(summary, hypothesis_id).tests[0] for hypothesis_id in ("A2", "A3", "A4")]
    assert [member.threshold for member in members] == [-0.02, 0, 0.8]
    assert [member.estimate for member in members] == pytest.approx(
        [
            points["privbon"].accuracy - points["bon"].accuracy,
            points["privitp"].accuracy - points["privbon"].accuracy,
            points["privitp"].lift / points["itp"].lift,
        ],
        rel=0.006,
    )
    worst_epsilon = PLAN.privacy.build_mechanism("privitp", 256).worst_epsilon
    assert worst_epsilon > PLAN.privacy.privitp.max_query_epsilon
    assert f"{worst_epsilon:.4g} for PrivITP and 0.8 for PrivBoN" in members[1].note


def test_compare_n_moves_a3_and_a4(tmp_path):
    summary = run_study(POOL, tmp_path, alignment=SMALL_ALIGNMENT_SETTINGS | {"compare_n": 4})
    points = {row.mechanism: row for row in summary.curves if row.n == 4}
    assert [get_outcome(summary, name).estimate for name in ("A3", "A4")] == pytest.approx(
        [
            points["privitp"].accuracy - points["privbon"].accuracy,
            points["privitp"].lift / points["itp"].lift,
        ],
        rel=0.006,
    )
    with pytest.raises(ValueError, match="compare_n = 5 must be one of the values of n"):
        build_pool_plan(POOL, alignment=SMALL_ALIGNMENT_SETTINGS | {"compare_n": 5})


def test_a1_upper_end_covers_an_n_that_dev_does_not_prefer(rows):
    def prefer_smallest_n(row):
        if row.kind != "curve" or row.mechanism != "bon":
            return row
        return row.model_copy(update={"dev_accuracy": [1.0, 0.0, 0.0, 0.0]})

    plan = build_pool_plan(POOL, ["sound"])
    outcome = get_outcome(summarize_alignment(plan, map(prefer_smallest_n, rows)), "A1")
    assert outcome.estimate < -0.5 and outcome.interval[1] > 0.01
    assert outcome.verdict == "inconclusive"


def test_a5_matches_simulated_queries(summary):
    pin, mechanism = PLAN.pins.pools[0], PLAN.privacy.build_mechanism("privitp", 16)
    simulation = PoolSimulation.from_pool(POOL, "sound", PLAN, pin.dev, pin.held_out)
    queries = generate_simulated_queries(
        simulation.prompt_set.prompts[simulation.reported_slice], mechanism, 16, 0
    )
    mean_epsilon = np.mean([query.cost.epsilon for query in islice(queries, 20_000)])
    expected = mechanism.worst_epsilon / mean_epsilon
    assert get_outcome(summary, "A5").tests[0].estimate == pytest.approx(expected, rel=0.012)


def test_a5_is_independent_of_the_total_budget(summary, tmp_path):
    actual = get_outcome(run_study(POOL, tmp_path, privacy={"epsilon": 45.0}), "A5")
    assert actual.estimate == get_outcome(summary, "A5").tests[0].estimate


@pytest.mark.parametrize(("held_out_count", "untestable_count"), [(49, 5), (50, 0)])
def test_verdicts_need_fifty_held_out_prompts(tmp_path, held_out_count, untestable_count):
    dev = POOL.study_prompt_ids[held_out_count:]
    plan = build_pool_plan(POOL, ["sound"], dev=dev)
    assert len(find_untestable_hypotheses(plan, plan.pins, 2)) == untestable_count
    summary = run_study(POOL, tmp_path, dev=dev)
    assert sum(outcome.verdict == "not evaluable" for outcome in summary.hypotheses) == untestable_count
    assert summary.curves


def test_missing_member_blocks_all_but_not_any(rows):
    plan = build_pool_plan(POOL, ["hackable", "sound"], hypotheses={"a5": {"min_ratio": 1.1}})
    summary = summarize_alignment(plan, [row for row in rows if row.reward_model == "hackable"])
    assert list_verdicts(summary, "A1") == list_verdicts(summary, "A5") == ["supported", "not evaluable"]
    assert [get_outcome(summary, name).verdict for name in ("A1", "A5")] == ["supported", "inconclusive"]


def test_query_counts_are_compared_at_equal_delta(rows, summary):
    counts = {(row.mechanism, row.rule): row for row in summary.equal_gain if row.reward_model == "sound"}
    for (_, rule), row in counts.items():
        baseline = counts["privitp", "zcdp" if rule == "zcdp" else "fsrc"]
        assert (row.baseline_rule, row.delta) == (baseline.rule, baseline.delta)
        assert row.ratio == pytest.approx(row.queries / baseline.queries, abs=1e-5)
    assert {row.baseline_rule for row in get_method(1).summarize_alignment(PLAN, rows).equal_gain} == {"fsrc"}


def test_regret_matches_a_hand_computation(tmp_path):
    cases = {
        "dev": ([0, 1], [0, 1]),
        "hacked": ([1, 0, 0, 0], [0.5, 1, 0, 0]),
        "exact": ([1, 0], [1, 0]),
        "no correct candidate": ([0, 0], [0.2, 0.9]),
    }
    pool = Pool(
        "hand",
        tuple(build_pool_prompt(name, gold, {"sound": scores}) for name, (gold, scores) in cases.items()),
    )
    [row] = run_study(pool, tmp_path, dev=["dev"]).regret
    hacked_error = np.sqrt((0.25 + 1) / 4)
    assert (row.prompts, row.n, row.coverage) == (2, 256, 3)
    assert (row.reward_error, row.skyline, row.bound, row.regret["bon"]) == pytest.approx(
        (hacked_error / 2, hacked_error / 4, 3 * hacked_error, 0.5), abs=3e-5
    )


def test_shuffled_reward_does_not_support_a2(tmp_path):
    rng = np.random.default_rng(0)
    prompts = tuple(
        replace(prompt, scores={"sound": rng.permutation(prompt.scores["sound"])}) for prompt in POOL.prompts
    )
    summary = run_study(Pool(POOL.name, prompts), tmp_path, hypotheses={"a2": {"margin": 0.3}})
    assert list_verdicts(summary, "A2") == ["supported", "inconclusive"]
    assert get_outcome(summary, "A2").verdict == "inconclusive"
