"""A work unit's model-independent inputs: each seed's training rows, and the texts to extract."""

from dataclasses import dataclass

import numpy as np

from probeshift.data.concept import Concept
from probeshift.errors import InputError
from probeshift.experiments.probe_stability.augmentation import augment_input
from probeshift.experiments.probe_stability.concept_arrays import (
    BoolArray,
    ConceptArrays,
    IndexArray,
    build_concept_arrays,
)
from probeshift.experiments.probe_stability.config import BenchmarkSettings
from probeshift.experiments.probe_stability.off_concept import list_off_concept_inputs
from probeshift.experiments.probe_stability.plan_view import BenchmarkDraft
from probeshift.experiments.probe_stability.splits import (
    compute_ranks_within_cells,
    create_random_state,
    draw_split_positions,
)
from probeshift.models.cache import ModelInput


@dataclass(frozen=True)
class ExtractionLayout:
    concept_arrays: ConceptArrays
    settings: BenchmarkSettings
    seed: int
    """The plan's seed."""
    training_masks: BoolArray
    """[seeds, rows]: the in-distribution rows that probes and predictors train on."""
    augmented_masks: BoolArray
    """[seeds, rows]: the training rows that the augmentation predictor refits on."""
    texts: list[ModelInput]
    """The distinct texts, indexed by the three arrays below."""
    row_text_indices: IndexArray
    augmented_text_indices: IndexArray
    """[augmentations, rows], and -1 for a row that no seed augments."""
    off_concept_text_indices: IndexArray


def _draw_training_masks(
    arrays: ConceptArrays, settings: BenchmarkSettings, seed: int
) -> tuple[BoolArray, BoolArray]:
    """Return the training masks and the augmentation masks, both [seeds, rows]."""
    rows = np.flatnonzero(arrays.in_distribution_mask)
    groups, labels = arrays.group_ids[rows], arrays.labels[rows]
    training_masks = np.zeros((settings.seeds, len(arrays.texts)), dtype=bool)
    augmented_masks = np.zeros_like(training_masks)
    # All seeds use one priority order, so their augmented rows overlap and fewer texts are extracted.
    priority = create_random_state(seed, arrays.name, "augmented").random_sample(len(rows))
    for seed_index in range(settings.seeds):
        positions = draw_split_positions(
            groups, labels, 1, create_random_state(seed, arrays.name, seed_index, "training")
        )[0]
        training_indices = np.flatnonzero(positions < settings.protocol.train_fraction)
        training_masks[seed_index, rows[training_indices]] = True
        round_robin_order = np.argsort(
            compute_ranks_within_cells(labels[training_indices], priority[training_indices]), kind="stable"
        )
        augmented_masks[
            seed_index, rows[training_indices[round_robin_order[: settings.predictors.augmentation_rows]]]
        ] = True
    return training_masks, augmented_masks


def build_extraction_layout(concept: Concept, plan: BenchmarkDraft) -> ExtractionLayout:
    """Draw every seed's training rows and list the texts that need activations.

    Args:
        concept: The parsed concept file.
        plan: A draft or a frozen plan.

    Returns:
        The layout, which is the same for every model.

    Raises:
        InputError: `plan` has no `[benchmark]` table.
    """
    settings = plan.benchmark
    if settings is None:
        raise InputError("This study has no probe benchmark.", "Add a [benchmark] table to its draft.")
    arrays = build_concept_arrays(concept)
    training_masks, augmented_masks = _draw_training_masks(arrays, settings, plan.seed)
    index_by_text: dict[ModelInput, int] = {}

    def index_texts(texts: list[ModelInput]) -> IndexArray:
        return np.array([index_by_text.setdefault(text, len(index_by_text)) for text in texts], dtype=np.intp)

    row_text_indices = index_texts(arrays.texts)
    kinds, rows = settings.predictors.augmentations, np.flatnonzero(augmented_masks.any(0))
    augmented_text_indices = np.full((len(kinds), len(arrays.texts)), -1)
    for kind_index, kind in enumerate(kinds):
        augmented_text_indices[kind_index, rows] = index_texts(
            [
                augment_input(arrays.texts[row], kind, plan.seed, settings.activations.special_tokens)
                for row in rows
            ]
        )
    off_concept_text_indices = index_texts(list_off_concept_inputs(arrays.texts))
    return ExtractionLayout(
        arrays,
        settings,
        plan.seed,
        training_masks,
        augmented_masks,
        list(index_by_text),
        row_text_indices,
        augmented_text_indices,
        off_concept_text_indices,
    )


def build_row_layout(concept: Concept, settings: BenchmarkSettings, seed: int) -> ExtractionLayout:
    """Draw the same training rows as `build_extraction_layout`, for activations that already exist.

    Args:
        concept: The parsed concept file.
        settings: The benchmark's settings.
        seed: The plan's seed.

    Returns:
        A layout with one text per row of `concept.rows`, and no augmented or off-concept texts.
    """
    arrays = build_concept_arrays(concept)
    training_masks, augmented_masks = _draw_training_masks(arrays, settings, seed)
    return ExtractionLayout(
        arrays,
        settings,
        seed,
        training_masks,
        np.zeros_like(augmented_masks),
        [row.text for row in concept.rows],
        arrays.original_row_indices,
        np.empty((0, len(arrays.texts)), np.intp),
        np.empty(0, np.intp),
    )
