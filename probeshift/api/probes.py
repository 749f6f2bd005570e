"""Probes that are fitted on texts, saved as safetensors, and applied to new texts."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from probeshift.api.arguments import Label, list_classes, parse_labels, resolve_estimator
from probeshift.data.source_parsing import get_cwd_locations
from probeshift.errors import InputError
from probeshift.experiments.probe_stability.config import ProbeSettings
from probeshift.experiments.probe_stability.fitting import ProbeFitter
from probeshift.experiments.probe_stability.probe_batch import MlpProbeBatch, ProbeBatch
from probeshift.experiments.probe_stability.seed_split import SplitNotMeasurableError, compute_scaler
from probeshift.files import write_atomically
from probeshift.models.activations import activations
from probeshift.models.config import (
    DEFAULT_DEPTH,
    Dtype,
    Pooling,
    SpecialTokenMode,
    get_layer_index,
    is_directory_revision,
)
from probeshift.models.pinning import pin_model
from probeshift.schema import Record

_METADATA_KEY = "probeshift_probe"


class ProbeMetadata(Record):
    """What a probe reads, and what its outputs mean."""

    format: Literal[1] = 1
    model: str
    """The Hub id, or the directory as it was given."""
    revision: str
    layer: int
    pooling: Pooling
    dtype: Dtype
    max_tokens: int
    special_tokens: SpecialTokenMode
    estimator: str
    classes: list[Label]
    row_count: int


@dataclass(frozen=True, repr=False, eq=False)
class Probe:
    """A fitted probe. `classes` gives the order of its outputs; `metadata` has its model, layer and pooling."""

    metadata: ProbeMetadata
    _tensors: dict[str, torch.Tensor]
    _model: str
    _device: str | None = field(default=None)

    @property
    def classes(self) -> list[Label]:
        return list(self.metadata.classes)

    def __repr__(self) -> str:
        metadata = self.metadata
        return (
            f"Probe({metadata.estimator} on {metadata.model}, layer {metadata.layer}, {metadata.pooling} pooling, "
            f"classes {metadata.classes!r:.80})"
        )

    def predict_proba(self, texts: Iterable[Any]) -> NDArray[np.float64]:
        """Return the softmax of the probe's scores, [texts, classes]. Fitting weighs all classes equally.

        Args:
            texts: Strings, or conversations as lists of messages.

        Raises:
            InputError: A text is invalid or too long, or the model is unavailable or has changed.
        """
        metadata = self.metadata
        if (revision := pin_model(self._model, get_cwd_locations()).revision) != metadata.revision:
            raise InputError(
                f"The probe was fitted on revision {metadata.revision} of {metadata.model}, "
                f"but {self._model} has revision {revision}.",
                "Name the original model with `model=` or --model.",
            )
        settings = metadata.model_dump(include={"pooling", "dtype", "max_tokens", "special_tokens"})
        features = activations(self._model, texts, layers=metadata.layer, device=self._device, **settings)
        parameters = {name: tensor.double() for name, tensor in self._tensors.items()}
        standardized = (torch.from_numpy(features) - parameters.pop("mean")) / parameters.pop("scale")
        batch_class = MlpProbeBatch if "output_weights" in parameters else ProbeBatch
        scores = batch_class(**parameters).compute_scores(standardized)[0].T
        if len(metadata.classes) == 2:
            scores = torch.cat([torch.zeros_like(scores), scores], dim=1)
        return scores.softmax(dim=1).numpy()

    def predict(self, texts: Iterable[Any]) -> list[Label]:
        """Return the most probable class of each of `texts`."""
        return [self.metadata.classes[index] for index in self.predict_proba(texts).argmax(axis=1).tolist()]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the probe to `path` as safetensors. The file holds no training text."""
        write_atomically(Path(path), save(self._tensors, {_METADATA_KEY: self.metadata.model_dump_json()}))


def _get_pinned_model(metadata: ProbeMetadata) -> str:
    """Return the name that loads the probe's revision: `ID@COMMIT`, or the directory's absolute path."""
    if is_directory_revision(metadata.revision):
        return str(Path(metadata.model).expanduser().absolute())
    return f"{metadata.model.partition('@')[0]}@{metadata.revision}"


