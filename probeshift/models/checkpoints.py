"""Cached partial results of long jobs, so that an interrupted command resumes."""

import json
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from probeshift.digest import compute_digest
from probeshift.files import get_cache_directory, write_atomically
from probeshift.models.cache import suppress_cache_write_errors

CHECKPOINTS_DIRECTORY_NAME = "checkpoints"
_CHECKPOINT_FORMAT_VERSION = 2  # Raise it when a checkpointed computation changes.


def run_with_checkpoint[Result](
    inputs: list[Any], compute: Callable[[], Result], cache_directory: Path | None = None
) -> Result:
    """Return the checkpointed result for `inputs`, or compute and store it.

    Args:
        inputs: JSON values that fully determine the result.
        compute: Computes the result, which must be JSON-serializable.
        cache_directory: Overrides the user's cache directory.

    Returns:
        The result. A corrupt checkpoint is recomputed.
    """
    root = cache_directory or get_cache_directory()
    path = (
        root
        / CHECKPOINTS_DIRECTORY_NAME
        / f"{compute_digest([_CHECKPOINT_FORMAT_VERSION, inputs]).removeprefix('sha256:')}.json"
    )
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        if _compute_checksum(stored["piece"]) == stored["checksum"]:
            return cast(Result, stored["piece"])
    result = compute()
    with suppress_cache_write_errors(root):
        write_atomically(
            path,
            json.dumps(
                {"format": _CHECKPOINT_FORMAT_VERSION, "checksum": _compute_checksum(result), "piece": result}
            ),
        )
    return result


def _compute_checksum(result: object) -> int:
    return zlib.crc32(json.dumps(result).encode())
