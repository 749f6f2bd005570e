"""Pinning a model to a Hub commit or a directory digest, and resolving a pin to its files."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from probeshift.data.locations import DataLocations
from probeshift.data.sources import EXTERNAL_PREFIX
from probeshift.errors import InputError
from probeshift.models.architectures import Architecture
from probeshift.models.config import ModelPin, is_directory_revision
from probeshift.models.hub_snapshots import (
    build_missing_weights_error,
    fetch_config,
    fetch_headers,
    fetch_snapshot,
)
from probeshift.models.model_files import (
    VOCABULARY_PATTERNS,
    TensorHeaders,
    compute_directory_digests,
    list_matching_files,
    read_json_object,
    read_tensor_headers,
    resolve_local_directory,
    validate_weights,
    verify_local_model,
)
lazy from probeshift.models.loading import load_config, validate_quantization

_NON_TEXT_CONFIG_KEYS = {"image_size", "num_mel_bins", "vision_config"}
_BUFFER_SUFFIXES = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq", ".position_ids")
_BLOCK_COUNT_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers")
_WIDTH_KEYS = ("hidden_size", "n_embd", "d_model", "dim", "n_embed")


def pin_model(spec: str, locations: DataLocations) -> ModelPin:
    """Pin a model without downloading its weights.

    Args:
        spec: `ID`, `ID@REVISION` or a local directory.
        locations: Resolves and registers local paths.

    Returns:
        The pin. Its id keeps `@REVISION`, so that a study can use two checkpoints of one model.

    Raises:
        InputError: If the model is unavailable, or is not a text model with usable safetensors weights.
    """
    return _resolve_pin(spec, locations)[0]


def pin_probed_model(spec: str, locations: DataLocations) -> ModelPin:
    """Pin a model as `pin_model` does, and raise `InputError` if its config shows that it cannot be probed."""
    pin, architecture = _resolve_pin(spec, locations)
    architecture.validate_probeable(pin.id)
    return pin


def _resolve_pin(spec: str, locations: DataLocations) -> tuple[ModelPin, Architecture]:
    is_local = (
        spec.startswith((EXTERNAL_PREFIX, ".", "~"))
        or Path(spec).is_absolute()
        or (locations.root / spec).is_dir()
    )
    if is_local:
        directory = resolve_local_directory(spec, locations)
        name = spec if spec.startswith(EXTERNAL_PREFIX) else locations.register_path(directory)
        revision, headers = compute_directory_digests(directory)[0], read_tensor_headers(directory)
    else:
        directory, headers = fetch_headers(spec)
        name, revision = spec, directory.name
    if not headers:
        raise build_missing_weights_error(spec)
    architecture = Architecture(read_json_object(directory / "config.json"))
    pin = _build_pin(name, revision, directory, architecture, headers)
    validate_weights(spec, directory, headers)
    if architecture.quantization:
        validate_quantization(spec, architecture.quantization)
    if is_local and not list_matching_files(directory, [*VOCABULARY_PATTERNS, "tokenizer_config.json"]):
        raise InputError(f"{spec} has no tokenizer.", "Save the tokenizer beside the model's weights.")
    return pin, architecture


def get_model_name(pin: ModelPin) -> str:
    """Return the Hub id without its revision, or the directory's name in the plan."""
    return pin.id if is_directory_revision(pin.revision) else pin.id.partition("@")[0]


def resolve_model_directory(
    pin: ModelPin, locations: DataLocations, *, needs_weights: bool = True, optional_files: Sequence[str] = ()
) -> Path:
    """Locate the files of a pinned model, downloading them if necessary.

    Args:
        pin: The pinned model.
        locations: Resolves local paths.
        needs_weights: False downloads only the config and the tokenizer.
        optional_files: Files that a model need not have, but that change the caller's result if it does.

    Returns:
        The directory that contains the pinned revision.

    Raises:
        InputError: If a local model is missing or has changed, or the download fails.
    """
    if not is_directory_revision(pin.revision):
        return fetch_snapshot(
            get_model_name(pin), pin.revision, needs_weights=needs_weights, optional_files=optional_files
        )
    return verify_local_model(pin, locations)


def read_architecture(pin: ModelPin, locations: DataLocations) -> Architecture:
    """Return the architecture of a pinned model, without downloading its weights."""
    if is_directory_revision(pin.revision):
        directory = resolve_local_directory(pin.id, locations)
    else:
        directory = fetch_config(f"{get_model_name(pin)}@{pin.revision}")
    return Architecture(read_json_object(directory / "config.json"))


def _build_pin(
    name: str, revision: str, directory: Path, architecture: Architecture, headers: TensorHeaders
) -> ModelPin:
    text_config = architecture.text_config
    try:
        if "vocab_size" not in text_config and _NON_TEXT_CONFIG_KEYS & text_config.keys():
            raise InputError(f"{name} is not a text-only model.", "Use a text model.")
        is_nested = text_config is not architecture.config
        if is_nested and not all(
            _get_first_value(text_config, keys) for keys in (_BLOCK_COUNT_KEYS, _WIDTH_KEYS)
        ):
            text_config = load_config(
                directory
            ).text_config.to_dict()  # a nested config may omit its defaults
        has_stale_cache = (
            architecture.is_bidirectional
            or architecture.rope_switch_length
            or "attention_window" in text_config
        )
        return ModelPin(
            id=name,
            revision=revision,
            family=architecture.config["model_type"],
            parameters=sum(
                math.prod(header.shape)
                for key, header in headers.items()
                if not key.endswith(_BUFFER_SUFFIXES)
            ),
            blocks=_get_first_value(text_config, _BLOCK_COUNT_KEYS),
            width=_get_first_value(text_config, _WIDTH_KEYS),
            cache_version=2 if has_stale_cache else None,
        )
    except ValueError, TypeError, KeyError, AttributeError:
        raise InputError(
            f"The config.json of {name} does not give a model type, a number of blocks and a width.",
            "Use a text model in the transformers format.",
        ) from None


def _get_first_value(config: Mapping[str, Any], keys: Sequence[str]) -> Any:
    return next((config[key] for key in keys if key in config), None)
