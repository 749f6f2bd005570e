"""A concept's scored rows as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probeshift.data.concept import Concept
from probeshift.data.messages import Conversation
from probeshift.data.shifts import IN_DISTRIBUTION

BoolArray = NDArray[np.bool_]
IndexArray = NDArray[np.intp]
FloatArray = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class ConceptArrays:
    """Arrays with one entry per row that the entailment filter retained."""

    name: str
    class_names: list[str]
    texts: list[str | Conversation]
    original_row_indices: IndexArray
    """Each row's index in `Concept.rows`."""
    labels: IndexArray
    group_ids: IndexArray
    item_ids: IndexArray
    """A row without an item gets a unique id."""
    source_row_indices: IndexArray
    """For a rewrite, the in-distribution row that it rewords. Otherwise -1."""
    in_distribution_mask: BoolArray
    shift_masks: dict[str, BoolArray]
    """Each shift's rows, sorted by name, including shifts whose rows all failed the filter."""

    @property
    def domain_masks(self) -> dict[str, BoolArray]:
        """The in-distribution rows under `none`, followed by `shift_masks`."""
        return {IN_DISTRIBUTION: self.in_distribution_mask, **self.shift_masks}


def _encode_names(names: Sequence[str]) -> IndexArray:
    code_by_name = {name: index for index, name in enumerate(sorted(set(names)))}
    return np.array([code_by_name[name] for name in names], dtype=np.intp)


def build_concept_arrays(concept: Concept) -> ConceptArrays:
    """Encode a concept's retained rows.

    Args:
        concept: The parsed concept file.

    Returns:
        Its labels, groups and items as integer codes, assigned in sorted order, and its shifts as masks.
    """
    rows, classes = concept.retained_rows, concept.classes
    masks = {
        shift: np.array([row.shift == shift for row in rows], dtype=bool)
        for shift in sorted({row.shift for row in concept.rows} | {IN_DISTRIBUTION})
    }
    in_distribution = masks.pop(IN_DISTRIBUTION)
    item_ids = _encode_names(
        [f"row {index}" if row.item is None else f"item {row.item}" for index, row in enumerate(rows)]
    )
    source_row_by_item = np.full(len(rows), -1)
    sourced_items, first_indices = np.unique(item_ids[in_distribution], return_index=True)
    source_row_by_item[sourced_items] = np.flatnonzero(in_distribution)[first_indices]
    sources = np.where(in_distribution, -1, source_row_by_item[item_ids])
    group_ids = _encode_names([row.group for row in rows])
    label_by_name = {name: index for index, name in enumerate(classes)}
    return ConceptArrays(
        name=concept.name,
        class_names=classes,
        texts=[row.model_input for row in rows],
        original_row_indices=np.flatnonzero([row.entailed is not False for row in concept.rows]),
        labels=np.array([label_by_name[row.label] for row in rows], dtype=np.intp),
        # A rewrite inherits its source's group, so that no split separates them.
        group_ids=np.where(sources >= 0, group_ids[sources], group_ids),
        item_ids=item_ids,
        source_row_indices=sources,
        in_distribution_mask=in_distribution,
        shift_masks=masks,
    )
