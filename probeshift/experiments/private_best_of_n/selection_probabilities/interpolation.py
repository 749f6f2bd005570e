"""Lagrange interpolation onto a grid, which turns a sum of a smooth function over points into a dot product.

The noisy mechanisms sum functions that vary on the noise scale over each pool. On a common grid, those
functions are evaluated once for all prompts, regardless of the candidate counts.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Float64Array = NDArray[np.float64]
Int64Array = NDArray[np.int64]

_STENCIL = np.arange(6)
_STENCIL_CENTER = 2.5
# Row j holds the coefficient of x^j in each of the six Lagrange polynomials.
_LAGRANGE = np.linalg.inv(np.vander(_STENCIL - _STENCIL_CENTER, increasing=True))
_STEPS_PER_SCALE = 8


@dataclass(frozen=True)
class InterpolationGrid:
    """Evenly spaced nodes on [0, `upper_bound`]."""

    upper_bound: float
    step_count: int

    @classmethod
    def from_scale(cls, scale: float, upper_bound: float) -> InterpolationGrid:
        """Return a grid that resolves `scale`. Step counts are powers of 2, so similar scales reuse a grid."""
        return cls(upper_bound, 2 ** max(5, math.ceil(math.log2(_STEPS_PER_SCALE * upper_bound / scale))))

    @property
    def nodes(self) -> Float64Array:
        return np.linspace(0, self.upper_bound, self.step_count + 1)

    def compute_stencils(self, points: Float64Array) -> tuple[Int64Array, Float64Array]:
        """Return the six node indices around each point and their Lagrange weights, both (points, 6)."""
        position = points * (self.step_count / self.upper_bound)
        first_node = np.minimum(np.maximum(position.astype(np.int64) - 2, 0), self.step_count - 5)
        powers = np.ones((6, len(points)))
        powers[1] = position - first_node - _STENCIL_CENTER
        for degree in range(2, 6):
            np.multiply(powers[degree - 1], powers[1], out=powers[degree])
        return first_node[:, None] + _STENCIL, powers.T @ _LAGRANGE

    def compute_mean_weights(self, points: Float64Array, values: Float64Array) -> Float64Array:
        """Return W (rows of values, nodes) such that W @ f(nodes) is the mean of values * f(points)."""
        nodes, weights = self.compute_stencils(points)
        sums = [
            np.bincount(nodes.ravel(), (weights * row[:, None]).ravel(), self.step_count + 1)
            for row in values
        ]
        mean_weights: Float64Array = np.array(sums) / len(points)
        return mean_weights

    def compute_group_mean_weights(self, points: Float64Array, group_indices: Int64Array) -> Float64Array:
        """Return W (groups, nodes) such that W @ f(nodes) is the mean of f over each group's points."""
        nodes, weights = self.compute_stencils(points)
        sizes, width = np.bincount(group_indices), self.step_count + 1
        sums = np.bincount(
            (nodes + width * group_indices[:, None]).ravel(), weights.ravel(), width * len(sizes)
        )
        return sums.reshape(-1, width) / sizes[:, None]
