"""The rank errors of PAC and of one of its components, and their effect sizes."""

from collections.abc import Callable

import numpy as np

from probeshift.experiments.probe_stability.analysis.cell_array import (
    CellArray,
    compute_concept_means,
    propagate_nans,
)
from probeshift.experiments.probe_stability.analysis.context import AnyContext
from probeshift.experiments.probe_stability.analysis.summary import PacComparison
from probeshift.stats.bootstrap import Float64Array
from probeshift.stats.effect_sizes import compute_cliffs_delta, compute_cohens_d, compute_wilcoxon_p_value
from probeshift.stats.estimate import Estimate, round_for_storage
from probeshift.stats.jackknife import JackknifeStatistic
from probeshift.stats.rank_correlation import compute_centered_ranks


def compute_rank_errors(
    cell_array: CellArray, scores: Float64Array, stability: Float64Array, min_families: int
) -> Float64Array:
    """Compute each cell's absolute rank error, as a fraction of its stratum's cell count.

    Args:
        cell_array: Defines the strata.
        scores: Shape `cell_array.probe_shape`.
        stability: Shape `cell_array.shape`, with NaN for missing cells.
        min_families: A stratum with fewer families is excluded.

    Returns:
        Shape `cell_array.shape`, with NaN outside the usable strata.
    """
    errors, scores = np.full(stability.shape, np.nan), np.broadcast_to(scores, stability.shape)
    for index in cell_array.list_usable_strata(stability, min_families):
        finite = np.isfinite(stability[index])
        score_ranks, target_ranks = (
            compute_centered_ranks(values[index][finite]) for values in (scores, stability)
        )
        errors[index][finite] = np.abs(score_ranks - target_ranks) / finite.sum()
    return errors


def _estimate_cliffs_delta(context: AnyContext, first: Float64Array, second: Float64Array) -> Estimate:
    family_count = len(first)
    counts = np.hstack([np.ones((family_count, 1)), 1 - np.eye(family_count)])
    delta = JackknifeStatistic(
        values=compute_cliffs_delta(first, second, counts),
        unit_mask=np.ones(family_count, dtype=bool),
        bootstrap=context.bootstrap,
        max_magnitude=1,
    )
    return delta.compute_interval(context.plan.hypotheses.confidence)


def compare_with_pac(
    context: AnyContext,
    component: str,
    estimate_cliffs_delta: Callable[
        [AnyContext, Float64Array, Float64Array], Estimate
    ] = _estimate_cliffs_delta,
) -> PacComparison | None:
    """Compare the family means of the rank errors of PAC and of `component`.

    Args:
        context: The held-out data.
        component: A predictor's name.
        estimate_cliffs_delta: Returns the interval for two paired samples, under the context's method.

    Returns:
        None if the two have no usable stratum in common.
    """
    cell_array, score_arrays = context.cell_array, (context.get_scores("pac"), context.get_scores(component))
    stability = propagate_nans(context.compute_stability(context.benchmark.target), *score_arrays)
    cell_errors = [
        compute_rank_errors(cell_array, scores, stability, context.benchmark.min_concepts)
        for scores in score_arrays
    ]
    pac_errors, component_errors = map(cell_array.compute_family_means, cell_errors)
    if not len(pac_errors):
        return None
    improvements = (component_errors - pac_errors).round(8)
    return PacComparison(
        part=component,
        concepts=int(np.isfinite(compute_concept_means(cell_errors[0])).sum()),
        pac_error=round_for_storage(pac_errors.mean()),
        part_error=round_for_storage(component_errors.mean()),
        cliffs_delta=estimate_cliffs_delta(context, component_errors, pac_errors),
        cohens_d=compute_cohens_d(component_errors, pac_errors),
        p_pac_better=compute_wilcoxon_p_value(improvements),
        p_part_better=compute_wilcoxon_p_value(-improvements),
    )
