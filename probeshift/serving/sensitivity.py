"""Sensitivity bounds from a head's public parameters, for features of norm at most 1. See docs/privacy.md."""

import math

from probeshift.errors import InputError
from probeshift.privacy.accountants.zcdp import compute_zcdp_rho
from probeshift.privacy.config import NeighborRelation, PrivacySettings
from probeshift.privacy.mechanism import MIN_SCALE
from probeshift.serving.config import HeadParameters, ReleaseSettings

MAX_GRADIENT_NORM = 1e-9
"""gamma: training fails unless a linear head reaches this gradient norm."""
_MAX_Z_SIGMOID = 0.2785  # An upper bound on z sigmoid(-z).


def compute_raw_sensitivity(head: HeadParameters) -> float:
    """Return the L2 sensitivity of a linear head's weights, and so of its scores, to replacing one unit."""
    assert head.units, "only a linear head has a raw sensitivity"
    return 2 * (head.clip / head.units + MAX_GRADIENT_NORM) / head.ridge


def compute_public_bound(head: HeadParameters) -> float:
    """Return a data-independent bound on the absolute score of a linear head."""
    return math.sqrt(_MAX_Z_SIGMOID / head.ridge) + MAX_GRADIENT_NORM / head.ridge


def compute_proven_sensitivity(
    head: HeadParameters, relation: NeighborRelation, reward_max: float = 1.0, bound: float | None = None
) -> float:
    """Compute the sensitivity of the scaled rewards.

    Args:
        head: The head's public parameters.
        relation: The neighbor relation.
        reward_max: Rewards are scaled to [0, reward_max].
        bound: The clipping bound of a linear head's scores. Defaults to `compute_public_bound`.

    Returns:
        Delta, at most `reward_max`.

    Raises:
        InputError: `relation` is `add_remove` and the head is linear.
    """
    if head.shards:
        fraction = (2 if relation == "replace" else 1) / head.shards
    elif relation == "replace":
        fraction = compute_raw_sensitivity(head) / (2 * (bound or compute_public_bound(head)))
    else:
        raise InputError(
            "A linear head's number of units is public, so it proves nothing about adding or removing one.",
            'Set privacy.relation = "replace", or train with --shards.',
        )
    # Below this minimum, a reward's rounding error would be comparable to the sensitivity.
    return reward_max * min(1.0, max(fraction, 10 * MIN_SCALE))


def validate_sensitivity_proof(release: ReleaseSettings, privacy: PrivacySettings) -> None:
    """Raise `InputError` unless the head proves the unit, relation and sensitivity in `privacy`."""
    if privacy.unit != release.head.unit:
        raise InputError(
            f"privacy.unit is {privacy.unit}, but this head was trained to protect a {release.head.unit}.",
            f'Set privacy.unit = "{release.head.unit}", or retrain with --unit {privacy.unit}.',
        )
    proven = compute_proven_sensitivity(release.head, privacy.relation, privacy.reward_max, release.bound)
    if privacy.sensitivity < proven * (1 - 1e-12):
        raise InputError(
            f"privacy.sensitivity = {privacy.sensitivity:g} is an assumption: this head does not prove it.",
            f"Set it to at least {round_up_significant_digits(proven):g}. "
            "An assumed sensitivity is for simulation only.",
        )


def compute_output_perturbation_tau(weight_sensitivity: float, privacy: PrivacySettings) -> float | None:
    """Return the Gaussian scale on a linear head's weights that spends the total budget, or None if rho = 0."""
    rho = compute_zcdp_rho(privacy.epsilon, privacy.delta)
    return weight_sensitivity / math.sqrt(2 * rho) if rho else None


def compute_whole_budget_tau(head: HeadParameters, privacy: PrivacySettings) -> float | None:
    """Return `compute_output_perturbation_tau` for a linear head, or None for an ensemble."""
    return None if head.shards else compute_output_perturbation_tau(compute_raw_sensitivity(head), privacy)


def round_up_significant_digits(value: float) -> float:
    """Round `value` up to three significant digits."""
    exponent = math.floor(math.log10(value)) - 2
    return float(f"{math.ceil(value / 10.0**exponent * (1 - 1e-13))}e{exponent}")
