"""Atomic file writes, and the user's cache and state directories."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import platformdirs


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` atomically, so that a crash or a full disk leaves the old or the new content."""
    with open_atomically(path) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a stream whose content replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(".partial", ".", path.parent) as temporary_directory:
            # Git lists no file with this name, so it never sees what a killed process leaves.
            temporary_path = Path(temporary_directory, ".git")
            with temporary_path.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            temporary_path.replace(path)
    except OSError as error:
        if error.filename is None or ".partial" in str(error.filename):
            error.filename = str(path)
        raise


def expand_user_path(text: str | Path) -> Path:
    """Expand `~`. Unlike `Path.expanduser`, leave an unknown user name unexpanded and raise no error."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def get_cache_directory() -> Path:
    """Return `PROBESHIFT_CACHE`, or the platform's user cache directory."""
    return Path(os.environ.get("PROBESHIFT_CACHE") or platformdirs.user_cache_dir("probeshift"))


def get_state_directory() -> Path:
    """Return `PROBESHIFT_STATE`, or the platform's user state directory."""
    return Path(os.environ.get("PROBESHIFT_STATE") or platformdirs.user_state_dir("probeshift"))
