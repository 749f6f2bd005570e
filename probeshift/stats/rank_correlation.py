"""Spearman's rho, partial Spearman and Kendall's tau-b, on a sample and without each of its units.

A centered rank is half a sum of pairwise signs, so deleting a unit subtracts that unit's signs and nothing is
sorted again. Every sum is of integers and is exact, so results do not depend on the linear algebra library.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from probeshift.stats.bootstrap import Float64Array

IndexArray = NDArray[np.intp]
IntegerArray = NDArray[np.signedinteger]

# Sums of squared doubled ranks reach a third of the cubed sample size; float32 holds integers up to 2^24.
_MAX_FLOAT32_SAMPLE_SIZE = 360
_MAX_BLOCK_ELEMENTS = 2_000_000
# A residual variance below this fraction of the total is rounding error.
_COLLINEARITY_TOLERANCE = 1e-9
# Values of rho that differ by less than this differ only by rounding error, and are tied.
_TIE_TOLERANCE = 1e-9


def compute_centered_ranks(values: Float64Array) -> Float64Array:
    """Return the midranks of `values` minus their mean, with shape (n,)."""
    ordered = np.sort(values)
    ranks: Float64Array = (
        ordered.searchsorted(values) + ordered.searchsorted(values, "right") - len(values)
    ) / 2
    return ranks


def _divide_by_sqrt(numerator: Float64Array, squared_denominator: Float64Array) -> Float64Array:
    """Return the quotient, or 0 where `squared_denominator` is not positive."""
    denominator = np.sqrt(np.where(squared_denominator > 0, squared_denominator, np.inf))
    quotient: Float64Array = numerator / denominator
    return quotient


class JackknifeRankCorrelator:
    """Correlates scores with one target. Replicate 0 is the whole sample, and replicate 1 + u omits unit u."""

    def __init__(
        self, target: Float64Array, controls: Float64Array, units: IndexArray, unit_count: int
    ) -> None:
        """`target` and `units` have shape (n,), and `controls` has shape (controls, n)."""
        sample_size = len(target)
        self._integer_type = np.int16 if sample_size < 2**15 else np.int32
        self._float_type: type[np.floating[Any]] = (
            np.float32 if sample_size <= _MAX_FLOAT32_SAMPLE_SIZE else np.float64
        )
        is_deleted = np.arange(-1, unit_count)[:, None] == units
        row_offsets = np.r_[0, is_deleted.sum(axis=1).cumsum()]
        self._deletions = csr_array(
            (np.ones(sample_size, dtype=self._integer_type), units.argsort(), row_offsets),
            shape=is_deleted.shape,
        )
        self._retained = (~is_deleted).astype(self._integer_type)
        signs = self._compute_signs(np.vstack([controls, target]))
        self._target_signs = signs[:, -1:]
        self._fixed_ranks = self._sum_retained(signs).astype(self._float_type).transpose(0, 2, 1)
        self._fixed_products = (self._fixed_ranks.transpose(0, 2, 1) @ self._fixed_ranks).astype(np.float64)

    def _compute_signs(self, values: Float64Array) -> IntegerArray:
        """Return sign(values[v, i] - values[v, j]), with shape (j, v, i)."""
        codes = np.array([np.sort(row).searchsorted(row) for row in values], dtype=self._integer_type)
        differences = np.subtract(codes[None], codes.T[:, :, None], order="C")
        signs: IntegerArray = np.clip(differences, -1, 1, out=differences)
        return signs

    def _sum_retained(self, terms: IntegerArray) -> IntegerArray:
        """Sum `terms` (j, v, i) over each replicate's j, with shape (replicates, v, i) and 0 for a deleted i."""
        deleted_sums = (self._deletions @ terms.reshape(len(terms), -1)).reshape(-1, *terms.shape[1:])
        sums: IntegerArray = np.subtract(deleted_sums.sum(axis=0, dtype=terms.dtype), deleted_sums)
        sums *= self._retained[:, None]
        return sums

    def _sum_retained_pairs(self, terms: IntegerArray) -> Float64Array:
        """Sum `terms` (j, v, i) over each replicate's pairs, with shape (replicates, v)."""
        sums = self._sum_retained(terms).astype(self._float_type)
        totals: Float64Array = (sums @ np.ones(sums.shape[-1], dtype=self._float_type)).astype(np.float64)
        return totals

    def _compute_partial_rho(self, signs: IntegerArray) -> list[Float64Array]:
        """Return rho, (replicates, scores), given no control, the first, the first two, and so on."""
        ranks = self._sum_retained(signs).astype(self._float_type)
        cross = (ranks @ self._fixed_ranks).astype(np.float64)
        squares = np.einsum("rvi,rvi->rv", ranks, ranks).astype(np.float64)
        fixed = self._fixed_products
        min_squares = _COLLINEARITY_TOLERANCE * squares
        min_fixed_squares = _COLLINEARITY_TOLERANCE * fixed.diagonal(axis1=1, axis2=2)
        stages = []
        for index in range(fixed.shape[1]):
            varies = (squares > min_squares) & (fixed[:, -1, -1] > min_fixed_squares[:, -1])[:, None]
            stages.append(_divide_by_sqrt(cross[:, :, -1], varies * squares * fixed[:, -1, -1:]).clip(-1, 1))
            # Gaussian elimination of one control. An infinite pivot skips a constant or collinear one.
            pivot = fixed[:, index, index]
            pivot = np.where(pivot > min_fixed_squares[:, index], pivot, np.inf)
            slopes = fixed[:, index] / pivot[:, None]
            squares = squares - cross[:, :, index] ** 2 / pivot[:, None]
            cross = cross - cross[:, :, index, None] * slopes[:, None]
            fixed = fixed - fixed[:, :, index, None] * slopes[:, None]
        return stages

    def _compute_tau(self, signs: IntegerArray) -> Float64Array:
        concordance = self._sum_retained_pairs(signs * self._target_signs)
        untied_count = self._sum_retained_pairs(np.abs(signs))
        return _divide_by_sqrt(
            concordance, untied_count * self._sum_retained_pairs(np.abs(self._target_signs))
        )

    def correlate_scores(self, scores: Float64Array, *, with_tau: bool) -> Float64Array:
        """Correlate each row of `scores` with the target.

        A side that is constant, or that the controls determine, correlates at 0.

        Args:
            scores: Shape (scores, n).
            with_tau: Whether to append Kendall's tau-b.

        Returns:
            Shape (statistics, scores, replicates). Statistic k is Spearman's rho given the first k controls.
        """
        block_size = max(1, _MAX_BLOCK_ELEMENTS // scores.shape[1] ** 2)
        blocks = []
        for start in range(0, len(scores), block_size):
            signs = self._compute_signs(scores[start : start + block_size])
            blocks.append(
                [*self._compute_partial_rho(signs), *([self._compute_tau(signs)] if with_tau else [])]
            )
        return np.concatenate(blocks, axis=2).transpose(0, 2, 1)


def compute_mean_pairwise_tau(rankings: Sequence[Float64Array]) -> Float64Array:
    """Compute Kendall's tau-b, averaged over all pairs of rankings.

    Tau-b is the cosine between two vectors of pairwise signs, so the sum over pairs of rankings follows
    from the squared norm of the sum of the unit vectors.

    Args:
        rankings: At least two arrays of shape (predictors, resamples).

    Returns:
        Shape (resamples,).
    """
    first, second = np.triu_indices(len(rankings[0]), 1)
    unit_vector_sum = np.zeros((len(first), rankings[0].shape[1]))
    self_products = np.zeros(unit_vector_sum.shape[1])
    for ranking in rankings:
        differences = ranking[first] - ranking[second]
        signs = (differences > _TIE_TOLERANCE).astype(np.int8) - (differences < -_TIE_TOLERANCE)
        untied_count = np.count_nonzero(signs, axis=0)
        unit_vector_sum += signs / np.sqrt(np.maximum(untied_count, 1))
        self_products += untied_count > 0
    pair_count = len(rankings) * (len(rankings) - 1)
    tau: Float64Array = (np.einsum("pr,pr->r", unit_vector_sum, unit_vector_sum) - self_products) / pair_count
    return tau
