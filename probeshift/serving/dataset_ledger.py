"""Creating, opening and adopting the one ledger of a private dataset."""

from probeshift.errors import InputError
from probeshift.privacy.checkpoint import get_checkpoint_path, read_ledger_totals
from probeshift.privacy.durability import write_durably
from probeshift.privacy.ledger import OpenEvent
from probeshift.privacy.ledger_totals import LedgerTotals
from probeshift.privacy.shared_ledger import SharedLedger, validate_terms
from probeshift.serving.state import PrivateDataset

_CHECKPOINT_MARKER = b"checkpoint\n"


def has_budget(dataset: PrivateDataset) -> bool:
    """Return whether a ledger was ever created for `dataset`."""
    ledger_path = dataset.ledger_path
    paths = (dataset.budget_marker_path, ledger_path, get_checkpoint_path(ledger_path))
    return any(path.exists() for path in paths) or bool(dataset.list_release_paths())


def was_charged(dataset: PrivateDataset) -> bool:
    """Return whether the ledger of `dataset` exists and has admitted a query or a release."""
    return dataset.ledger_path.exists() and read_ledger_totals(dataset.ledger_path).max_admitted_epsilon > 0


def initialize_ledger(dataset: PrivateDataset, terms: OpenEvent) -> None:
    """Create the ledger of `dataset` if it never had one, and put `terms` in force.

    Raises:
        InputError: The dataset is a copy or is damaged, or an earlier charge rules out `terms`.
    """
    if not has_budget(dataset):
        SharedLedger(dataset.ledger_path, terms, dataset.validate_location).create_file()
    _open_ledger(dataset, terms).apply_terms()


def open_ledger(dataset: PrivateDataset, terms: OpenEvent) -> SharedLedger:
    """Open the ledger of `dataset` for charges under `terms`.

    Raises:
        InputError: The ledger is missing or damaged, has other terms or is on a network file system.
    """
    ledger = _open_ledger(dataset, terms)
    validate_terms(read_ledger_totals(ledger.path), terms)
    return ledger


def read_dataset_totals(dataset: PrivateDataset, terms: OpenEvent) -> LedgerTotals:
    """Return the ledger's totals without taking a lock. The errors are those of `open_ledger`."""
    _validate_files(dataset)
    totals = read_ledger_totals(dataset.ledger_path)
    validate_terms(totals, terms)
    return totals


def adopt_dataset(dataset: PrivateDataset, terms: OpenEvent) -> None:
    """Accept this copy of `dataset` as the only one, and rebuild a missing checkpoint. Spending is kept.

    Raises:
        InputError: The ledger is missing, corrupt, shorter than its checkpoint or older than a released head.
    """
    if has_budget(dataset):
        _validate_ledger_exists(dataset)
        with (ledger := SharedLedger(dataset.ledger_path, terms)).begin_transaction():
            _validate_releases_charged(dataset, ledger.totals)
    dataset.bind_location()


def _open_ledger(dataset: PrivateDataset, terms: OpenEvent) -> SharedLedger:
    _validate_files(dataset)
    ledger = SharedLedger(dataset.ledger_path, terms, dataset.validate_location)
    with ledger.begin_transaction():
        _validate_releases_charged(dataset, ledger.totals)
        if not _requires_checkpoint(dataset):
            write_durably(dataset.budget_marker_path, _CHECKPOINT_MARKER)
    return ledger


def _validate_releases_charged(dataset: PrivateDataset, totals: LedgerTotals) -> None:
    """Detect a ledger that was rolled back together with its checkpoint. The caller holds the ledger's lock."""
    for path in dataset.list_release_paths():
        if path.stem not in totals.head_reservations:
            raise InputError(
                f"The released head {path} has no charge in the ledger, so the ledger is an older copy.",
                "Restore the latest ledger and checkpoint. Exported copies of the head stay valid.",
            )


def _requires_checkpoint(dataset: PrivateDataset) -> bool:
    return dataset.budget_marker_path.exists() and dataset.budget_marker_path.stat().st_size > 0


def _validate_ledger_exists(dataset: PrivateDataset) -> None:
    if not has_budget(dataset):
        raise InputError(
            f"These preferences have no budget in {dataset.directory.parent}.",
            "Open their one budget with `probeshift budget NAME --init`.",
        )
    if not dataset.ledger_path.exists():
        raise InputError(
            f"The ledger {dataset.ledger_path} is missing, and a new one would spend the same preferences twice.",
            "Put it back as it last was.",
        )


def _validate_files(dataset: PrivateDataset) -> None:
    _validate_ledger_exists(dataset)
    if _requires_checkpoint(dataset) and not (path := get_checkpoint_path(dataset.ledger_path)).exists():
        raise InputError(
            f"The checkpoint {path} is missing, so a loss of ledger entries would go undetected.",
            "If the ledger is complete, run `probeshift budget NAME --adopt`.",
        )
