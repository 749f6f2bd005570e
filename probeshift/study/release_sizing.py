"""The `[privacy]` and `[release]` tables that `reward train` suggests, and what they buy."""

import tomli_w

from probeshift.errors import InputError
from probeshift.plan.serialization import to_document
from probeshift.privacy.accounting import PrivacyCost, create_accountant, to_fixed_point
from probeshift.privacy.checkpoint import read_ledger_totals
from probeshift.privacy.config import OUTPUT_PERTURBATION, NeighborRelation, PrivacySettings
from probeshift.privacy.ledger import OpenEvent
from probeshift.privacy.ledger_totals import LedgerTotals
from probeshift.privacy.limits import bisect_sigma, compute_mechanism_limits
from probeshift.privacy.mechanism import Mechanism
from probeshift.privacy.mechanisms.privbon import PrivBoNSettings
from probeshift.privacy.mechanisms.privitp import PrivITPSettings
from probeshift.privacy.output_perturbation import compute_releasable_rho, compute_release_tau
from probeshift.privacy.shared_ledger import validate_possible_terms
from probeshift.serving.config import DEFAULT_CANDIDATE_COUNT, HeadParameters, ReleaseSettings
from probeshift.serving.dataset_ledger import was_charged
from probeshift.serving.sensitivity import (
    compute_proven_sensitivity,
    compute_raw_sensitivity,
    round_up_significant_digits,
)
from probeshift.serving.state import PrivateState, get_head_id
from probeshift.text import format_count

SUGGESTED_EPSILON = 8.0
_MIN_EPSILON, _MAX_EPSILON = 0.01, 10_000
_MIN_SUGGESTED_DELTA, _SUGGESTED_DELTA = 1e-12, 1e-6


def suggest_privacy_settings(
    head: HeadParameters, epsilon: float = SUGGESTED_EPSILON, query_count: int | None = None
) -> PrivacySettings:
    """Return a zCDP budget for a real release, with the least noise that the limits allow.

    Args:
        head: The head's public parameters.
        epsilon: The total budget. See `validate_budget_size`.
        query_count: The number of queries that each per-query mechanism must admit. Defaults to 1.

    Returns:
        The settings, with the proven sensitivity and a delta below 1/units.
    """
    relation: NeighborRelation = "add_remove" if head.shards else "replace"
    privacy = PrivacySettings(
        rule="zcdp",
        epsilon=epsilon,
        delta=min(_SUGGESTED_DELTA, float(f"1e-{len(str(head.units or 1))}")),
        sensitivity=round_up_significant_digits(compute_proven_sensitivity(head, relation)),
        unit=head.unit,
        relation=relation,
        privbon=PrivBoNSettings(max_query_epsilon=0.5),
        privitp=PrivITPSettings(max_query_epsilon=2.0),
    )
    gumbel_sigma, gaussian_sigma = (
        _size_sigma(privacy, name, query_count or 1) for name in ("privbon", "privitp")
    )
    return privacy.model_copy(
        update={
            "privbon": privacy.privbon.model_copy(update={"sigma": gumbel_sigma}),
            "privitp": privacy.privitp.model_copy(
                update={"sigma_threshold": gaussian_sigma, "sigma_reward": gaussian_sigma}
            ),
        }
    )


def validate_budget_size(epsilon: float, query_count: int | None) -> None:
    """Raise `InputError` unless `suggest_privacy_settings` can size every head's noise for these values."""
    if not _MIN_EPSILON <= epsilon <= _MAX_EPSILON:
        raise InputError(f"--epsilon must be from {_MIN_EPSILON:g} to {_MAX_EPSILON:g}, got {epsilon:g}.")
    if query_count and query_count > create_accountant("zcdp", epsilon, _MIN_SUGGESTED_DELTA).capacity // 10:
        raise InputError(
            f"Epsilon {epsilon:g} cannot cover {format_count(query_count)} queries.",
            "Raise --epsilon, or lower --queries. A released head answers any number.",
        )


def describe_release_capacity(release: ReleaseSettings, privacy: PrivacySettings) -> str:
    """Return a sentence on the queries that `release.mechanism` buys, after any charges to the head's ledger."""
    try:
        totals = _find_charged_totals(release)
        if totals:
            validate_possible_terms(totals, OpenEvent.from_settings(privacy, ""))
    except InputError as error:
        return str(error)
    accountant = privacy.create_accountant()
    remaining_amount = max(0, accountant.capacity - (totals.spent + totals.reserved if totals else 0))
    if release.mechanism == OUTPUT_PERTURBATION:
        if totals and (reservation := totals.head_reservations.get(get_head_id(release))):
            return (
                f"The head's release was charged rho {reservation.rho:.4g}, for N(0, {reservation.tau:.3g}^2) on "
                "each weight and unlimited queries."
            )
        remaining_rho = compute_releasable_rho(remaining_amount)
        rho = release.rho or remaining_rho
        if not 0 < rho <= remaining_rho:
            return f"The budget has rho {remaining_rho:.4g} left, too little to release this head."
        tau = compute_release_tau(compute_raw_sensitivity(release.head), rho)
        return (
            f"Releasing the head charges rho {rho:.4g} once, adds N(0, {tau:.3g}^2) to each weight, "
            "and buys unlimited queries."
        )
    limits = compute_mechanism_limits(privacy, release.n, [release.mechanism])[release.mechanism]
    worst_case_amount = accountant.get_amount(PrivacyCost(limits.worst_epsilon, limits.worst_rho))
    query_count = remaining_amount // to_fixed_point(worst_case_amount)
    return (
        f"The {'remaining' if totals else 'whole'} budget buys at least {format_count(query_count)} "
        f"{release.mechanism} queries under {privacy.rule}, at up to epsilon {limits.worst_epsilon:.3g} each."
    )


def format_draft_tables(release: ReleaseSettings, privacy: PrivacySettings) -> str:
    """Return `release` and `privacy` as TOML that is a complete draft."""
    return tomli_w.dumps({"release": to_document(release), "privacy": to_document(privacy)})


def _find_charged_totals(release: ReleaseSettings) -> LedgerTotals | None:
    dataset = PrivateState().find_release_dataset(release)
    return read_ledger_totals(dataset.ledger_path) if dataset and was_charged(dataset) else None


def _size_sigma(privacy: PrivacySettings, name: str, query_count: int) -> float:
    capacity, max_query_epsilon = privacy.create_accountant().capacity, privacy.get_max_query_epsilon(name)

    def is_admissible(mechanism: Mechanism) -> bool:
        cost = mechanism.worst_case_cost
        return cost.epsilon <= max_query_epsilon and query_count * to_fixed_point(cost.rho) <= capacity

    return bisect_sigma(privacy.build_mechanism(name, DEFAULT_CANDIDATE_COUNT), is_admissible)
