"""Spearman's rho and Kendall's tau-b of many cluster resamples at once.

A resample is a column of counts, one for each cluster. Both statistics are sums over pairs of signs, so for
all columns together they are matrix products. Every sum is of integers and is exact, so the result does not
depend on the linear algebra library.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from probeshift.stats.bootstrap import Float64Array

FloatArray = NDArray[np.floating[Any]]

# Sums reach half the cube of the sample size, and float32 holds every integer up to 2^24.
_MAX_FLOAT32_SAMPLE_SIZE = 320


def compute_pairwise_signs(values: Float64Array) -> Float64Array:
    """Return sign(values[i] - values[j]), of shape (n, n) for `values` of shape (n,)."""
    return np.sign(values[:, None] - values[None, :])


def _compute_inverse_sqrt(values: Float64Array) -> Float64Array:
    return np.divide(1, np.sqrt(values), out=np.zeros_like(values), where=values > 0)


class RankCorrelator:
    """Correlates any scores with one target, in each resample. A constant side correlates at 0."""

    def __init__(self, target: Float64Array, clusters: NDArray[np.intp], counts: Float64Array) -> None:
        """`target` and `clusters` have shape (n,); `counts` has shape (clusters, resamples)."""
        self._membership = (np.arange(len(counts))[:, None] == clusters).astype(np.float64)
        self._counts = counts
        sizes = self._membership.sum(axis=1)
        total = sizes @ counts
        squares = counts * counts
        self._powers = squares * counts, squares
        self._total_powers = total * total * total, total * total
        self._untied_scales = self._compute_scales(sizes, np.zeros((0, len(counts))))

        fits_float32 = total.max() <= _MAX_FLOAT32_SAMPLE_SIZE
        self._dtype: type[np.floating[Any]] = np.float32 if fits_float32 else np.float64
        self._weights: FloatArray = counts.astype(self._dtype)
        self._signs = compute_pairwise_signs(target)
        doubled_ranks = (self._signs @ self._membership.T).astype(self._dtype) @ self._weights
        self._weighted_ranks = doubled_ranks * self._weights[clusters]
        self._target_scales = self._compute_value_scales(target)

    def _compute_scales(self, untied: Float64Array, ties: Float64Array) -> tuple[Float64Array, Float64Array]:
        """Return the normalizers of rho and tau from the sizes of the tied groups (Kendall 1945).

        `untied` counts each cluster's unique values; a row of `ties` counts one repeated value per cluster.
        """
        groups = ties @ self._counts
        squares = groups * groups
        cubes = self._total_powers[0] - untied @ self._powers[0] - np.einsum("gr,gr->r", squares, groups)
        pairs = self._total_powers[1] - untied @ self._powers[1] - squares.sum(axis=0)
        return _compute_inverse_sqrt(cubes / 3), _compute_inverse_sqrt(pairs)

    def _compute_value_scales(self, values: Float64Array) -> tuple[Float64Array, Float64Array]:
        distinct, multiplicities = np.unique(values, return_counts=True)
        if len(distinct) == len(values):
            return self._untied_scales
        groups = (distinct[:, None] == values) @ self._membership.T
        return self._compute_scales(groups[multiplicities == 1].sum(axis=0), groups[multiplicities > 1])

    def _compute_bilinear_form(self, matrix: Float64Array, right: FloatArray) -> FloatArray:
        sums: FloatArray = np.einsum("cr,cr->r", matrix.astype(self._dtype) @ right, self._weights)
        return sums

    def correlate_scores(
        self, scores: Float64Array, *, with_tau: bool
    ) -> tuple[Float64Array, Float64Array | None]:
        """Return rho and, if `with_tau`, tau-b of `scores` (n,) with the target, each of shape (resamples,)."""
        score_signs = compute_pairwise_signs(scores)
        rho_scale, tau_scale = self._compute_value_scales(scores)
        products = self._compute_bilinear_form(self._membership @ score_signs.T, self._weighted_ranks)
        rho = (products * (rho_scale * self._target_scales[0])).astype(np.float64, copy=False)
        if not with_tau:
            return rho, None
        concordance = self._membership @ (score_signs * self._signs) @ self._membership.T
        tau = self._compute_bilinear_form(concordance, self._weights) * (tau_scale * self._target_scales[1])
        return rho, tau.astype(np.float64, copy=False)
