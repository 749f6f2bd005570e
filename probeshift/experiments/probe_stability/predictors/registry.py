"""The predictor registry. Every module in this package is imported on the first lookup.

The plan schema, the analysis and the audit read the registry, so a predictor module imports torch, and any
module that depends on torch, with `lazy import`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from probeshift.experiments.components import PredictorKind
from probeshift.registry import Registry
lazy from probeshift.experiments.probe_stability.training_set import TrainedProbe

type PredictorFunction = Callable[[TrainedProbe], float]


@dataclass(frozen=True)
class Predictor:
    """A score of probe stability. A larger value predicts a more stable probe."""

    display_name: str
    description: str
    reference: str | None
    kind: PredictorKind
    compute: PredictorFunction | None = None
    """None if probe rows store no value: the analysis derives `pac`, and shift rows store `mahalanobis`."""
    depends_on_estimator: bool = True


PREDICTORS = Registry[Predictor]("predictor", "probeshift.experiments.probe_stability.predictors")


def register_predictor(
    name: str,
    *,
    display_name: str,
    description: str,
    reference: str | None = None,
    kind: PredictorKind = "other",
    depends_on_estimator: bool = True,
    order: int = 1000,
) -> Callable[[PredictorFunction], PredictorFunction]:
    """Return a decorator that registers a function as a predictor.

    The function receives a `TrainedProbe` and returns a float, or NaN if the value is undefined. It draws
    random numbers only from a stream seeded with `training_set.seed_key` and a purpose string of its choice.

    Args:
        name: The key in plans, cells and results.
        display_name: The label in reports and in the app.
        description: One sentence that defines the value.
        reference: The publication that defines the predictor.
        kind: `existing` adds the predictor to H2's family in new plans. `control` excludes it from H4.
        depends_on_estimator: If False, the function reads only `probe.training_set` and runs once per seed.
        order: The sort key in listings. Ties are sorted by name.

    Returns:
        A decorator that returns the function unchanged, and raises `ValueError` for a duplicate `name`.
    """

    def register_function(compute: PredictorFunction) -> PredictorFunction:
        predictor = Predictor(display_name, description, reference, kind, compute, depends_on_estimator)
        PREDICTORS.register(name, predictor, order=order)
        return compute

    return register_function


def list_computed_predictors() -> list[str]:
    """Return the names of the registered predictors that probe rows store, in storage order."""
    names = [name for name in PREDICTORS.list_names() if PREDICTORS.get(name).compute]
    return sorted(names, key=lambda name: PREDICTORS.get(name).depends_on_estimator)


def list_existing_predictors() -> list[str]:
    """Return the names of the registered predictors that form H2's family in a new plan."""
    return [name for name in PREDICTORS.list_names() if PREDICTORS.get(name).kind == "existing"]


def get_predictor_kind(name: str) -> PredictorKind:
    """Return the kind of the predictor `name`, or `other` if it is not registered."""
    return PREDICTORS.get(name).kind if name in PREDICTORS else "other"


def get_predictor_display_name(name: str) -> str:
    """Return the display name of the predictor `name`, or `name` if it is not registered."""
    return PREDICTORS.get(name).display_name if name in PREDICTORS else name
