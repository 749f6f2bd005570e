import itertools
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import mpmath
import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

from probeshift.errors import InputError
from probeshift.privacy import PrivBoN, PrivITP
from probeshift.privacy.mechanisms.privitp import compute_itp_threshold


def build_privitp(sensitivity=0.1, sigma=0.25, **changes):
    settings = {"n": 16, "beta": 0.05, "sigma_threshold": sigma, "sigma_reward": sigma}
    return PrivITP(sensitivity=sensitivity, **settings | changes)


@pytest.mark.parametrize(
    ("mechanism", "threshold", "first_phase", "second_phase", "worst_epsilon"),
    [
        (build_privitp(), 0.55, 0.88, [1.071952, 1.341663, 5.117621, 4.315381], 7.474135),
        (build_privitp(0.01, 0.1), 0.55, 0.595, [0.578657, 0.654453, 1.715606, 1.212746], 3.107314),
        (
            build_privitp(0.01, 0.05, beta=0.2, tail=3),
            0.3,
            1.98,
            [1.242884, 1.307353, 2.209919, 1.031505],
            8.161903,
        ),
    ],
)
def test_privitp_charges_match_reference_values(
    mechanism, threshold, first_phase, second_phase, worst_epsilon
):
    charges = [mechanism.charge(threshold=threshold, accepted_at=step) for step in (1, 2, 16, None)]
    assert charges == pytest.approx(np.add(first_phase, second_phase), abs=1e-6)
    assert mechanism.worst_epsilon == pytest.approx(worst_epsilon, abs=1e-6)


def test_costs_match_closed_forms():
    mechanism = PrivBoN(sensitivity=0.1, sigma=0.25)
    assert (mechanism.epsilon, mechanism.rho) == (0.8, 0.08)
    assert build_privitp(sigma_threshold=0.5).compute_rhos([1, 3, 0]) == pytest.approx([0.1, 0.26, 1.3])


def test_threshold_solves_its_equation():
    assert [compute_itp_threshold([0.1, 0.4, 0.7, 0.9], beta) for beta in (0.05, 0.2)] == pytest.approx(
        [0.7, 0.4]
    )
    rewards = np.random.RandomState(0).rand(50, 9)
    assert np.maximum(rewards - compute_itp_threshold(rewards, 0.13)[:, None], 0).mean(1) == pytest.approx(
        0.13
    )


def test_accept_probability_matches_quadrature():
    mechanism = build_privitp()
    for reward, threshold in [(0, 0.95), (0.4, 0.1), (1, -0.05)]:
        area, _ = integrate.quad(stats.norm(reward, 0.25).sf, threshold, 1.25)
        assert mechanism.compute_accept_probability(reward, threshold) == pytest.approx(
            area / (1.25 - threshold)
        )
        assert mechanism.compute_reject_probability(reward, threshold) == pytest.approx(
            1 - area / (1.25 - threshold)
        )


def compute_exact_log_likelihood(mechanism, initial_rewards, fresh_rewards, threshold, accepted_at):
    """Return the log-likelihood of one PrivITP outcome, up to a constant, with 60 digits."""
    with mpmath.workdps(60):
        beta, sigma, noise = map(
            mpmath.mpf, (mechanism.beta, mechanism.sigma_threshold, mechanism.sigma_reward)
        )
        upper_bound, exact_threshold = mechanism.reward_max + mechanism.tail * noise, mpmath.mpf(threshold)
        sums = itertools.accumulate(map(mpmath.mpf, sorted(initial_rewards, reverse=True)))
        z = (
            exact_threshold
            - max((total - len(initial_rewards) * beta) / k for k, total in enumerate(sums, 1))
        ) / sigma
        if threshold == -mechanism.beta:
            likelihood = mpmath.ncdf(z)
        elif threshold == mechanism.reward_max - mechanism.beta:
            likelihood = mpmath.ncdf(-z)
        else:
            likelihood = mpmath.npdf(z)

        def integrate_cdf(gap):
            return gap / noise * mpmath.ncdf(gap / noise) + mpmath.npdf(gap / noise)

        for step, reward in enumerate(map(mpmath.mpf, fresh_rewards[:accepted_at]), 1):
            accepted = step == accepted_at
            likelihood *= (
                integrate_cdf(reward - exact_threshold) - integrate_cdf(reward - upper_bound)
                if accepted
                else integrate_cdf(upper_bound - reward) - integrate_cdf(exact_threshold - reward)
            )
        return mpmath.log(likelihood)


