"""Regression through the origin with cluster-robust errors (Liang and Zeger 1986)."""

import math

import numpy as np

from probeshift.stats.bootstrap import Float64Array
from probeshift.stats.rank_correlation import IndexArray


def fit_clustered_slope(x: Float64Array, y: Float64Array, clusters: IndexArray) -> tuple[float, float]:
    """Fit y = slope * x by least squares.

    Args:
        x: The regressor [rows].
        y: The response [rows].
        clusters: Each row's nonnegative cluster index [rows], with G >= 2 distinct values.

    Returns:
        The slope, and its sandwich standard error with the correction G / (G - 1).
    """
    sum_of_squares = float(x @ x)
    slope = float(x @ y) / sum_of_squares
    scores = np.bincount(clusters, weights=x * (y - slope * x))
    cluster_count = len(np.unique(clusters))
    return slope, math.sqrt(float(scores @ scores) * cluster_count / (cluster_count - 1)) / sum_of_squares
