"""The noise scale that minimizes PrivBoN's regret bound (arXiv 2608.26324)."""

import math
from dataclasses import dataclass

from probeshift.errors import InputError
from probeshift.privacy.mechanism import MAX_SCALE, MIN_SCALE

COVERAGE_CAVEAT = (
    "Coverage cannot be observed: it compares the base policy with an unknown optimal policy. "
    "Try a range of values, and let `probeshift pilot` measure sigma on dev prompts."
)


@dataclass(frozen=True)
class NoisePlan:
    error: float
    coverage: float
    sensitivity: float
    sigma: float
    epsilon: float
    """PrivBoN's cost for one query at that sigma."""
    regret_bound: float
    caveat: str = COVERAGE_CAVEAT


def compute_noise_plan(error: float, coverage: float, sensitivity: float) -> NoisePlan:
    """Compute sigma* = e / sqrt(C), epsilon* = 2 Delta / sigma* and the regret bound 3 e sqrt(C).

    Args:
        error: The reward model's error e.
        coverage: The coverage coefficient C, at least 1.
        sensitivity: The reward sensitivity Delta.

    Returns:
        The inputs and the three results.

    Raises:
        InputError: An argument is out of range.
    """
    for name, value, minimum in (
        ("error", error, MIN_SCALE),
        ("coverage", coverage, 1),
        ("sensitivity", sensitivity, MIN_SCALE),
    ):
        if not minimum <= value <= MAX_SCALE:
            raise InputError(f"`{name}` must be from {minimum:g} to {MAX_SCALE:g}, got {value:g}.")
    sigma = error / math.sqrt(coverage)
    return NoisePlan(
        error, coverage, sensitivity, sigma, 2 * sensitivity / sigma, 3 * error * math.sqrt(coverage)
    )
