"""The activation cache: one directory of immutable files per model and settings.

Writers only add complete files, so processes need no lock. Each row has a checksum, so a corrupt file causes
a recomputation and never a wrong value.
"""

import hashlib
import json
import logging
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from probeshift.data.messages import Conversation
from probeshift.digest import compute_digest
from probeshift.files import write_atomically
from probeshift.models.config import SpecialTokenMode

type ModelInput = str | Conversation

CACHE_FORMAT_VERSION = 1
_KEY_BYTES = 16
ACTIVATION_CACHE_DIRECTORY_NAME = "activations"
METADATA_FILE_NAME = "about.json"
_READ_ERRORS = (SafetensorError, OSError, ValueError, IndexError, TypeError)
_BRACKETED_WORD_PATTERN = re.compile(r"[<\[◁]\S{1,64}[>\]▷]")
_warned_roots: set[Path] = set()


class EncodedTexts(NamedTuple):
    values: np.ndarray
    """float32 [texts, width]"""
    truncated: np.ndarray
    """bool [texts]: whether the text exceeded the token limit and was truncated."""


@dataclass(frozen=True)
class ActivationCacheKey:
    """Every input except the text that determines an activation vector."""

    revision: str
    """Identifies the weights, the config and the tokenizer, including its start token."""
    layer: int
    pooling: str
    dtype: str
    max_tokens: int
    format: int = CACHE_FORMAT_VERSION


def may_contain_special_token(text: str) -> bool:
    """Return whether `text` has a word in brackets, as special tokens are. This needs no tokenizer."""
    return _BRACKETED_WORD_PATTERN.search(text) is not None


def compute_row_key(text: ModelInput, special_tokens: SpecialTokenMode = "text") -> bytes:
    """Return the key of `text` within a cache directory. It covers `special_tokens` only where that matters."""
    # 0xFF occurs in no UTF-8 text, so these keys never equal that of a plain text.
    if not isinstance(text, str):
        content = b"\xff" + json.dumps(text).encode()
    elif special_tokens != "text" and may_contain_special_token(text):
        content = b"\xff" + json.dumps({special_tokens: text}).encode()
    else:
        content = text.encode()
    return hashlib.sha256(content).digest()[:_KEY_BYTES]


@contextmanager
def suppress_cache_write_errors(root: Path) -> Iterator[None]:
    """Suppress `OSError` from a full or read-only cache, and log one warning per `root`."""
    try:
        yield
    except OSError as error:
        if root not in _warned_roots:
            _warned_roots.add(root)
            logging.getLogger(__name__).warning(
                "Results are not being cached (%s). Free disk space, or set PROBESHIFT_CACHE.", error
            )


class ActivationCache:
    """Reads and writes the activation files of one `ActivationCacheKey` under `root`."""

    def __init__(self, root: Path, model: str, cache_key: ActivationCacheKey) -> None:
        self.root = root
        self.directory = (
            root
            / ACTIVATION_CACHE_DIRECTORY_NAME
            / compute_digest(asdict(cache_key)).removeprefix("sha256:")[:32]
        )
        self._metadata_json = json.dumps({"model": model, **asdict(cache_key)}, indent=2)
        self._location_by_key: dict[bytes, tuple[str, int]] = {}
        self._indexed_files: set[str] = set()

    def read_rows(self, keys: Sequence[bytes], output: EncodedTexts) -> list[int]:
        """Copy cached rows into `output`. Corrupt files are deleted.

        Args:
            keys: One `compute_row_key` result per row.
            output: Preallocated arrays, [keys, width] and [keys].

        Returns:
            The sorted indices of the keys that are not cached.
        """
        if any(key not in self._location_by_key for key in keys):
            self._index_new_files()
        indices_by_file: defaultdict[str, list[int]] = defaultdict(list)
        missing_indices: list[int] = []
        for index, key in enumerate(keys):
            (
                indices_by_file[self._location_by_key[key][0]]
                if key in self._location_by_key
                else missing_indices
            ).append(index)
        for file_name, indices in indices_by_file.items():
            try:
                cached_rows = self._read_file_rows(file_name, [keys[index] for index in indices])
                output.values[indices], output.truncated[indices] = cached_rows
            except _READ_ERRORS:
                self._discard_file(file_name)
                missing_indices += indices
        if indices_by_file:
            with suppress(OSError):  # the cache may be read-only
                (self.directory / METADATA_FILE_NAME).touch()  # records the time of last use
        return sorted(missing_indices)

    def write_rows(self, keys: Sequence[bytes], rows: EncodedTexts) -> None:
        """Write `rows` ([keys, width] and [keys]) atomically to a new file, indexed by `keys`."""
        key_bytes = b"".join(keys)
        tensors = {
            "keys": np.frombuffer(key_bytes, np.uint8).reshape(-1, _KEY_BYTES),
            "values": rows.values,
            "truncated": rows.truncated,
            "checksums": self._compute_checksums(keys, rows),
        }
        file_name = f"{hashlib.sha256(key_bytes).hexdigest()[:32]}.safetensors"
        write_atomically(self.directory / METADATA_FILE_NAME, self._metadata_json)
        write_atomically(
            self.directory / file_name, save(tensors, metadata={"format": str(CACHE_FORMAT_VERSION)})
        )
        self._index_file(file_name, keys)

    def _compute_checksums(self, keys: Sequence[bytes], rows: EncodedTexts) -> np.ndarray:
        """Include the directory name, so that a file copied from another cache key fails validation."""
        directory_name = self.directory.name.encode()
        checksums = [
            zlib.crc32(values.tobytes(), zlib.crc32(directory_name + key + bytes([int(is_truncated)])))
            for key, values, is_truncated in zip(keys, *rows, strict=True)
        ]
        return np.array(checksums, np.int64)

    def _read_file_rows(self, file_name: str, keys: list[bytes]) -> EncodedTexts:
        row_indices = np.array([self._location_by_key[key][1] for key in keys])
        first, last = int(row_indices.min()), int(row_indices.max())
        with safe_open(self.directory / file_name, framework="numpy") as file:
            values = file.get_slice("values")[first : last + 1][row_indices - first]
            cached_rows = EncodedTexts(values, file.get_tensor("truncated")[row_indices])
            expected = file.get_tensor("checksums")[row_indices]
        if values.dtype != np.float32 or not np.array_equal(
            self._compute_checksums(keys, cached_rows), expected
        ):
            raise ValueError(f"Checksum mismatch in {file_name}.")
        return cached_rows

    def _index_new_files(self) -> None:
        for file_name in sorted(
            {path.name for path in self.directory.glob("*.safetensors")} - self._indexed_files
        ):
            try:
                with safe_open(self.directory / file_name, framework="numpy") as file:
                    self._index_file(file_name, [key.tobytes() for key in file.get_tensor("keys")])
            except _READ_ERRORS:
                self._discard_file(file_name)

    def _index_file(self, file_name: str, keys: Sequence[bytes]) -> None:
        self._location_by_key.update((key, (file_name, row)) for row, key in enumerate(keys))
        self._indexed_files.add(file_name)

    def _discard_file(self, file_name: str) -> None:
        self._location_by_key = {
            key: location for key, location in self._location_by_key.items() if location[0] != file_name
        }
        self._indexed_files.discard(file_name)
        with suppress(OSError):
            (self.directory / file_name).unlink()
