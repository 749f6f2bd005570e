"""The ledger of a real budget: durable, and shared between the processes and threads of one host."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from probeshift.errors import InputError
from probeshift.privacy.checkpoint import (
    Checkpoint,
    build_corruption_error,
    load_checkpoint,
    read_ledger_end,
    save_checkpoint,
)
from probeshift.privacy.durability import sync_directory, validate_local_file_system, write_durably
from probeshift.privacy.ledger import LedgerEvent, OpenEvent, TermsEvent, build_entry
from probeshift.privacy.ledger_totals import LedgerTotals
from probeshift.privacy.request_store import RequestStore
from probeshift.storage.jsonl_tail import JsonlTail


class SharedLedger:
    """Use `totals`, `append_event`, `sync` and `requests` inside `begin_transaction()`.

    Args:
        path: The ledger file.
        terms: The budget that the caller's plan states. Nothing is charged under different terms.
        validate_writer: Called before each appended event. It raises if this copy of the ledger may not grow.
    """

    def __init__(
        self, path: Path, terms: OpenEvent, validate_writer: Callable[[], None] = lambda: None
    ) -> None:
        validate_local_file_system(path.parent)
        self.path = path
        self.terms = terms
        self.requests = RequestStore(path.with_suffix(".requests"))
        self._validate_writer = validate_writer
        self._thread_lock = threading.Lock()
        self._transaction: tuple[BinaryIO, Checkpoint] | None = None
        self._synced_tail = JsonlTail()

    def create_file(self) -> None:
        """Create the ledger and its checkpoint, unless the ledger exists. A ledger is never reset."""
        self._validate_writer()
        with self._acquire_lock():
            if not self.path.exists():
                write_durably(self.path, build_entry(self.terms, 0, "").to_json_line())
        with self.begin_transaction():
            pass

    def apply_terms(self) -> None:
        """Put `terms` in force: any terms before the first charge, and then a total up to the guarantee.

        Raises:
            InputError: An earlier charge rules out `terms`.
        """
        with self.begin_transaction():
            validate_possible_terms(self.totals, self.terms)
            if (terms_event := TermsEvent.from_open_event(self.terms)) != TermsEvent.from_open_event(
                self.totals.open_event
            ):
                self._write_event(terms_event)

    @contextmanager
    def begin_transaction(self) -> Iterator[None]:
        """Lock the ledger, read its totals, and sync on exit.

        Raises:
            InputError: The ledger is corrupt, has lost entries or has an unsupported format.
        """
        with self._thread_lock, self._acquire_lock(), self.path.open("r+b") as stream:
            if not self._synced_tail.is_intact(stream):
                raise build_corruption_error(self.path, "has lost entries since it was opened")
            stored_checkpoint = load_checkpoint(self.path)
            stored_tail = replace(stored_checkpoint.tail) if stored_checkpoint else JsonlTail()
            checkpoint = read_ledger_end(self.path, stream, stored_checkpoint)
            if stream.seek(0, os.SEEK_END) > checkpoint.tail.offset:
                # The writer of this incomplete line crashed before it read a reward or released an answer.
                stream.truncate(checkpoint.tail.offset)
            self._transaction, self._synced_tail = (stream, checkpoint), stored_tail
            try:
                if checkpoint.tail != stored_tail:
                    # A writer crashed before its sync, or release 0.1.1, which has no checkpoints, wrote this.
                    self.requests.import_ledger_lines(stored_tail.peek_lines(stream))
                    self.sync()
                    sync_directory(self.path.parent)
                yield
                self.sync()
            finally:
                self._transaction = None

    @property
    def totals(self) -> LedgerTotals:
        return self._get_transaction()[1].totals

    def append_event(self, event: LedgerEvent) -> int:
        """Append `event` and return its `seq`. Raise `InputError` if the terms in force are not `terms`."""
        validate_terms(self.totals, self.terms)
        return self._write_event(event)

    def sync(self) -> None:
        """Make the appended events durable, and only then advance the checkpoint."""
        stream, checkpoint = self._get_transaction()
        if checkpoint.tail != self._synced_tail:
            os.fsync(stream.fileno())
            save_checkpoint(self.path, checkpoint)
            self._synced_tail = replace(checkpoint.tail)

    def _write_event(self, event: LedgerEvent) -> int:
        self._validate_writer()
        stream, checkpoint = self._get_transaction()
        entry = build_entry(event, checkpoint.next_seq, checkpoint.last_hash)
        line = entry.to_json_line()
        stream.seek(checkpoint.tail.offset)
        stream.write(line)
        stream.flush()
        checkpoint.apply_entry(entry, line)
        return entry.seq

    def _get_transaction(self) -> tuple[BinaryIO, Checkpoint]:
        if self._transaction is None:
            raise RuntimeError("SharedLedger can be used only inside begin_transaction()")
        return self._transaction

    def _acquire_lock(self) -> AbstractContextManager[object]:
        # Create a new lock object per call, so that a forked worker never inherits its parent's lock state.
        return FileLock(self.path.with_suffix(".lock"), fallback_to_soft=False).acquire(poll_interval=0.002)


def validate_terms(totals: LedgerTotals, terms: OpenEvent) -> None:
    """Raise `InputError` unless a plan that states `terms` may use this ledger, whose total may since be lower."""
    if terms.label != totals.open_event.label or totals.open_event.simulated:
        raise InputError(
            f"The ledger of the data {terms.label} belongs to {totals.open_event.label}.",
            "Restore its ledger.",
        )
    validate_possible_terms(totals, terms)
    for name in ("rule", "epsilon", "delta", "unit", "relation"):
        stored, requested = getattr(totals.open_event, name), getattr(terms, name)
        if stored != requested and not (
            name == "epsilon" and stored < requested <= totals.guaranteed_epsilon
        ):
            raise InputError(
                f"The ledger has privacy.{name} = {stored!r}, and the plan has {requested!r}.",
                "Run `probeshift budget NAME --init` to put the plan's budget in force.",
            )


def validate_possible_terms(totals: LedgerTotals, terms: OpenEvent) -> None:
    """Raise `InputError` if an earlier charge rules out `terms`."""
    if name := totals.find_rejected_term(terms):
        stored = totals.guaranteed_epsilon if name == "epsilon" else getattr(totals.open_event, name)
        raise InputError(
            f"These preferences were charged under {name} = {stored}, and the plan has {getattr(terms, name)}. "
            "After the first charge a budget is immutable, except that its total can be lowered.",
            f"Amend the plan to privacy.{name} = {stored!r}.",
        )
