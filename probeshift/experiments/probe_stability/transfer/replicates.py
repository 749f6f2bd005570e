"""Refitting one concept's probes on jackknife replicates, and on each of its domains.

Seeds and half splits reuse the same rows, so their variance understates the sampling error. A bootstrap would
duplicate rows within a fit, which biases the agreement of two fits. This module therefore uses a
delete-a-group jackknife (Kott 2001): it refits without each tenth of the groups, on the same splits.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from probeshift.data.shifts import IN_DISTRIBUTION
from probeshift.experiments.probe_stability.cells import ConceptMeasurement, build_trained_probes
from probeshift.experiments.probe_stability.comparisons import build_shift_comparison
from probeshift.experiments.probe_stability.concept_arrays import BoolArray, ConceptArrays, IndexArray
from probeshift.experiments.probe_stability.ground_truth import GroundTruthEvaluator
from probeshift.experiments.probe_stability.metrics import round_values_for_storage
from probeshift.experiments.probe_stability.records import (
    BLOCK_COUNT,
    REPLICATES_CELL_SUFFIX,
    DomainTransfer,
    ReplicateRow,
    ScoredGroups,
)
from probeshift.experiments.probe_stability.seed_split import (
    ConceptActivations,
    SplitNotMeasurableError,
    build_seed_split,
)
from probeshift.experiments.probe_stability.splits import create_random_state, draw_split_positions
from probeshift.experiments.probe_stability.unit_inputs import ExtractionLayout


def _draw_block_indices(layout: ExtractionLayout) -> IndexArray:
    """Return each row's block [rows]. Blocks depend on no model or site, so differences between them are paired."""
    arrays = layout.concept_arrays
    strata = arrays.labels.copy()
    for shift_number, rows in enumerate(arrays.shift_masks.values(), 1):
        strata[rows & (arrays.source_row_indices < 0)] += shift_number * len(arrays.class_names)
    random_state = create_random_state(layout.seed, arrays.name, "jackknife")
    positions = draw_split_positions(arrays.group_ids, strata, 1, random_state)[0]
    return np.asarray(positions * BLOCK_COUNT, dtype=np.intp)


def _draw_domain_training_masks(layout: ExtractionLayout, domain: str) -> BoolArray:
    """Return masks [seeds, rows] of `train_fraction` of the groups of `domain`."""
    if domain == IN_DISTRIBUTION:
        return layout.training_masks
    arrays = layout.concept_arrays
    rows = np.flatnonzero(arrays.shift_masks[domain])
    masks = np.zeros_like(layout.training_masks)
    random_state = create_random_state(layout.seed, arrays.name, "domain training", domain)
    positions = draw_split_positions(arrays.group_ids[rows], arrays.labels[rows], len(masks), random_state)
    masks[:, rows] = positions < layout.settings.protocol.train_fraction
    return masks


def _measure_domain(activations: ConceptActivations, domain: str) -> dict[str, DomainTransfer]:
    """Train on `domain` with its own scaler, test on every domain, and return the results by estimator."""
    layout = replace(
        activations.layout,
        training_masks=_draw_domain_training_masks(activations.layout, domain),
        augmented_masks=np.zeros_like(activations.layout.augmented_masks),
    )
    activations, domain_masks = replace(activations, layout=layout), layout.concept_arrays.domain_masks
    shape = 1 + len(domain_masks), layout.settings.seeds
    values: dict[str, np.ndarray] = defaultdict(lambda: np.full(shape, np.nan))
    for seed_index in range(layout.settings.seeds):
        try:
            split = build_seed_split(activations, seed_index)
        except SplitNotMeasurableError:
            continue
        for probe in build_trained_probes(activations, split):
            evaluator = GroundTruthEvaluator(split, probe)
            values[probe.fitter.estimator][:, seed_index] = [
                probe.cross_validated_accuracy,
                *(
                    evaluator.score_rows(split.list_evaluation_rows(mask))[0]
                    for mask in domain_masks.values()
                ),
            ]
    return {
        estimator: DomainTransfer(
            training_accuracy=round_values_for_storage(values[estimator][0]),
            accuracy=dict(
                zip(domain_masks, map(round_values_for_storage, values[estimator][1:]), strict=True)
            ),
        )
        for estimator in layout.settings.estimators
    }


