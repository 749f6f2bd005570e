"""Write-ahead journal of a rewriting job's replies and charges."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from filelock import FileLock, Timeout
from pydantic import ValidationError

from probeshift.errors import InputError
from probeshift.schema import Record


class RewriteDraft(Record):
    text: str = ""
    flaw: Literal["refused", "cut off"] | None = None


class JournalEntry(Record):
    format: Literal[1] = 1
    request: str
    draft: RewriteDraft | None = None
    charge: float = 0
    """Added to the total spent. A request's maximum cost is charged first, and corrected afterward."""


class RewriteJournal:
    """The drafts and total cost replayed from an append-only stream."""

    def __init__(self, stream: BinaryIO) -> None:
        self.drafts: dict[str, RewriteDraft] = {}
        self.total_cost = 0.0
        self._stream = stream
        stream.seek(0)
        for line in stream:
            with suppress(ValidationError):  # A crash may have truncated the line.
                self._apply_entry(JournalEntry.model_validate_json(line))

    def append_entries(self, *entries: JournalEntry) -> None:
        """Write and fsync `entries`, then apply them."""
        # The newline precedes each entry, so that none is appended to a truncated line.
        self._stream.write("".join(f"\n{entry.model_dump_json()}" for entry in entries).encode())
        self._stream.flush()
        os.fsync(self._stream.fileno())
        for entry in entries:
            self._apply_entry(entry)

    def _apply_entry(self, entry: JournalEntry) -> None:
        self.total_cost += entry.charge
        if entry.draft is not None:
            self.drafts.setdefault(entry.request, entry.draft)


@contextmanager
def open_journal(output_path: Path) -> Iterator[RewriteJournal]:
    """Lock and open the journal. It is next to the output, not in the cache, as replies may be billed."""
    path = output_path.with_name(f"{output_path.name}.journal")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(f"{path}.lock", timeout=0), path.open("a+b") as stream:
            yield RewriteJournal(stream)
    except Timeout:
        raise InputError(f"Another command is writing {output_path}.", "Wait for it to finish.") from None
