"""A concept's activations, split and standardized for one seed."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from probeshift.errors import InputError
from probeshift.experiments.probe_stability.concept_arrays import (
    BoolArray,
    ConceptArrays,
    FloatArray,
    IndexArray,
)
from probeshift.experiments.probe_stability.sites import UNSPECIFIED_SITE, Site
from probeshift.experiments.probe_stability.training_set import AugmentedCopy, TrainingSet
from probeshift.experiments.probe_stability.unit_inputs import ExtractionLayout
from probeshift.linalg.memory import raise_mmap_threshold

# Cross-validation and subsampling need at least this many groups per class.
_MIN_TRAINING_GROUPS = 3


class SplitNotMeasurableError(Exception):
    """A split cannot be measured. The message is stored as the row's `reason`."""


@dataclass(frozen=True)
class ConceptActivations:
    """One concept's activations at one site of one model."""

    layout: ExtractionLayout
    model: str
    values: Tensor
    """[texts, width]"""
    usable_text_mask: BoolArray
    """[texts]: within the token limit, or truncated under `too_long = "truncate"`."""
    retained_row_mask: BoolArray
    """[rows]: the rows of items that were not dropped for length."""
    dropped_item_count: int
    site: Site


def load_concept_activations(
    layout: ExtractionLayout,
    values: FloatArray,
    truncated: BoolArray,
    model: str,
    device: str | torch.device,
    site: Site = UNSPECIFIED_SITE,
) -> ConceptActivations:
    """Move activations to `device` and apply the plan's `too_long` policy.

    Args:
        layout: The texts and splits.
        values: [texts, width], in the order of `layout.texts`.
        truncated: [texts], True where a text exceeds the token limit.
        model: The model's id.
        device: The device for fitting. MPS falls back to the CPU.
        site: The layer and pooling of `values`.

    Returns:
        The activations, with masks of the usable texts and the retained rows.

    Raises:
        InputError: A row exceeds the token limit and `too_long` is `stop`.
        ValueError: `values` or `truncated` differs in length from `layout.texts`.
    """
    arrays, settings = layout.concept_arrays, layout.settings.activations
    if not len(values) == len(truncated) == len(layout.texts):
        raise ValueError(
            f"`values` and `truncated` must have {len(layout.texts)} rows, got {len(values)} and {len(truncated)}."
        )
    usable_text_mask = ~np.asarray(truncated, dtype=bool) | (settings.too_long == "truncate")
    too_long = ~usable_text_mask[layout.row_text_indices]
    if too_long.any() and settings.too_long == "stop":
        raise InputError(
            f"{too_long.sum()} of the texts of {arrays.name} exceed max_tokens = {settings.max_tokens} in {model}.",
            'Raise benchmark.activations.max_tokens, or set too_long to "drop" or "truncate".',
        )
    dropped_item_ids = np.unique(arrays.item_ids[too_long])
    raise_mmap_threshold()
    if torch.device(device).type == "mps":
        device = "cpu"  # MPS lacks float64, which the scaler and the spectral predictors need.
    tensor = torch.as_tensor(np.require(values, np.float32, ["C", "W"]), device=device)
    return ConceptActivations(
        layout,
        model,
        tensor,
        usable_text_mask,
        ~np.isin(arrays.item_ids, dropped_item_ids),
        len(dropped_item_ids),
        site,
    )


@dataclass(frozen=True)
class SeedSplit:
    concept_arrays: ConceptArrays
    training_set: TrainingSet
    features: Tensor
    """[rows, width]: all rows of the concept, standardized with the training set's scaler."""
    evaluation_mask: BoolArray
    """Rows of any shift whose group is not a training group."""
    retained_row_mask: BoolArray

    def list_evaluation_rows(self, domain_mask: BoolArray) -> IndexArray:
        """Return the retained evaluation rows within `domain_mask` [rows]."""
        return np.flatnonzero(domain_mask & self.evaluation_mask & self.retained_row_mask)


def compute_scaler(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the scale [width] that standardize `values` [rows, width].

    Raises:
        SplitNotMeasurableError: All rows are equal.
    """
    training_values = values.double()
    mean = training_values.mean(0)
    deviation = (training_values - mean).square_().mean(0).sqrt()
    # A feature that varies by no more than float32 rounding is constant; scaling it up would amplify noise.
    is_varying = deviation > 1e-6 * mean.abs()
    if not is_varying.any():
        raise SplitNotMeasurableError("the training activations are all the same")
    return mean.float(), torch.where(is_varying, deviation, 1).float()


def build_seed_split(activations: ConceptActivations, seed_index: int) -> SeedSplit:
    """Split and standardize the activations for one seed.

    Args:
        activations: One concept's activations in one model.
        seed_index: From 0 to `benchmark.seeds` - 1.

    Returns:
        The training set, and all rows standardized with its mean and scale.

    Raises:
        SplitNotMeasurableError: The training rows have too few classes or groups, or are constant.
    """
    layout, arrays = activations.layout, activations.layout.concept_arrays
    planned_mask = layout.training_masks[seed_index]
    rows = np.flatnonzero(planned_mask & activations.retained_row_mask)
    if len(arrays.class_names) < 2:
        raise SplitNotMeasurableError("the concept has fewer than two classes")
    for label, name in enumerate(arrays.class_names):
        if len(np.unique(arrays.group_ids[rows][arrays.labels[rows] == label])) < _MIN_TRAINING_GROUPS:
            raise SplitNotMeasurableError(
                f"class {name} has fewer than {_MIN_TRAINING_GROUPS} training groups"
            )

    def select_activations(text_indices: IndexArray) -> Tensor:
        return activations.values.index_select(
            0, torch.as_tensor(text_indices, device=activations.values.device)
        )

    mean, scale = compute_scaler(select_activations(layout.row_text_indices[rows]))

    def standardize_features(text_indices: IndexArray) -> Tensor:
        return select_activations(text_indices).sub_(mean).div_(scale)

    augmented_mask = layout.augmented_masks[seed_index, rows]
    augmented_copies = []
    for text_indices in layout.augmented_text_indices[:, rows]:
        copied_rows = np.flatnonzero(augmented_mask & activations.usable_text_mask[text_indices])
        augmented_copies.append(AugmentedCopy(copied_rows, standardize_features(text_indices[copied_rows])))
    training_set = TrainingSet(
        settings=layout.settings,
        seed_key=(layout.seed, arrays.name, seed_index),
        class_count=len(arrays.class_names),
        features=standardize_features(layout.row_text_indices[rows]),
        labels=arrays.labels[rows],
        mean=mean,
        scale=scale,
        augmented_mask=augmented_mask,
        augmented_copies=augmented_copies,
        off_concept_features=standardize_features(
            layout.off_concept_text_indices[activations.usable_text_mask[layout.off_concept_text_indices]]
        ),
        planned_groups=arrays.group_ids[planned_mask],
        planned_labels=arrays.labels[planned_mask],
        retained_row_mask=activations.retained_row_mask[planned_mask],
    )
    evaluation_mask = ~np.isin(arrays.group_ids, arrays.group_ids[planned_mask])
    return SeedSplit(
        arrays,
        training_set,
        standardize_features(layout.row_text_indices),
        evaluation_mask,
        activations.retained_row_mask,
    )
