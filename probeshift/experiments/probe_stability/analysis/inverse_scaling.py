"""The inverse-scaling analysis (arXiv 2605.27958): accuracy drop as a function of model size."""

import numpy as np
lazy from scipy.special import stdtr, stdtrit

from probeshift.experiments.probe_stability.analysis import reasons
from probeshift.experiments.probe_stability.analysis.cell_array import (
    CONCEPT_AXIS,
    MODEL_AXIS,
    compute_nan_mean,
    mask_along_axis,
    propagate_nans,
)
from probeshift.experiments.probe_stability.analysis.context import AnyContext
from probeshift.experiments.probe_stability.analysis.summary import InverseScalingResult, SizeSlope
from probeshift.stats.bootstrap import Float64Array
from probeshift.stats.estimate import Estimate, round_significant_digits
from probeshift.stats.rank_correlation import IndexArray
from probeshift.stats.regression import fit_clustered_slope

# Drops have five decimals, so residuals under this are the rounding error of an exact fit.
_ROUNDING_TOLERANCE = 1e-9


def _center_over_models(values: Float64Array) -> Float64Array:
    """Subtract the mean over models, which removes a fixed effect per concept and level of the other axes."""
    return values - np.expand_dims(compute_nan_mean(values, MODEL_AXIS), MODEL_AXIS)


def fit_size_slope(
    drop: Float64Array, log_size: Float64Array, families: IndexArray, min_families: int, confidence: float
) -> SizeSlope | None:
    """Fit the within-concept slope, with errors clustered by concept family (Liang and Zeger 1986).

    Args:
        drop: Accuracy drops, with the axes of `CellArray`.
        log_size: The log10 parameter counts, with size 1 along every axis but the models.
        families: The index of each concept's family, with shape (concepts,).
        min_families: The minimum number of concept families with two model sizes.
        confidence: The confidence level.

    Returns:
        None if there are too few families.
    """
    x, y = _center_over_models(propagate_nans(log_size, drop)), _center_over_models(drop)
    finite = np.isfinite(x) & (
        np.abs(np.nan_to_num(x)).max(axis=MODEL_AXIS, keepdims=True) > _ROUNDING_TOLERANCE
    )
    concept_indices = np.nonzero(finite)[CONCEPT_AXIS]
    concepts, clusters = len(np.unique(concept_indices)), families[concept_indices]
    if len(np.unique(clusters)) < min_families:
        return None

    slope, standard_error = fit_clustered_slope(x[finite], y[finite], clusters)
    if not standard_error > _ROUNDING_TOLERANCE:
        return SizeSlope(
            slope=Estimate.from_unrounded(slope, slope, slope), p=None, concepts=concepts, cells=len(clusters)
        )
    degrees_of_freedom = len(np.unique(clusters)) - 1
    half_width = stdtrit(degrees_of_freedom, (1 + confidence) / 2) * standard_error
    return SizeSlope(
        slope=Estimate.from_unrounded(slope, slope - half_width, slope + half_width),
        p=round_significant_digits(2 * stdtr(degrees_of_freedom, -abs(slope) / standard_error)),
        concepts=concepts,
        cells=len(clusters),
    )


def _interpret_slopes(
    id_trained: SizeSlope | None, mixed: SizeSlope | None, difference: SizeSlope | None
) -> str:
    if id_trained is None:
        return reasons.SCALING_TOO_FEW_CONCEPTS.format()
    if id_trained.slope.upper < 0:
        return reasons.SCALING_DECREASING.format()
    if id_trained.slope.lower <= 0:
        return reasons.SCALING_NO_TREND.format()
    if mixed is None or difference is None:
        return reasons.SCALING_NO_COMPARISON.format()
    # One slope being significant and the other not would be no evidence that they differ.
    if difference.slope.lower <= 0:
        return reasons.SCALING_NOT_REDUCED.format()
    if mixed.slope.lower > 0:
        return reasons.SCALING_PARTLY_REDUCED.format()
    return reasons.SCALING_FULLY_REDUCED.format()


def analyze_inverse_scaling(context: AnyContext) -> list[InverseScalingResult]:
    """Return one result per model family that has at least two sizes."""
    cell_array = context.cell_array
    log_size = np.log10([max(1, model.parameters) for model in cell_array.models]).reshape(1, -1, 1, 1, 1, 1)
    mixed = cell_array.build_measure_array("mixed_drop", "accuracy_drop")
    drops = (
        cell_array.build_measure_array("accuracy_drop"),
        mixed,
        cell_array.build_measure_array("accuracy_drop", "mixed_drop") - mixed,
    )
    results = []
    for family in sorted({model.family for model in cell_array.models}):
        models = [model for model in cell_array.models if model.family == family]
        if len({model.parameters for model in models}) < 2:
            continue
        family_mask = [model.family == family for model in cell_array.models]
        id_trained, mixed_trained, difference = (
            fit_size_slope(
                mask_along_axis(drop, MODEL_AXIS, family_mask),
                log_size,
                cell_array.families,
                context.benchmark.min_concepts,
                context.plan.hypotheses.confidence,
            )
            for drop in drops
        )
        results.append(
            InverseScalingResult(
                family=family,
                models=[model.id for model in models],
                id_trained=id_trained,
                mixed_trained=mixed_trained,
                difference=difference,
                reading=_interpret_slopes(id_trained, mixed_trained, difference),
            )
        )
    return results
