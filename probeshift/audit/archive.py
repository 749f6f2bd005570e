"""Audit an untrusted archive, guarding against path traversal, decompression bombs and git configuration."""

import lzma
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import IO, Any, NamedTuple

from probeshift.audit.findings import AuditResult
from probeshift.audit.study import audit_directory
from probeshift.errors import InputError, UnsupportedFormatError
from probeshift.storage.paths import (
    ACTIVATIONS_DIRECTORY_NAME,
    PREREG_DIRECTORY_NAME,
    StudyPaths,
    list_study_names,
)
from probeshift.storage.repository import Repository

HISTORY_FILE_NAME = "history.bundle"
MAX_UNPACKED_BYTES = 2**30
"""Excludes bundled activations, which the audit does not read. The history has the same limit."""
MAX_FILES = 20_000

_BUNDLE_COMMENT_PATTERN = re.compile(rb"ProbeShift bundle, format (\d{1,9})")
_EXTRACTION_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    ValueError,
    FileExistsError,
    NotADirectoryError,
)


class _ArchiveMember(NamedTuple):
    name: str
    size: int
    is_directory: bool
    is_file: bool
    open: Callable[[], IO[bytes] | Any]


def _iterate_members(archive: Path) -> Iterator[_ArchiveMember]:
    if archive.suffix.lower() != ".zip" and tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar_file:
            for entry in tar_file:
                open_member = partial(tar_file.extractfile, entry)
                yield _ArchiveMember(entry.name, entry.size, entry.isdir(), entry.isfile(), open_member)
        return
    with zipfile.ZipFile(archive) as zip_file:
        if (match := _BUNDLE_COMMENT_PATTERN.fullmatch(zip_file.comment)) and int(match[1]) != 1:
            raise UnsupportedFormatError.from_version(archive.name, int(match[1]), "1")
        for info in zip_file.infolist():
            is_file = stat.S_IFMT(info.external_attr >> 16) in (0, stat.S_IFREG)
            yield _ArchiveMember(
                info.filename, info.file_size, info.is_dir(), is_file, partial(zip_file.open, info)
            )


def _build_archive_error(archive: Path, reason: str) -> InputError:
    return InputError(
        f"{archive.name} is rejected: {reason}.",
        "Ask its authors for one made by `probeshift report NAME --bundle`.",
    )


def _build_size_error(archive: Path, subject: str) -> InputError:
    reason = f"{subject} would unpack to more than the limit of {MAX_UNPACKED_BYTES:,} bytes"
    return _build_archive_error(archive, reason)


def _extract_archive(archive: Path, output_directory: Path) -> None:
    """Both readers stop at a member's declared size, so the declared sizes bound the bytes written."""
    total_bytes, extracted_paths = 0, set()
    for member_count, member in enumerate(_iterate_members(archive), start=1):
        # Windows path rules are the stricter check: they recognize both separators and drive letters.
        windows_path, path = PureWindowsPath(member.name), PurePosixPath(member.name)
        if windows_path.anchor or ".." in windows_path.parts:
            raise _build_archive_error(archive, f"the path {member.name!r} is outside the archive's root")
        if member_count > MAX_FILES:
            raise _build_archive_error(archive, f"it contains more than the limit of {MAX_FILES:,} files")
        if not (member.is_directory or member.is_file):
            raise _build_archive_error(archive, f"{member.name!r} is a link or a special file")
        if member.is_directory or ACTIVATIONS_DIRECTORY_NAME in path.parts[:2]:
            continue
        if (total_bytes := total_bytes + member.size) > MAX_UNPACKED_BYTES:
            raise _build_size_error(archive, "it")
        if path in extracted_paths:
            reason = f"it contains {member.name!r} twice, so another tool may extract different content"
            raise _build_archive_error(archive, reason)
        extracted_paths.add(path)
        (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
        with member.open() as source, (output_directory / path).open("xb") as target:
            shutil.copyfileobj(source, target)


def _find_root(archive: Path, directory: Path) -> Path:
    roots = {
        path.parent
        for prefix in ("", "*/")
        for name in (PREREG_DIRECTORY_NAME, HISTORY_FILE_NAME)
        for path in directory.glob(prefix + name)
    }
    if len(roots) != 1:
        reason = (
            f"it must contain exactly one {PREREG_DIRECTORY_NAME}/ directory, at its root or one level down"
        )
        raise _build_archive_error(archive, reason)
    return roots.pop()


def _restore_history(archive: Path, root: Path, temporary_directory: Path) -> None:
    """Import only the history file's objects, into a repository created in an empty directory."""
    try:
        repository = Repository.from_history_file(root / HISTORY_FILE_NAME, temporary_directory)
    except InputError as error:
        reason = f"its {HISTORY_FILE_NAME} cannot be read. {error.message.splitlines()[-1]}"
        raise _build_archive_error(archive, reason) from None
    if repository.count_object_bytes() > MAX_UNPACKED_BYTES:
        raise _build_size_error(archive, "its history")
    (temporary_directory / ".git").rename(root / ".git")


def audit_archive(
    archive: Path, name: str | None = None, root_certificate_path: Path | None = None
) -> AuditResult:
    """Audit the studies in an archive. The order of events is checked only if it has a history file.

    Args:
        archive: A ZIP or tar file.
        name: The study to audit. By default, all.
        root_certificate_path: A timestamp authority's root certificate, as PEM.

    Raises:
        InputError: The archive is missing, corrupt, unsafe, too large or of an unsupported bundle format.
    """
    if not archive.is_file():
        raise InputError(
            f"There is no file {archive}.", "Name the archive itself, not an unpacked directory."
        )
    with TemporaryDirectory() as temporary_name:
        temporary_directory = Path(temporary_name).resolve()
        try:
            _extract_archive(archive, temporary_directory / "unpacked")
        except _EXTRACTION_ERRORS as error:
            raise _build_archive_error(archive, f"it is not a valid ZIP or tar file ({error})") from None
        root = _find_root(archive, temporary_directory / "unpacked")
        # An untrusted .git can run commands, and an untrusted locations file can point to any local path.
        untrusted_paths = [
            root / ".git",
            *(StudyPaths(root, study_name).local_directory for study_name in list_study_names(root)),
        ]
        for index, path in enumerate(untrusted_paths):
            if path.exists():
                path.rename(temporary_directory / f"untrusted-{index}")
        if (root / HISTORY_FILE_NAME).is_file():
            _restore_history(archive, root, temporary_directory / "history")
        return audit_directory(root, name, root_certificate_path, search_parents=False)
