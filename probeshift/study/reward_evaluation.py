"""Held-out accuracy against epsilon for each release mechanism, simulated on public preference pairs."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, ndtr

from probeshift.data.preferences import PreferencePair
from probeshift.errors import InputError
from probeshift.privacy import PrivITP
from probeshift.privacy.config import OUTPUT_PERTURBATION, PrivacySettings
from probeshift.privacy.mechanisms.privitp import compute_itp_threshold
from probeshift.privacy.output_perturbation import compute_releasable_rho, compute_release_tau
from probeshift.serving.config import DEFAULT_CANDIDATE_COUNT, HeadParameters
from probeshift.serving.head_training import HeadTrainingConfig, train_head, validate_public_pairs
from probeshift.serving.heads import FloatArray, HeadScorer, RewardHead
from probeshift.serving.sensitivity import compute_raw_sensitivity
from probeshift.stats.seeds import derive_seed
from probeshift.study.release_sizing import suggest_privacy_settings

_HELD_OUT_FRACTION = 0.25
_THRESHOLD_DRAW_COUNT = 16


@dataclass(frozen=True)
class MechanismAccuracy:
    mechanism: str
    epsilon: float
    delta: float
    queries: int | None
    """The number of queries that the noise is sized for. None is unlimited."""
    accuracy: float


@dataclass(frozen=True)
class HeadEvaluation:
    """The output of `reward evaluate`. An accuracy is the probability of selecting a pair's chosen reply."""

    head: HeadParameters
    training_pairs: int
    held_out_pairs: int
    no_privacy: float
    longer_reply: float
    mechanisms: list[MechanismAccuracy]


def split_by_prompt(pairs: Sequence[PreferencePair]) -> tuple[list[PreferencePair], list[PreferencePair]]:
    """Return training and held-out pairs that share no prompt. A pair without one is grouped by its replies.

    Raises:
        InputError: There are fewer than two prompts.
    """
    keys = [" ".join(pair.prompt.casefold().split()) or "\n".join(sorted(pair[1:3])) for pair in pairs]
    distinct_keys = sorted(set(keys), key=lambda key: hashlib.sha256(key.encode()).digest())
    if len(distinct_keys) < 2:
        raise InputError(
            "These pairs have fewer than 2 prompts, so none can be held out.", "Pass --held-out FILE."
        )
    held_out_keys = set(distinct_keys[: max(1, round(_HELD_OUT_FRACTION * len(distinct_keys)))])
    return (
        [pair for pair, key in zip(pairs, keys, strict=True) if key not in held_out_keys],
        [pair for pair, key in zip(pairs, keys, strict=True) if key in held_out_keys],
    )


def evaluate_head_training(
    training_pairs: Sequence[PreferencePair],
    held_out_pairs: Sequence[PreferencePair],
    training: HeadTrainingConfig,
    epsilons: Sequence[float],
    query_counts: Sequence[int],
) -> HeadEvaluation:
    """Train a head without storing it, and simulate each mechanism's choice within every held-out pair.

    Args:
        training_pairs: Public pairs.
        held_out_pairs: Other public pairs.
        training: The encoder and hyperparameters.
        epsilons: Total budgets.
        query_counts: The numbers of queries to size the per-query mechanisms for.

    Returns:
        The expected accuracies. They are not private.

    Raises:
        InputError: A set of pairs is empty, or overlaps preferences that were trained on privately.
    """
    if not held_out_pairs:
        raise InputError("There are no held-out pairs.", "Give rows with a prompt, chosen and rejected.")
    validate_public_pairs([*training_pairs, *held_out_pairs, *training.earlier_pairs])
    head = train_head(training_pairs, training, is_private=False)
    features = HeadScorer(head, training.model.device).compute_features(
        [(pair.prompt, reply) for pair in held_out_pairs for reply in pair[1:3]], training.on_progress
    )
    return HeadEvaluation(
        head=head.parameters,
        training_pairs=len(training_pairs),
        held_out_pairs=len(held_out_pairs),
        no_privacy=compute_margin_accuracy(_compute_margins(head.compute_raw_scores(features))),
        longer_reply=compute_length_accuracy(held_out_pairs),
        mechanisms=[
            accuracy
            for epsilon in epsilons
            for accuracy in simulate_mechanisms(head, features, epsilon, query_counts)
        ],
    )


