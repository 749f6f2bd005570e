"""Recognize a committed copy or rename of a study or a run that was later undone."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from probeshift.audit.findings import Finding
from probeshift.audit.history import FileHistory
from probeshift.errors import InputError
from probeshift.plan.serialization import parse_toml
from probeshift.storage.json_records import parse_valid_record
from probeshift.storage.manifest import RESULT_FILE_PATTERNS, Manifest
from probeshift.storage.paths import PREREG_DIRECTORY_NAME, RUNS_DIRECTORY_NAME

_RUN_FILE_PATTERNS = ("manifest.json", "ratings.jsonl", *RESULT_FILE_PATTERNS)


def _find_plan_origin(content: bytes) -> str | None:
    with suppress(InputError):
        if isinstance(name := parse_toml(content, "").get("name"), str):
            return f"{PREREG_DIRECTORY_NAME}/{name}"
    return None


def _find_run_origin(content: bytes) -> str | None:
    manifest = parse_valid_record(Manifest, content)
    return f"{RUNS_DIRECTORY_NAME}/{manifest.study}/{manifest.run}" if manifest else None


class RemovedCopies:
    """The directories that no longer exist, and only ever contained the files of another study or run.

    Attributes:
        origins: By each such directory, the directory that its plans or its manifest name.
    """

    def __init__(self, history: FileHistory) -> None:
        self._history = history
        self.origins: dict[Path, Path] = {}
        for pattern, find_origin, file_patterns in (
            (f"{PREREG_DIRECTORY_NAME}/*/v[0-9]*.toml", _find_plan_origin, ["v[0-9]*.toml"]),
            (f"{RUNS_DIRECTORY_NAME}/*/*/manifest.json", _find_run_origin, _RUN_FILE_PATTERNS),
        ):
            for path in history.list_paths(pattern):
                if not path.exists() and (origin := find_origin(history.list_versions(path)[0].content)):
                    self._add_if_copy(path.parent, history.root / origin, file_patterns)

    def _add_if_copy(self, directory: Path, origin: Path, file_patterns: Iterable[str]) -> None:
        history = self._history
        paths = [path for pattern in file_patterns for path in history.list_paths_under(directory, pattern)]
        if origin != directory and all(
            not path.exists()
            and history.get_commits_by_blob(path).keys()
            <= history.get_commits_by_blob(origin / path.relative_to(directory)).keys()
            for path in paths
        ):
            self.origins[directory] = origin

    def list_findings(self, study_name: str) -> Iterator[Finding]:
        """List each removed copy of the study `study_name` or of one of its runs."""
        for directory, origin in self.origins.items():
            copy_name, origin_name = (path.relative_to(self._history.root) for path in (directory, origin))
            if origin_name.parts[1] == study_name:
                description = f"copied or renamed to {copy_name.as_posix()}, since undone"
                yield Finding(f"{origin_name.as_posix()} history", "listed", "one directory", description)
