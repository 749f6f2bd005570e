"""Reward heads: their parameters, file format and scoring."""

import hashlib
import json
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from probeshift.data.locations import DataLocations
from probeshift.errors import InputError
from probeshift.files import write_atomically
from probeshift.models.config import ActivationSettings, Dtype, ModelPin
from probeshift.schema import Record
from probeshift.serving.config import HeadParameters, HeadSettings, ReleaseSettings
from probeshift.serving.sensitivity import compute_public_bound
from probeshift.serving.state import PrivateState, get_head_id
lazy from probeshift.models.activations import ActivationEncoder

FloatArray = NDArray[np.float64]
ProgressCallback = Callable[[int, int], None]

_METADATA_KEY = "probeshift_head"
_HEAD_FORMAT = 1
# The stored tensor name of each `RewardHead` array.
_TENSOR_NAMES = {"center": "centre", "scale": "scale", "weights": "weights", "offsets": "offsets"}


class ReleaseGuarantee(Record):
    """The privacy of a released head, for replacing one `HeadParameters.unit`."""

    head_id: str
    epsilon: float
    """With `delta`, the guarantee of everything charged to the head's ledger, this head included."""
    delta: float
    rho: float
    """The charge of this head alone."""
    tau: float
    """The standard deviation of the noise on each weight."""


class HeadMetadata(Record):
    format: Literal[1] = 1
    parameters: HeadParameters
    pin: ModelPin
    encoder_folder: str | None = None
    """The directory of a local encoder. A public head stores it relative to the head file."""
    data_id: str | None = None
    """Set only for a private head."""
    prompts: list[str] = []
    """The sorted digests of a public head's training prompts."""
    release: ReleaseGuarantee | None = None
    """Set only for a head whose weights were perturbed."""


@dataclass(frozen=True, repr=False)
class RewardHead:
    metadata: HeadMetadata
    center: FloatArray
    """(width,). Computed from public texts only, like `scale`."""
    scale: FloatArray
    weights: FloatArray
    """(1, width) for a linear head, (shards, width) for an ensemble."""
    offsets: FloatArray
    """(1,) or (shards,)."""

    @property
    def parameters(self) -> HeadParameters:
        return self.metadata.parameters

    def was_trained_on(self, prompt: str) -> bool:
        """Return whether the digest of `prompt` is among those of the training prompts."""
        return compute_prompt_digest(prompt) in self._prompt_digests

    @cached_property
    def _prompt_digests(self) -> set[str]:
        return set(self.metadata.prompts)

    def compute_raw_scores(self, features: FloatArray) -> FloatArray:
        """Map `features` (rows, width) to scores (rows,): w . x, or the mean of shard scores clipped to [0, 1]."""
        scores = features @ self.weights.T + self.offsets
        return np.asarray((scores.clip(0, 1) if self.parameters.shards else scores).mean(1))

    def compute_rewards(
        self, features: FloatArray, reward_max: float = 1.0, bound: float | None = None
    ) -> FloatArray:
        """Score features and scale the scores with public parameters only.

        Args:
            features: Shape (rows, width).
            reward_max: The maximum reward.
            bound: The clipping bound of a linear head's scores. Defaults to its proven range.

        Returns:
            Rewards in [0, reward_max], of shape (rows,).
        """
        scores = self.compute_raw_scores(features)
        if not self.parameters.shards:
            scores = 0.5 + scores / (2 * (bound or compute_public_bound(self.parameters)))
        return np.asarray(reward_max * scores.clip(0, 1))


class HeadScorer:
    """A head and its encoder. A private head's texts and activations bypass the cache."""

    def __init__(self, head: RewardHead, device: str | None = None, *, use_cache: bool = True) -> None:
        self.head = head
        metadata = head.metadata
        self._encoder = build_head_encoder(
            metadata.pin,
            metadata.encoder_folder,
            head.parameters,
            head.parameters.dtype,
            device=device,
            is_private=metadata.data_id is not None or not use_cache,
        )
        self._encoder_lock = threading.Lock()

    def compute_features(
        self, exchanges: Sequence[tuple[str, str]], on_progress: ProgressCallback | None = None
    ) -> FloatArray:
        """Encode (prompt, reply) rows as features of shape (rows, width) and norm at most 1."""
        texts = [format_prompt_and_reply(prompt, reply, self.head.parameters) for prompt, reply in exchanges]
        with self._encoder_lock:
            activations = self._encoder.encode_texts(texts, on_progress).values
        return normalize_features(activations, self.head.center, self.head.scale)