def sample_test_case(rng):
    reward_max = rng.choice([1, 0.3, 7])
    sensitivity, beta, sigma_threshold, sigma_reward = reward_max * 10 ** rng.uniform(
        [-4, -3, -2.5, -3.5], [0, 0.5, 1, 1]
    )
    mechanism = PrivITP(
        sensitivity=sensitivity,
        reward_max=reward_max,
        n=rng.randint(1, 6),
        beta=beta,
        sigma_threshold=sigma_threshold,
        sigma_reward=sigma_reward,
        tail=10 ** rng.uniform(-2, 1),
    )
    threshold = float(mechanism.clamp_threshold(rng.uniform(-0.2, 1.2) * reward_max - beta))
    return mechanism, threshold, rng.randint(mechanism.n + 1) or None


def compute_log_ratio(mechanism, rewards, neighbors, threshold, accepted_at):
    original, neighbor = (
        compute_exact_log_likelihood(mechanism, *vector, threshold, accepted_at)
        for vector in (rewards, neighbors)
    )
    return float(original - neighbor)


@pytest.mark.parametrize("case_count", [40, pytest.param(1500, marks=pytest.mark.slow)])
def test_charge_is_a_tight_bound_on_the_likelihood_ratio(case_count):
    rng = np.random.RandomState(case_count)
    for _ in range(case_count):
        mechanism, threshold, step = sample_test_case(rng)
        upper_bound, shift, n = mechanism.reward_max, mechanism.sensitivity, mechanism.n
        charge = mechanism.charge(threshold, step)
        for _ in range(3):
            rewards = (rng.uniform(-0.5, 1.5, (2, n)) * upper_bound).clip(0, upper_bound)
            neighbors = (rewards + shift * rng.uniform(-2, 2, (2, n)).clip(-1, 1)).clip(0, upper_bound)
            assert abs(compute_log_ratio(mechanism, rewards, neighbors, threshold, step)) <= charge

        # The extremal neighbors are at the range endpoint that minimizes each factor of the likelihood.
        endpoint = 0 if threshold + mechanism.beta > upper_bound / 2 else upper_bound
        is_interior = -mechanism.beta < threshold < upper_bound - mechanism.beta
        displacement = min(shift, abs(threshold + mechanism.beta - endpoint)) if is_interior else shift
        unlikely = [[endpoint] * n, [0 if position == step else upper_bound for position in range(1, n + 1)]]
        likelier = [[abs(endpoint - displacement)] * n, [abs(reward - shift) for reward in unlikely[1]]]
        attained = compute_log_ratio(mechanism, likelier, unlikely, threshold, step)
        assert attained <= charge
        assert attained == pytest.approx(charge, rel=1e-5, abs=1e-7)


def test_worst_case_cost_bounds_every_charge():
    rng = np.random.RandomState(1)
    for _ in range(200):
        mechanism, _, _ = sample_test_case(rng)
        thresholds = mechanism.clamp_threshold(
            np.linspace(-0.01, 1.01, 60) * mechanism.reward_max - mechanism.beta
        )
        charges = mechanism.compute_epsilons(thresholds[:, None], np.arange(mechanism.n + 1))
        assert charges.max() <= mechanism.worst_epsilon * (1 + 1e-9) + 1e-9
        assert mechanism.compute_rhos(np.arange(mechanism.n + 1)).max() == mechanism.worst_case_cost.rho


def test_privbon_satisfies_epsilon_and_rho_and_epsilon_is_tight():
    mechanism, rng = PrivBoN(sensitivity=0.1, sigma=0.05), np.random.RandomState(2)
    for _ in range(200):
        rewards = rng.rand(rng.randint(1, 9))
        moved = rewards + rng.choice([-0.1, 0.1], len(rewards))
        original, neighbor = (special.log_softmax(vector / mechanism.sigma) for vector in (rewards, moved))
        assert np.abs(original - neighbor).max() <= mechanism.epsilon + 1e-12
        for order in (1.01, 2, 10):
            assert (
                special.logsumexp(order * original + (1 - order) * neighbor) / (order - 1)
                <= order * mechanism.rho
            )
    original, neighbor = special.log_softmax(np.array([[0.1, 0.9], [0, 1]]) / mechanism.sigma, axis=1)
    assert original[0] - neighbor[0] == pytest.approx(mechanism.epsilon, rel=1e-5)


def assert_frequencies(samples, probabilities):
    """Run a chi-squared test. The samplers are unseeded, so a correct one fails with probability 1e-6."""
    counts = Counter(samples)
    assert set(counts) <= set(probabilities)
    expected = np.array(list(probabilities.values())) * len(samples)
    assert stats.chisquare([counts[key] for key in probabilities], expected).pvalue > 1e-6


