"""Reading a complete run's files, verified against their digests, also after a formatter rewrote them."""

import re
from pathlib import Path

from probeshift.errors import InputError
from probeshift.storage.json_records import is_equivalent_content
from probeshift.storage.manifest import Manifest, compute_file_digest
from probeshift.storage.paths import RunPaths, find_git_root
lazy from probeshift.storage.repository import Repository

_STRING_OR_WHITESPACE_PATTERN = re.compile(rb'("(?:[^"\\]|\\.)*+"?)|\s+')


def restore_formatting(content: bytes, digest: str | None) -> bytes | None:
    """Return `content`, or else the JSON `content` without whitespace, if it has `digest`. Otherwise return None."""
    if compute_file_digest(content) == digest:
        return content
    compact = _STRING_OR_WHITESPACE_PATTERN.sub(rb"\1", content) + b"\n"
    return (
        compact
        if compute_file_digest(compact) == digest and is_equivalent_content(compact, content)
        else None
    )


def _find_committed_original(root: Path, path: Path, digest: str | None) -> bytes | None:
    if find_git_root(root) is None:
        return None
    repository, name = Repository(root), path.relative_to(root).as_posix()
    blobs = {revision.blob for revision in repository.read_history(name).get(name, []) if revision.blob}
    originals = (restore_formatting(repository.read_blob(blob), digest) for blob in blobs)
    return next(filter(None, originals), None)


def read_verified_file(run: RunPaths, manifest: Manifest, path: Path) -> bytes:
    """Read the file at `path` in a complete run, as the run stored it.

    Raises:
        InputError: The file is missing, or differs from the one in `manifest` by more than its formatting.
    """
    name = path.relative_to(run.directory).as_posix()
    if path.is_file():
        content, digest = path.read_bytes(), manifest.files.get(name)
        original = restore_formatting(content, digest)
        if original is None:
            original = _find_committed_original(run.runs_directory.parents[1], path, digest)
        if original is not None and is_equivalent_content(original, content):
            return original
    raise InputError(
        f"{name} of run {run.id} is {'not what the run stored' if path.is_file() else 'missing'}.",
        f"`probeshift audit {manifest.study}` shows the change. Restore the file with git.",
    )
