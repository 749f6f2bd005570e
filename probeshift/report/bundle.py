"""The anonymous archive. Its contents are selected by an allowlist."""

import re
import shutil
import uuid
import zipfile
from pathlib import Path

from probeshift.audit.archive import HISTORY_FILE_NAME
from probeshift.audit.exposure_export import build_exported_files
from probeshift.errors import InputError
from probeshift.files import write_atomically
from probeshift.report.anonymization import AnonymityValidator
from probeshift.report.output_directory import build_overwrite_error
from probeshift.storage.paths import (
    PREREG_DIRECTORY_NAME,
    ROW_SET_DIRECTORY_NAME,
    RUNS_DIRECTORY_NAME,
    StudyPaths,
    find_git_root,
)
from probeshift.storage.repository import Repository

_ARCHIVE_COMMENT = b"ProbeShift bundle, format 1"
_PLAN_RECORD_PATTERN = r"v[^/]*\.toml|v\d+\.tsr|pilots\.jsonl"
_RUN_RECORD_PATTERN = r"manifest\.json|results\.json|ledger\.jsonl|ratings\.jsonl|cells/[^/.][^/]*\.jsonl"


def _is_record(study: StudyPaths, path: str) -> bool:
    """Return whether the audit reads `path`. Drafts, logs and local files may name hosts and paths."""
    name = re.escape(study.name)
    return bool(
        re.fullmatch(
            rf"{PREREG_DIRECTORY_NAME}/{name}/({_PLAN_RECORD_PATTERN})|{RUNS_DIRECTORY_NAME}/{name}/[^/]+/({_RUN_RECORD_PATTERN})",
            path,
        )
    )


def _validate_record(
    validator: AnonymityValidator, path: str, content: bytes, origin_prefix: str = ""
) -> None:
    validator.validate_content(f"The name {path}", path.encode(), is_author_written=True)
    validator.validate_content(origin_prefix + path, content, is_author_written=not path.endswith(".tsr"))


def stage_records(study: StudyPaths, staging_directory: Path, validator: AnonymityValidator) -> None:
    """Copy the study's records to `staging_directory`, or raise `InputError` if one is not anonymous."""
    for path in [
        *study.prereg_directory.glob("*"),
        *study.runs_directory.glob("*/*"),
        *study.runs_directory.glob("*/cells/**/*"),
    ]:
        if path.is_file() and _is_record(study, name := study.get_relative_path(path)):
            _validate_record(validator, name, content := path.read_bytes())
            write_atomically(staging_directory / name, content)
    for path, text in build_exported_files(study, staging_directory).items():
        # A row set has only hashes, in which a short name can occur by chance.
        if path.parent.name != ROW_SET_DIRECTORY_NAME:
            _validate_record(validator, path.relative_to(staging_directory).as_posix(), text.encode())
        write_atomically(path, text)


def stage_history(study: StudyPaths, staging_directory: Path, validator: AnonymityValidator) -> None:
    """Write an anonymized git bundle of the records' history.

    Args:
        study: The study's paths.
        staging_directory: Receives the git bundle.
        validator: Checks every committed version of every record.

    Raises:
        InputError: If the history is missing, shallow or not anonymous.
    """
    repository = Repository(study.root)
    if find_git_root(study.root) is None or repository.is_shallow():
        raise InputError(
            "The study's git history is missing or shallow, which would make the audit unreliable.",
            "Use a full clone (`git fetch --unshallow`), or omit --with-history.",
        )
    snapshots = repository.list_snapshots(
        study.get_relative_path(study.prereg_directory), study.get_relative_path(study.runs_directory)
    )
    filtered_snapshots = [
        snapshot._replace(
            files={path: blob for path, blob in snapshot.files.items() if _is_record(study, path)}
        )
        for snapshot in snapshots
    ]
    if not filtered_snapshots:
        raise InputError(f"Nothing of {study.name} is committed.", "Omit --with-history.")
    blobs = {}
    for path, blob in sorted({entry for snapshot in filtered_snapshots for entry in snapshot.files.items()}):
        blobs[blob] = repository.read_blob(blob)
        _validate_record(validator, path, blobs[blob], "A committed version of ")
    Repository.write_anonymous_history(filtered_snapshots, blobs, staging_directory / HISTORY_FILE_NAME)


def write_bundle_readme(study: StudyPaths, version: int, staging_directory: Path) -> None:
    """Write README.txt, with the commands that apply to the contents of `staging_directory`."""
    lines = [
        f"The study {study.name}, made with ProbeShift. Start with report/report.html.",
        "The report gives the audit as the authors ran it. To run it yourself, on the unmodified archive:",
        "    probeshift audit --archive ARCHIVE.zip",
    ]
    if not (staging_directory / HISTORY_FILE_NAME).exists():
        lines.append(
            "This archive has no history, so the audit checks its contents but not their order (exit 3)."
        )
    if StudyPaths(staging_directory, study.name).activations_directory.exists():
        lines.append("To recompute benchmark cells from the activations, with no model, in this directory:")
        lines.append(f"    probeshift reproduce {study.name} --version {version}")
    write_atomically(staging_directory / "README.txt", "\n\n".join(lines) + "\n")


def validate_archive_replaceable(archive: Path) -> None:
    """Raise `InputError` if `archive` exists and is not a ProbeShift bundle."""
    if archive.exists():
        if not zipfile.is_zipfile(archive):
            raise build_overwrite_error(archive)
        with zipfile.ZipFile(archive) as existing:
            if existing.comment != _ARCHIVE_COMMENT:
                raise build_overwrite_error(archive)


def write_zip_archive(staging_directory: Path, archive: Path) -> None:
    """Zip `staging_directory` under the archive's stem, without owner, time or system metadata."""
    temporary_file = archive.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with zipfile.ZipFile(temporary_file, "w") as zip_file:
            zip_file.comment = _ARCHIVE_COMMENT
            for path in sorted(path for path in staging_directory.rglob("*") if path.is_file()):
                entry = zipfile.ZipInfo(f"{archive.stem}/{path.relative_to(staging_directory).as_posix()}")
                entry.create_system = 3  # Unix
                entry.external_attr = 0o100644 << 16
                entry.file_size = path.stat().st_size
                # Floating-point tensors compress poorly.
                entry.compress_type = (
                    zipfile.ZIP_STORED if path.suffix == ".safetensors" else zipfile.ZIP_DEFLATED
                )
                with path.open("rb") as source, zip_file.open(entry, "w") as target:
                    shutil.copyfileobj(source, target)
        temporary_file.replace(archive)
    finally:
        temporary_file.unlink(missing_ok=True)
