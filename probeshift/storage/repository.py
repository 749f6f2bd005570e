"""The git adapter: queries on the history, and commits that change only the given files."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from filelock import FileLock

from probeshift.errors import InputError
from probeshift.files import write_atomically
from probeshift.storage.commit_graph import CommitGraph
from probeshift.storage.fast_import import CommitSnapshot, generate_import_stream
from probeshift.storage.git_runner import GitRunner
from probeshift.storage.json_records import is_equivalent_content

_ALL_REFS = ("--all", "--reflog")


@dataclass(frozen=True)
class FileRevision:
    """The state of a file after one commit."""

    commit: str
    blob: str | None
    """None when the commit deleted it."""


class Repository(GitRunner):
    """The git repository that contains `root`, to which paths are relative. A failed command raises `InputError`."""

    @classmethod
    def create(cls, root: Path) -> Repository:
        """Create `root` if necessary and run `git init` in it."""
        root.mkdir(parents=True, exist_ok=True)
        repository = cls(root)
        repository._run_git("init", "--quiet")
        return repository

    @classmethod
    def _create_temporary(cls, root: Path) -> Repository:
        """Create a repository without template hooks, in the SHA-1 object format that history files use."""
        root.mkdir(exist_ok=True)
        repository = cls(root)
        with repository._git.custom_environment(GIT_TEMPLATE_DIR=""):
            repository._run_git("init", "--quiet", "--object-format=sha1", "--initial-branch=main")
        return repository

    @classmethod
    def write_anonymous_history(
        cls, snapshots: Sequence[CommitSnapshot], blobs: Mapping[str, bytes], path: Path
    ) -> None:
        """Write a `git bundle` with the content and order of commits, but no author, date or message.

        Args:
            snapshots: The commits, each after its parents.
            blobs: The content of each blob id in `snapshots`.
            path: The output file.
        """
        with TemporaryDirectory() as temporary_directory, TemporaryFile() as stream:
            stream.writelines(generate_import_stream(snapshots, blobs))
            stream.seek(0)
            repository = cls._create_temporary(Path(temporary_directory))
            repository._run_git("fast-import", "--quiet", stdin=stream)
            repository._run_git("bundle", "create", "--quiet", str(path), "HEAD", "main")

    @classmethod
    def from_history_file(cls, path: Path, root: Path) -> Repository:
        """Create a repository at `root` from the git bundle at `path`.

        Unlike `clone`, `unbundle` accepts only a bundle, and imports objects without references.
        """
        repository = cls._create_temporary(root)
        heads = repository._read_git_output("bundle", "unbundle", str(path)).split()
        head_commit = next((commit for commit, name in pairwise(heads) if name == "HEAD"), "none")
        repository._run_git("update-ref", "HEAD", head_commit)
        return repository

    def get_head_commit(self) -> str | None:
        """Return the id of HEAD, or None before the first commit."""
        return self._read_git_output("rev-list", "--max-count=1", "--ignore-missing", "HEAD", "--") or None

    def is_shallow(self) -> bool:
        """Return whether the repository is a shallow clone."""
        return self._read_git_output("rev-parse", "--is-shallow-repository") == "true"

    def list_refs(self) -> list[str]:
        """Return the full name of every ref."""
        return self._read_git_output("for-each-ref", "--format=%(refname)").split()

    def count_reflog_entries(self) -> int:
        """Return the number of entries in the reflogs of HEAD and of every ref."""
        return len(self._execute_git("rev-list", "--walk-reflogs", "--all")[1].split())

    def read_commit_graph(self, selected_commits: Iterable[str]) -> CommitGraph:
        """Return the ancestry of `selected_commits` on every ref and in the reflog."""
        listing = self._read_git_output(
            "rev-list", "--topo-order", "--reverse", "--parents", *_ALL_REFS, "--"
        )
        return CommitGraph(map(str.split, listing.splitlines()), selected_commits)

    def find_files(self, stem: str) -> list[str]:
        """Return the tracked and untracked files under `root` whose name is `stem` with any suffix."""
        listing = self._run_git(
            "ls-files", "-z", "--cached", "--others", "--", f":(glob)**/{glob.escape(stem)}.*"
        )
        return os.fsdecode(listing).split("\0")[:-1]

    def find_directories(self, path_pattern: str, message_pattern: str) -> list[str]:
        """Return directories anywhere in the repository, relative to `root`, without comparing every commit.

        Args:
            path_pattern: Matches a whole path from the repository's root. Its first group is the directory.
            message_pattern: Selects the commits, on any ref, whose paths are searched besides the tracked ones.
        """
        commits = self._run_git(
            "rev-list", "--extended-regexp", f"--grep={message_pattern}", *_ALL_REFS, "--"
        )
        listing = self._run_git("ls-files", "-z", "--full-name", "--", ":/") + self._run_git_with_input(
            commits, "diff-tree", "--stdin", "--root", "--no-commit-id", "--name-only", "-r", "-z"
        )
        matches = map(re.compile(path_pattern).fullmatch, os.fsdecode(listing).split("\0"))
        return sorted({self._get_relative_name(match[1]) for match in matches if match})

    def is_ignored(self, path: Path) -> bool:
        """Return whether `path` is untracked and matches an ignore rule."""
        return self._is_git_successful("check-ignore", "--quiet", "--", str(path))

    def is_committed(self, *paths: Path) -> bool:
        """Return whether `paths` have no modified, untracked or ignored file."""
        return not self._read_git_output(
            "status", "--porcelain", "--untracked-files=all", "--ignored", "--", *map(str, paths)
        )

    def read_blob(self, name: str) -> bytes:
        """Return the content of a blob, given its id or `COMMIT:PATH`."""
        return self._run_git("cat-file", "blob", name)

    def read_blobs(self, blobs: Sequence[str]) -> dict[str, bytes]:
        """Return the content of each blob id, from one git process."""
        stream = BytesIO(self._run_git_with_input("\n".join([*blobs, ""]).encode(), "cat-file", "--batch"))
        contents = {}
        for blob in blobs:
            size = stream.readline().split()[-1]
            if not size.isdigit():
                raise InputError(f"The git object {blob} is missing.", "Run `git fsck`, or clone again.")
            contents[blob] = stream.read(int(size) + 1)[:-1]
        return contents

    def read_history(self, *directories: str, all_refs: bool = False) -> dict[str, list[FileRevision]]:
        """Return, by path, each revision under `directories`, oldest first.

        Args:
            directories: Files or directories, relative to `root`.
            all_refs: Whether to read every ref and the reflog, and not only the ancestors of HEAD.
        """
        # Plumbing, because `git log` obeys settings such as log.follow and log.diffMerges, which hide changes.
        options = ("--full-history", "--topo-order", "--reverse", "--ignore-missing")
        commits = self._run_git(
            "rev-list", *options, *(_ALL_REFS if all_refs else ["HEAD"]), "--", *directories
        )
        log = self._run_git_with_input(
            commits, "diff-tree", "--stdin", "--root", "-m", "-r", "-z", "--", *directories
        )
        get_relative_name = cache(self._get_relative_name)
        revisions: dict[str, list[FileRevision]] = {}
        fields = iter(os.fsdecode(log).split("\0"))
        commit = ""
        for field in map(str.strip, fields):
            if field.startswith(":"):
                *_, blob, change = field.split()
                revisions.setdefault(get_relative_name(next(fields)), []).append(
                    FileRevision(commit, None if change == "D" else blob)
                )
            elif field:
                commit = field
        return revisions

    def list_snapshots(self, *directories: str) -> list[CommitSnapshot]:
        """Return each commit that changes `directories`, and each merge, in topological order."""
        options = ("--full-history", "--topo-order", "--reverse", "--parents")
        lines = (
            self._read_git_output("rev-list", *options, "HEAD", "--", *directories).splitlines()
            if self.get_head_commit()
            else []
        )
        snapshots = []
        for commit, *parents in map(str.split, lines):
            listing = os.fsdecode(self._run_git("ls-tree", "-r", "-z", commit, "--", *directories))
            entries = (entry.split(maxsplit=3) for entry in listing.split("\0") if entry)
            files = {path: blob for _, kind, blob, path in entries if kind == "blob"}
            snapshots.append(CommitSnapshot(commit, parents, files))
        return snapshots

    def count_object_bytes(self) -> int:
        """Return the total uncompressed size of all objects."""
        return sum(
            map(int, self._run_git("cat-file", "--batch-all-objects", "--batch-check=%(objectsize)").split())
        )

    def list_contributor_identities(self, *directories: str) -> list[str]:
        """Return the names and email addresses of this user and of every committer under `directories`."""
        options = ("--full-history", "--no-show-signature", "--format=%an%n%ae%n%cn%n%ce")
        log = (
            self._read_git_output("log", *options, "HEAD", "--", *directories)
            if self.get_head_commit()
            else ""
        )
        return sorted({*self.get_identity().values(), *log.splitlines()})

    def get_identity(self) -> dict[str, str]:
        """Return the configured `name` and `email`, omitting unset keys."""
        values = {
            key: self._execute_git("config", f"user.{key}")[1].decode().strip() for key in ("name", "email")
        }
        return {key: value for key, value in values.items() if value}

    def has_identity(self) -> bool:
        """Return whether a committer name and email address are configured."""
        return self._is_git_successful("-c", "user.useConfigOnly=true", "var", "GIT_COMMITTER_IDENT")

    def is_on_branch(self) -> bool:
        """Return whether HEAD is attached to a branch."""
        return self._is_git_successful("symbolic-ref", "--quiet", "HEAD")

    def set_identity(self, name: str, email: str) -> None:
        """Set `user.name` and `user.email` in this repository's local configuration."""
        self._run_git("config", "--local", "user.name", name)
        self._run_git("config", "--local", "user.email", email)

    def require_committable(self) -> None:
        """Raise `InputError` if git has no identity or HEAD is detached."""
        self._run_git("rev-parse", "--git-dir")
        if not self.has_identity():
            raise InputError(
                "git does not know who you are, and a study's steps are recorded as commits.",
                'Run `git config --global user.name "YOUR NAME"` and `git config --global user.email YOUR_ADDRESS`.',
            )
        if not self.is_on_branch():
            raise InputError(
                "HEAD is detached, so a commit made now could be lost.",
                "Finish any rebase, or switch to a branch with `git switch -c NAME`.",
            )

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Hold the repository's reentrant file lock, from choosing a commit's content until it is committed."""
        path = Path(self._read_git_output("rev-parse", "--absolute-git-dir")) / "probeshift.lock"
        with FileLock(path, is_singleton=True):
            yield

    def commit_files(
        self,
        files: Mapping[Path, str | bytes],
        message: str,
        is_equivalent: Callable[[bytes, bytes], bool] | None = None,
    ) -> str:
        """Write `files` and commit only them. On failure, restore the working tree, the index and HEAD.

        Args:
            files: The content of each path.
            message: The commit message.
            is_equivalent: Called with the written and the committed content, to accept a hook's reformatting.
                By default, only line endings and JSON formatting may differ.

        Returns:
            The commit id.

        Raises:
            InputError: git failed, or a hook or filter changed the commit.
        """
        contents = {path: text.encode() if isinstance(text, str) else text for path, text in files.items()}
        # An interrupt waits for this thread. Otherwise git would outlive it and commit rolled-back files.
        with self.hold_lock(), ThreadPoolExecutor(1) as executor:
            return executor.submit(
                self._commit_contents, contents, message, is_equivalent or is_equivalent_content
            ).result()

    def _commit_contents(
        self, contents: dict[Path, bytes], message: str, is_equivalent: Callable[[bytes, bytes], bool]
    ) -> str:
        names = [path.relative_to(self.root).as_posix() for path in contents]
        self.require_committable()
        parent = self.get_head_commit()
        previous_contents = {path: path.read_bytes() if path.exists() else None for path in contents}
        try:
            for path, content in contents.items():
                write_atomically(path, content)
            self._run_git("add", "--force", "--", *names)
            self._run_git("commit", "--quiet", "--allow-empty", "--only", "--message", message, "--", *names)
            self._verify_commit(dict(zip(names, contents.values(), strict=True)), is_equivalent)
        except Exception:
            self._roll_back_commit(parent, names, previous_contents)
            raise
        # A hook that restages a file does so in a temporary index, which leaves the real one stale.
        self._run_git("add", "--force", "--", *names)
        return self._read_git_output("rev-parse", "HEAD")

    def _verify_commit(
        self, written: dict[str, bytes], is_equivalent: Callable[[bytes, bytes], bool]
    ) -> None:
        listing = self._read_git_output(
            "diff-tree", "--root", "--no-commit-id", "--name-only", "-r", "-z", "HEAD"
        )
        modified_names = {name for name in listing.split("\0") if name}
        modified_names -= {self._prefix + name for name in written}
        for name, content in written.items():
            if not all(
                is_equivalent(content, actual)
                for actual in (self.read_blob(f"HEAD:./{name}"), (self.root / name).read_bytes())
            ):
                modified_names.add(name)
        if modified_names:
            raise InputError(
                f"A git hook or filter changed {', '.join(sorted(modified_names))} in the commit, so it was undone.",
                "Exclude prereg/ and runs/ from that hook or filter, then try again.",
            )

    def _roll_back_commit(
        self, parent: str | None, names: list[str], previous_contents: dict[Path, bytes | None]
    ) -> None:
        # A concurrent commit by the user also moves HEAD, and must be kept.
        if self.get_head_commit() and self._read_git_output(
            "rev-list", f"{parent}..HEAD" if parent else "HEAD", "--", *names
        ):
            self._run_git("update-ref", *(["HEAD", parent] if parent else ["-d", "HEAD"]))
        self._execute_git("reset", "--quiet", "--", *names)
        for path, content in previous_contents.items():
            if content is None:
                path.unlink(missing_ok=True)
            else:
                write_atomically(path, content)
