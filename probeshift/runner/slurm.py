"""Running a plan as a Slurm job array of shards, followed by one job that finalizes the run."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from probeshift.errors import InputError

# What `sbatch --parsable` prints, and the form in which job ids are stored: `ID`, or `ID;CLUSTER`.
_JOB_ID_PATTERN = re.compile(r"^\d+(;\S+)?$", re.MULTILINE)
_QUERY_TIMEOUT_SECONDS = 60


def require_slurm() -> None:
    """Raise `InputError` if `sbatch` is not on the PATH."""
    if not shutil.which("sbatch"):
        raise InputError(
            "Slurm's sbatch is not installed on this machine.",
            "Run this on a login node, or use --prepare and --shard with another scheduler.",
        )


def _run_slurm_command(
    program: str, *arguments: str, script: str | None = None, timeout: float | None = None
) -> str:
    require_slurm()
    # Variables such as SQUEUE_PARTITION are filters, which would hide the run's jobs.
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(("SQUEUE_", "SCANCEL_"))
    }
    try:
        result = subprocess.run(
            [program, *arguments],
            input=script,
            capture_output=True,
            text=True,
            check=False,
            env=environment,
            timeout=timeout,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(
            f"{program} failed: {error}", "Check that Slurm's commands work on this machine."
        ) from None
    if result.returncode:
        raise InputError(
            f"{program} failed: {result.stderr.strip()}",
            "Check the --sbatch options against your cluster's configuration.",
        )
    return result.stdout


def _submit_job(root: Path, command: str, options: Sequence[str]) -> str:
    script = f"#!/bin/sh\nexport HF_HUB_OFFLINE=1\nexec {command}\n"
    output = _run_slurm_command("sbatch", "--parsable", f"--chdir={root}", *options, script=script)
    if match := _JOB_ID_PATTERN.search(output):  # a site's wrapper may print other lines
        return match[0]
    raise InputError(
        f"sbatch printed no job id: {output.strip()[:200]!r}.",
        "Cancel any job that it queued, and omit --sbatch options such as --test-only.",
    )


def _split_job_ids(job_ids: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the numbers of one submission's `job_ids`, and the option that selects their cluster, if any."""
    cluster = job_ids[0].partition(";")[2]
    return [job_id.partition(";")[0] for job_id in job_ids], [f"--clusters={cluster}"] if cluster else []


def submit_jobs(
    root: Path, log_directory: Path, arguments: Sequence[str], shard_count: int, sbatch_options: Sequence[str]
) -> list[str]:
    """Submit the shard array and the finalizing job, which also computes the units of failed shards.

    Args:
        root: The jobs' working directory.
        log_directory: The directory for the jobs' output.
        arguments: The `probeshift` arguments of both jobs.
        shard_count: The size of the array.
        sbatch_options: Extra `sbatch` arguments.

    Returns:
        The ids of the array and of the finalizing job.

    Raises:
        InputError: `sbatch` failed. No job remains queued.
    """
    log_directory.mkdir(parents=True, exist_ok=True)
    command = shlex.join([sys.executable, "-P", "-m", "probeshift", *arguments])
    common_options = [
        "--job-name=probeshift",
        f"--output={str(log_directory).replace('%', '%%')}/%j.log",
        *sbatch_options,
    ]
    array_job_id = _submit_job(
        root,
        f'{command} --shard "$SLURM_ARRAY_TASK_ID/{shard_count}"',
        [*common_options, f"--array=1-{shard_count}"],
    )
    [array_number], cluster_options = _split_job_ids([array_job_id])
    try:
        final_options = [*common_options, *cluster_options, f"--dependency=afterany:{array_number}"]
        return [array_job_id, _submit_job(root, command, final_options)]
    except InputError:
        cancel_jobs([array_job_id])
        raise


def cancel_jobs(job_ids: Sequence[str]) -> None:
    """Cancel `job_ids` in reverse order, since canceling the array first would start the finalizing job."""
    numbers, cluster_options = _split_job_ids(job_ids)
    _run_slurm_command("scancel", *cluster_options, *reversed(numbers))


def has_active_jobs(job_ids: Sequence[str]) -> bool:
    """Return whether any of `job_ids` is queued or running. An unreachable controller counts as True."""
    if not shutil.which("sbatch"):
        return False
    numbers, cluster_options = _split_job_ids(job_ids)
    arguments = ["--noheader", f"--jobs={','.join(numbers)}", "--format=%i", *cluster_options]
    try:
        # With --clusters, squeue prints the cluster's name even if no job is listed.
        lines = _run_slurm_command("squeue", *arguments, timeout=_QUERY_TIMEOUT_SECONDS).splitlines()
        return any(line.strip()[:1].isdigit() for line in lines)
    except InputError as error:
        return "Invalid job id" not in error.message  # Slurm purges the ids of jobs that have ended.
