import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from pydantic import TypeAdapter

from probeshift.data.locations import DataLocations
from probeshift.data.pool import HeadGuarantees, Pool
from probeshift.data.pools import compute_pool_digest, read_pool, write_pool
from probeshift.data.sources import PoolSource
from probeshift.errors import InputError
from probeshift.experiments.private_best_of_n.analysis.summarize import summarize_alignment
from probeshift.experiments.private_best_of_n.pilot import run_pool_pilot
from probeshift.experiments.private_best_of_n.records import AlignmentRow
from probeshift.experiments.private_best_of_n.reward_scaling import RewardScaler
from probeshift.plan.grid import list_work_units
from probeshift.privacy.accountants.zcdp import compute_zcdp_rho
from probeshift.privacy.limits import validate_privacy_settings
from probeshift.privacy.replay import replay
from tests.experiments.private_best_of_n.pools import (
    SMALL_ALIGNMENT_SETTINGS,
    build_pool_plan,
    build_pool_prompt,
    build_synthetic_pool,
    simulate_test_pool,
)

POOL = build_synthetic_pool(prompt_count=75, candidate_count=12)


def simulate_and_summarize(pool, ledger_directory, model="sound", **changes):
    plan = build_pool_plan(pool, [model], **changes)
    rows = simulate_test_pool(pool, plan, ledger_directory)
    return {row.cell.rpartition(" | ")[2]: row for row in rows}, summarize_alignment(plan, rows)


def map_prompts(change):
    return Pool(POOL.name, tuple(change(prompt) for prompt in POOL.prompts))


def map_scores(change):
    return map_prompts(lambda prompt: replace(prompt, scores={"sound": change(prompt.scores["sound"])}))


def test_unit_stores_its_cells_deterministically(tmp_path):
    plan = build_pool_plan(POOL, ["sound"])
    rows = simulate_test_pool(POOL, plan, tmp_path)
    ledger = (tmp_path / "sound/privitp.jsonl").read_bytes()
    assert tuple(row.cell for row in rows) == list_work_units(plan)[0].cell_ids
    assert [TypeAdapter(AlignmentRow).validate_json(row.model_dump_json()) for row in rows] == rows
    assert simulate_test_pool(Pool(POOL.name, POOL.prompts[::-1]), plan, tmp_path) == rows
    assert (tmp_path / "sound/privitp.jsonl").read_bytes() == ledger
    assert simulate_test_pool(POOL, plan.model_copy(update={"seed": 1}), tmp_path) != rows


@pytest.mark.parametrize("rule", ["basic", "fsrc", "zcdp"])
def test_ledgers_replay_and_match_first_seed_of_frozen_rule(tmp_path, rule):
    rows, _ = simulate_and_summarize(POOL, tmp_path, privacy={"rule": rule})
    records = {(record.mechanism, record.rule): record for record in rows["deployment"].deployments}
    assert [ledger_summary.mechanism for ledger_summary in rows["deployment"].ledgers] == [
        "privbon",
        "privitp",
    ]
    for ledger_summary in rows["deployment"].ledgers:
        lines = (tmp_path / "sound" / f"{ledger_summary.mechanism}.jsonl").read_text().splitlines()
        [state] = replay(lines)
        first = records[ledger_summary.mechanism, rule]
        assert (
            not state.issues
            and state.budget_status.exhausted
            and state.budget_status.simulated
            and not state.budget_status.proven
        )
        assert (state.budget_status.label, len(lines)) == (
            ledger_summary.label,
            ledger_summary.entries,
        ) and ledger_summary.last_hash in lines[-1]
        assert state.budget_status.answered == ledger_summary.queries == first.queries[0]
        assert ledger_summary.spent == first.spent[0] == pytest.approx(state.budget_status.spent, abs=1e-5)
    assert all(spent <= 50 for record in records.values() for spent in record.spent)
    assert (records["privbon", "basic"].queries, records["privitp", "basic"].queries) == ([62] * 10, [6] * 10)


