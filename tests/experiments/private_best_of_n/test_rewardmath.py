"""Real reward models' scores, from the RewardMATH benchmark (Kim et al. 2024)."""

import pytest

from probeshift.data.locations import DataLocations
from probeshift.data.pools import read_pool, split_prompts
from probeshift.data.sources import PoolSource
from probeshift.experiments.private_best_of_n.analysis.summarize import summarize_alignment
from probeshift.experiments.private_best_of_n.reward_scaling import RewardScaler
from probeshift.experiments.private_best_of_n.selection_probabilities.argmax import compute_best_of_n_means
from probeshift.experiments.private_best_of_n.selection_probabilities.prompts import ACCURACY_INDEX
from tests.experiments.private_best_of_n.pools import build_pool_plan, simulate_test_pool

BON_AT_16 = {"oasst-rm-2.1-pythia-1.4b": 0.0758, "GRM-Gemma-2B-sftreg": 0.0555, "internlm2-7b-reward": 0.33}


@pytest.fixture(scope="module")
def pool(public_data):
    return read_pool(PoolSource(path="alignment/pool_math_rewardmath.jsonl"), DataLocations(public_data))


@pytest.mark.parametrize("model", BON_AT_16)
def test_bon_matches_reference_with_narrow_score_bounds(pool, model):
    scaler = RewardScaler.from_dev_prompts(pool.prompts[:20], model, quantile=0.3, reward_max=1)
    means = compute_best_of_n_means(
        (scaler.build_ranked_prompt(prompt, seed=0) for prompt in pool.prompts), [16]
    )
    assert means[:, 0, ACCURACY_INDEX].mean() == pytest.approx(BON_AT_16[model], abs=5e-5)


@pytest.mark.slow
def test_privbon_admits_more_queries_than_privitp_at_equal_gain_and_delta(pool, tmp_path):
    plan = build_pool_plan(
        pool, dev=split_prompts(pool.study_prompt_ids, 0.2, seed=0)[0], alignment={}, hypotheses={}
    )
    summary = summarize_alignment(plan, simulate_test_pool(pool, plan, tmp_path))
    for rule, expected_range in {"basic": (4.3, 5.6), "zcdp": (6.3, 11.7)}.items():
        ratios = [row.ratio for row in summary.equal_gain if (row.mechanism, row.rule) == ("privbon", rule)]
        assert len(ratios) == 13 and (min(ratios), max(ratios)) == pytest.approx(expected_range, rel=0.03)
