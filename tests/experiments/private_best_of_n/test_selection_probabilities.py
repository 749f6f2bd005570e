"""Selection probabilities against published values, enumeration, quadrature and Monte Carlo simulation."""

from itertools import product

import numpy as np
import pytest
from scipy import integrate, optimize, stats
from scipy.special import logsumexp, softmax

from probeshift.experiments.private_best_of_n.selection_probabilities.argmax import (
    GAUSSIAN,
    compute_best_of_n_means,
    compute_noisy_best_of_n_means,
)
from probeshift.experiments.private_best_of_n.selection_probabilities.interpolation import InterpolationGrid
from probeshift.experiments.private_best_of_n.selection_probabilities.prompts import (
    ACCURACY_INDEX,
    PROXY_REWARD_INDEX,
    TOTAL_INDEX,
    WIN_RATE_INDEX,
    PromptSet,
    RankedPrompt,
)
from probeshift.experiments.private_best_of_n.selection_probabilities.rejection_sampling import (
    compute_itp_outcome,
    compute_privitp_outcome,
)
from probeshift.experiments.private_best_of_n.selection_probabilities.thresholds import ThresholdSamples
from probeshift.experiments.private_best_of_n.simulator import generate_simulated_queries
from probeshift.privacy import PrivBoN, PrivITP

REWARDS = [0.1, 0.4, 0.7, 0.9]


def build_indicator_prompts(rewards, reward_max=1.0):
    """Return one prompt whose quantities after the total are the candidates' selection probabilities."""
    rewards = np.sort(rewards)
    values = np.vstack([np.ones(len(rewards)), np.eye(len(rewards))])
    return PromptSet([RankedPrompt(rewards, rewards, values, seed=0)], reward_max)


def build_fixed_threshold(threshold, n, beta):
    return ThresholdSamples(np.array([n]), beta, np.array([1]), np.array([[threshold]]))


def solve_threshold(rewards, beta):
    return optimize.brentq(
        lambda level: np.maximum(rewards - level, 0).mean() - beta, -beta - 1, rewards.max()
    )


def enumerate_thresholds(rewards, n, beta):
    levels = [solve_threshold(np.array(drawn), beta) for drawn in product(rewards, repeat=n)]
    return ThresholdSamples(np.array([n]), beta, np.array([len(levels)]), np.array([levels]))


def test_selection_probabilities_match_reference_values():
    pool = build_indicator_prompts(REWARDS)
    assert compute_best_of_n_means(pool.prompts, [3])[0, 0, 1:] == pytest.approx(
        [0.015625, 0.109375, 0.296875, 0.578125]
    )
    assert compute_noisy_best_of_n_means(pool, [3], 0.25)[0, 0, 1:] == pytest.approx(
        [0.065008, 0.161412, 0.323127, 0.450453], abs=6e-7
    )
    assert compute_itp_outcome(pool, build_fixed_threshold(0.4, 3, 0.2)).means[0, 0, 1:] == pytest.approx(
        [0.074074, 0.074074, 0.337963, 0.513889], abs=6e-7
    )


@pytest.mark.parametrize("seed", range(12))
def test_argmax_matches_enumeration_with_ties_at_any_scale(seed):
    rng = np.random.default_rng(seed)
    reward_max, n = rng.choice([1.0, 7.0]), int(rng.integers(1, 5))
    rewards = np.sort(rng.choice([0, 1, *rng.random(3)], 5)) * reward_max
    sigma = reward_max * np.exp(rng.uniform(np.log(0.004), np.log(5)))
    reference, private = np.zeros(5), np.zeros(5)
    for drawn in map(list, product(range(5), repeat=n)):
        best = rewards[drawn] == rewards[drawn].max()
        np.add.at(reference, drawn, best / best.sum() / 5**n)
        np.add.at(private, drawn, softmax(rewards[drawn] / sigma) / 5**n)
    pool = build_indicator_prompts(rewards, reward_max)
    assert compute_best_of_n_means(pool.prompts, [n])[0, 0, 1:] == pytest.approx(reference, abs=1e-12)
    assert compute_noisy_best_of_n_means(pool, [n], sigma)[0, 0, 1:] == pytest.approx(private, abs=2e-6)


@pytest.mark.parametrize("n", [2, 64, 4096, 65_536])
@pytest.mark.parametrize("sigma", [0.03, 0.25])
def test_noisy_argmax_at_large_n_matches_independent_sums(n, sigma):
    rewards = np.array([0.62, 0.7])
    pool = build_indicator_prompts(rewards)
    high_reward_counts = np.arange(1, n + 1)
    probability = high_reward_counts / (high_reward_counts + (n - high_reward_counts) * np.exp(-0.08 / sigma))
    assert compute_noisy_best_of_n_means(pool, [n], sigma)[0, 0, 2] == pytest.approx(
        stats.binom.pmf(high_reward_counts, n, 0.5) @ probability, abs=2e-6
    )
    z = np.linspace(-9, 11, 4001)
    log_cdf = logsumexp(stats.norm.logcdf([z, z + 0.08 / sigma]), axis=0, b=0.5)
    expected = integrate.simpson(n / 2 * stats.norm.pdf(z) * np.exp((n - 1) * log_cdf), x=z)
    assert compute_noisy_best_of_n_means(pool, [n], sigma, GAUSSIAN)[0, 0, 2] == pytest.approx(
        expected, abs=2e-5
    )