def test_privbon_samples_from_softmax():
    samples = [PrivBoN(sensitivity=1, sigma=1).select([0, 1]) for _ in range(3000)]
    assert_frequencies(samples, {0: 1 - 0.7310585786, 1: 0.7310585786})
    rewards = [0.1, 0.4, 0.4, float("nan"), 0.9]
    samples = [PrivBoN(sensitivity=0.1, sigma=0.25).select(rewards) for _ in range(3000)]
    assert_frequencies(samples, dict(enumerate(special.softmax(np.array([0.1, 0.4, 0.4, 0, 0.9]) / 0.25))))


def test_privitp_outcome_frequencies_match_exact_probabilities():
    mechanism, initial_rewards, fresh_rewards = (
        build_privitp(n=2, sigma_threshold=0.4),
        [0.2, 0.6],
        [0.5, 0.9],
    )
    noisy = stats.norm(
        optimize.brentq(lambda x: np.maximum(np.subtract(initial_rewards, x), 0).mean() - 0.05, -1, 1), 0.4
    )

    def compute_step_probabilities(threshold):
        first_accept, second_accept = mechanism.compute_accept_probability(fresh_rewards, threshold)
        return np.array(
            [first_accept, (1 - first_accept) * second_accept, (1 - first_accept) * (1 - second_accept)]
        )

    def integrate_interval(low, high):
        return integrate.quad_vec(
            lambda threshold: noisy.pdf(threshold) * compute_step_probabilities(threshold), low, high
        )[0]

    bands = [
        noisy.cdf(-0.05) * compute_step_probabilities(-0.05),
        integrate_interval(-0.05, 0.5),
        integrate_interval(0.5, 0.95),
        noisy.sf(0.95) * compute_step_probabilities(0.95),
    ]
    exact = {(band, step): bands[band][index] for band in range(4) for index, step in enumerate([1, 2, None])}
    outcomes = [mechanism.select(initial_rewards, fresh_rewards) for _ in range(4000)]
    assert_frequencies(
        [
            ((threshold > -0.05) + (threshold > 0.5) + (threshold >= 0.95), step)
            for threshold, step in outcomes
        ],
        exact,
    )


def test_privitp_stops_at_accepted_reward_and_handles_nonfinite_rewards():
    mechanism = build_privitp(n=5)
    for _ in range(50):
        fresh_rewards = iter([float("nan"), float("inf"), -3.0, 0.9, 0.9, 0.9, 0.9])
        threshold, step = mechanism.select([float("nan"), float("inf"), float("-inf")], fresh_rewards)
        assert len(list(fresh_rewards)) == 7 - (step or 5)
        assert 0 < mechanism.charge(threshold, step) <= mechanism.worst_epsilon


def test_sensitivity_is_capped_at_reward_max():
    assert build_privitp(5.0).worst_case_cost == build_privitp(1.0).worst_case_cost


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda: PrivBoN(sensitivity=0.1, sigma=0),
        lambda: PrivBoN(sensitivity=float("nan"), sigma=1),
        lambda: PrivBoN(sensitivity=0.1, sigma=1).select([]),
        lambda: replace(build_privitp(), n=1.5),
        lambda: build_privitp().charge(0.96, 1),
        lambda: build_privitp().charge(float("nan"), 1),
        lambda: build_privitp().charge(0.5, 0),
        lambda: build_privitp().charge(0.5, 17),
    ],
)
def test_invalid_arguments_raise_input_error(invalid_call):
    with pytest.raises(InputError):
        invalid_call()


def test_ledger_modules_import_no_numpy_and_mechanisms_no_torch():
    code = (
        "import sys, probeshift.privacy.budget_status, probeshift.privacy.shared_ledger\n"
        "assert not {'numpy', 'scipy', 'opendp'} & set(sys.modules)\n"
        "from probeshift.privacy import PrivBoN\n"
        "PrivBoN(sensitivity=1, sigma=1).select([0, 1])\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers_draw_independent_noise():
    code = (
        "import os\n"
        "from probeshift.privacy.noise import build_gaussian_sampler\n"
        "build_gaussian_sampler(1.0)(0.0)\n"
        "os.fork(), os.fork()\n"
        "os.write(1, b'%r ' % build_gaussian_sampler(1.0)(0.0))"
    )
    samples = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout.split()
    assert len(set(samples)) == 4
