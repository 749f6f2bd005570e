"""The alignment rules of method 1, under which stored studies are audited."""

from functools import partial

import numpy as np
import pytest
from scipy import stats

from probeshift.experiments import outcome
from probeshift.experiments.hypothesis import build_holm_families, find_untestable_hypotheses
from probeshift.experiments.private_best_of_n.analysis.hypotheses.a1_method_1 import Method1A1
from probeshift.experiments.private_best_of_n.analysis.summarize import summarize_alignment
from tests.experiments.private_best_of_n.pools import (
    SMALL_ALIGNMENT_SETTINGS,
    build_pool_plan,
    build_synthetic_pool,
    simulate_test_pool,
)

HYPOTHESIS_IDS = ("A1", "A2", "A3", "A4", "A5")
POOL = build_synthetic_pool()
build_method_1_plan = partial(build_pool_plan, method_version=1)
PLAN = build_method_1_plan(POOL, ["sound", "hackable", "inverted"])


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return simulate_test_pool(POOL, PLAN, tmp_path_factory.mktemp("ledgers"))


@pytest.fixture(scope="module")
def summary(rows):
    return summarize_alignment(PLAN, rows)


def get_verdicts(summary, hypothesis_id):
    return [test.verdict for test in summary.hypotheses[HYPOTHESIS_IDS.index(hypothesis_id)].tests]


def test_planted_effects_get_their_verdicts(summary):
    assert [entry.id for entry in summary.hypotheses] == list(HYPOTHESIS_IDS)
    assert get_verdicts(summary, "A1")[0] != "supported"
    assert get_verdicts(summary, "A1")[1:] == ["supported", "supported"]
    assert get_verdicts(summary, "A2") == ["contradicted", "supported", "supported"]
    assert ["No better than random" in test.note for test in summary.hypotheses[1].tests] == [
        False,
        False,
        True,
    ]
    assert get_verdicts(summary, "A4")[::2] == ["contradicted", "not evaluable"]


def test_estimates_follow_from_the_curves(summary):
    points = {(entry.mechanism, entry.n): entry for entry in summary.curves if entry.reward_model == "sound"}
    queries = {
        entry.rule: entry.queries for entry in summary.budget.spending[:6] if entry.mechanism == "privitp"
    }
    assert [entry.tests[0].estimate for entry in summary.hypotheses[1:]] == pytest.approx(
        [
            points["privbon", 256].accuracy - points["bon", 256].accuracy + 0.02,
            points["privitp", 16].accuracy - points["privbon", 16].accuracy,
            points["privitp", 16].lift - 0.8 * points["itp", 16].lift,
            queries["fsrc"] - 2 * queries["basic"],
        ],
        abs=3e-5,
    )


def test_intervals_agree_with_scipy(rows, summary):
    bon, privbon = (np.array(row.prompt_accuracy["256"]) for row in rows[1:3])
    expected = stats.bootstrap(
        [privbon - bon + 0.02], np.mean, method="percentile", rng=0
    ).confidence_interval
    assert summary.hypotheses[1].tests[0].interval == pytest.approx(expected, abs=0.15 * np.ptp(expected))


def test_crossover_and_best_beta(summary):
    crossover = {entry.reward_model: entry.n for entry in summary.crossovers if entry.sigma == 0.25}
    accuracy = {
        (entry.mechanism, entry.n): entry.accuracy
        for entry in summary.curves
        if entry.reward_model == "hackable"
    }
    winning_n = [n for n in SMALL_ALIGNMENT_SETTINGS["n"] if accuracy["privbon", n] > accuracy["bon", n]]
    assert crossover == {"sound": None, "hackable": winning_n[0], "inverted": 4}
    for best in (entry for entry in summary.sweeps if entry.best_beta):
        sweep_points = [
            entry
            for entry in summary.sweeps
            if (entry.reward_model, entry.sigma) == (best.reward_model, best.sigma)
        ]
        assert best.dev_accuracy == max(
            entry.dev_accuracy for entry in sweep_points if entry.mechanism == "privitp"
        )
    assert sum(entry.best_beta for entry in summary.sweeps) == 6


def test_frozen_not_evaluable_hypothesis_is_not_evaluated(rows):
    plan = PLAN.model_copy(update={"not_evaluable": {"A2": "Frozen so."}})
    frozen = summarize_alignment(plan, rows).hypotheses[1]
    assert (frozen.verdict, frozen.note) == ("not evaluable", "Frozen so.")


