"""Exact, unseeded OpenDP samplers, which avoid the leaks of floating-point noise."""

from collections.abc import Callable
from functools import cache

from opendp.domains import atom_domain, vector_domain
from opendp.measurements import make_gaussian, make_noisy_max
from opendp.measures import zero_concentrated_divergence
from opendp.metrics import absolute_distance, l2_distance, linf_distance
from opendp.mod import Measurement, enable_features

enable_features("contrib")


@cache
def build_gaussian_sampler(scale: float) -> Callable[[float], float]:
    """Return a function that adds N(0, `scale`^2) noise to a value."""
    add_noise: Callable[[float], float] = make_gaussian(
        atom_domain(T=float, nan=False), absolute_distance(T=float), float(scale)
    )
    return add_noise


def build_vector_gaussian_measurement(size: int, scale: float) -> Measurement:
    """Return the Gaussian mechanism on `size` values. Its `map` converts an L2 sensitivity to rho."""
    measurement: Measurement = make_gaussian(
        vector_domain(atom_domain(T=float, nan=False), size=size), l2_distance(T=float), float(scale)
    )
    return measurement


@cache
def build_softmax_sampler(scale: float) -> Callable[[list[float]], int]:
    """Return a function that samples an index from softmax(scores / `scale`)."""
    # Under max_divergence OpenDP runs permute-and-flip instead, which rho = epsilon^2 / 8 does not cover.
    sample_index: Callable[[list[float]], int] = make_noisy_max(
        vector_domain(atom_domain(T=float, nan=False)),
        linf_distance(T=float),
        zero_concentrated_divergence(),
        float(scale),
    )
    return sample_index
