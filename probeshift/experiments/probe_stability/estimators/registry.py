"""The estimator registry. Every module in this package is imported on the first lookup.

The plan schema, the analysis and the audit read the registry, so an estimator module imports torch, and any
module that depends on torch, with `lazy import`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from probeshift.registry import Registry
lazy from probeshift.experiments.probe_stability.fit_problem import FitProblem
lazy from probeshift.experiments.probe_stability.probe_batch import ProbeBatch

type FitFunction = Callable[[FitProblem], ProbeBatch]

PLUGIN_SECONDS_PER_VALUE = 2e-6


@dataclass(frozen=True)
class Estimator:
    """A method of fitting probes."""

    display_name: str
    description: str
    reference: str | None
    fit: FitFunction
    seconds_per_value: float


ESTIMATORS = Registry[Estimator]("estimator", "probeshift.experiments.probe_stability.estimators")


def register_estimator(
    name: str,
    *,
    display_name: str,
    description: str,
    reference: str | None = None,
    seconds_per_value: float = 2e-7,
    order: int = 1000,
) -> Callable[[FitFunction], FitFunction]:
    """Return a decorator that registers a function as an estimator.

    The function receives a `FitProblem` and returns a `ProbeBatch` with one probe per row of
    `problem.weights`. It must not modify the problem's tensors, and draws randomness only from `problem.seed`.

    Args:
        name: The key in plans, cells and results.
        display_name: The label in reports and in the app.
        description: One sentence that defines the probe.
        reference: The publication that defines the estimator.
        seconds_per_value: The fitting time per activation value and seed, for a run's duration estimate.
        order: The sort key in listings. Ties are sorted by name.

    Returns:
        A decorator that returns the function unchanged, and raises `ValueError` for a duplicate `name`.
    """

    def register_function(fit: FitFunction) -> FitFunction:
        estimator = Estimator(display_name, description, reference, fit, seconds_per_value)
        ESTIMATORS.register(name, estimator, order=order)
        return fit

    return register_function


def get_estimator_display_name(name: str) -> str:
    """Return the display name of the estimator `name`, or `name` if it is not registered."""
    return ESTIMATORS.get(name).display_name if name in ESTIMATORS else name
