"""Digests of plans and records: SHA-256 of canonical JSON (RFC 8785)."""

import hashlib
from collections.abc import Mapping
from typing import Any

import rfc8785


def compute_digest(value: Any) -> str:
    """Return `sha256:` and the hexadecimal digest of the JSON-like `value`."""
    return "sha256:" + hashlib.sha256(rfc8785.dumps(value)).hexdigest()


def compute_plan_digest(document: Mapping[str, Any]) -> str:
    """Return the digest of a parsed plan file, excluding its `digest` key, before defaults or migration."""
    return compute_digest({key: value for key, value in document.items() if key != "digest"})


def has_valid_digest(document: Mapping[str, Any]) -> bool:
    """Return whether a parsed plan file's `digest` key matches its content."""
    try:
        return bool(document.get("digest") == compute_plan_digest(document))
    except ValueError:  # A date, inf, nan or out-of-range integer, which no frozen plan contains.
        return False


def shorten_digest(digest: str) -> str:
    """Return the first 12 hexadecimal digits of `digest`."""
    return digest.removeprefix("sha256:")[:12]