def fit_probe(
    texts: Iterable[Any],
    labels: Iterable[Any],
    *,
    model: str | os.PathLike[str],
    depth: float = DEFAULT_DEPTH,
    layer: int | None = None,
    pooling: Pooling = "mean",
    estimator: Any = "logistic",
    dtype: Dtype = "float32",
    max_tokens: int = 256,
    special_tokens: SpecialTokenMode = "stop",
    seed: int = 0,
    device: str | None = None,
) -> Probe:
    """Fit one probe on all of `texts`, with the scaler and estimator of a study.

    Args:
        texts: Strings, or conversations as lists of messages.
        labels: One string or number per text.
        model: A Hub id, `ID@REVISION` or a local directory.
        depth: The relative depth, in (0, 1], of the probed block.
        layer: The block's number from 1, in place of `depth`.
        pooling: `mean`, `last` or `assistant_mean`.
        estimator: An estimator's name, or a scikit-learn linear classifier.
        dtype: The precision of the forward pass.
        max_tokens: The maximum text length. Texts are never truncated.
        special_tokens: For a text that spells out a chat token: `stop`, `parse` it, or read it as `text`.
        seed: The seed of an estimator that draws random numbers.
        device: The torch device for the model, or None for the default.

    Returns:
        The probe, whose classes are the labels in ascending order.

    Raises:
        InputError: An argument is invalid, the model cannot be loaded, or a text is too long.
    """
    if any(np.asarray(value).ndim for value in (depth, layer, pooling)):
        raise InputError("A probe reads one layer and one pooling.", "Pass single values, not lists.")
    estimator_name, pin = resolve_estimator(estimator), pin_model(os.fspath(model), get_cwd_locations())
    settings: dict[str, Any] = {
        "pooling": pooling,
        "dtype": dtype,
        "max_tokens": max_tokens,
        "special_tokens": special_tokens,
    }
    features = torch.from_numpy(
        activations(model, texts, depth=depth, layers=layer, device=device, **settings)
    )
    label_list = parse_labels(labels, "labels", len(features))
    classes = list_classes(label_list)
    index_by_class = {label: index for index, label in enumerate(classes)}
    try:
        mean, scale = compute_scaler(features)
    except SplitNotMeasurableError as error:
        raise InputError(f"No probe can be fitted: {error}.", "Pass texts that differ.") from None
    with torch.inference_mode():
        batch = ProbeFitter(estimator_name, len(classes), ProbeSettings(), (seed, "saved probe")).fit(
            (features - mean) / scale,
            np.array([index_by_class[label] for label in label_list]),
            np.ones((1, len(features)), dtype=bool),
            "main",
        )
    if type(batch) not in (ProbeBatch, MlpProbeBatch):
        raise InputError(
            f"`estimator` returned a {type(batch).__name__}, which cannot be saved.", "Return a ProbeBatch."
        )
    metadata = ProbeMetadata(
        model=os.fspath(model),
        revision=pin.revision,
        layer=get_layer_index(pin.blocks, depth) if layer is None else int(layer),
        estimator=estimator
        if isinstance(estimator, str)
        else getattr(estimator, "__name__", type(estimator).__name__),
        classes=classes,
        row_count=len(features),
        **settings,
    )
    tensors = {"mean": mean, "scale": scale, **batch.get_tensors()}
    contiguous = {
        name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    return Probe(metadata, contiguous, _get_pinned_model(metadata), device)


def load_probe(
    path: str | os.PathLike[str], *, model: str | os.PathLike[str] | None = None, device: str | None = None
) -> Probe:
    """Read a saved probe. This executes no code from the file.

    Args:
        path: A file that `Probe.save` or `probeshift probe fit` wrote.
        model: Where the model is now, if it is a directory that has moved. Its revision must match.
        device: The torch device for the model, or None for the default.

    Returns:
        The probe.

    Raises:
        InputError: `path` is not a saved probe of a format that this release reads.
    """
    try:
        with safe_open(os.fspath(path), framework="pt") as stream:
            metadata = ProbeMetadata.model_validate_json((stream.metadata() or {})[_METADATA_KEY])
            names = stream.keys()
            tensors = {name: stream.get_tensor(name) for name in names}
    except FileNotFoundError:
        raise InputError(f"There is no file {path}.", "Check the path.") from None
    except SafetensorError, KeyError, ValidationError, OSError:
        raise InputError(
            f"{path} is not a saved probe that this release reads.",
            "Pass a file from `probeshift probe fit` or Probe.save. If a later release wrote it, upgrade.",
        ) from None
    return Probe(metadata, tensors, os.fspath(model) if model else _get_pinned_model(metadata), device)
