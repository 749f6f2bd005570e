"""The git history of the files under prereg/ and runs/, on every ref and in the reflog."""

import glob
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from probeshift.storage.commit_graph import CommitGraph
from probeshift.storage.paths import (
    EXPOSURE_DIRECTORY,
    PREREG_DIRECTORY_NAME,
    RUNS_DIRECTORY_NAME,
    find_git_root,
)
from probeshift.storage.repository import FileRevision, Repository
from probeshift.text import pluralize

_RECORD_PATH = rf"((?:.*/)?)(?:{EXPOSURE_DIRECTORY}/[^/]+\.json|{PREREG_DIRECTORY_NAME}/[^/]+/v1\.toml)"
_RECORD_MESSAGE = "^(Freeze |Record an explor)"
_REF_LABELS = {"refs/heads/": "local", "refs/remotes/": "remote-tracking", "refs/tags/": "tag"}


class CommittedContent(NamedTuple):
    commits: list[str]
    """The commits that introduced it: several after a cherry-pick or a rebase."""
    content: bytes


@dataclass(frozen=True)
class ExaminedHistory:
    """The parts of a clone that the audit read. The field names are keys of `audit --json`."""

    refs: list[str] = field(default_factory=list)
    reflog_entries: int = 0

    def remove_ref_names(self) -> ExaminedHistory:
        """Return a copy with only the kind of each ref, since a branch name can identify its author."""
        kinds = [next(filter(ref.startswith, _REF_LABELS), "other") for ref in self.refs]
        return ExaminedHistory(kinds, self.reflog_entries)

    def describe(self) -> str:
        """Return one sentence that counts the refs of each kind and the reflog entries."""
        if not self.refs:
            return "The audit examined no git history."
        counts = {
            label: sum(ref.startswith(prefix) for ref in self.refs) for prefix, label in _REF_LABELS.items()
        }
        counts["other"] = len(self.refs) - 1 - sum(counts.values())
        parts = ", ".join(pluralize(count, f"{label} ref") for label, count in counts.items() if count)
        reflog = f"{self.reflog_entries:,} reflog {'entry' if self.reflog_entries == 1 else 'entries'}"
        return f"The audit examined HEAD, {parts or 'no other ref'} and {reflog}."


