"""Writing a report to a directory that may contain a previous report and the user's files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from probeshift.errors import InputError
from probeshift.files import write_atomically
from probeshift.schema import Record
from probeshift.storage.json_records import read_record
from probeshift.storage.manifest import compute_file_digest

_INVENTORY_FILE_NAME = ".probeshift-report.json"


class ReportInventory(Record):
    """The files that a report wrote. A file whose digest has changed is treated as the user's."""

    format: Literal[1] = 1
    files: list[tuple[str, str]] = []
    """(relative path, digest) pairs."""


def build_overwrite_error(path: Path) -> InputError:
    """Return the error for a `path` that the report must not overwrite."""
    return InputError(
        f"{path} was not written by `probeshift report`, or has been edited since, so it was not overwritten.",
        "Move it, or pass another directory as --out.",
    )


def _has_digest(path: Path, digest: str) -> bool:
    return path.is_file() and compute_file_digest(path.read_bytes()) == digest


def write_report(output_directory: Path, files: Mapping[str, bytes]) -> None:
    """Replace the previous report's files and delete its obsolete ones. Other files are not modified.

    Args:
        output_directory: The report's directory.
        files: The contents, keyed by relative path.

    Raises:
        InputError: Before anything is written, if a user's file would be overwritten.
    """
    inventory_file = output_directory / _INVENTORY_FILE_NAME
    recorded_files = read_record(ReportInventory, inventory_file).files if inventory_file.exists() else []
    contained_files = (
        (name, digest)
        for name, digest in recorded_files
        if (output_directory / name).resolve().is_relative_to(output_directory.resolve())
    )
    previous_digests = {
        name: digest for name, digest in contained_files if _has_digest(output_directory / name, digest)
    }
    new_digests = {name: compute_file_digest(content) for name, content in files.items()}
    for name, digest in new_digests.items():
        path = output_directory / name
        if path.is_symlink() or (
            path.exists() and name not in previous_digests and not _has_digest(path, digest)
        ):
            raise build_overwrite_error(path)
        if path.parent.is_file():
            raise build_overwrite_error(path.parent)
    # List both versions until the write completes, so that an interrupted report can be replaced.
    write_atomically(
        inventory_file,
        ReportInventory(files=[*previous_digests.items(), *new_digests.items()]).model_dump_json(),
    )
    for name, content in files.items():
        if previous_digests.get(name) != new_digests[name]:
            write_atomically(output_directory / name, content)
    for name in previous_digests.keys() - files.keys():
        (output_directory / name).unlink()
    write_atomically(inventory_file, ReportInventory(files=list(new_digests.items())).model_dump_json())
