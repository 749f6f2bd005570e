"""Lock-free reading of a release ledger from its checkpoint.

The checkpoint holds the totals and the last line after every transaction. It is written after the ledger is
synced and before anything is released, so it is also a high-water mark: a shorter ledger has lost charges.
"""

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO

from pydantic import TypeAdapter

from probeshift.errors import InputError
from probeshift.files import write_atomically
from probeshift.privacy.ledger import LedgerEntry, OpenEvent, UnsupportedLedgerError, parse_entry
from probeshift.privacy.ledger_totals import LedgerTotals
from probeshift.storage.jsonl_tail import JsonlTail


@dataclass
class Checkpoint:
    """The totals of a verified prefix of a ledger, and the end of that prefix."""

    totals: LedgerTotals
    tail: JsonlTail
    next_seq: int = 0
    last_hash: str = ""

    def apply_entry(self, entry: LedgerEntry, line: bytes) -> None:
        """Advance past `entry`, whose serialized form is `line`."""
        self.totals.apply_event(entry.seq, entry.event)
        self.tail.consume_line(line)
        self.next_seq, self.last_hash = entry.seq + 1, entry.hash


def get_checkpoint_path(ledger_path: Path) -> Path:
    """Return the path of the checkpoint of the ledger at `ledger_path`."""
    return ledger_path.with_suffix(".checkpoint")


def save_checkpoint(ledger_path: Path, checkpoint: Checkpoint) -> None:
    """Replace the checkpoint file: one line of JSON, then that line's SHA-256."""
    body = _get_checkpoint_adapter().dump_json(checkpoint, exclude_none=True)
    write_atomically(get_checkpoint_path(ledger_path), body + b"\n" + _compute_checksum(body) + b"\n")


def load_checkpoint(ledger_path: Path) -> Checkpoint | None:
    """Return the stored checkpoint, or None if there is none.

    Raises:
        InputError: The checkpoint is corrupt, or is from a later release.
    """
    path = get_checkpoint_path(ledger_path)
    try:
        body, _, checksum = path.read_bytes().partition(b"\n")
    except FileNotFoundError:
        return None
    if checksum.strip() != _compute_checksum(body):
        raise InputError(
            f"The checkpoint {path} is corrupt, so nothing more is released.",
            "If the ledger is complete, delete the checkpoint and run `probeshift budget NAME --adopt`.",
        )
    try:
        return _get_checkpoint_adapter().validate_json(body)
    except ValueError:
        raise InputError(f"The checkpoint {path} is from a later release.", "Upgrade ProbeShift.") from None


def read_ledger_end(path: Path, stream: BinaryIO, checkpoint: Checkpoint | None) -> Checkpoint:
    """Verify and apply the complete lines that follow `checkpoint`.

    Args:
        path: The ledger's path, for error messages.
        stream: The open ledger.
        checkpoint: Loaded before `stream` is read, and modified in place. None starts at the first line.

    Returns:
        The checkpoint at the last complete line.

    Raises:
        InputError: The ledger is shorter than `checkpoint`, is corrupt or has an unsupported format.
    """
    if checkpoint and not checkpoint.tail.is_intact(stream):
        raise build_corruption_error(path, f"has lost or changed some of its {checkpoint.next_seq} entries")
    for line in (checkpoint.tail if checkpoint else JsonlTail()).peek_lines(stream):
        seq = checkpoint.next_seq if checkpoint else 0
        try:
            entry = parse_entry(line)
        except UnsupportedLedgerError as error:
            raise InputError(f"The ledger {path} cannot be read: {error}.", "Upgrade ProbeShift.") from None
        except ValueError:
            raise build_corruption_error(path, f"has an unreadable line {seq + 1}") from None
        if isinstance(entry.event, OpenEvent):
            checkpoint = None if checkpoint else Checkpoint(LedgerTotals(entry.event), JsonlTail())
        if checkpoint is None or entry.seq != seq or not entry.has_valid_hash(checkpoint.last_hash):
            raise build_corruption_error(path, f"was altered at line {seq + 1}")
        checkpoint.apply_entry(entry, line)
    if checkpoint is None:
        raise build_corruption_error(path, "is empty")
    return checkpoint


def read_ledger_totals(path: Path) -> LedgerTotals:
    """Return the totals of the release ledger at `path` without taking its lock. See `read_ledger_end`."""
    checkpoint = load_checkpoint(path)
    with path.open("rb") as stream:
        return read_ledger_end(path, stream, checkpoint).totals


def build_corruption_error(path: Path, description: str) -> InputError:
    """Return the error for the ledger at `path`. `description` completes "The ledger ..."."""
    return InputError(
        f"The ledger {path} {description}, so the spent budget is unknown and nothing more is released.",
        "Undo the change. An older copy of the ledger would void the guarantee.",
    )


def _compute_checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()


@cache
def _get_checkpoint_adapter() -> TypeAdapter[Checkpoint]:
    return TypeAdapter(Checkpoint)