@pytest.mark.parametrize(
    ("queries", "verdict", "expected_note"),
    [
        ([11, 12, 12, 12, 12, 13, 13, 14, 14, 14], "supported", "two-sided interval includes 0"),
        ([11, 12, 12, 12, 13, 13, 13, 14, 14, 14], "inconclusive", "not corrected"),
        ([15, 16] * 5, "supported", None),
        ([11, 13] * 5, "inconclusive", None),
    ],
)
def test_note_explains_verdict_that_differs_from_interval(rows, queries, verdict, expected_note):
    def replace_query_counts(row):
        runs = [
            deployment.model_copy(update={"queries": queries}) if deployment.rule == "fsrc" else deployment
            for deployment in row.deployments
        ]
        return row.model_copy(update={"deployments": runs})

    # Three members with the same p pass alone, but not under Holm's correction.
    plan = PLAN if expected_note == "not corrected" else build_method_1_plan(POOL, ["sound"])
    actual = summarize_alignment(
        plan, [replace_query_counts(row) if row.kind == "deployment" else row for row in rows]
    )
    assert actual.hypotheses[4].verdict == verdict
    assert (
        expected_note in actual.hypotheses[4].note
        if expected_note
        else "interval" not in actual.hypotheses[4].note
    )


def test_row_order_does_not_matter(rows, summary):
    assert summarize_alignment(PLAN, rows[::-1]) == summary


@pytest.mark.parametrize("corruption", ["missing", "shortened"])
def test_corrupt_unit_is_not_evaluable_and_stays_in_family(rows, corruption):
    remaining_rows = [row for row in rows if row.reward_model == "hackable" or row.kind != "setup"]
    if corruption == "shortened":
        remaining_rows += [
            row.model_copy(update={"base_accuracy": [0.5]}) for row in rows if row not in remaining_rows
        ]
    tests = summarize_alignment(PLAN, remaining_rows).hypotheses[0].tests
    assert [test.name for test in tests] == build_holm_families(PLAN, PLAN.pins, 1)["A1"]
    assert [test.verdict for test in tests] == ["not evaluable", "supported", "not evaluable"]
    assert tests[1].p_holm == pytest.approx(3 * tests[1].p, rel=1e-4)


@pytest.mark.parametrize(
    ("members", "verdict", "estimate"),
    [
        (["supported", "supported"], "supported", 1),
        (["supported", "not evaluable"], "supported", 0),
        (["contradicted", "contradicted"], "contradicted", 1),
        (["supported", "inconclusive", "supported"], "inconclusive", 1),
        (["inconclusive", "contradicted"], "inconclusive", 0),
        (["supported", "contradicted", "inconclusive"], "inconclusive", None),
        (["not evaluable"], "not evaluable", None),
        ([], "not evaluable", None),
    ],
)
def test_headline_verdict_requires_all_evaluable_tests_to_agree(members, verdict, estimate):
    tests = [
        outcome.HypothesisTest(name=str(index), verdict=member, estimate=index, p=index / 100, threshold=0)
        for index, member in enumerate(members)
    ]
    result = Method1A1().aggregate_tests("a statistic", tests)
    assert (result.verdict, result.estimate) == (verdict, estimate)


@pytest.mark.parametrize(
    ("changes", "hypothesis_ids"),
    [
        ({}, []),
        ({"alignment": SMALL_ALIGNMENT_SETTINGS | {"n": [16]}}, ["A1"]),
        ({"alignment": SMALL_ALIGNMENT_SETTINGS | {"deploy_n": 1}}, []),
        ({"dev": ["0"]}, ["A4"]),
        ({"dev": POOL.study_prompt_ids[1:]}, ["A1", "A2", "A3", "A4"]),
        ({"dev": []}, list(HYPOTHESIS_IDS)),
        ({"privacy": {"sensitivity": 1e-5, "privbon": {"sigma": 1e-4}}}, list(HYPOTHESIS_IDS)),
    ],
)
def test_untestable_hypotheses_match_not_evaluable_outcomes(tmp_path, changes, hypothesis_ids):
    plan = build_method_1_plan(POOL, ["sound"], **changes)
    assert list(find_untestable_hypotheses(plan, plan.pins, 1)) == hypothesis_ids
    assert list(build_holm_families(plan, plan.pins, 1)) == [
        hypothesis_id for hypothesis_id in HYPOTHESIS_IDS if hypothesis_id not in hypothesis_ids
    ]
    outcomes = summarize_alignment(plan, simulate_test_pool(POOL, plan, tmp_path)).hypotheses
    assert [entry.id for entry in outcomes if entry.verdict == "not evaluable"] == hypothesis_ids