class FileHistory:
    """Read-only queries on the history of the project at `root`. It is empty without a repository.

    A query covers the ancestors of HEAD, or with `all_refs` every ref and the reflog too.

    Args:
        root: The directory that contains prereg/ and runs/.
        search_parents: Whether the repository may start above `root`. Pass False for an untrusted directory.
    """

    def __init__(self, root: Path, *, search_parents: bool = True) -> None:
        self.root = root
        git_root = find_git_root(root)
        has_repository = git_root is not None and (search_parents or git_root == root)
        self.repository = Repository(root) if has_repository else None
        self.project_prefixes = [""]
        """The path from `root` to each project of the repository, with a trailing slash. The first is its own."""
        self.incomplete_reason: str | None = "there is no git history: prereg/ is not in a repository"
        """Why the order of commits cannot be checked, or None if it can."""
        self._revisions: dict[str, list[FileRevision]] = {}
        self._graph, self._head, self._blobs = CommitGraph([], []), "", dict[str, bytes]()
        if self.repository is None or git_root is None:
            return
        # An exploration outside any project is recorded at the repository's root.
        directories = {
            self._get_name(git_root),
            *self.repository.find_directories(_RECORD_PATH, _RECORD_MESSAGE),
        }
        self.project_prefixes += [f"{directory}/" for directory in sorted(directories - {"."})]
        self._revisions = self.repository.read_history(
            *(
                prefix + name
                for prefix in self.project_prefixes
                for name in (PREREG_DIRECTORY_NAME, RUNS_DIRECTORY_NAME)
            ),
            all_refs=True,
        )
        self._graph = self.repository.read_commit_graph(
            revision.commit for revisions in self._revisions.values() for revision in revisions
        )
        self._head = self.repository.get_head_commit() or ""
        is_shallow = self.repository.is_shallow()
        self.incomplete_reason = (
            "the clone is shallow; `git fetch --unshallow` completes it" if is_shallow else None
        )

    def _get_name(self, path: Path) -> str:
        return Path(os.path.relpath(path, self.root)).as_posix()

    def get_examined_history(self) -> ExaminedHistory:
        """Return the refs and the number of reflog entries that `all_refs` covers."""
        if self.repository is None:
            return ExaminedHistory()
        return ExaminedHistory(["HEAD", *self.repository.list_refs()], self.repository.count_reflog_entries())

    def list_paths(self, pattern: str, *, all_refs: bool = False) -> list[Path]:
        """Return each file that matches the glob `pattern` and exists or was committed, except hidden files."""
        names = {path.relative_to(self.root).as_posix() for path in self.root.glob(pattern)}
        names.update(
            name
            for name in self._revisions
            if PurePosixPath(name).full_match(pattern)
            and self.get_commits_by_blob(self.root / name, all_refs)
        )
        return sorted(
            self.root / name
            for name in names
            if not any(part.startswith(".") and part != ".." for part in name.split("/"))
        )

    def list_paths_under(self, directory: Path, pattern: str) -> list[Path]:
        """Apply `list_paths` to a `pattern` that is relative to `directory`."""
        return self.list_paths(f"{glob.escape(self._get_name(directory))}/{pattern}")

    def get_commits_by_blob(self, path: Path, all_refs: bool = False) -> dict[str, list[str]]:
        """Return, for each blob that was ever at `path`, the commits that wrote it."""
        commits_by_blob: dict[str, list[str]] = {}
        for revision in self._revisions.get(self._get_name(path), []):
            if revision.blob and (all_refs or self.is_merged(revision.commit)):
                commits_by_blob.setdefault(revision.blob, []).append(revision.commit)
        return commits_by_blob

    def _load_blobs(self, blobs: Iterable[str]) -> None:
        if self.repository and (missing_blobs := sorted(set(blobs) - self._blobs.keys())):
            self._blobs |= self.repository.read_blobs(missing_blobs)

    def list_versions(self, path: Path, *, all_refs: bool = False) -> list[CommittedContent]:
        """Return each distinct committed content of `path`, oldest first."""
        commits_by_blob = self.get_commits_by_blob(path, all_refs)
        self._load_blobs(commits_by_blob)
        return [
            CommittedContent(self.select_earliest_commits(commits), self._blobs[blob])
            for blob, commits in commits_by_blob.items()
        ]

    def list_all_contents(self, pattern: str) -> list[tuple[Path, CommittedContent]]:
        """Return each content that a file matching `pattern` in any project has on any ref or in the working tree."""
        paths = [
            path
            for prefix in self.project_prefixes
            for path in self.list_paths(glob.escape(prefix) + pattern, all_refs=True)
        ]
        self._load_blobs(blob for path in paths for blob in self.get_commits_by_blob(path, all_refs=True))
        return [
            *((path, version) for path in paths for version in self.list_versions(path, all_refs=True)),
            *((path, CommittedContent([], path.read_bytes())) for path in paths if path.is_file()),
        ]

    def select_earliest_commits(self, commits: Iterable[str]) -> list[str]:
        """Return the distinct `commits` that descend from no other."""
        return self._graph.select_earliest_commits(commits)

    def select_original_versions(self, versions: Sequence[CommittedContent]) -> list[CommittedContent]:
        """Return the `versions` that descend from no other: one, unless merged branches each added the file."""
        earliest_commits = self.select_earliest_commits(version.commits[0] for version in versions)
        return [version for version in versions if version.commits[0] in earliest_commits]

    def is_merged(self, commit: str) -> bool:
        """Return whether `commit` is HEAD or one of its ancestors."""
        return self._graph.is_ancestor(commit, self._head)

    def is_strict_ancestor(self, earlier: str, later: str) -> bool:
        """Return whether commit `earlier` is an ancestor of, and different from, commit `later`."""
        return earlier != later and self._graph.is_ancestor(earlier, later)

    def is_provably_later(self, commits: Sequence[str], earlier_commits: Sequence[str]) -> bool:
        """Return whether there are `commits`, and each descends from one of `earlier_commits`."""
        return bool(commits) and all(
            any(self.is_strict_ancestor(earlier, commit) for earlier in earlier_commits) for commit in commits
        )
