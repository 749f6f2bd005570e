"""The state directory, outside git, which holds the heads and the single ledger of each private dataset."""

import json
import re
import secrets
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from probeshift.digest import compute_digest
from probeshift.errors import InputError
from probeshift.files import expand_user_path, get_state_directory, write_atomically
from probeshift.privacy.checkpoint import get_checkpoint_path
from probeshift.privacy.durability import write_durably
from probeshift.serving.config import RANDOM_ID_PATTERN, ReleaseSettings

FINGERPRINT_BYTES = 16


def create_random_id() -> str:
    """Return a new head id or data id."""
    return secrets.token_hex(16)


def get_head_id(release: ReleaseSettings) -> str:
    """Return the id of the plan's head. Release 0.1.1 named a head by the digest of its parameters."""
    return release.head_id or compute_digest(release.head.get_identity_fields()).removeprefix("sha256:")[:32]


@dataclass(frozen=True)
class PrivateDataset:
    directory: Path

    @property
    def id(self) -> str:
        return self.directory.name

    @property
    def ledger_path(self) -> Path:
        return self.directory / "ledger.jsonl"

    @property
    def budget_marker_path(self) -> Path:
        """A marker that outlives the ledger and its checkpoint, so that deleting them cannot reset the budget.

        It is empty until the ledger has a checkpoint.
        """
        return self.directory / "budget-opened"

    def get_head_path(self, head_id: str) -> Path:
        """Return the path of the private head `head_id`."""
        return self.directory / "heads" / f"{head_id}.safetensors"

    def get_release_path(self, head_id: str) -> Path:
        """Return the path of the noised copy of the head `head_id`."""
        return self.directory / "releases" / f"{head_id}.safetensors"

    def list_release_paths(self) -> list[Path]:
        """Return the paths of all noised heads. The stem of each is its head id."""
        return sorted((self.directory / "releases").glob("*.safetensors"))

    def read_fingerprints(self) -> set[bytes]:
        """Return the fingerprints of all pairs and annotators trained on under this id."""
        packed = self._fingerprint_path.read_bytes() if self._fingerprint_path.exists() else b""
        return {
            packed[offset : offset + FINGERPRINT_BYTES] for offset in range(0, len(packed), FINGERPRINT_BYTES)
        }

    def add_fingerprints(self, fingerprints: set[bytes]) -> None:
        """Merge `fingerprints` into the fingerprint file, replacing it atomically."""
        write_durably(self._fingerprint_path, b"".join(sorted(self.read_fingerprints() | fingerprints)))

    def bind_location(self) -> None:
        """Record that this directory, and no copy of it, may be charged."""
        self.directory.mkdir(exist_ok=True)
        self._anchor_path.open("a").close()  # Unlike `touch`, this keeps the ctime of an existing file.
        write_durably(self._binding_path, self._describe_location())

    def bind_if_unbound(self) -> None:
        """Bind a dataset that only release 0.1.1 has used. That release recorded no location."""
        if not (self._binding_path.exists() or get_checkpoint_path(self.ledger_path).exists()):
            self.bind_location()

    def validate_location(self) -> None:
        """Raise `InputError` if this directory was copied, moved or restored since `bind_location`."""
        try:
            is_bound = self._binding_path.read_text(encoding="utf-8") == self._describe_location()
        except FileNotFoundError, ValueError:
            is_bound = False
        if not is_bound:
            raise InputError(
                f"{self.directory} was copied, moved or restored, or its owner or permissions changed. "
                "Two copies would each spend the whole budget, so this one refuses every charge.",
                "If it is the latest copy and no other will be used again, run `probeshift budget NAME --adopt`.",
            )

    def _describe_location(self) -> str:
        # No copy or restore can preserve a file's ctime, even where it reuses the path and the inode number.
        anchor = self._anchor_path.stat()
        return json.dumps(
            {"path": str(self.directory), "inode": anchor.st_ino, "ctime_ns": anchor.st_ctime_ns}
        )

    @property
    def _fingerprint_path(self) -> Path:
        return self.directory / "fingerprints.v1"

    @property
    def _anchor_path(self) -> Path:
        return self.directory / "location.anchor"

    @property
    def _binding_path(self) -> Path:
        return self.directory / "location.json"


@dataclass(frozen=True)
class PopulationDeclaration:
    """The operator's statement of whose preferences are trained on. It is never inferred from the pairs."""

    data_id: str | None = None
    """The stored dataset that covers the same people or pairs."""
    is_new: bool = False
    """Whether no stored dataset covers any of them."""


