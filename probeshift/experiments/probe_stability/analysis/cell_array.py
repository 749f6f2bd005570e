"""Cells as arrays of shape (concepts, models, shift types, estimators, layers, poolings), with NaN for no value."""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np

from probeshift.data.pins import ConceptRole
from probeshift.data.shifts import get_stratum_shift_type
from probeshift.experiments.probe_stability.analysis.summary import CellSummary, ComparisonAxis, ProbeSummary
from probeshift.experiments.probe_stability.plan_view import BenchmarkPlan
from probeshift.stats.bootstrap import Float64Array
from probeshift.stats.jackknife import BoolArray
from probeshift.stats.rank_correlation import IndexArray

CONCEPT_AXIS, MODEL_AXIS, SHIFT_TYPE_AXIS, ESTIMATOR_AXIS, LAYER_AXIS, POOLING_AXIS = range(6)
LEVEL_AXES = MODEL_AXIS, SHIFT_TYPE_AXIS, ESTIMATOR_AXIS, LAYER_AXIS, POOLING_AXIS
AXES_BY_NAME: dict[ComparisonAxis, int] = {
    "estimators": ESTIMATOR_AXIS,
    "models": MODEL_AXIS,
    "layers": LAYER_AXIS,
}
"""The axes across which H4 and H6 compare."""

type StratumIndex = tuple[int | slice, ...]
"""An index into a cell array that selects one stratum."""

# Equal means must be equal floats, or a tie would be ranked by its rounding error.
_MEAN_DIGITS = 10


def mask_along_axis(values: Float64Array, axis: int, mask: Sequence[bool] | BoolArray) -> Float64Array:
    """Return `values` with NaN wherever the 1-D `mask` is false along `axis`."""
    shape = [-1 if other == axis else 1 for other in range(values.ndim)]
    return np.where(np.asarray(mask, dtype=bool).reshape(shape), values, np.nan)


def propagate_nans(values: Float64Array, *others: Float64Array) -> Float64Array:
    """Return `values` with NaN wherever any of `others` is NaN. The arrays are broadcast."""
    for other in others:
        values = np.where(np.isnan(other), np.nan, values)
    return values


def compute_nan_mean(values: Float64Array, axis: int | tuple[int, ...]) -> Float64Array:
    """Return the mean of the finite values along `axis`, or NaN if there are none."""
    with np.errstate(invalid="ignore"):
        mean: Float64Array = np.nansum(values, axis=axis) / np.isfinite(values).sum(axis=axis)
    return mean.round(_MEAN_DIGITS)


def compute_concept_means(values: Float64Array) -> Float64Array:
    """Return each concept's mean over its finite cells, with shape (concepts,)."""
    return compute_nan_mean(values, tuple(range(1, values.ndim)))


def _average_by_index(values: Float64Array, indices: IndexArray, size: int) -> Float64Array:
    """Return the mean of the finite `values` at each of `size` indices, or NaN where there are none."""
    finite = np.isfinite(values)
    sums, counts = (
        np.bincount(indices[finite], values[finite], size),
        np.bincount(indices[finite], None, size),
    )
    means: Float64Array = sums / np.where(counts > 0, counts, np.nan)
    return means.round(_MEAN_DIGITS)


