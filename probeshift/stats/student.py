"""Student's interval of a mean."""

import math

from scipy.special import stdtrit

from probeshift.stats.bootstrap import Float64Array
from probeshift.stats.intervals import Tails


def compute_student_interval(values: Float64Array, tails: Tails) -> tuple[float, float]:
    """Return the unrounded interval of the mean of `values`, which has shape (n,) with n of at least 2."""
    mean, standard_error = float(values.mean()), float(values.std(ddof=1)) / math.sqrt(len(values))
    lower_quantile, upper_quantile = stdtrit(len(values) - 1, [tails.lower, 1 - tails.upper])
    return mean + float(lower_quantile) * standard_error, mean + float(upper_quantile) * standard_error
