"""The data that the statistics exclude, each with its reason."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

import numpy as np

from probeshift.experiments.notes import render_format_1_text
from probeshift.experiments.probe_stability.analysis import reasons
from probeshift.experiments.probe_stability.analysis.cell_array import (
    LAYER_AXIS,
    MODEL_AXIS,
    POOLING_AXIS,
    CellArray,
)
from probeshift.experiments.probe_stability.analysis.context import AnyContext
from probeshift.experiments.probe_stability.analysis.summary import Exclusion


def list_exclusions(context: AnyContext) -> list[Exclusion]:
    """Return the excluded estimators, strata, cells and items of the held-out concepts, in that order."""
    if not context.cell_array.concepts:
        return []
    exclusions = list(_iter_excluded_estimators(context))
    for measure in (*context.targets, "retention"):
        exclusions += _iter_excluded_strata(context, measure)
    return [*exclusions, *_iter_excluded_cells(context.cell_array), *_iter_excluded_items(context.cell_array)]


def _iter_excluded_estimators(context: AnyContext) -> Iterator[Exclusion]:
    tolerance = context.benchmark.protocol.placebo_tolerance
    for placebo in context.placebo_results:
        if not placebo.passed:
            reason = (
                reasons.PLACEBO_FAILED.format(rotation=placebo.rotation.estimate, tolerance=tolerance)
                if placebo.rotation
                else reasons.PLACEBO_MISSING.format()
            )
            yield Exclusion(what="estimator", name=placebo.estimator, of="rotation", reason=reason)


def _iter_excluded_strata(context: AnyContext, measure: str) -> Iterator[Exclusion]:
    cell_array, min_concepts = context.cell_array, context.benchmark.min_concepts
    values = cell_array.build_measure_array(measure)
    [family_counts] = cell_array.count_stratum_families(values)
    [is_usable] = cell_array.compute_usable_mask(values, min_concepts)

    def build_exclusion(what: Literal["shift type", "stratum"], name: str, family_count: int) -> Exclusion:
        reason = reasons.TOO_FEW_CONCEPTS.format(count=int(family_count), min_concepts=min_concepts)
        if family_count >= min_concepts:
            reason = reasons.CONSTANT_TARGET.format()
        return Exclusion(what=what, name=name, of=measure, reason=reason)

    for shift_type_index, shift_type in enumerate(cell_array.shift_types):
        if not is_usable[:, shift_type_index].any():
            yield build_exclusion("shift type", shift_type, family_counts[:, shift_type_index].max())
            continue
        for estimator_index, estimator in enumerate(cell_array.estimators):
            name = f"{shift_type} under {estimator}"
            counts, usable_mask = (
                array[:, shift_type_index, estimator_index] for array in (family_counts, is_usable)
            )
            if not usable_mask.any():
                yield build_exclusion("stratum", name, counts.max())
                continue
            for indices in np.argwhere(~usable_mask).tolist():
                yield build_exclusion(
                    "stratum", f"{name} in {_format_levels(cell_array, indices)}", counts[*indices]
                )


def _format_levels(cell_array: CellArray, indices: list[int]) -> str:
    """Name a model, a layer and a pooling by their `indices`, omitting each axis that has one level."""
    names_by_axis = map(cell_array.list_level_names, (MODEL_AXIS, LAYER_AXIS, POOLING_AXIS))
    return ", ".join(
        names[index] for names, index in zip(names_by_axis, indices, strict=True) if len(names) > 1
    )


def _iter_excluded_cells(cell_array: CellArray) -> Iterator[Exclusion]:
    counts = Counter((cell.estimator, cell.reason) for cell in cell_array.cells if cell.reason)
    # The format 1 wording never changes, so rewording a reason does not reorder stored results.
    for estimator, reason in sorted(counts, key=lambda key: (key[0], render_format_1_text(key[1]))):
        yield Exclusion(
            what="cells", name=estimator, of="rotation", reason=reason, count=counts[estimator, reason]
        )
    missing_retention_counts = Counter(cell.estimator for cell in cell_array.cells if cell.retention is None)
    for estimator, count in sorted(missing_retention_counts.items()):
        yield Exclusion(
            what="cells", name=estimator, of="retention", reason=reasons.NO_RETENTION.format(), count=count
        )


def _iter_excluded_items(cell_array: CellArray) -> Iterator[Exclusion]:
    # All estimators of a concept and model use the same activations, so each dropped item is counted once.
    dropped_counts = {(probe.model, probe.concept): probe.dropped_items for probe in cell_array.probes}
    for model in cell_array.models:
        if count := sum(dropped_counts.get((model.id, concept), 0) for concept in cell_array.concepts):
            reason = reasons.TOKEN_LIMIT.format()
            yield Exclusion(what="items", name=model.id, of="everything", reason=reason, count=count)
