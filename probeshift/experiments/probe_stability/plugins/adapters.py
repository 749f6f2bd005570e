"""Plug-in objects as registry components."""

import inspect
from typing import Any

import numpy as np
import torch
lazy from sklearn.base import clone
lazy from sklearn.utils.validation import has_fit_parameter

from probeshift.errors import InputError
from probeshift.experiments.probe_stability.concept_arrays import FloatArray, IndexArray
from probeshift.experiments.probe_stability.estimators.registry import PLUGIN_SECONDS_PER_VALUE, Estimator
from probeshift.experiments.probe_stability.fit_problem import FitProblem
from probeshift.experiments.probe_stability.predictors.registry import Predictor
from probeshift.experiments.probe_stability.probe_batch import ProbeBatch

_MAX_OVERSAMPLING = 10


def _resample_rows(weights: FloatArray) -> IndexArray:
    """Return row indices with frequencies proportional to `weights` [rows]. Equal weights give each row once."""
    normalized = weights / weights.sum()
    sample_size = min(1 / float(normalized.min()), _MAX_OVERSAMPLING * len(weights))
    boundaries = np.rint(normalized.cumsum() * sample_size).astype(np.intp)
    return np.repeat(np.arange(len(weights)), np.diff(boundaries, prepend=0))


def _fit_classifier(template: Any, problem: FitProblem) -> ProbeBatch:
    """Fit one clone of the scikit-learn classifier `template` per row of `problem.weights`."""
    features, labels = problem.features.cpu().double().numpy(), problem.labels.cpu().numpy()
    coefficients, intercepts = [], []
    for weights in problem.weights.cpu().double().numpy():
        classifier, rows = clone(template), np.flatnonzero(weights)
        if classifier.get_params().get("random_state", 0) is None:
            classifier.set_params(random_state=problem.seed % 2**32)
        if has_fit_parameter(classifier, "sample_weight"):
            classifier.fit(features[rows], labels[rows], sample_weight=weights[rows] * len(rows))
        else:
            rows = rows[_resample_rows(weights[rows])]
            classifier.fit(features[rows], labels[rows])
        output_count = 1 if problem.class_count == 2 else problem.class_count
        coefficient = np.atleast_2d(getattr(classifier, "coef_", []))
        # A multiclass SVC has one coefficient vector per pair of classes, which is 3 for 3 classes too.
        is_pairwise = output_count > 1 and hasattr(classifier, "decision_function_shape")
        if coefficient.shape != (output_count, features.shape[1]) or is_pairwise:
            raise InputError(
                f"The estimator {template!r} has no `coef_` with one vector per class after fitting.",
                "Use a linear classifier, such as RidgeClassifier or LinearSVC.",
            )
        coefficients.append(coefficient)
        intercepts.append(np.broadcast_to(classifier.intercept_, output_count))
    return ProbeBatch(
        *(torch.as_tensor(np.array(values)).to(problem.features) for values in (coefficients, intercepts))
    )


def build_estimator(name: str, target: Any) -> Estimator:
    """Wrap a scikit-learn linear classifier, or an object with `fit_probes`, as an estimator.

    Args:
        name: The estimator's name in results.
        target: An instance, or a class that needs no arguments.

    Returns:
        The estimator.

    Raises:
        InputError: `target` has neither interface.
    """
    is_supported = hasattr(target, "fit_probes") or (hasattr(target, "fit") and hasattr(target, "get_params"))
    if not is_supported:
        raise InputError(
            f"The estimator {name} is not a scikit-learn classifier and has no `fit_probes` method.",
            "Name a classifier class or instance.",
        )
    instance = target() if inspect.isclass(target) else target
    fit = getattr(instance, "fit_probes", None) or (lambda problem: _fit_classifier(instance, problem))
    return Estimator(name, "A plug-in estimator.", None, fit, PLUGIN_SECONDS_PER_VALUE)


def build_predictor(name: str, target: Any) -> Predictor:
    """Wrap a function from a `TrainedProbe` to a number as a predictor.

    Raises:
        InputError: `target` is not callable.
    """
    if not callable(target):
        raise InputError(f"The predictor {name} is not a function.", "Name a function of one probe.")
    return Predictor(name, "A plug-in predictor.", None, "other", lambda probe: float(target(probe)))
