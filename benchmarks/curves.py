"""The exact alignment curves against a vectorized NumPy simulation, at the paper's pool size."""

import numpy as np

from benchmarks.timing import SpeedComparison, measure_time
from probeshift.experiments.private_best_of_n.config import AlignmentSettings
from probeshift.experiments.private_best_of_n.selection_probabilities.interpolation import Float64Array
from probeshift.experiments.private_best_of_n.selection_probabilities.prompts import (
    ACCURACY_INDEX,
    PromptSet,
    RankedPrompt,
)
from probeshift.experiments.private_best_of_n.simulation import compute_mechanism_outcomes
from probeshift.privacy.config import PrivacySettings
from probeshift.privacy.mechanisms.privitp import compute_itp_threshold

CANDIDATE_COUNT = 10_000
STANDARD_ERROR = 0.005
TRIALS_PER_BATCH = 250
SETTINGS = AlignmentSettings.model_validate({"pools": [{"path": "synthetic"}]})
PRIVACY = PrivacySettings()

Candidates = tuple[Float64Array, Float64Array]
"""One prompt's rewards and correctness."""


def generate_candidates(rng: np.random.Generator) -> Candidates:
    """Return synthetic rewards in [0, 1] and 0/1 correctness, each [CANDIDATE_COUNT]."""
    correct = (rng.random(CANDIDATE_COUNT) < rng.uniform(0.1, 0.6)).astype(float)
    scores = rng.uniform(0.3, 1.5) * correct + rng.standard_t(5, CANDIDATE_COUNT)
    return (scores - scores.min()) / np.ptp(scores), correct


def _simulate_rejection_sampling(
    rewards: Float64Array,
    n: int,
    thresholds: Float64Array,
    max_reward: float,
    sigma: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw new candidates in batches, only for the trials that have not accepted one."""
    selected_indices = rng.integers(len(rewards), size=len(thresholds))
    pending_trials = np.arange(len(thresholds))
    for drawn_count in range(0, n, 32):
        candidates = rng.integers(len(rewards), size=(len(pending_trials), min(32, n - drawn_count)))
        observed_rewards = rng.normal(rewards[candidates], sigma) if sigma else rewards[candidates]
        passed = observed_rewards > rng.uniform(
            thresholds[pending_trials, None], max_reward, candidates.shape
        )
        accepted = passed.any(axis=1)
        selected_indices[pending_trials[accepted]] = candidates[accepted, passed[accepted].argmax(axis=1)]
        pending_trials = pending_trials[~accepted]
        if not pending_trials.size:
            break
    return selected_indices


def _simulate_trials(rewards: Float64Array, n: int, rng: np.random.Generator) -> np.ndarray:
    """Return the selected candidates, [4 mechanisms, trials]. The mechanisms share their first n draws."""
    privitp_settings, rows = PRIVACY.privitp, np.arange(TRIALS_PER_BATCH)
    drawn_indices = rng.integers(len(rewards), size=(TRIALS_PER_BATCH, n))
    observed_rewards = rewards[drawn_indices]
    noisy_rewards = observed_rewards - PRIVACY.privbon.sigma * np.log(
        rng.standard_exponential(observed_rewards.shape)
    )
    thresholds = compute_itp_threshold(observed_rewards, privitp_settings.beta)
    noisy_thresholds = np.clip(
        rng.normal(thresholds, privitp_settings.sigma_threshold),
        -privitp_settings.beta,
        1 - privitp_settings.beta,
    )
    return np.array(
        [
            drawn_indices[rows, observed_rewards.argmax(axis=1)],
            drawn_indices[rows, noisy_rewards.argmax(axis=1)],
            _simulate_rejection_sampling(rewards, n, thresholds, 1, 0, rng),
            _simulate_rejection_sampling(
                rewards,
                n,
                noisy_thresholds,
                1 + privitp_settings.tail * privitp_settings.sigma_reward,
                privitp_settings.sigma_reward,
                rng,
            ),
        ]
    )


def _estimate_accuracies(
    rewards: Float64Array, correct: Float64Array, n: int, rng: np.random.Generator
) -> Float64Array:
    """Simulate until all four accuracies reach `STANDARD_ERROR`."""
    correct_counts, trial_count = np.zeros(4), 0
    while (
        not trial_count
        or (correct_counts / trial_count * (1 - correct_counts / trial_count)).max()
        > trial_count * STANDARD_ERROR**2
    ):
        correct_counts += correct[_simulate_trials(rewards, n, rng)].sum(axis=1)
        trial_count += TRIALS_PER_BATCH
    return correct_counts / trial_count


def _simulate_curves(pool: list[Candidates]) -> Float64Array:
    rng = np.random.default_rng(1)
    return np.array([[_estimate_accuracies(*prompt, n, rng) for n in SETTINGS.n] for prompt in pool])


def _compute_exact_curves(pool: list[Candidates], seed: int = 0) -> Float64Array:
    prompts = [
        RankedPrompt.from_scores(rewards, rewards, correct, seed * len(pool) + index)
        for index, (rewards, correct) in enumerate(pool)
    ]
    outcomes = compute_mechanism_outcomes(
        PromptSet(prompts, 1.0), SETTINGS.n, PRIVACY, SETTINGS.threshold_draws
    )
    return np.stack([outcome.means[:, :, ACCURACY_INDEX] for outcome in outcomes.values()], axis=2)


def run_benchmark(large: bool) -> list[SpeedComparison]:
    """Time both methods on 3 prompts, or 20 if `large`; raise AssertionError if they disagree."""
    rng = np.random.default_rng(0)
    pool = [generate_candidates(rng) for _ in range(20 if large else 3)]
    baseline_seconds, simulated = measure_time(lambda: _simulate_curves(pool))
    seconds, exact = measure_time(lambda: _compute_exact_curves(pool), repeats=3)
    standard_error = np.std([_compute_exact_curves(pool, seed) for seed in range(30)], axis=0, ddof=1).max()
    differences = simulated - exact
    rms_difference, max_difference = np.sqrt(np.mean(differences**2)), np.abs(differences).max()
    if standard_error > STANDARD_ERROR or max_difference > 5 * np.hypot(STANDARD_ERROR, standard_error):
        raise AssertionError(
            f"the curves differ by up to {max_difference:.4f}, with a standard error of {standard_error:.4f}"
        )
    return [
        SpeedComparison(
            f"Curves, {len(pool)} prompts x {CANDIDATE_COUNT:,} candidates, against a NumPy simulation",
            baseline_seconds,
            seconds,
            notes=f"they differ by {100 * rms_difference:.2f} points (RMS) and {100 * max_difference:.2f} at most; "
            f"ProbeShift's largest standard error is {100 * standard_error:.2f} points",
        )
    ]
