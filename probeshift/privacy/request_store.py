"""The answers to requests with an id, kept outside the ledger so that they can be pruned.

Each request is one file. None is synced: a lost file only makes a retry a new, charged query.
"""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from probeshift.errors import RequestConflictError
from probeshift.privacy.ledger import ReserveEvent, SettleEvent, parse_entry


class RequestKey(NamedTuple):
    request: str
    """A digest of the request id."""
    content: str
    """A digest of the request id, the prompt and the listed candidates."""


class StoredAnswer(BaseModel):
    """A released selection: the `index` of a listed candidate, or the `text` of a sampled one."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    index: int | None = None
    text: str | None = None
    threshold: float | None = None
    accepted_at: int | None = None


class _RequestRecord(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    content: str
    answer: StoredAnswer | None = None


def build_request_key(request_id: str, prompt: str, candidates: list[str]) -> RequestKey:
    """Return the digests of a request. `candidates` is empty if a sampler generates them."""
    request, content = (
        hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
        for value in (request_id, [request_id, prompt, candidates])
    )
    return RequestKey(request, content)


class RequestStore:
    """Hold the ledger's lock around `find_answer` and `save_answer`. A key of None is never stored."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def find_answer(self, key: RequestKey | None) -> StoredAnswer | None:
        """Return the stored answer, or None. Raise `RequestConflictError` if the id had other content."""
        if key is None:
            return None
        try:
            record = _RequestRecord.model_validate_json(self._get_path(key).read_bytes())
        except FileNotFoundError, ValueError:
            return None
        if record.content != key.content:
            raise RequestConflictError(
                "This request id was already used for another prompt or other candidates.",
                "Use a unique id for each distinct request.",
            )
        return record.answer

    def save_answer(self, key: RequestKey | None, answer: StoredAnswer | None) -> None:
        """Store `answer`. With None, only bind the id to its content."""
        if key is not None:
            path = self._get_path(key)
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            record = _RequestRecord(content=key.content, answer=answer)
            path.write_bytes(record.model_dump_json(exclude_none=True).encode())

    def prune_answers(self, cutoff_time: float) -> int:
        """Delete the requests stored up to the Unix time `cutoff_time`, and return their count. Needs no lock."""
        deleted_count = 0
        for path in self.directory.glob("*/*.json"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime <= cutoff_time:
                    path.unlink()
                    deleted_count += 1
        return deleted_count

    def import_ledger_lines(self, lines: Iterable[bytes]) -> None:
        """Store the requests that release 0.1.1 wrote into its ledger entries."""
        key_by_query: dict[int, RequestKey] = {}
        for entry in map(parse_entry, lines):
            event = entry.event
            if isinstance(event, ReserveEvent) and event.request and event.content:
                key_by_query[entry.seq] = key = RequestKey(event.request, event.content)
                if not self._get_path(key).exists():
                    self.save_answer(key, None)
            elif isinstance(event, SettleEvent) and event.query in key_by_query:
                with suppress(RequestConflictError):
                    if self.find_answer(key := key_by_query.pop(event.query)) is None:
                        self.save_answer(key, StoredAnswer.model_validate(event.model_dump()))

    def _get_path(self, key: RequestKey) -> Path:
        return self.directory / key.request[:2] / f"{key.request}.json"
