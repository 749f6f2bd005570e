"""Stub `sbatch`, `squeue` and `scancel` executables, which keep the queue as files in a directory."""

import os
import subprocess

_PROGRAMS = {
    "sbatch": """
job=$(($(cat last_job) + 1))
echo $job > last_job
if [ -e reject.$job ]; then cat reject.$job >&2; exit 1; fi
printf '%s\\n' "$@" > $job.options
cat > $job.script
echo "Site notice: 2 nodes are down"
if grep -q '^--clusters=' $job.options; then echo "$job;remote"; else echo $job; fi
""",
    "squeue": """
if [ -e reject.squeue ]; then cat reject.squeue >&2; exit 1; fi
case "$*" in *--clusters=remote*) echo "CLUSTER: remote"; remote=1;; *) remote=0;; esac
if [ -n "$SQUEUE_PARTITION" ]; then exit 0; fi
for job in $(echo "${2#--jobs=}" | tr , ' '); do
    if [ -e $job.script ] && [ $(grep -c -m1 '^--clusters=' $job.options) = $remote ]; then echo $job; fi
done
""",
    "scancel": """
case "$1" in --clusters=remote) shift; remote=1;; *) remote=0;; esac
for job in "$@"; do
    if [ $(grep -c -m1 '^--clusters=' $job.options) = $remote ]; then echo $job >> cancelled; rm -f $job.script; fi
done
""",
}


class SlurmStub:
    """Job ids count from 1. A job stays queued until `execute_job` or `scancel` removes it."""

    def __init__(self, directory, monkeypatch):
        self.directory = directory
        directory.mkdir()
        (directory / "last_job").write_text("0")
        (directory / "cancelled").touch()
        for name, body in _PROGRAMS.items():
            (directory / name).write_text(f'#!/bin/sh\ncd "$(dirname "$0")" || exit 1{body}')
            (directory / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)

    def reject_request(self, request, message):
        """Make `request` (the id of a future job, or "squeue") fail with `message`."""
        (self.directory / f"reject.{request}").write_text(message)

    def list_queued_jobs(self):
        return sorted(int(path.stem) for path in self.directory.glob("*.script"))

    def list_cancelled_jobs(self):
        return [int(job_id) for job_id in (self.directory / "cancelled").read_text().split()]

    def read_options(self, job_id):
        lines = (self.directory / f"{job_id}.options").read_text().splitlines()
        return dict(line.partition("=")[::2] for line in lines)

    def execute_job(self, job_id, task_ids=(None,)):
        """Execute the submitted script in its --chdir directory, once for each of `task_ids`."""
        script = self.directory / f"{job_id}.script"
        script.chmod(0o755)
        for task_id in task_ids:
            variables = {} if task_id is None else {"SLURM_ARRAY_TASK_ID": str(task_id)}
            subprocess.run(
                [script], cwd=self.read_options(job_id)["--chdir"], env=os.environ | variables, check=True
            )
        script.unlink()
