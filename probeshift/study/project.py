"""The git repository that encloses the working directory, and its studies."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from probeshift.data.locations import DataLocations
from probeshift.errors import InputError
from probeshift.storage.paths import StudyPaths, create_ignored_directory, find_git_root, list_study_names
lazy from probeshift.plan.schema import Plan
lazy from probeshift.plan.serialization import read_plan
lazy from probeshift.storage.repository import Repository

_STUDY_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")


@dataclass(frozen=True)
class Study(StudyPaths):
    """A study's paths, with access to its repository, data locations and frozen plans."""

    @cached_property
    def locations(self) -> DataLocations:
        return DataLocations.load_from_file(self.root, self.locations_file)

    def save_locations(self) -> None:
        """Save the external path bindings to the git-ignored local directory."""
        if self.locations.external_paths:
            create_ignored_directory(self.local_directory)
            self.locations.save_to_file(self.locations_file)

    @cached_property
    def repository(self) -> Repository:
        return Project(self.root).repository

    def read_plan(self, version: int) -> Plan:
        """Return the frozen plan of `version`, or raise `InputError`."""
        if version not in self.list_versions():
            frozen_versions = ", ".join(map(str, self.list_versions())) or "none yet"
            raise InputError(
                f"{self.name} has no version {version}.", f"Its frozen versions: {frozen_versions}."
            )
        return read_plan(self.get_plan_file(version))

    def read_latest_plan(self) -> Plan:
        """Return the newest frozen plan, or raise `InputError`."""
        if not self.list_versions():
            raise InputError(f"{self.name} is not frozen yet.", f"Run `probeshift freeze {self.name}`.")
        return self.read_plan(self.list_versions()[-1])


@dataclass(frozen=True)
class Project:
    """A directory that contains studies: a git repository, one of its subdirectories, or an extracted bundle."""

    root: Path

    @classmethod
    def find_enclosing(cls, start: Path | None = None) -> Project | None:
        """Return the project of `start` (default: the working directory), or None outside a repository.

        It is the nearest directory with a study, or else the repository's root.
        """
        directory = (start or Path.cwd()).resolve()
        if (git_root := find_git_root(directory)) is None:
            return None
        candidates = (path for path in (directory, *directory.parents) if path.is_relative_to(git_root))
        return cls(next(filter(list_study_names, candidates), git_root))

    @classmethod
    def require_enclosing(cls, start: Path | None = None) -> Project:
        """Return the repository that contains `start`, or raise `InputError`."""
        project = cls.find_enclosing(start)
        if project is None:
            raise InputError(
                f"{start or Path.cwd()} is not in a git repository, and a study is recorded in one.",
                "Run `git init` here, or go to your project's directory.",
            )
        return project

    @classmethod
    def require_for_new_study(cls, start: Path | None = None) -> Project:
        """Like `require_enclosing`, but start a project in `start` itself if no enclosing one has a study."""
        project = cls.require_enclosing(start)
        return project if list_study_names(project.root) else cls((start or Path.cwd()).resolve())

    @classmethod
    def open_for_reading(cls, start: Path | None = None) -> Project:
        """Like `require_enclosing`, but also accept an extracted bundle, which has no git history."""
        directory = (start or Path.cwd()).resolve()
        return cls(directory) if list_study_names(directory) else cls.require_enclosing(start)

    @classmethod
    def create(cls, directory: Path) -> Project:
        """Initialize a git repository in `directory`."""
        return cls(Repository.create(directory.resolve()).root)

    @cached_property
    def repository(self) -> Repository:
        return Repository(self.root)

    def list_studies(self) -> list[Study]:
        """Return every study of the project."""
        return [Study(self.root, name) for name in list_study_names(self.root)]

    def get_study(self, name: str | None = None) -> Study:
        """Return the study called `name`, or the only study if `name` is None."""
        names = list_study_names(self.root)
        if name in names or (name is None and len(names) == 1):
            return Study(self.root, name or names[0])
        if not names:
            raise InputError(
                "This repository has no study.", f"Start one with `probeshift new {name or 'NAME'}`."
            )
        message = f"There is no study named {name}." if name else "This repository has several studies."
        raise InputError(message, f"Specify one of: {', '.join(names)}.")

    def create_study(self, name: str) -> Study:
        """Validate `name` and return a new study, without writing a file."""
        if not _STUDY_NAME_PATTERN.fullmatch(name):
            raise InputError(
                f"{name!r} cannot name a study.",
                "Use up to 64 letters, digits, - and _, starting with a letter or digit.",
            )
        if name.lower() in map(str.lower, list_study_names(self.root)):
            raise InputError(
                f"A study named {name} already exists.",
                f"Edit prereg/{name}/draft.toml, or choose another name.",
            )
        return Study(self.root, name)
