"""Polling a study's run and budgets from their files, for the CLI and the app."""

import time
from pathlib import Path

from probeshift.privacy.budget_status import BudgetStatus, BudgetStatusReader
from probeshift.storage.paths import RunPaths
from probeshift.storage.progress import ProgressReader, RunProgress
from probeshift.study.project import Study
from probeshift.study.status import StudyStatus, get_current_run, get_status
lazy from probeshift.study.release import get_release_ledger_path

# `get_status` may query Slurm, which must not happen on every poll.
_STATUS_CACHE_SECONDS = 10.0


class RunWatcher:
    """Reads the events of a study's current run incrementally."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._readers: dict[RunPaths, ProgressReader] = {}
        self._status: StudyStatus | None = None
        self._status_key: object = None
        self._status_expiry_time = 0.0

    def poll_progress(self) -> tuple[RunPaths, RunProgress] | None:
        """Return the current run and its progress, or None before the first attempt."""
        run = get_current_run(self._study)
        if run is None:
            return None
        return run, self._readers.setdefault(run, ProgressReader(run.events_directory)).poll()

    def poll(self) -> tuple[StudyStatus, RunProgress | None]:
        """Return the study's status, cached until the run's state changes, and the run's progress."""
        progress, status_key = None, None
        if current := self.poll_progress():
            run, progress = current
            status_key = run, run.manifest_file.stat().st_mtime_ns, progress.state, progress.job_ids
        if (
            self._status is None
            or status_key != self._status_key
            or time.monotonic() > self._status_expiry_time
        ):
            self._status, self._status_key = get_status(self._study), status_key
            self._status_expiry_time = time.monotonic() + _STATUS_CACHE_SECONDS
        return self._status, progress


class BudgetWatcher:
    """Reads the current run's simulated ledgers, oldest first, and then the plan's release ledger."""

    def __init__(self, study: Study, *, include_release: bool = True) -> None:
        self._study = study
        self._readers: dict[Path, BudgetStatusReader] = {}
        self._release_paths: list[Path] = []
        if include_release and (plan := study.read_latest_plan()).release:
            self._release_paths = [path] if (path := get_release_ledger_path(plan)) else []

    def poll(self) -> list[BudgetStatus]:
        """Read new ledger entries, and return the status of each watched budget."""
        run = get_current_run(self._study)
        paths = [*(run.list_active_ledgers() if run else []), *self._release_paths]
        self._readers = {path: self._readers.get(path) or BudgetStatusReader(path) for path in paths}
        return [status for reader in self._readers.values() for status in reader.poll_statuses()]
