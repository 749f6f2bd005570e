"""Releasing a linear head once, by output perturbation: reserve, store the noised weights, settle, export."""

import hashlib
from dataclasses import replace
from pathlib import Path

from probeshift.errors import BudgetExhausted, InputError
from probeshift.privacy.durability import sync_directory
from probeshift.privacy.ledger import ReserveHeadEvent, SettleHeadEvent
from probeshift.privacy.ledger_totals import LedgerTotals
from probeshift.privacy.output_perturbation import (
    compute_releasable_rho,
    compute_release_tau,
    perturb_weights,
)
from probeshift.privacy.shared_ledger import SharedLedger
from probeshift.serving.heads import ReleaseGuarantee, RewardHead, read_head, save_head
from probeshift.serving.sensitivity import compute_raw_sensitivity
from probeshift.serving.state import PrivateDataset


def release_head(
    head: RewardHead,
    head_id: str,
    dataset: PrivateDataset,
    ledger: SharedLedger,
    *,
    rho: float | None,
    method_version: int,
) -> tuple[RewardHead, float]:
    """Release a private linear head, or return its earlier release.

    Args:
        head: The private head.
        head_id: Its id in `dataset`.
        dataset: The dataset that `head` was trained on.
        ledger: That dataset's ledger from `open_ledger`, under a rule that charges rho.
        rho: The charge. None charges all that is left. An earlier reservation keeps its own.
        method_version: Recorded in the ledger.

    Returns:
        The public head, and the rho that this call charged: 0 for a repeat, also of an interrupted release.

    Raises:
        BudgetExhausted: The charge does not fit.
        InputError: The dataset is a copy, or the ledger and the stored release disagree.
    """
    path, charged_rho = dataset.get_release_path(head_id), 0.0
    with ledger.begin_transaction():
        totals = ledger.totals
        if head_id not in totals.head_digests:
            dataset.validate_location()  # A copy must not complete a reservation with noise of its own.
            if head_id not in totals.head_reservations:
                charged_rho, sensitivity = _resolve_rho(totals, rho), compute_raw_sensitivity(head.parameters)
                ledger.append_event(
                    ReserveHeadEvent(
                        head=head_id,
                        rho=charged_rho,
                        sensitivity=sensitivity,
                        tau=compute_release_tau(sensitivity, charged_rho),
                        method_version=method_version,
                    )
                )
                ledger.sync()
            # Noise that was never stored was never exported, so an interrupted release may draw it again.
            if not path.exists():
                save_head(_perturb_head(head, head_id, totals), path)
            sync_directory(path.parent)
            sync_directory(dataset.directory)
            ledger.append_event(SettleHeadEvent(head=head_id, digest=_compute_weight_digest(read_head(path))))
    return load_released_head(head_id, dataset, totals), charged_rho


def load_released_head(head_id: str, dataset: PrivateDataset, totals: LedgerTotals) -> RewardHead:
    """Return the public form of a head whose release `totals` has settled.

    Raises:
        InputError: The stored weights are missing or are not those that the ledger charged for.
    """
    path = dataset.get_release_path(head_id)
    if not path.exists():
        raise _build_mismatch_error(path, "is missing")
    head = read_head(path)
    if _compute_weight_digest(head) != totals.head_digests[head_id]:
        raise _build_mismatch_error(path, "is not the one that the ledger charged for")
    return replace(head, metadata=head.metadata.model_copy(update={"data_id": None}))


def _resolve_rho(totals: LedgerTotals, requested_rho: float | None) -> float:
    if totals.accountant.charge_unit != "rho":
        raise InputError(f"A head cannot be released under the rule {totals.open_event.rule}.", "Use zcdp.")
    remaining_rho = compute_releasable_rho(totals.remaining_amount)
    if not remaining_rho or (requested_rho or 0) > remaining_rho:
        raise BudgetExhausted(
            f"The privacy budget is exhausted: rho {remaining_rho:.9g} remains"
            + (f", less than release.rho = {requested_rho:.9g}." if requested_rho else "."),
            "Keep using the heads that were already released. A budget cannot be reset.",
        )
    return requested_rho or remaining_rho


def _perturb_head(head: RewardHead, head_id: str, totals: LedgerTotals) -> RewardHead:
    """Return the noised head. It keeps its data id, so that no command accepts the stored file as public."""
    reservation = totals.head_reservations[head_id]
    weights = perturb_weights(
        head.weights, compute_raw_sensitivity(head.parameters), reservation.tau, reservation.rho
    )
    guarantee = ReleaseGuarantee(
        head_id=head_id,
        epsilon=totals.guaranteed_epsilon,
        delta=totals.open_event.delta,
        rho=reservation.rho,
        tau=reservation.tau,
    )
    return replace(head, weights=weights, metadata=head.metadata.model_copy(update={"release": guarantee}))


def _compute_weight_digest(head: RewardHead) -> str:
    return hashlib.sha256(head.weights.astype("<f8").tobytes()).hexdigest()


def _build_mismatch_error(path: Path, description: str) -> InputError:
    return InputError(
        f"The released head {path} {description}, and new noise would spend the preferences twice.",
        "Restore the file and the ledger as they last were. Exported copies of the head stay valid.",
    )