def test_deployment_stops_at_deploy_max_queries(tmp_path):
    privacy = {"epsilon": 10_000.0, "sensitivity": 1e-6}
    alignment = SMALL_ALIGNMENT_SETTINGS | {"deploy_max_queries": 20}
    rows, summary = simulate_and_summarize(POOL, tmp_path, privacy=privacy, alignment=alignment)
    assert {(row.queries, row.capped) for row in summary.budget.spending} == {(20, True)}
    assert [ledger_summary.queries for ledger_summary in rows["deployment"].ledgers] == [20, 20]
    method_1_plan = build_pool_plan(POOL, ["sound"], privacy=privacy, method_version=1, alignment=alignment)
    method_1_rows = simulate_test_pool(POOL, method_1_plan, tmp_path)
    assert summarize_alignment(method_1_plan, method_1_rows).hypotheses[4].verdict == "not evaluable"
    assert {row.ratio for row in summary.equal_gain} == {None}


def test_budget_exhausted_exactly_at_limit_is_not_capped(tmp_path):
    _, summary = simulate_and_summarize(
        POOL, tmp_path, alignment=SMALL_ALIGNMENT_SETTINGS | {"deploy_max_queries": 62}
    )
    assert [row.rule for row in summary.budget.spending if row.capped] == ["zcdp"]


def test_baselines_match_privitp_sigma_rho_and_gain(tmp_path):
    rows, summary = simulate_and_summarize(POOL, tmp_path, privacy={"privbon": {"sigma": 0.5}})
    matches, privitp = rows["matches"], rows["privitp"].points[2]
    assert matches.equal_sigma.sigma == 0.25
    assert matches.equal_rho.sigma == pytest.approx(
        0.25 / np.sqrt(1 + rows["privitp"].points[3].samples - 256), rel=1e-4
    )
    assert matches.equal_rho.rho == pytest.approx(matches.privitp_mean_rho, rel=1e-3)
    assert matches.equal_gain.proxy_reward == pytest.approx(privitp.proxy_reward, abs=2e-5)
    epsilon = 0.2 / matches.equal_gain.sigma
    queries = {row.rule: row.queries for row in summary.equal_gain if row.mechanism == "privbon"}
    pure, concentrated = 50 // epsilon, compute_zcdp_rho(50, 1e-6) // (epsilon**2 / 8)
    assert queries == {"basic": pure, "fsrc": pure, "zcdp": concentrated}


def test_accuracy_is_invariant_to_score_and_reward_scale(tmp_path):
    noise = {"sigma_threshold": 2.5, "sigma_reward": 2.5, "beta": 0.5}
    tenfold = {"reward_max": 10.0, "sensitivity": 1.0, "privbon": {"sigma": 2.5}, "privitp": noise}
    _, unscaled = simulate_and_summarize(POOL, tmp_path)
    _, scaled = simulate_and_summarize(map_scores(lambda scores: 300 * scores - 7), tmp_path, privacy=tenfold)
    for actual, expected in zip(
        scaled.curves + scaled.sweeps, unscaled.curves + unscaled.sweeps, strict=True
    ):
        assert actual.accuracy == pytest.approx(expected.accuracy, abs=2e-5)
        assert actual.proxy_reward == pytest.approx(10 * expected.proxy_reward, abs=2e-4)
    assert scaled.curves[3].hacking_gap == pytest.approx(10 * unscaled.curves[3].hacking_gap, abs=2e-4)


def test_grades_outside_unit_interval_are_rescaled(tmp_path):
    rows, graded = simulate_and_summarize(
        map_prompts(lambda prompt: replace(prompt, true_reward=1 + 9 * prompt.true_reward)), tmp_path
    )
    assert rows["setup"].gold_bounds == (1, 10)
    assert graded.curves == simulate_and_summarize(POOL, tmp_path)[1].curves


def build_pool_with_head(raw, weight, unit="pair"):
    rng = np.random.default_rng(0)
    head = {"sound": HeadGuarantees(raw, weight, (-9.0, 9.0), unit)}
    return map_prompts(
        lambda prompt: replace(prompt, heads=head, noise_projections={"sound": rng.normal(size=(12, 8))})
    )


