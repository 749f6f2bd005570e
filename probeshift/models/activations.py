"""Cached activations. A cache hit needs no torch, transformers, network access or model files."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import cached_property
from itertools import batched, product
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from probeshift.data.locations import DataLocations
from probeshift.data.messages import parse_conversation
from probeshift.data.source_parsing import get_cwd_locations
from probeshift.errors import InputError
from probeshift.files import get_cache_directory
from probeshift.models.cache import (
    CACHE_FORMAT_VERSION,
    ActivationCache,
    ActivationCacheKey,
    EncodedTexts,
    ModelInput,
    compute_row_key,
    suppress_cache_write_errors,
)
from probeshift.models.config import (
    DEFAULT_DEPTH,
    ActivationSettings,
    Dtype,
    ModelPin,
    Pooling,
    SpecialTokenMode,
    get_layer_index,
    to_list,
)
from probeshift.models.pinning import pin_probed_model, resolve_model_directory
lazy from probeshift.models.batching import ProgressCallback
lazy from probeshift.models.extraction import ActivationExtractor, get_shared_extractor

__all__ = ["ActivationEncoder", "EncodedGrid", "EncodedTexts", "activations"]

type EncodedGrid = dict[tuple[int, Pooling], EncodedTexts]
"""The activations of each layer and pooling."""

_ROWS_PER_FILE = 4096
_SURROGATE_PATTERN = re.compile(r"[\ud800-\udfff]")


class ActivationEncoder:
    """Encodes texts with one model and fixed settings. The model loads on the first cache miss.

    Args:
        pin: The pinned model.
        settings: Layers, poolings, dtype and token limit.
        locations: Resolves the path of a local model.
        device: The torch device, or None for the default.
        cache_directory: Overrides the user's cache directory.
        use_cache: False disables cache reads and writes, as private texts require.
        shares_model: Whether the loaded model outlives the encoder, for the next encoder that shares it.
    """

    def __init__(
        self,
        pin: ModelPin,
        settings: ActivationSettings,
        locations: DataLocations,
        *,
        device: str | None = None,
        cache_directory: Path | None = None,
        use_cache: bool = True,
        shares_model: bool = False,
    ) -> None:
        self.pin = pin
        self.settings = settings
        self.layers = settings.list_layers(pin)
        self.poolings = settings.list_poolings()
        self._locations = locations
        self._device = device
        self._shares_model = shares_model
        self._caches = self._open_caches(cache_directory or get_cache_directory()) if use_cache else {}

    def encode_texts(
        self, texts: Sequence[ModelInput], on_progress: ProgressCallback | None = None
    ) -> EncodedTexts:
        """Return the only entry of `encode_grid`, for settings with one layer and one pooling."""
        if len(self.layers) * len(self.poolings) > 1:
            raise ValueError("encode_texts needs one layer and one pooling; call encode_grid.")
        return self.encode_grid(texts, on_progress)[self.layers[0], self.poolings[0]]

    def encode_grid(
        self, texts: Sequence[ModelInput], on_progress: ProgressCallback | None = None
    ) -> EncodedGrid:
        """Return one pooled vector per text for every layer and pooling, from one forward pass.

        Args:
            texts: The texts and conversations. One over the token limit is truncated and flagged.
            on_progress: Called with the completed and total counts of unique texts.

        Returns:
            By (layer, pooling): `values` [texts, width] and `truncated` [texts], in input order.

        Raises:
            InputError: If the model cannot be loaded, a text has no tokens or an activation is not finite.
        """
        index_by_text = {text: index for index, text in enumerate(dict.fromkeys(texts))}
        grid = self._encode_unique_texts(list(index_by_text), on_progress or (lambda *_: None))
        if self.settings.too_long == "truncate" and not all(
            rows.values[rows.truncated].any(axis=1).all() for rows in grid.values()
        ):
            raise InputError(
                f"Truncation to {self.settings.max_tokens} tokens leaves a conversation without assistant text.",
                'Raise max_tokens, or set too_long to "drop".',
            )
        if len(index_by_text) < len(texts):
            indices = [index_by_text[text] for text in texts]
            for entry, rows in grid.items():
                grid[entry] = _select_rows(rows, indices)
        return grid

    def export_activations(self, texts: Sequence[ModelInput], output_directory: Path) -> None:
        """Write the activations of `texts`, and no others, as a standalone cache.

        Args:
            texts: The texts to export.
            output_directory: Usable afterwards as `cache_directory` or PROBESHIFT_CACHE.
        """
        exported_caches = self._open_caches(output_directory)
        for chunk in batched(dict.fromkeys(texts), _ROWS_PER_FILE, strict=False):
            keys = [compute_row_key(text, self.settings.special_tokens) for text in chunk]
            for entry, rows in self.encode_grid(chunk).items():
                exported_caches[entry].write_rows(keys, rows)

    def _open_caches(self, root: Path) -> dict[tuple[int, Pooling], ActivationCache]:
        pin, settings = self.pin, self.settings
        return {
            (layer, pooling): ActivationCache(
                root,
                pin.id,
                ActivationCacheKey(
                    pin.revision,
                    layer,
                    pooling,
                    settings.dtype,
                    settings.max_tokens,
                    pin.cache_version or CACHE_FORMAT_VERSION,
                ),
            )
            for layer, pooling in product(self.layers, self.poolings)
        }

    def _encode_unique_texts(self, texts: list[ModelInput], on_progress: ProgressCallback) -> EncodedGrid:
        keys = [compute_row_key(text, self.settings.special_tokens) for text in texts]
        grid = {
            entry: EncodedTexts(np.empty((len(keys), self.pin.width), np.float32), np.empty(len(keys), bool))
            for entry in product(self.layers, self.poolings)
        }
        missing_by_entry = {
            entry: missing
            for entry, rows in grid.items()
            if (
                missing := set(
                    self._caches[entry].read_rows(keys, rows) if self._caches else range(len(keys))
                )
            )
        }
        missing_indices = sorted(set().union(*missing_by_entry.values()))
        completed_count = len(keys) - len(missing_indices)
        on_progress(completed_count, len(keys))
        if not missing_indices:
            return grid
        unsaved_indices: list[int] = []
        for batch in self._extractor.extract_batches(
            [texts[index] for index in missing_indices], list(missing_by_entry), self.settings
        ):
            indices = [missing_indices[row] for row in batch.row_indices]
            for entry, missing in missing_by_entry.items():
                # A cached row keeps its value: another device may round differently.
                is_missing = np.array([index in missing for index in indices])
                targets = np.array(indices)[is_missing]
                grid[entry].values[targets] = batch.values[entry][is_missing]
                grid[entry].truncated[targets] = batch.truncated[is_missing]
            unsaved_indices += indices
            completed_count += len(indices)
            if len(unsaved_indices) >= _ROWS_PER_FILE or completed_count == len(keys):
                for entry, missing in missing_by_entry.items():
                    self._write_to_cache(
                        entry, keys, grid, [index for index in unsaved_indices if index in missing]
                    )
                unsaved_indices = []
            on_progress(completed_count, len(keys))
        return grid

    @cached_property
    def _extractor(self) -> ActivationExtractor:
        load_extractor = get_shared_extractor if self._shares_model else ActivationExtractor
        model_directory = resolve_model_directory(self.pin, self._locations)
        return load_extractor(self.pin, model_directory, self.layers[-1], self.settings.dtype, self._device)

    def _write_to_cache(
        self, entry: tuple[int, Pooling], keys: list[bytes], grid: EncodedGrid, indices: list[int]
    ) -> None:
        if indices and (cache := self._caches.get(entry)):
            with suppress_cache_write_errors(cache.root):
                cache.write_rows([keys[index] for index in indices], _select_rows(grid[entry], indices))


def _select_rows(rows: EncodedTexts, indices: list[int]) -> EncodedTexts:
    return EncodedTexts(rows.values[indices], rows.truncated[indices])


def activations(
    model: str | os.PathLike[str],
    texts: Iterable[str | Sequence[Mapping[str, Any]]],
    *,
    depth: float | Sequence[float] = DEFAULT_DEPTH,
    layers: int | Sequence[int] | None = None,
    pooling: Pooling | Sequence[Pooling] = "mean",
    dtype: Dtype = "float32",
    max_tokens: int = 256,
    special_tokens: SpecialTokenMode = "stop",
    device: str | None = None,
) -> np.ndarray:
    """Compute pooled activations in one forward pass. Results are cached, and the last model stays loaded.

    Args:
        model: A Hub id, `ID@REVISION` or a local directory.
        texts: A list, column or other ordered iterable of strings, or of conversations: lists of messages
            with `role` and `content`, which go through the model's chat template.
        depth: The relative depth, in (0, 1], of block round(depth x blocks), or a list of depths.
        layers: A block number from 1, or a list of them, in place of `depth`.
        pooling: "mean" over all tokens, the "last" token, "assistant_mean" over the assistant's messages, or
            a list of poolings.
        dtype: The precision of the forward pass.
        max_tokens: The maximum text length. Texts are never truncated.
        special_tokens: For a string that spells out a chat token: "stop", "parse" it as that token, or read it
            as ordinary "text".
        device: The torch device, or None for the default.

    Returns:
        float32 [texts, width]. A list of depths or layers gives [layers, texts, width], in the order of the
        list, and a list of poolings adds an axis before `texts`.

    Raises:
        InputError: If an argument is invalid, the model cannot be loaded or a text exceeds `max_tokens`.
    """
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"`model` is a {type(model).__name__}.", "Pass a Hub id, or the path of a model directory."
        )
    text_list = parse_model_inputs(texts)
    depths, layer_numbers, poolings = (
        np.asarray(value, object).tolist() for value in (depth, layers, pooling)
    )
    settings = _build_settings(
        depth=depths,
        layers=None if layers is None else to_list(layer_numbers),
        pooling=poolings,
        dtype=dtype,
        max_tokens=max_tokens,
        special_tokens=special_tokens,
    )
    locations = get_cwd_locations()
    pin = pin_probed_model(os.fspath(model), locations)
    grid = ActivationEncoder(pin, settings, locations, device=device, shares_model=True).encode_grid(
        text_list
    )
    if (truncated := next(iter(grid.values())).truncated).any():
        raise InputError(
            f"{truncated.sum()} of the texts, first texts[{truncated.argmax()}], are longer than "
            f"{max_tokens} tokens or than the model's context length.",
            "Raise max_tokens, or shorten them.",
        )
    ordered_layers = settings.layers or [get_layer_index(pin.blocks, value) for value in to_list(depths)]
    values = np.stack([grid[entry].values for entry in product(ordered_layers, settings.list_poolings())])
    layer_shape = np.shape(depths if layers is None else layer_numbers)
    return values.reshape(*layer_shape, *np.shape(poolings), len(text_list), pin.width)


def parse_model_inputs(texts: Any) -> list[ModelInput]:
    """Return the strings and conversations of the Python argument `texts`, or raise `InputError`."""
    if isinstance(texts, str):
        raise InputError("`texts` is one string.", "Pass a list of strings.")
    # Iterating a table yields its column names, and a set has no order to match rows to texts.
    if not isinstance(texts, Iterable) or isinstance(texts, Mapping | Set) or hasattr(texts, "columns"):
        raise InputError(f"`texts` is a {type(texts).__name__}.", "Pass a list of strings, or one column.")
    hint = "Pass a list of strings, or a list of conversations, each a list of messages."
    inputs: list[ModelInput] = []
    for index, text in enumerate(texts):
        if not isinstance(text, str | list | tuple | np.ndarray):
            raise InputError(f"texts[{index}] is a {type(text).__name__}.", hint)
        try:
            value = text if isinstance(text, str) else parse_conversation(list(text))
        except ValueError as error:
            raise InputError(f"texts[{index}] {error}.", hint) from None
        contents = [value] if isinstance(value, str) else [message.content for message in value]
        if any(map(_SURROGATE_PATTERN.search, contents)):
            raise InputError(
                f"texts[{index}] is not valid Unicode.", "Read its file with the correct encoding."
            )
        inputs.append(value)
    return inputs


def _build_settings(**arguments: Any) -> ActivationSettings:
    try:
        return ActivationSettings(**arguments)
    except ValidationError as error:
        detail = error.errors()[0]
        reason = detail["msg"].removeprefix("Value error, ")
        if not detail["loc"]:
            raise InputError("`depth` and `layers` are both set.", "Pass one of them.") from None
        subject = "It " if detail["type"] == "value_error" else ""
        raise InputError(
            f"{detail['loc'][0]} cannot be {detail['input']!r}.", f"{subject}{reason}."
        ) from None
