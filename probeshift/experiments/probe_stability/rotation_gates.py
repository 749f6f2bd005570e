"""The conditions for a measurable rotation. They read stored values, so a run and its audit agree."""

import math
from typing import Literal

from probeshift.experiments.probe_stability.config import ProtocolSettings
from probeshift.experiments.probe_stability.records import Cosines, PerSeedValues
from probeshift.stats.estimate import STORED_DIGITS, round_for_storage

# Means over seeds keep more digits than the stored values, so that rounding adds no ties to a ranking.
PREDICTOR_DIGITS = 8


def compute_seed_mean(values: PerSeedValues, digits: int = STORED_DIGITS) -> float | None:
    """Return the mean of the non-null `values` rounded to `digits`, or None if there are none."""
    defined_values = [value for value in values if value is not None]
    return (
        round_for_storage(math.fsum(defined_values) / len(defined_values), digits) if defined_values else None
    )


def is_above_chance(accuracy: float | None, class_count: int, margin: float) -> bool:
    """Return whether `accuracy` exceeds 1 / `class_count` by at least `margin`."""
    return accuracy is not None and round(accuracy - 1 / class_count, PREDICTOR_DIGITS) >= margin


def find_unreliable_side(
    cosines: Cosines, protocol: ProtocolSettings
) -> Literal["in-distribution", "shifted"] | None:
    """Return the first side whose split-half cosine is below `protocol.min_reliability`, or None."""
    if cosines.r_id < protocol.min_reliability:
        return "in-distribution"
    return "shifted" if cosines.r_shift < protocol.min_reliability else None