def simulate_mechanisms(
    head: RewardHead, features: FloatArray, epsilon: float, query_counts: Sequence[int]
) -> list[MechanismAccuracy]:
    """Return the expected accuracies under the settings that `reward train --epsilon --queries` suggests.

    Args:
        head: The head without noise.
        features: Shape (2 pairs, width): each pair's chosen reply, then its rejected one.
        epsilon: The total budget.
        query_counts: The numbers of queries to size the per-query mechanisms for.
    """
    privacy, accuracies = suggest_privacy_settings(head.parameters, epsilon), []
    if not head.parameters.shards:
        accuracy = _compute_output_perturbation_accuracy(head, features, privacy)
        accuracies.append(MechanismAccuracy(OUTPUT_PERTURBATION, epsilon, privacy.delta, None, accuracy))
    rewards = head.compute_rewards(features)
    for query_count in query_counts:
        privacy = suggest_privacy_settings(head.parameters, epsilon, query_count)
        privitp = privacy.build_mechanism(PrivITP.name, DEFAULT_CANDIDATE_COUNT)
        assert isinstance(privitp, PrivITP)
        for name, accuracy in {
            "privbon": float(expit(_compute_margins(rewards) / privacy.privbon.sigma).mean()),
            PrivITP.name: compute_privitp_accuracy(privitp, rewards.reshape(-1, 2)),
        }.items():
            accuracies.append(MechanismAccuracy(name, epsilon, privacy.delta, query_count, accuracy))
    return accuracies


def compute_margin_accuracy(margins: FloatArray) -> float:
    """Return the fraction of positive `margins` (pairs,). A tie counts one half."""
    return float((np.sign(margins).mean() + 1) / 2)


def compute_length_accuracy(pairs: Sequence[PreferencePair]) -> float:
    """Return the accuracy of selecting the reply with more characters."""
    return compute_margin_accuracy(np.array([len(pair.chosen) - len(pair.rejected) for pair in pairs], float))


def compute_privitp_accuracy(mechanism: PrivITP, rewards: FloatArray) -> float:
    """Return PrivITP's accuracy on `rewards` (pairs, 2), exact given each of a few seeded thresholds per pair."""
    rng = np.random.RandomState(derive_seed("reward evaluate"))
    accuracies = []
    for _ in range(_THRESHOLD_DRAW_COUNT):
        drawn = np.take_along_axis(rewards, rng.randint(2, size=(len(rewards), mechanism.n)), axis=1)
        noise = rng.normal(0, mechanism.sigma_threshold, len(rewards))
        thresholds = mechanism.clamp_threshold(compute_itp_threshold(drawn, mechanism.beta) + noise)
        acceptance = mechanism.compute_accept_probability(rewards, thresholds[:, None]).clip(min=1e-300)
        fallback = (1 - acceptance.mean(axis=1)) ** mechanism.n
        accuracies.append((1 - fallback) * acceptance[:, 0] / acceptance.sum(axis=1) + fallback / 2)
    return float(np.mean(accuracies))


def _compute_output_perturbation_accuracy(
    head: RewardHead, features: FloatArray, privacy: PrivacySettings
) -> float:
    """A pair with the feature difference d has the noised margin w . d + N(0, tau^2 |d|^2)."""
    rho = compute_releasable_rho(privacy.create_accountant().capacity)
    tau = compute_release_tau(compute_raw_sensitivity(head.parameters), rho)
    differences = _compute_margins(features)
    deviations = tau * np.linalg.norm(differences, axis=1)
    return float(ndtr(differences @ head.weights[0] / deviations.clip(min=1e-300)).mean())


def _compute_margins(values: FloatArray) -> FloatArray:
    return values[0::2] - values[1::2]
