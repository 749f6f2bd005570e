"""Reading and hashing activation files."""

import hashlib
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

lazy import numpy as np
lazy from numpy.typing import NDArray
lazy from safetensors import SafetensorError, safe_open

from probeshift.data.locations import DataLocations
from probeshift.digest import shorten_digest
from probeshift.errors import InputError
from probeshift.experiments.pins import ActivationFilePin
from probeshift.experiments.probe_stability.config import ActivationFile

ACTIVATION_SUFFIXES = (".npy", ".npz", ".safetensors")


def resolve_activation_path(name: str, locations: DataLocations) -> Path:
    """Return the local file of the plan's path `name`, or raise `InputError` if there is none."""
    path = locations.resolve_path(name)
    if path is None or not path.is_file():
        raise InputError(
            f"There is no activation file {name}.",
            "Check the path, or find it with `probeshift data locate`.",
        )
    return path


def compute_activation_digest(name: str, locations: DataLocations) -> str:
    """Return `sha256:` and the digest of the file at the plan's path `name`."""
    with resolve_activation_path(name, locations).open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def verify_activation_file(pin: ActivationFilePin, locations: DataLocations) -> None:
    """Raise `InputError` unless the file of `pin` exists and has its digest."""
    if (actual_digest := compute_activation_digest(pin.path, locations)) != pin.digest:
        raise InputError(
            f"{pin.path} is not what the plan froze: its digest is {shorten_digest(actual_digest)}, "
            f"not {shorten_digest(pin.digest)}.",
            "Restore the file, or amend the plan.",
        )


def _select_key(file: ActivationFile, keys: list[str]) -> str:
    if file.key in keys or (file.key is None and len(keys) == 1):
        return keys[0] if file.key is None else file.key
    raise InputError(
        f"{file.path} has the arrays {', '.join(keys)}"
        + (f", and none named {file.key}." if file.key else "."),
        "Set `key` in its benchmark.imported table to one of them.",
    )


def _load_array(file: ActivationFile, path: Path) -> NDArray[Any]:
    if path.suffix.lower() == ".safetensors":
        with safe_open(path, framework="pt") as tensors:  # NumPy has no bfloat16.
            tensor = tensors.get_tensor(_select_key(file, tensors.keys()))
        return np.asarray(tensor.float() if tensor.is_floating_point() else tensor)
    loaded = np.load(path, mmap_mode="r")
    if isinstance(loaded, np.ndarray):
        return loaded
    with loaded:
        return np.asarray(loaded[_select_key(file, loaded.files)])


def read_activation_array(file: ActivationFile, locations: DataLocations) -> NDArray[Any]:
    """Read the floating-point array of `file`. Nothing is unpickled.

    Raises:
        InputError: The file is missing or unreadable, its array is ambiguous, or its dtype is not a float.
    """
    path = resolve_activation_path(file.path, locations)
    hint = f"Save one floating-point array as {', '.join(ACTIVATION_SUFFIXES)}, such as with numpy.save."
    try:
        array = _load_array(file, path)
    except ValueError, EOFError, BadZipFile, SafetensorError:
        raise InputError(f"{file.path} is damaged, is pickled or has another format.", hint) from None
    if array.dtype.kind != "f":
        raise InputError(f"{file.path} has the dtype {array.dtype}.", hint)
    return array
