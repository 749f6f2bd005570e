"""Commands as detached processes, which outlive the terminal that started them."""

import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from probeshift.errors import ExitCode
from probeshift.runner import slurm
from probeshift.storage.paths import create_ignored_directory
from probeshift.storage.progress import ProgressReader
from probeshift.study.project import Study
from probeshift.study.status import get_current_run

_ERROR_TAIL_LINE_COUNT = 8


@dataclass(frozen=True)
class ProcessHandle:
    """A launched command. For a run, it covers the checks and downloads that precede the first event."""

    process: subprocess.Popen[bytes]
    stdout_path: Path
    stderr_path: Path

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def read_last_log_line(self) -> str:
        """Read the latest line of stderr, such as a model download's progress.

        Returns:
            The line, or an empty string if there is none yet.
        """
        return self.stderr_path.read_text(encoding="utf-8", errors="replace").rstrip().rpartition("\n")[2]

    def read_error_message(self) -> str | None:
        """Return the command's error message, or None unless it exited with a nonzero status."""
        if self.process.poll() in (None, ExitCode.SUCCESS):
            return None
        lines = self.stderr_path.read_text(encoding="utf-8", errors="replace").splitlines()
        start = next(
            (index for index, line in enumerate(lines) if line.startswith("Error: ")), -_ERROR_TAIL_LINE_COUNT
        )
        return (
            "\n".join(lines[start:]).removeprefix("Error: ")
            or f"The process ended with status {self.process.returncode}."
        )


def launch_command(study: Study, command: str, *options: str) -> ProcessHandle:
    """Start `probeshift COMMAND NAME OPTIONS` in a new session, with its output redirected to files."""
    directory = create_ignored_directory(study.local_directory)
    stdout_path, stderr_path = directory / f"{command}.out", directory / f"{command}.log"
    with stdout_path.open("wb") as stdout, stderr_path.open("wb") as stderr:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "probeshift", command, study.name, *options],
            cwd=study.root,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    return ProcessHandle(process, stdout_path, stderr_path)


def cancel_run(study: Study) -> None:
    """Stop the run's workers on this machine, and its Slurm jobs. Finished units are kept."""
    run = get_current_run(study)
    if run is None:
        return
    progress = ProgressReader(run.events_directory).poll()
    if progress.job_ids and slurm.has_active_jobs(progress.job_ids):
        slurm.cancel_jobs(progress.job_ids)
    for pid in progress.local_pids:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(pid).terminate()
