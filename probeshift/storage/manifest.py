"""A run's manifest: its plan digest, its status and the digests of its files."""

import hashlib
from datetime import UTC, datetime
from typing import Literal
lazy from importlib import metadata

from probeshift.schema import Record
from probeshift.storage.json_records import read_record
from probeshift.storage.paths import RunPaths, StudyPaths
from probeshift.version import __version__

RESULT_FILE_PATTERNS = ("results.json", "ledger.jsonl", "cells/*.jsonl")

_NUMERICAL_LIBRARIES = ("numpy", "scikit-learn", "scipy", "torch", "transformers")


class AttemptHeader(Record):
    """The immutable manifest fields, committed before any unit is computed."""

    format: Literal[1] = 1
    study: str
    run: str
    plan_digest: str
    method_version: int
    started: str
    packages: dict[str, str]


class Manifest(AttemptHeader):
    status: Literal["started", "complete", "abandoned"] = "started"
    ended: str | None = None
    reason: str | None = None
    """The reason for abandoning the attempt."""
    environments: list[dict[str, str]] = []
    """Each distinct set of device and package versions that computed a unit."""
    reused: dict[str, str] = {}
    """By unit id, the earlier run from which the unit was copied unchanged."""
    ledger_lines: dict[str, tuple[int, int]] = {}
    """By unit id, the half-open range of its line indices in ledger.jsonl."""
    files: dict[str, str] = {}

    def mark_abandoned(self, reason: str) -> Manifest:
        """Return a copy with the status `abandoned`, the current time and `reason`."""
        return self.model_copy(update={"status": "abandoned", "ended": get_utc_timestamp(), "reason": reason})

    def to_json_text(self) -> str:
        """Return the content of manifest.json."""
        return self.model_dump_json(indent=2) + "\n"


def get_utc_timestamp() -> str:
    """Return the current UTC time in ISO 8601 format, to the second."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def get_package_versions() -> dict[str, str]:
    """Return the versions of this package and of the libraries that affect its numbers."""
    return {"probeshift": __version__} | {name: metadata.version(name) for name in _NUMERICAL_LIBRARIES}


def compute_file_digest(content: bytes) -> str:
    """Return the SHA-256 digest of `content` with CRLF normalized to LF, since git may convert line endings."""
    return "sha256:" + hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def read_manifest(run: RunPaths) -> Manifest:
    """Read the manifest of `run`."""
    return read_record(Manifest, run.manifest_file)


def get_effective_run(study: StudyPaths, version: int) -> tuple[RunPaths, Manifest] | None:
    """Return the first complete attempt at plan `version`, or else the started one, or else None."""
    attempts = [(run, read_manifest(run)) for run in study.list_runs(version)]
    for status in ("complete", "started"):
        for run, manifest in attempts:
            if manifest.status == status:
                return run, manifest
    return None
