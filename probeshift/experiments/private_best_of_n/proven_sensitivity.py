"""The sensitivity that a draft's pools prove, and the noise scales that go with it."""

from collections.abc import Mapping, Sequence
from decimal import ROUND_CEILING, Context, Decimal

from probeshift.data.locations import DataLocations
from probeshift.data.pins import PoolPin
from probeshift.data.pool import Pool
from probeshift.experiments.private_best_of_n.pinning import pin_alignment_inputs
from probeshift.experiments.private_best_of_n.plan_view import AlignmentDraft
from probeshift.experiments.private_best_of_n.reward_scaling import (
    PoolNotMeasurableError,
    RewardScaler,
    get_head_guarantees,
)
from probeshift.privacy.config import PrivacySettings
from probeshift.privacy.limits import find_min_sigma
from probeshift.privacy.mechanism import MECHANISMS, MIN_SCALE

# Simulation time is inversely proportional to sigma, so a default stays above this fraction of reward_max.
_MIN_DEFAULT_NOISE_FRACTION = 0.01


def compute_proven_sensitivity(
    draft: AlignmentDraft, pins: Sequence[PoolPin], pools: Mapping[str, Pool]
) -> float | None:
    """Return the largest proven sensitivity of the pinned reward models, rounded up to two digits.

    Args:
        draft: Gives the privacy unit, the neighbor relation and the scaling of the scores.
        pins: The pools' reward models and prompt splits.
        pools: By name. Only the dev prompts' scores are read.

    Returns:
        None if a reward model has no proof for the draft's unit and relation, or has no score bounds.
    """
    if draft.alignment is None or not pins:
        return None
    sensitivities = []
    for pin in pins:
        pool = pools[pin.name]
        dev, [first_held_out] = pool.select_prompts(pin.dev), pool.select_prompts(pin.held_out[:1])
        for reward_model in pin.reward_models:
            head = get_head_guarantees(first_held_out, reward_model, draft.privacy)
            if head is None:
                return None
            try:
                scaler = RewardScaler.from_dev_prompts(
                    dev, reward_model, draft.alignment.bounds_quantile, draft.privacy.reward_max
                )
            except PoolNotMeasurableError:
                return None
            sensitivities.append(scaler.scale_sensitivity(head.raw_sensitivity))
    return float(Context(prec=2, rounding=ROUND_CEILING).plus(Decimal(repr(max(MIN_SCALE, *sensitivities)))))


def derive_privacy_settings(draft: AlignmentDraft, locations: DataLocations) -> dict[str, float]:
    """Return the sensitivity that the draft's pools prove and the matching sigmas, by dotted key.

    Each mechanism gets the smallest sigma at which its worst-case epsilon per query is at most that of the
    schema's defaults. The rule reads no grade, so it cannot favor a verdict.

    Args:
        draft: Its sensitivity and sigmas are ignored.
        locations: Resolves the pools' paths.

    Returns:
        An empty dictionary if the pools prove no sensitivity.

    Raises:
        InputError: A pool is missing, unreadable or unscored.
    """
    pinned = pin_alignment_inputs(draft, locations)
    sensitivity = compute_proven_sensitivity(draft, pinned.pins.get("pools", []), pinned.pools)
    if sensitivity is None or draft.alignment is None:
        return {}
    privacy, n = draft.privacy.model_copy(update={"sensitivity": sensitivity}), draft.alignment.deploy_n
    settings = {"privacy.sensitivity": sensitivity}
    for name in privacy.list_configured_mechanisms():
        default_epsilon = PrivacySettings().build_mechanism(name, n).worst_case_cost.epsilon
        max_epsilon = min(default_epsilon, privacy.get_max_query_epsilon(name))
        sigma = find_min_sigma(privacy.build_mechanism(name, n).replace_sigma(1.0), max_epsilon)
        for field_name in MECHANISMS.get(name).sigma_fields:
            settings[f"privacy.{name}.{field_name}"] = max(
                sigma, _MIN_DEFAULT_NOISE_FRACTION * privacy.reward_max
            )
    return settings
