"""The winner's regret: the rho lost, under the worst level of an axis, by using the predictor that is best overall."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from probeshift.stats.bootstrap import Float64Array
from probeshift.stats.intervals import compute_critical_value
from probeshift.stats.jackknife import compute_standard_error

# The upper end fails if the true winner is screened out, or if either of its two bounds fails.
UPPER_END_FAILURE_MODES = 3
# rho lies in [-1, 1].
_MAX_REGRET = 2.0


@dataclass(frozen=True)
class Regret:
    estimate: float
    lower: float
    upper: float
    winner_index: int
    """The predictor with the highest mean rho over the levels."""
    level_index: int
    """The level at which it loses most."""


def _compute_bounds(values: Float64Array, critical_value: float) -> tuple[Float64Array, Float64Array]:
    """Return both ends for `values`, whose last axis is the sample and then the leave-one-out replicates."""
    half_width = critical_value * compute_standard_error(values[..., 1:])
    return values[..., 0] - half_width, values[..., 0] + half_width


def estimate_regret(rho: Float64Array, total_level_count: int, get_tail: Callable[[int], float]) -> Regret:
    """Estimate the winner's regret, with an interval that allows for having selected the winner.

    Args:
        rho: Shape (predictors, levels, 1 + units): the whole sample, then without each of at least 4 units.
        total_level_count: The number of levels of all axes, of which any one could contradict H4.
        get_tail: Returns the tail probability for a number of comparisons.
    """
    other_predictor_count, unit_count = len(rho) - 1, rho.shape[-1] - 1

    def get_critical_value(comparison_count: int) -> float:
        return compute_critical_value(unit_count, get_tail(comparison_count))

    # losses[p, q, l] is what predictor p loses to predictor q at level l.
    losses = rho[None] - rho[:, None]
    mean_losses = losses.mean(axis=2)
    winner_index = int(rho[..., 0].mean(axis=1).round(12).argmax())
    losses_by_level = losses[winner_index, :, :, 0].max(axis=0)

    min_mean_losses, _ = _compute_bounds(
        mean_losses, get_critical_value(UPPER_END_FAILURE_MODES * other_predictor_count)
    )
    could_be_winner = (min_mean_losses <= 1e-12).all(axis=1)
    # The true winner's mean loss is at most 0, so its loss is also bounded by its interaction with the level.
    upper_critical_value = get_critical_value(UPPER_END_FAILURE_MODES)
    _, max_losses = _compute_bounds(losses, upper_critical_value)
    _, max_interactions = _compute_bounds(losses - mean_losses[:, :, None], upper_critical_value)
    upper = np.minimum(max_losses, max_interactions)[could_be_winner].max()

    min_losses, _ = _compute_bounds(losses, get_critical_value(other_predictor_count * total_level_count))
    return Regret(
        estimate=float(losses_by_level.max()),
        lower=float(min_losses.max(axis=(1, 2)).min()),
        upper=min(float(upper), _MAX_REGRET),
        winner_index=winner_index,
        level_index=int(losses_by_level.round(12).argmax()),
    )
