"""Disk usage and pruning of the user's cache."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from probeshift.files import get_cache_directory
from probeshift.models.cache import ACTIVATION_CACHE_DIRECTORY_NAME, METADATA_FILE_NAME
from probeshift.models.checkpoints import CHECKPOINTS_DIRECTORY_NAME

# PROBESHIFT_CACHE may contain unrelated files, so only files that match this pattern are deleted.
_CACHE_FILE_PATTERN = re.compile(r"about\.json|\.?[0-9a-f]{32,64}\.(safetensors|json|partial)")


@dataclass(frozen=True)
class CacheEntry:
    """One cache directory. The field names are the keys of `probeshift cache --json`."""

    folder: Path
    model: str | None
    holds: str
    bytes: int
    last_used: datetime


def iter_cache_entries() -> Iterator[CacheEntry]:
    """Yield each non-empty activation directory, then the checkpoint directory."""
    for directory in sorted(
        get_cache_directory().glob(f"{ACTIVATION_CACHE_DIRECTORY_NAME}/{'[0-9a-f]' * 32}/")
    ):
        try:
            metadata = json.loads((directory / METADATA_FILE_NAME).read_bytes())
            model = str(metadata["model"])
            description = "block {layer}, {pooling}, {dtype}, up to {max_tokens} tokens".format_map(metadata)
        except OSError, ValueError, KeyError, TypeError:
            model, description = None, "activations"
        yield from _iter_nonempty_entry(directory, model, description)
    yield from _iter_nonempty_entry(
        get_cache_directory() / CHECKPOINTS_DIRECTORY_NAME,
        None,
        "checkpoints of sampling, scoring and judging",
    )


def prune_cache(unused_days: float, model: str | None = None) -> list[CacheEntry]:
    """Delete unused cache entries.

    Args:
        unused_days: The minimum number of days since an entry's last use.
        model: Restricts pruning to this model id.

    Returns:
        The deleted entries.
    """
    now = datetime.now(UTC)
    stale_entries = [
        entry
        for entry in iter_cache_entries()
        if model in (None, entry.model)
        and max((now - entry.last_used).total_seconds(), 0) >= unused_days * 86_400
    ]
    for entry in stale_entries:
        for path in _list_cache_files(entry.folder):
            path.unlink(missing_ok=True)
        with suppress(OSError):  # not empty
            entry.folder.rmdir()
    return stale_entries


def _list_cache_files(directory: Path) -> list[Path]:
    return [path for path in directory.glob("*") if _CACHE_FILE_PATTERN.fullmatch(path.name)]


def _iter_nonempty_entry(directory: Path, model: str | None, description: str) -> Iterator[CacheEntry]:
    file_stats = []
    for path in _list_cache_files(directory):
        with suppress(FileNotFoundError):  # a concurrent writer's temporary file
            file_stats.append(path.stat())
    if file_stats:
        last_used = datetime.fromtimestamp(max(file_stat.st_mtime for file_stat in file_stats), UTC)
        yield CacheEntry(
            directory, model, description, sum(file_stat.st_size for file_stat in file_stats), last_used
        )