class PrivateState:
    def __init__(self, state_dir: Path | str | None = None) -> None:
        self.directory = expand_user_path(state_dir or get_state_directory()).resolve() / "private"

    def list_datasets(self) -> list[PrivateDataset]:
        """Return the stored datasets, ordered by id."""
        directories = sorted(self.directory.glob("*/"))
        return [PrivateDataset(path) for path in directories if re.fullmatch(RANDOM_ID_PATTERN, path.name)]

    def list_overlapping_datasets(self, fingerprints: set[bytes]) -> list[PrivateDataset]:
        """Return the stored datasets that contain any of `fingerprints`."""
        return [
            dataset
            for dataset in self.list_datasets()
            if not fingerprints.isdisjoint(dataset.read_fingerprints())
        ]

    def find_release_dataset(self, release: ReleaseSettings) -> PrivateDataset | None:
        """Return the dataset whose ledger the plan's head is charged to, or None if it is not stored here."""
        for dataset in self.list_datasets():
            if dataset.id == release.data_id or (
                release.head_id and dataset.get_head_path(release.head_id).exists()
            ):
                return dataset
        return None

    def open_release_dataset(self, release: ReleaseSettings) -> PrivateDataset:
        """Bind the datasets of release 0.1.1, and return `find_release_dataset` or raise `InputError`."""
        if (release_dataset := self.find_release_dataset(release)) is None:
            raise self.build_missing_head_error()
        for dataset in self.list_datasets():
            dataset.bind_if_unbound()
        return release_dataset

    def build_missing_head_error(self) -> InputError:
        """Return the error for a plan whose head is not stored here."""
        return InputError(
            f"{self.directory} holds no head that matches the plan's [release] table.",
            "Copy the table as `probeshift reward train` printed it here, and check PROBESHIFT_STATE.",
        )

    def resolve_population(
        self, fingerprints: set[bytes], population: PopulationDeclaration
    ) -> PrivateDataset | None:
        """Return the declared dataset of a set of pairs.

        Args:
            fingerprints: The fingerprints of the pairs and their annotators.
            population: Required once any dataset is stored.

        Returns:
            The dataset `population.data_id`, or None for a new one.

        Raises:
            InputError: The declaration is missing or names no dataset, the pairs overlap a dataset that it
                does not name, or the state is inside a git repository.
        """
        self._validate_outside_repository()
        datasets = {dataset.id: dataset for dataset in self.list_datasets()}
        if population.data_id is not None and population.data_id not in datasets:
            raise InputError(
                f"{self.directory} holds no data with the id {population.data_id}.",
                f"Its data ids are: {', '.join(datasets) or 'none'}.",
            )
        if datasets and population.data_id is None and not population.is_new:
            raise InputError(
                f"{self.directory} already holds private data, with the ids {', '.join(datasets)}.",
                "If any of these people or pairs may be in one of them, pass --data-id ID to share its budget. "
                "Otherwise pass --new-data.",
            )
        for dataset in self.list_overlapping_datasets(fingerprints):
            if dataset.id != population.data_id:
                raise InputError(
                    f"These preferences share a pair or an annotator id with the data {dataset.id}, "
                    "and separate budgets over one person add up.",
                    f"Pass --data-id {dataset.id}, or remove the shared pairs. "
                    "Give different people different annotator ids, across datasets too.",
                )
        return datasets.get(population.data_id or "")

    def register_dataset(self, fingerprints: set[bytes], population: PopulationDeclaration) -> PrivateDataset:
        """Add `fingerprints` to the result of `resolve_population`, or to a new dataset with a random id."""
        self._validate_outside_repository()
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(self.directory / ".gitignore", "*\n")
        with FileLock(self.directory / "register.lock"):
            dataset = self.resolve_population(fingerprints, population)
            dataset = dataset or PrivateDataset(self.directory / create_random_id())
            dataset.bind_if_unbound()
            dataset.add_fingerprints(fingerprints)
        return dataset

    def _validate_outside_repository(self) -> None:
        # A home directory that is a dotfiles repository is allowed; the .gitignore excludes the state.
        for directory in self.directory.parents:
            if (directory / ".git").exists() and directory != Path.home().resolve():
                raise InputError(
                    f"The state directory {self.directory.parent} is inside the git repository {directory}.",
                    "Set PROBESHIFT_STATE to a directory outside every repository.",
                )
