"""The files of a model directory: which of them determine the model, their digest and their tensor headers."""

import hashlib
import json
import time
from contextlib import suppress
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from probeshift.data.locations import DataLocations
from probeshift.digest import compute_digest, shorten_digest
from probeshift.errors import InputError
from probeshift.models.architectures import Architecture
from probeshift.models.config import ModelPin

INDEX_FILE_NAME = "model.safetensors.index.json"
VOCABULARY_PATTERNS = ["tokenizer.json", "vocab.*", "*.model", "*.tiktoken"]
_WEIGHT_PATTERNS = ["model.safetensors", "model-*.safetensors", "model.safetensors-*.safetensors"]
# These decide the digests in format 1 plans. Add a pattern to `_LATER_PATTERNS`, never here.
_FORMAT_1_PATTERNS = [
    *_WEIGHT_PATTERNS,
    *VOCABULARY_PATTERNS,
    INDEX_FILE_NAME,
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "merges.txt",
    "*.codes",
    "*.py",  # executed only with --trust-remote-code
]
_ADAPTER_FILE_NAME = "adapter_config.json"
_MODELOPT_FILE_NAME = "hf_quant_config.json"
_LATER_PATTERNS = ["tokenizer.*.json", "entity_vocab.json", "emoji.json", "dict.txt"]
DOWNLOAD_PATTERNS = [*_FORMAT_1_PATTERNS, *_LATER_PATTERNS]
REJECTED_FILE_NAMES = (_ADAPTER_FILE_NAME, _MODELOPT_FILE_NAME)

_FLOAT_DTYPES = ("F16", "BF16", "F32", "F64")
_TIMESTAMP_RESOLUTION_SECONDS = 3  # FAT and some network file systems round timestamps.


class TensorHeader(NamedTuple):
    shape: list[int]
    dtype: str


type TensorHeaders = dict[str, TensorHeader]


def build_missing_config_error(spec: str) -> InputError:
    """Return the error for a model `spec` that has no config.json."""
    return InputError(
        f"{spec} has no config.json.", "Use a transformers model, as save_pretrained writes it."
    )


def resolve_local_directory(name: str, locations: DataLocations) -> Path:
    """Return the path of the model directory `name`, or raise `InputError`."""
    directory = locations.resolve_path(name)
    if directory is None or not directory.is_dir():
        raise InputError(f"There is no model directory {name}.", "Check the path, or pass a Hub id.")
    if not (directory / "config.json").is_file():
        raise build_missing_config_error(name)
    return directory


def verify_local_model(pin: ModelPin, locations: DataLocations) -> Path:
    """Return the directory of a pinned local model, or raise `InputError` if it is missing or has changed."""
    directory = resolve_local_directory(pin.id, locations)
    if pin.revision not in (digests := compute_directory_digests(directory)):
        raise InputError(
            f"The model in {pin.id} has changed: its digest is {shorten_digest(digests[0])}, "
            f"not the pinned {shorten_digest(pin.revision)}.",
            "Restore its files, or amend the plan to use the new ones.",
        )
    return directory


def list_matching_files(directory: Path, patterns: list[str]) -> list[Path]:
    """Return the sorted files directly in `directory` whose names match one of `patterns`."""
    paths = sorted(path for path in directory.iterdir() if path.is_file())
    return [path for path in paths if any(fnmatch(path.name, pattern) for pattern in patterns)]


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if the file is missing or holds none."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def list_referenced_weight_names(directory: Path) -> list[str]:
    """Return the weight files and the index that config.json and the index name, whatever they are called."""
    explicit_name = str(read_json_object(directory / "config.json").get("transformers_weights") or "")
    if explicit_name.endswith(".safetensors"):
        return [explicit_name]
    if not explicit_name and (directory / "model.safetensors").is_file():
        return []  # transformers then ignores the index
    weight_map = read_json_object(directory / (explicit_name or INDEX_FILE_NAME)).get("weight_map") or {}
    return sorted({explicit_name, *map(str, weight_map.values())} - {""})


def list_weight_files(directory: Path) -> list[Path]:
    """Return the weight files of the model in `directory`, including those that are named but missing."""
    names = [name for name in list_referenced_weight_names(directory) if not name.endswith(".json")]
    return sorted({*list_matching_files(directory, _WEIGHT_PATTERNS), *(directory / name for name in names)})


def compute_directory_digests(directory: Path) -> tuple[str, str]:
    """Return the digest of the model in `directory`, and the one that format 1 pinned, which covers fewer files.

    They are equal unless a weight or tokenizer file has an unusual name.
    """
    format_1_digests = {
        path.name: _compute_file_digest(path) for path in list_matching_files(directory, _FORMAT_1_PATTERNS)
    }
    later_names = {path.name for path in list_matching_files(directory, _LATER_PATTERNS)}
    later_digests = {
        name: _compute_file_digest(directory / name)
        for name in {*later_names, *list_referenced_weight_names(directory)} - format_1_digests.keys()
        if (directory / name).is_file()
    }
    return compute_digest(format_1_digests | later_digests), compute_digest(format_1_digests)


def _compute_file_digest(path: Path) -> str:
    """Hash `path` once per process, unless it changes or is so new that a change might keep its timestamps."""
    status = path.stat()
    is_recent = time.time() - max(status.st_mtime, status.st_ctime) < _TIMESTAMP_RESOLUTION_SECONDS
    version = (time.time_ns(),) if is_recent else (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _hash_file(path.resolve(), version)


@lru_cache(maxsize=1024)
def _hash_file(path: Path, version: tuple[int, ...]) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def read_tensor_headers(directory: Path) -> TensorHeaders:
    """Return the shape and dtype of every stored tensor, or raise `InputError` if a weight file is unreadable."""
    headers: TensorHeaders = {}
    for path in list_weight_files(directory):
        try:
            with safe_open(path, framework="numpy") as weights:
                names = weights.keys()
                slices = {name: weights.get_slice(name) for name in names}
                headers |= {
                    name: TensorHeader(part.get_shape(), part.get_dtype()) for name, part in slices.items()
                }
        except SafetensorError, FileNotFoundError:
            raise InputError(f"{path} is missing or corrupt.", "Copy or download it again.") from None
    return headers


def validate_weights(name: str, directory: Path, headers: TensorHeaders) -> None:
    """Reject a checkpoint whose weights transformers would load as something else than they are.

    Args:
        name: The model's name in error messages.
        directory: The directory of its config.json.
        headers: Its tensors.

    Raises:
        InputError: If it has an adapter, or quantized weights that its config does not declare.
    """
    if (directory / _ADAPTER_FILE_NAME).is_file():
        raise InputError(
            f"{name} has an adapter ({_ADAPTER_FILE_NAME}), which is applied or ignored depending on whether "
            "peft is installed.",
            "Save the model after merge_and_unload(), or move the adapter's files out of the directory.",
        )
    if Architecture(read_json_object(directory / "config.json")).quantization:
        return
    evidence = [
        f"{key} is {header.dtype}"
        for key, header in headers.items()
        if key.endswith("weight") and header.dtype not in _FLOAT_DTYPES
    ]
    if (directory / _MODELOPT_FILE_NAME).is_file():
        evidence.append(f"it has {_MODELOPT_FILE_NAME}")
    if evidence:
        raise InputError(
            f"{name} is quantized in a format that transformers does not read ({evidence[0]}).",
            "Use the unquantized checkpoint.",
        )