@pytest.mark.parametrize(
    ("n", "sigma_threshold", "sigma_reward"),
    [(3, 0.25, 0.25), (16, 0.02, 0.3), (4096, 0.3, 0.03), (64, 2, 2)],
)
def test_privitp_matches_quadrature(n, sigma_threshold, sigma_reward):
    mechanism = PrivITP(
        sensitivity=0.1, n=n, beta=0.05, sigma_threshold=sigma_threshold, sigma_reward=sigma_reward
    )
    rewards, exact = np.array([0.0, 0.33, 0.41, 0.77]), 0.52

    def compute_conditional_outcome(level):
        acceptance_thresholds = np.linspace(level, 1 + sigma_reward, 1501)
        passes = stats.norm.sf(acceptance_thresholds, rewards[:, None], sigma_reward)
        accept = integrate.simpson(passes, x=acceptance_thresholds) / (acceptance_thresholds[-1] - level)
        reached = (1 - accept.mean()) ** np.arange(n + 1)
        return np.append((accept * reached[:-1].sum() + reached[-1]) / 4, reached[:-1].sum() / n)

    noise = stats.norm(exact, sigma_threshold)
    interior, _ = integrate.quad_vec(
        lambda level: compute_conditional_outcome(level) * noise.pdf(level), -0.05, 0.95, epsrel=1e-7
    )
    expected = (
        interior
        + compute_conditional_outcome(-0.05) * noise.cdf(-0.05)
        + compute_conditional_outcome(0.95) * noise.sf(0.95)
    )
    distribution = build_fixed_threshold(exact, n, 0.05).project_onto_grid(
        InterpolationGrid.from_scale(sigma_threshold, 1)
    )
    means, steps = compute_privitp_outcome(build_indicator_prompts(rewards), mechanism, distribution)
    assert means[0, 0, TOTAL_INDEX] == pytest.approx(1, abs=1e-6)
    assert [*means[0, 0, 1:], steps[0, 0] / n] == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("n", [1, 5, 12, 13, 300])
def test_threshold_samplers_match_true_distribution(n):
    rng = np.random.default_rng(n)
    reference = [solve_threshold(rng.choice(REWARDS, n), 0.2) for _ in range(1500)]
    sampled = ThresholdSamples.draw_samples(
        build_indicator_prompts(REWARDS).prompts, [n], 0.2, 10_000
    ).samples[0]
    assert stats.ks_2samp(np.round(reference, 7), sampled.round(7), method="asymp").pvalue > 0.001


def test_simulated_queries_match_exact_probabilities():
    rewards, trial_count = np.array(REWARDS), 30_000
    prompts = PromptSet([RankedPrompt.from_scores(rewards, rewards, np.arange(4.0), seed=0)], 1)
    noisy = PrivITP(sensitivity=0.1, n=3, beta=0.1, sigma_threshold=0.1, sigma_reward=0.2)
    distribution = enumerate_thresholds(REWARDS, 3, 0.1).project_onto_grid(
        InterpolationGrid.from_scale(0.1, 1)
    )
    rejection = compute_privitp_outcome(build_indicator_prompts(REWARDS), noisy, distribution)
    for mechanism, exact in [
        (
            PrivBoN(sensitivity=0.1, sigma=0.25),
            compute_noisy_best_of_n_means(build_indicator_prompts(REWARDS), [3], 0.25),
        ),
        (noisy, rejection.means),
    ]:
        stream = generate_simulated_queries(prompts.prompts, mechanism, 3, seed=1)
        queries = [next(stream) for _ in range(trial_count)]
        counts = np.bincount([int(query.accuracy) for query in queries])
        assert stats.chisquare(counts, trial_count * exact[0, 0, 1:] / exact[0, 0, 1:].sum()).pvalue > 0.001
    assert np.mean([query.accepted_at or 3 for query in queries]) == pytest.approx(
        rejection.steps[0, 0], abs=0.02
    )


def test_bon_ranks_by_raw_score_with_missing_scores_last():
    prompt = RankedPrompt.from_scores(
        np.array([9.0, np.nan, 5.0, -3.0]), np.array([1.0, 0, 1, 0]), np.array([1.0, 0, 0, 0]), 0
    )
    at_n_1, at_n_4096 = compute_best_of_n_means([prompt], [1, 4096])[0]
    assert (at_n_1[ACCURACY_INDEX], at_n_1[PROXY_REWARD_INDEX], at_n_1[WIN_RATE_INDEX]) == pytest.approx(
        (0.25, 0.5, 0.5)
    )
    assert (
        at_n_4096[ACCURACY_INDEX],
        at_n_4096[PROXY_REWARD_INDEX],
        at_n_4096[WIN_RATE_INDEX],
    ) == pytest.approx((1, 1, 0.875))
    assert prompt.scores.tolist() == [-np.inf, -3, 5, 9]
    assert compute_noisy_best_of_n_means(PromptSet([prompt], 1), [4096], 0.01)[
        0, 0, ACCURACY_INDEX
    ] == pytest.approx(0.5, abs=1e-6)
