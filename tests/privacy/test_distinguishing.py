"""Empirical privacy: estimate epsilon from the answers on two neighboring datasets."""

import hashlib
from collections import Counter

import numpy as np
import pytest
from statsmodels.stats.proportion import proportion_confint

from probeshift.privacy.accountants.zcdp import compute_zcdp_rho
from probeshift.privacy.config import PrivacySettings
from probeshift.privacy.output_perturbation import compute_release_tau, perturb_weights
from probeshift.serving.config import HeadSettings
from probeshift.serving.head_fitting import fit_linear_head, fit_sharded_head
from probeshift.serving.sensitivity import compute_raw_sensitivity
from tests.serving.releases import build_private_head
from tests.serving.selectors import open_selector

TARGET = np.array([[1.0, 0.0], [-1.0, 0.0]])
CANDIDATE_INDICES = {"privbon": [0, 1], "privitp": [0, 0]}


def build_neighboring_rewards():
    """Return rewards (datasets, texts). The added person reverses the head of one of two shards."""
    keys = [key for key in (b"%d" % n for n in range(20)) if hashlib.sha256(key).digest()[-1] % 2][:2]
    chosen, rewards = np.array([[-0.02, 0.0], [0.1, 0.0]]), []
    for person_count in (1, 2):
        weights, offsets = fit_sharded_head(
            chosen[:person_count], -chosen[:person_count], keys[:person_count], HeadSettings(shards=2)
        )
        rewards.append((TARGET @ weights.T + offsets).clip(0, 1).mean(1))
    assert np.abs(rewards[0] - rewards[1]) == pytest.approx(0.5)  # Equal to the proven sensitivity R/k.
    return rewards


def build_settings(noise):
    gaussian = {
        "sigma_threshold": noise,
        "sigma_reward": noise,
        "tail": 1 / noise,
        "max_query_epsilon": 100.0,
    }
    gumbel = {"sigma": noise, "max_query_epsilon": 100.0}
    return PrivacySettings(rule="zcdp", epsilon=10_000.0, sensitivity=0.5, privbon=gumbel, privitp=gaussian)


def estimate_epsilon_lower_bound(answers_without, answers_with, delta=0.0):
    """Select the most distinguishing event on half of the answers and bound it on the rest (Clopper-Pearson)."""
    half, bounds = len(answers_without) // 2, []
    for likely, unlikely in [(answers_without, answers_with), (answers_with, answers_without)]:
        likely_counts, unlikely_counts = Counter(likely[:half]), Counter(unlikely[:half])
        ranked = sorted(
            likely_counts, key=lambda answer: (unlikely_counts[answer] + 1) / likely_counts[answer]
        )

        def compute_bound(event, answer_slice, likely=likely, unlikely=unlikely):
            hits = [
                sum(answer in event for answer in answers[answer_slice]) for answers in (likely, unlikely)
            ]
            lower, upper = proportion_confint(hits, half, alpha=1e-4, method="beta")
            return np.log(max(lower[0] - delta, 1e-9) / upper[1])

        events = [set(ranked[:size]) for size in range(1, len(ranked) + 1)]
        bounds.append(
            compute_bound(max(events, key=lambda event: compute_bound(event, slice(half))), slice(half, None))
        )
    return max(bounds)


def query_mechanism(privacy, name, rewards, query_count, ledger_path):
    mechanism = privacy.build_mechanism(name, 1)
    if name == "privbon":
        return [mechanism.select(rewards) for _ in range(query_count)]
    outcomes = (mechanism.select(rewards[:1], rewards[1:]) for _ in range(query_count))
    return [(round(4 * threshold), step) for threshold, step in outcomes]


def query_selector(privacy, name, rewards, query_count, ledger_path):
    selector, candidates = open_selector(ledger_path, privacy, name, n=1), [str(reward) for reward in rewards]
    answers = (selector.answer("prompt", candidates) for _ in range(query_count))
    return [(answer.index, round(4 * (answer.threshold or 0)), answer.accepted_at) for answer in answers]


def test_noiseless_best_of_n_reveals_membership():
    empirical_epsilon = estimate_epsilon_lower_bound(
        *([int(rewards.argmax())] * 2000 for rewards in build_neighboring_rewards())
    )
    print(f"bon: epsilon >= {empirical_epsilon:.2f}")
    assert empirical_epsilon > 4


@pytest.mark.parametrize("name", CANDIDATE_INDICES)
@pytest.mark.parametrize("noise", [1.0, 0.25])
@pytest.mark.parametrize(
    "run_queries", [query_mechanism, pytest.param(query_selector, marks=pytest.mark.slow)]
)
def test_empirical_epsilon_exceeds_guarantee_only_with_reduced_noise(tmp_path, name, noise, run_queries):
    guaranteed = build_settings(1.0).build_mechanism(name, 1).worst_case_cost.epsilon
    answers = [
        run_queries(
            build_settings(noise),
            name,
            rewards[CANDIDATE_INDICES[name]],
            2000,
            tmp_path / f"{dataset_index}.jsonl",
        )
        for dataset_index, rewards in enumerate(build_neighboring_rewards())
    ]
    empirical_epsilon = estimate_epsilon_lower_bound(*answers)
    print(f"{name} at noise x {noise}: epsilon >= {empirical_epsilon:.2f}, guaranteed {guaranteed:.2f}")
    assert (empirical_epsilon > guaranteed) == (noise < 1)


def fit_neighboring_weights():
    """Return the weights of two datasets whose last person has opposite preferences, and their sensitivity.

    A gradient has norm C sigmoid(-w . d), so two gradients approach the bound 2C only if both pairs are misfit.
    The other people pull the weights along the first axis, and the last person's pair points partly against it.
    """
    unit_count, settings = 10_000, HeadSettings(clip=2.0)
    others = np.tile([0.242, 0.0], (unit_count - 1, 1))
    weights = [
        fit_linear_head(differences / 2, -differences / 2, range(unit_count), settings)
        for differences in (np.vstack([others, [-0.6, 1.9 * sign]]) for sign in (1, -1))
    ]
    parameters = build_private_head(weights[0], unit_count).parameters.model_copy(update=dict(settings))
    return weights, compute_raw_sensitivity(parameters)


@pytest.mark.parametrize("noise", [1.0, 0.25])
@pytest.mark.parametrize(
    ("release_count", "delta"), [(1500, 1e-2), pytest.param(50_000, 1e-6, marks=pytest.mark.slow)]
)
def test_empirical_epsilon_of_released_weights_exceeds_guarantee_only_with_reduced_noise(
    noise, release_count, delta
):
    epsilon, (weights, sensitivity) = 1.0, fit_neighboring_weights()
    rho = compute_zcdp_rho(epsilon, delta)
    tau, direction = noise * compute_release_tau(sensitivity, rho), weights[0] - weights[1]
    assert 0.85 < np.linalg.norm(direction) / sensitivity <= 1
    statistics = []
    for head_weights in weights:
        # The noise is independent per weight, so each row is one release. The projection is the optimal test.
        releases = perturb_weights(
            np.tile(head_weights, (release_count, 1)), sensitivity, tau, rho / noise**2
        )
        statistics.append(np.round(4 * releases @ direction / np.linalg.norm(direction) / tau).tolist())
    empirical_epsilon = estimate_epsilon_lower_bound(*statistics, delta)
    print(
        f"output perturbation at noise x {noise}: epsilon >= {empirical_epsilon:.2f}, guaranteed {epsilon}; "
        f"the neighbors are {np.linalg.norm(direction) / sensitivity:.2f} of the sensitivity apart"
    )
    assert (empirical_epsilon > epsilon) == (noise < 1)
