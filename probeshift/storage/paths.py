"""The paths of a study's files."""

import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from probeshift.digest import compute_digest, shorten_digest
from probeshift.files import write_atomically

PREREG_DIRECTORY_NAME = "prereg"
RUNS_DIRECTORY_NAME = "runs"
ACTIVATIONS_DIRECTORY_NAME = "bundled-activations"
EXPOSURE_DIRECTORY = f"{PREREG_DIRECTORY_NAME}/_exposure"  # No study name starts with an underscore.
ROW_SET_DIRECTORY_NAME = "rows"
PILOTS_FILE_NAME = "pilots.jsonl"
RUN_ID_PATTERN = re.compile(r"v([1-9]\d*)-([1-9]\d*)")
PLAN_FILE_PATTERN = re.compile(r"v([1-9]\d*)\.toml")


@dataclass(frozen=True, order=True)
class RunPaths:
    """The paths of one attempt at one plan version."""

    version: int
    attempt: int
    runs_directory: Path

    @property
    def id(self) -> str:
        return f"v{self.version}-{self.attempt}"

    @property
    def directory(self) -> Path:
        return self.runs_directory / self.id

    @property
    def manifest_file(self) -> Path:
        return self.directory / "manifest.json"

    @property
    def results_file(self) -> Path:
        return self.directory / "results.json"

    @property
    def ledger_file(self) -> Path:
        return self.directory / "ledger.jsonl"

    @property
    def ratings_file(self) -> Path:
        return self.directory / "ratings.jsonl"

    @property
    def cells_directory(self) -> Path:
        return self.directory / "cells"

    @property
    def work_directory(self) -> Path:
        """The git-ignored directory of finished units, events and in-progress ledgers."""
        return self.directory / "work"

    @property
    def events_directory(self) -> Path:
        return self.work_directory / "events"

    def get_unit_file(self, unit_id: str) -> Path:
        """Return the path of a finished unit's result."""
        return self.work_directory / "units" / f"{shorten_digest(compute_digest(unit_id))}.json"

    def get_unit_ledger_directory(self, unit_id: str) -> Path:
        """Return a per-process directory, since two workers on the same unit would corrupt a shared ledger."""
        worker_id = shorten_digest(compute_digest([platform.node(), os.getpid()]))
        return self.work_directory / "ledgers" / f"{shorten_digest(compute_digest(unit_id))}-{worker_id}"

    def list_active_ledgers(self) -> list[Path]:
        """Return the ledger files to monitor, oldest first. For each unit, only the latest worker's are listed."""
        if self.ledger_file.exists():
            return [self.ledger_file]
        paths = sorted(
            self.work_directory.glob("ledgers/*/*.jsonl"), key=lambda path: path.stat().st_mtime_ns
        )
        latest_directories = {path.parent.name.partition("-")[0]: path.parent for path in paths}
        return [path for path in paths if path.parent in latest_directories.values()]


@dataclass(frozen=True)
class StudyPaths:
    """The paths of the study `name` in the repository at `root`."""

    root: Path
    name: str

    @property
    def prereg_directory(self) -> Path:
        return self.root / PREREG_DIRECTORY_NAME / self.name

    @property
    def draft_file(self) -> Path:
        return self.prereg_directory / "draft.toml"

    @property
    def pilots_file(self) -> Path:
        """The pilot log of format 1, which is read and no longer written."""
        return self.prereg_directory / PILOTS_FILE_NAME

    @property
    def local_directory(self) -> Path:
        """The git-ignored directory of machine-specific files."""
        return self.prereg_directory / "local"

    @property
    def locations_file(self) -> Path:
        return self.local_directory / "locations.json"

    @property
    def activations_directory(self) -> Path:
        """The directory that exists only in an unpacked bundle made with `--with-activations`."""
        return self.root / ACTIVATIONS_DIRECTORY_NAME / self.name

    @property
    def runs_directory(self) -> Path:
        return self.root / RUNS_DIRECTORY_NAME / self.name

    def get_plan_file(self, version: int) -> Path:
        """Return the path of the frozen plan `version`."""
        return self.prereg_directory / f"v{version}.toml"

    def get_timestamp_file(self, version: int) -> Path:
        """Return the path of the RFC 3161 timestamp of plan `version`."""
        return self.prereg_directory / f"v{version}.tsr"

    def list_versions(self) -> list[int]:
        """Return the versions that have a plan file, in ascending order."""
        matches = (PLAN_FILE_PATTERN.fullmatch(path.name) for path in self.prereg_directory.glob("v*.toml"))
        return sorted(int(match[1]) for match in matches if match)

    def list_runs(self, version: int | None = None) -> list[RunPaths]:
        """Return the attempts that have a manifest, oldest first, optionally only those of plan `version`."""
        matches = (
            RUN_ID_PATTERN.fullmatch(path.parent.name) for path in self.runs_directory.glob("*/manifest.json")
        )
        runs = (RunPaths(int(match[1]), int(match[2]), self.runs_directory) for match in matches if match)
        return sorted(run for run in runs if version in (None, run.version))

    def get_relative_path(self, path: Path) -> str:
        """Return `path` relative to the repository root, with forward slashes."""
        return path.relative_to(self.root).as_posix()


def find_git_root(directory: Path) -> Path | None:
    """Return the nearest of `directory` and its parents that contains .git, if any."""
    return next((path for path in (directory, *directory.parents) if (path / ".git").exists()), None)


def list_study_names(root: Path) -> list[str]:
    """Return the sorted names of the studies under `root` that have a draft or a frozen plan."""
    files = [
        *root.glob(f"{PREREG_DIRECTORY_NAME}/*/draft.toml"),
        *root.glob(f"{PREREG_DIRECTORY_NAME}/*/v[0-9]*.toml"),
    ]
    return sorted({path.parent.name for path in files})


def create_ignored_directory(directory: Path) -> Path:
    """Create and return `directory`, with a .gitignore file that ignores all of its content."""
    ignore_file = directory / ".gitignore"
    if not (ignore_file.exists() and ignore_file.stat().st_size):
        write_atomically(ignore_file, "*\n")
    return directory
