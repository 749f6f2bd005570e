"""Output perturbation: the Gaussian mechanism on a weight vector. docs/privacy.md derives its cost."""

import math
import sys

lazy import numpy as np

from probeshift.privacy.accounting import FIXED_POINT_SCALE
from probeshift.privacy.mechanism import Float64Array
lazy from probeshift.privacy.noise import build_vector_gaussian_measurement

# Covers the rounding of the features, of the verified gradient norm and of tau itself.
_NOISE_MARGIN = 1 + 1e-6


def compute_release_tau(weight_sensitivity: float, rho: float) -> float:
    """Return the standard deviation that makes weights with this L2 sensitivity `rho`-zCDP."""
    return _NOISE_MARGIN * weight_sensitivity / math.sqrt(2 * rho)


def compute_releasable_rho(remaining_amount: int) -> float:
    """Return a fixed-point rho as a float that converts back to no more. A float keeps 15 digits exactly."""
    excess_digit_count = max(0, len(str(remaining_amount)) - sys.float_info.dig)
    return (remaining_amount - remaining_amount % int(10**excess_digit_count)) / FIXED_POINT_SCALE


def perturb_weights(weights: Float64Array, weight_sensitivity: float, tau: float, rho: float) -> Float64Array:
    """Add exact, unseeded N(0, `tau`^2) noise to every weight.

    Args:
        weights: Any shape.
        weight_sensitivity: The L2 sensitivity of all weights together.
        tau: The standard deviation.
        rho: The charge, which OpenDP's own privacy map must confirm.

    Returns:
        The noised weights, in the shape of `weights`.

    Raises:
        ValueError: `tau` is too small for `rho`.
    """
    measurement = build_vector_gaussian_measurement(weights.size, tau)
    if not measurement.map(weight_sensitivity) <= rho:
        raise ValueError(f"tau = {tau} costs more than rho = {rho} at sensitivity {weight_sensitivity}")
    return np.array(measurement(weights.ravel().tolist())).reshape(weights.shape)