def build_head_encoder(
    pin: ModelPin,
    directory: str | None,
    settings: HeadSettings,
    dtype: Dtype,
    *,
    device: str | None,
    is_private: bool,
) -> ActivationEncoder:
    """Return the encoder of a head. `directory` locates a local model, and `is_private` disables the cache."""
    activation_settings = ActivationSettings(
        depth=settings.depth,
        pooling=settings.pooling,
        dtype=dtype,
        max_tokens=settings.max_tokens,
        special_tokens="text",
    )
    locations = DataLocations(Path.cwd(), {pin.id: directory} if directory else {})
    return ActivationEncoder(pin, activation_settings, locations, device=device, use_cache=not is_private)


def format_prompt_and_reply(prompt: str, reply: str, settings: HeadSettings) -> str:
    """Join the end of `prompt` and `reply`, so that the encoder's truncation does not remove the reply."""
    prompt_suffix = prompt.encode()[-3 * settings.max_tokens // 2 :].decode(errors="ignore")
    return f"{prompt_suffix}\n\n{reply}"


def normalize_features(
    activations: NDArray[np.floating], center: FloatArray, scale: FloatArray
) -> FloatArray:
    """Standardize `activations` (rows, width) and scale each row to unit norm."""
    standardized = (activations.astype(np.float64) - center) / scale
    return np.asarray(standardized / np.linalg.norm(standardized, axis=1, keepdims=True).clip(min=1e-12))


def compute_prompt_digest(prompt: str) -> str:
    """Return 16 hex digits of the SHA-256 of `prompt`, with whitespace normalized."""
    return hashlib.sha256(" ".join(prompt.split()).encode()).hexdigest()[:16]


def save_head(head: RewardHead, path: Path) -> None:
    """Write `head` to `path` atomically."""
    write_atomically(path, serialize_head(head, path))


def serialize_head(head: RewardHead, path: Path) -> bytes:
    """Return the safetensors content of `head` for the file `path`."""
    metadata = head.metadata
    if metadata.encoder_folder and metadata.data_id is None:
        relative_path = os.path.relpath(metadata.encoder_folder, path.resolve().parent)
        metadata = metadata.model_copy(update={"encoder_folder": relative_path})
    tensors = {name: np.ascontiguousarray(getattr(head, field)) for field, name in _TENSOR_NAMES.items()}
    return save(tensors, {_METADATA_KEY: metadata.model_dump_json()})


def load_public_head(path: Path) -> RewardHead:
    """Load the head at `path`.

    Raises:
        InputError: The file is missing, has an unsupported format or holds a private head.
    """
    head = read_head(path)
    if head.metadata.data_id is not None:
        raise InputError(
            f"{path} is a private head, and its scores would reveal the preferences behind it.",
            "Use `probeshift answer` or `probeshift reward release`. For a study, train on public pairs with --public.",
        )
    return head


def load_private_head(release: ReleaseSettings, state: PrivateState) -> RewardHead:
    """Load the head whose public parameters equal `release.head`, as the sensitivity proof requires.

    Raises:
        InputError: `state` holds no such head.
    """
    dataset = state.open_release_dataset(release)
    path = dataset.get_head_path(get_head_id(release))
    head = read_head(path) if path.exists() else None
    if head is None or (head.metadata.data_id, head.parameters) != (dataset.id, release.head):
        raise state.build_missing_head_error()
    return head


def read_head(path: Path) -> RewardHead:
    """Read a public or private head. Raise `InputError` if the file is missing or unsupported."""
    if not path.is_file():
        raise InputError(f"There is no reward head {path}.", "Train one with `probeshift reward train`.")
    try:
        with safe_open(path, framework="numpy") as stored:
            metadata_json = (stored.metadata() or {})[_METADATA_KEY]
            if (head_format := json.loads(metadata_json)["format"]) != _HEAD_FORMAT:
                raise InputError(
                    f"The reward head {path} has format {head_format!r}, expected {_HEAD_FORMAT}.",
                    "Upgrade ProbeShift.",
                )
            metadata = HeadMetadata.model_validate_json(metadata_json)
            head = RewardHead(metadata, *(stored.get_tensor(name) for name in _TENSOR_NAMES.values()))
    except SafetensorError, KeyError, TypeError, ValueError:
        raise InputError(
            f"{path} is not a reward head that this release can read.",
            "Name a file that `probeshift reward train` wrote, or train it again.",
        ) from None
    if metadata.encoder_folder is None:
        return head
    directory = str((path.resolve().parent / metadata.encoder_folder).resolve())
    return replace(head, metadata=metadata.model_copy(update={"encoder_folder": directory}))
