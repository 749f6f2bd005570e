"""Validation of the arrays and estimators that Python callers pass."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray

from probeshift.errors import InputError
from probeshift.experiments.probe_stability.estimators.registry import ESTIMATORS
from probeshift.experiments.probe_stability.plugins.adapters import build_estimator

type Label = str | int | float | bool

_CUSTOM_ESTIMATOR_NAME = "custom"


def parse_features(features: ArrayLike, name: str) -> NDArray[np.float32]:
    """Convert the argument `name` to float32 [rows, width].

    Raises:
        InputError: It is not a nonempty, two-dimensional array of finite numbers.
    """
    if isinstance(features, torch.Tensor):
        features = features.detach().float().cpu()
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(features, dtype=np.float32)
    except ValueError, TypeError:
        raise InputError(f"`{name}` is not a numeric array.", "Pass an array of [rows, width].") from None
    if array.ndim != 2 or not array.size:
        raise InputError(
            f"`{name}` has shape {array.shape}.", "Pass one layer, as an array of [rows, width]."
        )
    is_finite = np.isfinite(array).all(axis=1)
    if not is_finite.all():
        raise InputError(f"`{name}` has NaN or infinity in row {is_finite.argmin()}.", "Remove such rows.")
    return array


def parse_labels(labels: Iterable[Any], name: str, row_count: int) -> list[Label]:
    """Convert the argument `name`, labels or group ids, to `row_count` Python scalars, by position.

    Raises:
        InputError: It has another length, or a missing or non-scalar value.
    """
    if isinstance(labels, str | Mapping | Set | pd.DataFrame) or not isinstance(labels, Iterable):
        raise InputError(f"`{name}` is a {type(labels).__name__}.", "Pass a list or one column.")
    elements = labels.tolist() if hasattr(labels, "tolist") else labels
    values = [value.item() if isinstance(value, np.generic) else value for value in elements]
    if len(values) != row_count:
        raise InputError(f"`{name}` has {len(values)} values for {row_count} rows.", "Pass one per row.")
    for index, value in enumerate(values):
        if not isinstance(value, str | int | float) or pd.isna(value):
            raise InputError(
                f"`{name}[{index}]` is {value!r:.40}.", "Pass a string or a number for every row."
            )
    return values


def list_classes(labels: list[Label]) -> list[Label]:
    """Return the distinct `labels` in ascending order, where 1, 1.0 and True are one class.

    Raises:
        InputError: There are fewer than two, or they mix strings and numbers.
    """
    try:
        classes = sorted(set(labels))
    except TypeError:
        raise InputError("`labels` mixes strings and numbers.", "Convert them to one type.") from None
    if len(classes) < 2:
        raise InputError(f"`labels` has the classes {classes}.", "A probe needs at least two.")
    return classes


def resolve_estimator(estimator: Any) -> str:
    """Return the name under which `estimator`, a registered name or a classifier object, can be fitted.

    Raises:
        InputError: The name is unknown, or the object is not a supported estimator.
    """
    if isinstance(estimator, str):
        ESTIMATORS.validate_names([estimator])
        return estimator
    ESTIMATORS.bind(_CUSTOM_ESTIMATOR_NAME, build_estimator(_CUSTOM_ESTIMATOR_NAME, estimator))
    return _CUSTOM_ESTIMATOR_NAME