def _count_groups(arrays: ConceptArrays, rows: IndexArray) -> tuple[int, int]:
    """Return the group count of the rarest class in `rows`, and the maximum number of classes in one group."""
    group_ids, labels = np.unique([arrays.group_ids[rows], arrays.labels[rows]], axis=1)
    group_counts = np.bincount(labels, minlength=len(arrays.class_names))
    class_counts = np.unique(group_ids, return_counts=True)[1]
    return int(group_counts.min()), int(class_counts.max(initial=1))


def _count_scored_groups(activations: ConceptActivations) -> dict[str, ScoredGroups]:
    """Return each domain's worst counts over the seeds that score every class of it."""
    arrays = activations.layout.concept_arrays
    counts: dict[str, list[tuple[int, int, int]]] = {domain: [] for domain in arrays.domain_masks}
    for seed_index in range(activations.layout.settings.seeds):
        try:
            split = build_seed_split(activations, seed_index)
        except SplitNotMeasurableError:
            continue
        sides = {IN_DISTRIBUTION: [split.list_evaluation_rows(arrays.in_distribution_mask)] * 2}
        for shift in arrays.shift_masks:
            with suppress(SplitNotMeasurableError):
                comparison = build_shift_comparison(split, shift)
                sides[shift] = [comparison.reference_rows, comparison.shifted_rows]
        for domain, side_rows in sides.items():
            (id_count, id_classes), (ood_count, ood_classes) = (
                _count_groups(arrays, rows) for rows in side_rows
            )
            if id_count and ood_count:
                counts[domain].append((id_count, ood_count, max(id_classes, ood_classes)))
    return {
        domain: ScoredGroups(
            id_count=min((seed_counts[0] for seed_counts in by_seed), default=0),
            ood_count=min((seed_counts[1] for seed_counts in by_seed), default=0),
            classes_per_group=max((seed_counts[2] for seed_counts in by_seed), default=0),
        )
        for domain, by_seed in counts.items()
    }


@torch.inference_mode()
def measure_replicates(measurement: ConceptMeasurement) -> list[ReplicateRow]:
    """Repeat a measurement without each block of groups, and fit the domain matrix.

    Args:
        measurement: The measurement on the whole sample.

    Returns:
        One row per estimator. `jackknife.ProbeSeries` turns rows into metrics and intervals.
    """
    activations, arrays = measurement.activations, measurement.concept_arrays
    estimators, retained_mask, site = (
        measurement.settings.estimators,
        activations.retained_row_mask,
        activations.site,
    )
    samples = {estimator: [measurement.build_sample(estimator)] for estimator in estimators}
    block_indices = _draw_block_indices(activations.layout)
    for block in range(BLOCK_COUNT):
        reduced = replace(activations, retained_row_mask=retained_mask & (block_indices != block))
        replicate = ConceptMeasurement(reduced, with_controls=False)
        for estimator in estimators:
            samples[estimator].append(replicate.build_sample(estimator))
    transfers = {domain: _measure_domain(activations, domain) for domain in arrays.domain_masks}
    scored_groups = _count_scored_groups(activations)
    return [
        ReplicateRow(
            cell=site.build_probe_cell_id(activations.model, arrays.name, estimator) + REPLICATES_CELL_SUFFIX,
            model=activations.model,
            concept=arrays.name,
            estimator=estimator,
            layer=site.layer,
            pooling=site.pooling,
            scored_groups=scored_groups,
            samples=samples[estimator],
            domains={domain: by_estimator[estimator] for domain, by_estimator in transfers.items()},
        )
        for estimator in estimators
    ]
