"""Expected outcomes of ITP and PrivITP, exact given the sampled thresholds.

With acceptance probabilities p_i, their mean pbar and f = (1 - pbar)^n, candidate i of N is returned with
probability (p_i E[t] + f) / N, where E[t] = (1 - f) / pbar second-phase candidates are scored.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy.special import ndtr, roots_legendre

from probeshift.experiments.private_best_of_n.selection_probabilities.argmax import GAUSSIAN, NODES_PER_CHUNK
from probeshift.experiments.private_best_of_n.selection_probabilities.interpolation import (
    Float64Array,
    Int64Array,
)
from probeshift.experiments.private_best_of_n.selection_probabilities.prompts import (
    TOTAL_INDEX,
    ExpectedOutcome,
    PromptSet,
    compute_pool_means,
)
from probeshift.experiments.private_best_of_n.selection_probabilities.thresholds import (
    ThresholdDistribution,
    ThresholdSamples,
)
from probeshift.privacy import PrivITP


def _compute_steps_and_fallback(
    mean_acceptance: Float64Array, n: Int64Array
) -> tuple[Float64Array, Float64Array]:
    acceptance = np.clip(mean_acceptance, 1e-100, 1 - 1e-15)
    any_accepted = -np.expm1(n * np.log1p(-acceptance))
    return any_accepted / acceptance, 1 - any_accepted


def _compute_suffix_sums(values: Float64Array) -> Float64Array:
    """Return the sums of columns i and above in column i, followed by a column of zeros."""
    sums = np.zeros((len(values), values.shape[1] + 1))
    sums[:, -2::-1] = values[:, ::-1].cumsum(axis=1)
    return sums


def compute_itp_outcome(prompts: PromptSet, thresholds: ThresholdSamples) -> ExpectedOutcome:
    """Return ITP's outcome, with p_i = relu(r_i - lambda) / (R - lambda), averaged over `thresholds`."""
    n, draws = np.repeat(thresholds.n, thresholds.draw_counts), thresholds.draw_counts
    starts = draws.cumsum() - draws
    means, mean_steps = [], []
    for prompt, levels in zip(prompts.prompts, thresholds.samples, strict=True):
        rewards, values = prompt.rewards, prompt.values / len(prompt.rewards)
        first_above = rewards.searchsorted(levels)
        totals = _compute_suffix_sums(values)
        excess = _compute_suffix_sums(values * rewards).take(first_above, 1) - levels * totals.take(
            first_above, 1
        )
        accepted = excess / np.maximum(prompts.reward_max - levels, 1e-100)
        steps, fallback = _compute_steps_and_fallback(accepted[TOTAL_INDEX], n)
        means.append(np.add.reduceat(accepted * steps + totals[:, :1] * fallback, starts, axis=1) / draws)
        mean_steps.append(np.add.reduceat(steps, starts) / draws)
    return ExpectedOutcome(np.array(means).transpose(0, 2, 1), np.array(mean_steps))


def _build_threshold_quadrature(mechanism: PrivITP) -> tuple[Float64Array, Float64Array]:
    """Return Gauss-Legendre nodes and weights for the interior of the noisy threshold's range."""
    span = mechanism.reward_max
    count = 16 + math.ceil(span * max(3 / mechanism.sigma_threshold, 5 / mechanism.sigma_reward))
    nodes, weights = roots_legendre(count)
    return (nodes + 1) * span / 2 - mechanism.beta, weights * span / 2


def _iterate_threshold_levels(
    mechanism: PrivITP, threshold_distribution: ThresholdDistribution
) -> Iterator[tuple[Float64Array, Float64Array]]:
    """Yield chunks of noisy thresholds (levels,) with their probabilities (prompts, values of n, levels)."""
    sigma, weights = mechanism.sigma_threshold, threshold_distribution.weights
    lambdas, endpoints = threshold_distribution.nodes[:, None], threshold_distribution.nodes[[0, -1]]
    yield endpoints, compute_pool_means(weights, ndtr((endpoints - lambdas) * [1, -1] / sigma))
    levels, quadrature_weights = _build_threshold_quadrature(mechanism)
    for start in range(0, len(levels), NODES_PER_CHUNK):
        chunk = slice(start, start + NODES_PER_CHUNK)
        densities = GAUSSIAN.density((levels[chunk] - lambdas) / sigma)
        yield levels[chunk], compute_pool_means(weights, densities * quadrature_weights[chunk] / sigma)


def compute_privitp_outcome(
    prompts: PromptSet, mechanism: PrivITP, threshold_distribution: ThresholdDistribution
) -> ExpectedOutcome:
    """Integrate over the threshold noise and the reward noise.

    Args:
        prompts: The ranked prompts.
        mechanism: The noise scales, beta and tail. Its `n` is ignored.
        threshold_distribution: The noiseless threshold at each n, on a grid that resolves `sigma_threshold`.

    Returns:
        The expected outcome for every prompt and n.
    """
    rewards, weights = prompts.project_onto_grid(mechanism.sigma_reward)
    base_means = prompts.compute_base_policy_means()
    means, mean_steps = (
        np.zeros((len(base_means), len(threshold_distribution.n), base_means.shape[1])),
        np.zeros((len(base_means), len(threshold_distribution.n))),
    )
    for levels, probability in _iterate_threshold_levels(mechanism, threshold_distribution):
        accepted = compute_pool_means(weights, mechanism.compute_accept_probability(rewards[:, None], levels))
        steps, fallback = _compute_steps_and_fallback(
            accepted[:, None, TOTAL_INDEX], threshold_distribution.n[:, None]
        )
        steps *= probability
        means += steps @ accepted.transpose(0, 2, 1)
        means += (probability * fallback).sum(axis=2, keepdims=True) * base_means[:, None]
        mean_steps += steps.sum(axis=2)
    return ExpectedOutcome(means, mean_steps)


def compute_expected_epsilons(
    prompts: PromptSet, mechanism: PrivITP, threshold_distribution: ThresholdDistribution
) -> Float64Array:
    """Integrate PrivITP's realized epsilon, which is linear in the number of rejections, over its outcomes.

    Args:
        prompts: The ranked prompts.
        mechanism: The mechanism, with its `n`.
        threshold_distribution: The noiseless threshold at `mechanism.n` only.

    Returns:
        The expected epsilon of one query, of shape (prompts,).
    """
    rewards, weights = prompts.project_onto_grid(mechanism.sigma_reward)
    epsilons = np.zeros(len(weights))
    for levels, probability in _iterate_threshold_levels(mechanism, threshold_distribution):
        acceptance = weights[:, TOTAL_INDEX] @ mechanism.compute_accept_probability(rewards[:, None], levels)
        steps, fallback = _compute_steps_and_fallback(acceptance, threshold_distribution.n)
        fallback_cost, first_step_cost, second_step_cost = mechanism.compute_epsilons(levels, [[0], [1], [2]])
        rejections_before_acceptance = steps - fallback * mechanism.n - (1 - fallback)
        costs = fallback * fallback_cost + (1 - fallback) * first_step_cost
        costs += rejections_before_acceptance * (second_step_cost - first_step_cost)
        epsilons += (probability[:, 0] * costs).sum(axis=1)
    return epsilons
