"""Running git commands.

It uses only GitPython's command wrapper. The object layer adds the user's staged files to commits, skips
signing, generates default identities, and fails on SHA-256 repositories and version 4 indexes.
"""

import os
import posixpath
import shutil
import subprocess
import time
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

lazy import git

from probeshift.errors import InputError

_INDEX_LOCK_TIMEOUT_SECONDS = 3
# Without safe.bareRepository, a tracked directory that resembles a bare repository could configure git.
_GIT_COMMAND = ("git", "--no-replace-objects", "-c", "safe.bareRepository=explicit")
# Git sets these for its hooks and aliases, and they would redirect every command to that repository.
_REPOSITORY_OVERRIDE_VARIABLES = (
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
)


class GitRunner:
    """Runs git in `root`, to which paths are relative. A failed command raises `InputError`."""

    def __init__(self, root: Path) -> None:
        if not shutil.which("git"):
            raise InputError(
                "git is not installed, and a study is recorded in git.", "Install git and try again."
            )
        for name in _REPOSITORY_OVERRIDE_VARIABLES:
            os.environ.pop(name, None)  # GitPython can set environment variables but not unset them.
        self.root = root

    @cached_property
    def _git(self) -> git.Git:
        wrapper = git.Git(self.root)
        wrapper.update_environment(GIT_OPTIONAL_LOCKS="0")
        return wrapper

    def _execute_git(self, *arguments: str, stdin: BinaryIO | None = None) -> tuple[int, bytes, str]:
        return self._git.execute(
            [*_GIT_COMMAND, *arguments],
            istream=stdin,
            with_extended_output=True,
            with_exceptions=False,
            stdout_as_string=False,
            strip_newline_in_stdout=False,
        )

    def _run_git(self, *arguments: str, stdin: BinaryIO | None = None) -> bytes:
        exit_code, output, stderr = self._execute_git(*arguments, stdin=stdin)
        deadline = time.monotonic() + _INDEX_LOCK_TIMEOUT_SECONDS
        # An editor or a shell prompt that polls `git status` holds the index lock briefly.
        while exit_code and "index.lock" in stderr and time.monotonic() < deadline:
            time.sleep(0.05)
            exit_code, output, stderr = self._execute_git(*arguments, stdin=stdin)
        if exit_code:
            detail = (stderr or output.decode(errors="replace")).strip() or "A hook may have rejected it."
            raise InputError(
                f"`git {arguments[0]}` failed in {self.root}:\n{detail}", "Fix that, then try again."
            )
        return output

    def _run_git_with_input(self, content: bytes, *arguments: str) -> bytes:
        with TemporaryFile() as stream:
            stream.write(content)
            stream.seek(0)
            return self._run_git(*arguments, stdin=stream)

    @cached_property
    def _prefix(self) -> str:
        """The path of `root` within the repository, with a trailing slash unless it is empty."""
        return os.fsdecode(self._run_git("rev-parse", "--show-prefix")).removesuffix("\n")

    def _read_git_output(self, *arguments: str) -> str:
        return os.fsdecode(self._run_git(*arguments)).strip()

    def _is_git_successful(self, *arguments: str) -> bool:
        return self._execute_git(*arguments)[0] == 0

    def _get_relative_name(self, name: str) -> str:
        return posixpath.relpath(f"/{name}", f"/{self._prefix}")

    def read_committed_file(self, path: Path, commit: str = "HEAD") -> bytes | None:
        """Return the content of `path` at `commit`, or None if it has no such file."""
        name = path.relative_to(self.root).as_posix()
        # `status` calls this, and importing GitPython would dominate its start-up time.
        command = [*_GIT_COMMAND, "cat-file", "blob", f"{commit}:./{name}"]
        process = subprocess.run(command, cwd=self.root, capture_output=True, check=False)
        return None if process.returncode else process.stdout