@pytest.mark.parametrize(
    ("fraction", "weight", "unit", "privacy", "basis"),
    [
        (0.049, 1.0, "pair", {}, "proven"),
        (0.051, 1.0, "pair", {}, "assumed"),
        (0.049, 1.0, "pair", {"unit": "person"}, "assumed"),
        (0.049, 1.0, "person", {"unit": "person"}, "proven"),
        (0.049, 1.0, "person", {}, "assumed"),
        (0.049, 1.0, "pair", {"relation": "add_remove"}, "assumed"),
        (0.049, None, "pair", {}, "assumed"),
        (0.049, None, "pair", {"relation": "add_remove"}, "proven"),
        (
            5,
            1.0,
            "pair",
            {"sensitivity": 1.0, "privbon": {"sigma": 2.0}, "privitp": {"max_query_epsilon": 99.0}},
            "proven",
        ),
    ],
)
def test_sensitivity_is_proven_only_after_rescaling(tmp_path, fraction, weight, unit, privacy, basis):
    span = np.ptp([prompt.scores["sound"] for prompt in POOL.prompts[::3]])
    _, summary = simulate_and_summarize(
        build_pool_with_head(fraction * span, weight, unit), tmp_path, privacy=privacy
    )
    [ledger] = replay((tmp_path / "sound/privbon.jsonl").read_text().splitlines())
    assert summary.budget.sensitivity_basis == basis
    assert ledger.budget_status.proven == (basis == "proven")
    assert basis in summary.hypotheses[1].tests[0].note


def test_scaled_sensitivity_covers_changes_in_score_bounds():
    def scale_scores(scores):
        prompt = build_pool_prompt("dev", np.zeros(len(scores)), {"head": scores})
        scaler = RewardScaler.from_dev_prompts([prompt], "head", 0.1, 3.0)
        return scaler, scaler.compute_rewards(prompt)

    rng, ratios = np.random.default_rng(0), []
    for _ in range(300):
        scores = rng.normal(size=20)
        (scaler, before), (_, after) = (
            scale_scores(scores),
            scale_scores(scores + rng.choice([-0.01, 0.01], 20)),
        )
        ratios.append(np.abs(after - before).max() / scaler.scale_sensitivity(0.01))
    assert 0.99 < max(ratios) <= 1 + 1e-9


def test_pool_stores_privacy_unit_of_its_head(tmp_path):
    def write_and_read_pool(unit, stored=dict):
        row = {
            "id": "a",
            "candidates": [{"correct": True, "scores": {"head": 0.5}}],
            "heads": {"head": {"raw_sensitivity": 0.1, "bounds": [0, 1]}},
            "scored_with": stored({"head": {"unit": unit}}),
        }
        write_pool(tmp_path / f"{unit}.jsonl", [row])
        return read_pool(PoolSource(path=f"{unit}.jsonl"), DataLocations(tmp_path))

    pair, person = write_and_read_pool("pair"), write_and_read_pool("person")
    assert [pool.prompts[0].heads["head"].unit for pool in (pair, person)] == ["pair", "person"]
    assert (
        compute_pool_digest(pair)
        != compute_pool_digest(person)
        == compute_pool_digest(write_and_read_pool("person", json.dumps))
    )


def test_pool_with_only_untrainable_prompts_left_is_rejected(tmp_path):
    def write_and_read_pool(*studied):
        head_fields = {"heads": {"head": {"raw_sensitivity": 0.1, "bounds": [0, 1]}}}
        rows = [
            {
                "id": str(index),
                "candidates": [{"correct": grade, "scores": {"head": 0.5}} for grade in grades],
            }
            | head_fields
            for index, grades in enumerate([(True, False), *studied])
        ]
        write_pool(tmp_path / "pool.jsonl", [rows[0] | {"split": "train"}, *rows[1:]])
        return read_pool(PoolSource(path="pool.jsonl"), DataLocations(tmp_path))

    assert write_and_read_pool((True, True), (False, True)).study_prompt_ids == ["1", "2"]
    with pytest.raises(InputError, match="trained on every prompt"):
        write_and_read_pool((True, True), (False, False))


def test_output_perturbation_ranges_from_bon_to_base_policy(tmp_path):
    rows, low_noise = simulate_and_summarize(build_pool_with_head(0.1, 1e-9), tmp_path)
    assert low_noise.output_perturbation[0].accuracy == pytest.approx(
        rows["bon"].points[2].accuracy, abs=1e-5
    )
    [high_noise] = simulate_and_summarize(build_pool_with_head(0.1, 1e4), tmp_path)[1].output_perturbation
    assert high_noise.tau == pytest.approx(1e4 / np.sqrt(2 * compute_zcdp_rho(50, 1e-6)), rel=1e-4)
    assert high_noise.accuracy == pytest.approx(low_noise.scaling[0].base_accuracy, abs=0.1)
    assert simulate_and_summarize(POOL, tmp_path)[0]["baseline"].status == "not measurable"


