"""Mapping between a plan's source paths and local file system paths."""

import json
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from probeshift.data.sources import BUILTIN_PREFIX, EXTERNAL_PREFIX, HUB_PREFIX
from probeshift.errors import InputError
from probeshift.files import expand_user_path, write_atomically

BUILTIN_DIRECTORY = Path(__file__).parent / "builtin"

_LFS_POINTER_PREFIX = b"version https://git-lfs."
_MAX_LFS_POINTER_BYTES = 1024


def is_lfs_pointer(path: Path) -> bool:
    """Return whether `path` is the placeholder that a clone has until Git LFS downloads the file."""
    return (
        path.is_file()
        and path.stat().st_size < _MAX_LFS_POINTER_BYTES
        and path.read_bytes().startswith(_LFS_POINTER_PREFIX)
    )


def list_builtin_files(kind: str = "*") -> dict[str, Path]:
    """Return the built-in files of `kind` (`concepts` or `pools`), keyed by the name after `builtin:`."""
    return {path.name.partition(".")[0]: path for path in sorted(BUILTIN_DIRECTORY.glob(f"{kind}/*.jsonl*"))}


@dataclass
class DataLocations:
    """Path resolver. External files are stored by file name, so hashed records contain no absolute paths."""

    root: Path
    external_paths: dict[str, str] = field(default_factory=dict)

    @classmethod
    def load_from_file(cls, root: Path, local_file: Path) -> DataLocations:
        """Load the external paths from `local_file`, if it exists, for the repository at `root`."""
        if not local_file.exists():
            return cls(root)
        try:
            return cls(root, dict(json.loads(local_file.read_bytes())["locations"]))
        except ValueError, KeyError, TypeError:
            raise InputError(
                f"{local_file} is damaged.",
                "Delete it, then run `probeshift data locate` for each external file.",
            ) from None

    def save_to_file(self, local_file: Path) -> None:
        """Write the external paths, if there are any, to `local_file`."""
        if self.external_paths:
            write_atomically(
                local_file, json.dumps({"format": 1, "locations": self.external_paths}, indent=2)
            )

    def register_path(self, path: Path) -> str:
        """Return the plan's name for `path`, and record it in `external_paths` if it is outside `root`."""
        path = path.resolve()
        if path.is_relative_to(self.root):
            return path.relative_to(self.root).as_posix()
        candidate_names = (
            f"{EXTERNAL_PREFIX}{f'{ordinal}/' if ordinal > 1 else ''}{path.name}" for ordinal in count(1)
        )
        name = next(name for name in candidate_names if self.external_paths.get(name, str(path)) == str(path))
        self.external_paths[name] = str(path)
        return name

    def resolve_path(self, name: str) -> Path | None:
        """Convert a plan's source path to a local path.

        Args:
            name: A path relative to `root`, or one with a `builtin:`, `external:` or `hf:` prefix.

        Returns:
            The local path, which may not exist, or None for a Hub dataset.

        Raises:
            InputError: The built-in or external name is unknown.
        """
        if name.startswith(HUB_PREFIX):
            return None
        if name.startswith(BUILTIN_PREFIX):
            builtin_files = list_builtin_files()
            if name.removeprefix(BUILTIN_PREFIX) not in builtin_files:
                raise InputError(
                    f"There is no {name}.", f"The built-in names are: {', '.join(builtin_files)}."
                )
            return builtin_files[name.removeprefix(BUILTIN_PREFIX)]
        if name.startswith(EXTERNAL_PREFIX):
            if name not in self.external_paths:
                raise InputError(
                    f"No local path is registered for {name}.",
                    "Register it with `probeshift data locate NAME PATH`.",
                )
            return Path(self.external_paths[name])
        path = self.root / expand_user_path(name)
        # `data locate` also binds a name whose file was moved. A file at the original path takes precedence.
        return Path(self.external_paths[name]) if name in self.external_paths and not path.exists() else path