class CellArray:
    """The cells and probes of the concepts with one role. It holds no data of the other role.

    Attributes:
        families: For each concept, the index of its family.
        units: For each concept, the index of its resampling unit: its family, unless there are too many.
        layers_by_model: Each model's blocks. Models of different depth line up by the index in this list.
    """

    pooled_axes: ClassVar[tuple[int, ...]] = ()
    """The axes whose levels share a stratum."""
    max_unit_count: ClassVar[int] = 100
    """Further families join earlier ones in a unit, so that the jackknife's cost stays linear in the concepts."""
    get_shift_level = staticmethod(get_stratum_shift_type)

    def __init__(
        self,
        plan: BenchmarkPlan,
        role: ConceptRole,
        cells: Sequence[CellSummary],
        probes: Sequence[ProbeSummary],
    ) -> None:
        assert plan.benchmark is not None
        pins = sorted((pin for pin in plan.pins.concepts if pin.role == role), key=lambda pin: pin.name)
        self.concepts = [pin.name for pin in pins]
        self.class_counts = np.array([len(pin.classes) for pin in pins], dtype=np.float64)
        family_names, self.families = np.unique([pin.get_family() for pin in pins], return_inverse=True)
        self.family_count = len(family_names)
        self.units = self.families % self.max_unit_count
        self.unit_count = min(self.family_count, self.max_unit_count)
        self.models = sorted(plan.pins.models, key=lambda pin: (pin.parameters, pin.id))
        self.shift_types = sorted({self.get_shift_level(shift) for pin in pins for shift in pin.shifts})
        self.estimators: list[str] = sorted(plan.benchmark.estimators)
        self.layers_by_model = {pin.id: plan.pins.get_layers(pin.id) for pin in self.models}
        self.poolings: list[str] = list(plan.benchmark.activations.list_poolings())
        self.shape = (len(pins), *(len(self.list_level_names(axis)) for axis in LEVEL_AXES))
        self.probe_shape = tuple(
            1 if axis == SHIFT_TYPE_AXIS else size for axis, size in enumerate(self.shape)
        )
        self.cells = [cell for cell in cells if cell.role == role]
        self.probes = [probe for probe in probes if probe.role == role]
        self._field_values: dict[str, Float64Array] = {}

    def list_level_names(self, axis: int) -> list[str]:
        """Return the name of each level of `axis`. A layer's name lists its distinct blocks, in model order."""
        if axis == LAYER_AXIS:
            levels = zip(*self.layers_by_model.values(), strict=True)
            return ["layer " + "/".join(map(str, dict.fromkeys(blocks))) for blocks in levels]
        return {
            MODEL_AXIS: [pin.id for pin in self.models],
            SHIFT_TYPE_AXIS: self.shift_types,
            ESTIMATOR_AXIS: self.estimators,
            POOLING_AXIS: self.poolings,
        }[axis]

    def _compute_flat_indices(
        self, records: Sequence[CellSummary | ProbeSummary], shape: tuple[int, ...]
    ) -> IndexArray:
        concept_indices = {name: index for index, name in enumerate(self.concepts)}
        model_indices = {pin.id: index for index, pin in enumerate(self.models)}
        indices = [
            (
                concept_indices[record.concept],
                model_indices[record.model],
                self.shift_types.index(self.get_shift_level(record.shift))
                if isinstance(record, CellSummary)
                else 0,
                self.estimators.index(record.estimator),
                # Format 1 results name neither, and have one of each.
                self.layers_by_model[record.model].index(record.layer) if record.layer else 0,
                self.poolings.index(record.pooling) if record.pooling else 0,
            )
            for record in records
        ]
        if not indices:
            return np.zeros(0, dtype=np.intp)
        return np.asarray(np.ravel_multi_index(tuple(np.array(indices).T), shape), dtype=np.intp)

    @cached_property
    def _cell_indices(self) -> IndexArray:
        return self._compute_flat_indices(self.cells, self.shape)

    @cached_property
    def _probe_indices(self) -> IndexArray:
        return self._compute_flat_indices(self.probes, self.probe_shape)

    def _get_field_values(self, field: str) -> Float64Array:
        if field not in self._field_values:
            self._field_values[field] = np.array(
                [getattr(cell, field) for cell in self.cells], dtype=np.float64
            )
        return self._field_values[field]

    def build_measure_array(self, field: str, *required_fields: str) -> Float64Array:
        """Return a cell field as an array, averaging the shifts of each shift type.

        Args:
            field: A field of `CellSummary`.
            required_fields: Cells that lack any of these are excluded, so compared fields average the same shifts.

        Returns:
            An array of shape `shape`.
        """
        values = propagate_nans(*map(self._get_field_values, (field, *required_fields)))
        return _average_by_index(values, self._cell_indices, int(np.prod(self.shape))).reshape(self.shape)

    def build_probe_array(self, values: Sequence[float | None]) -> Float64Array:
        """Return `values`, one per element of `probes`, with shape `probe_shape`."""
        array = np.full(self.probe_shape, np.nan)
        array.flat[self._probe_indices] = np.array(values, dtype=np.float64)
        return array

    def list_probe_values(self, array: Float64Array) -> list[float]:
        """Return the element of `array` for each of `probes`: the inverse of `build_probe_array`."""
        values: list[float] = array.ravel()[self._probe_indices].tolist()
        return values

    def build_predictor_array(self, name: str) -> Float64Array:
        """Return the scores of the predictor `name`, with shape `probe_shape`."""
        return self.build_probe_array([probe.predictors.get(name) for probe in self.probes])

    def compute_family_means(self, values: Float64Array) -> Float64Array:
        """Average `values` within each concept and then each family, omitting families with no finite value."""
        means = _average_by_index(compute_concept_means(values), self.families, self.family_count)
        return means[np.isfinite(means)]

    def count_stratum_families(self, values: Float64Array) -> IndexArray:
        """Return the number of families with a finite value in each stratum. Concept and pooled axes have size 1."""
        finite = np.isfinite(values).any(axis=self.pooled_axes, keepdims=True)
        is_present = np.zeros((self.family_count, *finite.shape[1:]), dtype=bool)
        np.logical_or.at(is_present, self.families, finite)
        counts: IndexArray = is_present.sum(axis=CONCEPT_AXIS, keepdims=True)
        return counts

    def compute_usable_mask(self, target: Float64Array, min_families: int) -> BoolArray:
        """Return whether each stratum of `target` has `min_families` families and is not constant."""
        axes = CONCEPT_AXIS, *self.pooled_axes
        maximum = np.fmax.reduce(target, axis=axes, keepdims=True, initial=-np.inf)
        minimum = np.fmin.reduce(target, axis=axes, keepdims=True, initial=np.inf)
        is_usable: BoolArray = (maximum > minimum) & (self.count_stratum_families(target) >= min_families)
        return is_usable

    def list_usable_strata(self, target: Float64Array, min_families: int) -> list[StratumIndex]:
        """Return the index of each usable stratum of `target`."""
        full_axes = CONCEPT_AXIS, *self.pooled_axes
        return [
            tuple(slice(None) if axis in full_axes else level for axis, level in enumerate(levels))
            for levels in np.argwhere(self.compute_usable_mask(target, min_families)).tolist()
        ]

    def mask_unusable_strata(self, target: Float64Array, min_families: int) -> Float64Array:
        """Return `target` with NaN outside its usable strata."""
        return np.where(self.compute_usable_mask(target, min_families), target, np.nan)