@pytest.mark.parametrize("score", [np.nan, 3.0])
def test_constant_or_missing_scores_are_not_measurable_and_write_no_ledger(tmp_path, score):
    simulate_and_summarize(POOL, tmp_path)
    rows, summary = simulate_and_summarize(map_scores(lambda scores: np.full_like(scores, score)), tmp_path)
    assert {row.status for row in rows.values()} == {"not measurable"}
    assert {outcome.verdict for outcome in summary.hypotheses} == {"not evaluable"}
    assert "sound" in summary.hypotheses[0].note and not list(tmp_path.glob("*/*.jsonl"))


def test_all_wrong_candidates_score_zero(tmp_path):
    _, summary = simulate_and_summarize(
        map_prompts(lambda prompt: replace(prompt, true_reward=np.zeros(12))), tmp_path
    )
    assert {curve.accuracy for curve in summary.curves} == {0}
    assert [outcome.verdict for outcome in summary.hypotheses[:4]] == ["not evaluable"] * 4
    assert "selection has no effect" in summary.hypotheses[1].note


def test_ragged_tied_and_missing_scores_match_base_policy(tmp_path):
    cases = {
        "dev": ([0, 1], [0, 1]),
        "single": ([1], [0.3]),
        "tied": ([1, 0, 0, 0], [7] * 4),
        "missing": ([1, 0], [np.nan] * 2),
    }
    pool = Pool(
        "odd",
        tuple(build_pool_prompt(name, gold, {"sound": scores}) for name, (gold, scores) in cases.items()),
    )
    rows, summary = simulate_and_summarize(pool, tmp_path, dev=["dev"])
    assert [curve.accuracy for curve in summary.curves] == pytest.approx([1.75 / 3] * 16, abs=1e-5)
    assert {curve.win_rate for curve in summary.curves} == {0.5}
    assert [curve.above_pool_size for curve in summary.curves[:2]] == [False, True]
    assert (rows["setup"].clipped_share, rows["setup"].missing_share) == pytest.approx(
        (4 / 7, 2 / 7), abs=1e-5
    )
    assert not summary.equal_gain and {row.n for row in summary.crossovers} == {None}


def test_pilot_reads_only_dev_prompts_and_suggests_valid_settings(tmp_path):
    plan = build_pool_plan(POOL)
    dev = plan.pins.pools[0].dev
    others = build_synthetic_pool(prompt_count=75, candidate_count=5, seed=9).prompts
    swapped = map_prompts(lambda prompt: prompt if prompt.id in dev else others[int(prompt.id)])
    pilot = run_pool_pilot(POOL, dev, "sound", plan)
    assert pilot == run_pool_pilot(swapped, dev, "sound", plan)
    assert [point.accuracy for point in pilot.curves["itp"]] == simulate_and_summarize(POOL, tmp_path)[0][
        "itp"
    ].dev_accuracy
    privbon, privitp = pilot.suggested["privbon"], pilot.suggested["privitp"]
    noise = {"sigma_threshold": privitp.sigma, "sigma_reward": privitp.sigma, "beta": privitp.beta}
    validate_privacy_settings(
        build_pool_plan(POOL, privacy={"privbon": {"sigma": privbon.sigma}, "privitp": noise}).privacy, 16
    )
    relaxed_plan = build_pool_plan(POOL, privacy={"privbon": {"max_query_epsilon": 2.0}})
    assert (privbon.sigma, run_pool_pilot(POOL, dev, "sound", relaxed_plan).suggested["privbon"].sigma) == (
        0.25,
        0.1,
    )


def test_pilot_error_names_missing_input():
    with pytest.raises(InputError, match="No dev prompt"):
        run_pool_pilot(POOL, [], "sound", build_pool_plan(POOL))
    with pytest.raises(InputError, match="no score from other"):
        run_pool_pilot(POOL, ["0"], "other", build_pool_plan(POOL))


def test_simulation_imports_no_torch_and_result_types_no_numpy():
    code = (
        "import sys, probeshift.experiments.private_best_of_n.analysis.summary;"
        "import probeshift.experiments.private_best_of_n.analysis.hypotheses.a1;"
        "assert 'numpy' not in sys.modules;"
        "import probeshift.experiments.private_best_of_n.work_unit;"
        "import probeshift.experiments.private_best_of_n.analysis.summarize;"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
