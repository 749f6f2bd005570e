"""The ridge-penalized logistic regression probes."""

from contextlib import suppress

lazy from torch import Tensor

from probeshift.experiments.probe_stability.estimators.registry import register_estimator
lazy from probeshift.experiments.probe_stability.fit_problem import FitProblem
lazy from probeshift.experiments.probe_stability.probe_batch import ProbeBatch
lazy from probeshift.linalg.logistic import ConvergenceError, fit_logistic

# The approximate distance of the final weights from the optimum. Their norm is typically 0.3 to 1.
_TOLERANCE = 1e-3
_MIN_FLOAT32_RIDGE = 1e-3
_WEAK_RIDGE = 0.01


@register_estimator(
    "logistic",
    display_name="Logistic",
    description="Logistic regression with a ridge penalty and balanced class weights.",
    seconds_per_value=5e-8,
    order=10,
)
def fit_logistic_probes(problem: FitProblem) -> ProbeBatch:
    """Fit one logistic probe per row of `problem.weights`."""
    return _fit_with_ridge(problem, problem.settings.ridge)


@register_estimator(
    "logistic_weak_ridge",
    display_name="Logistic, weak ridge",
    description=f"Logistic regression with ridge {_WEAK_RIDGE:g}: often more accurate, with a noisier direction.",
    seconds_per_value=2e-7,
    order=15,
)
def fit_weak_ridge_probes(problem: FitProblem) -> ProbeBatch:
    """Fit one logistic probe per row of `problem.weights`, ignoring `problem.settings.ridge`."""
    return _fit_with_ridge(problem, _WEAK_RIDGE)


def _fit_with_ridge(problem: FitProblem, ridge: float) -> ProbeBatch:
    chunks = problem.split_weights(problem.class_count * len(problem.labels))
    return ProbeBatch.concatenate([_fit_chunk(problem, weights, ridge) for weights in chunks])


def _fit_chunk(problem: FitProblem, weights: Tensor, ridge: float) -> ProbeBatch:
    def solve_batch(features: Tensor) -> ProbeBatch:
        tolerance = _TOLERANCE * min(1.0, ridge)
        fits = fit_logistic(
            features,
            problem.labels,
            weights,
            ridge=ridge,
            class_count=problem.class_count,
            tolerance=tolerance,
        )
        return ProbeBatch(fits.coefficients.float(), fits.intercepts.float())

    # float32 fails to converge with a very small ridge, or on shifted rows far outside the training scale.
    if ridge >= _MIN_FLOAT32_RIDGE:
        with suppress(ConvergenceError):
            return solve_batch(problem.features)
    return solve_batch(problem.features.double())
