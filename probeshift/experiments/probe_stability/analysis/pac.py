"""PAC, the weighted combination of `raptor` and `augmentation`. It is tuned on dev concepts only."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from probeshift.experiments.probe_stability.analysis import reasons
from probeshift.experiments.probe_stability.analysis.cell_array import ESTIMATOR_AXIS, CellArray
from probeshift.experiments.probe_stability.analysis.correlations import Correlations
from probeshift.experiments.probe_stability.analysis.summary import (
    PAC_COMPONENTS,
    PacCandidate,
    PacScale,
    PacTuning,
    ProbeSummary,
)
from probeshift.experiments.probe_stability.config import BenchmarkSettings
from probeshift.experiments.probe_stability.rotation_gates import PREDICTOR_DIGITS
from probeshift.stats.bootstrap import Float64Array
from probeshift.stats.estimate import round_for_storage


def _standardize_component(cell_array: CellArray, scales: Sequence[PacScale], component: str) -> Float64Array:
    scores = np.moveaxis(cell_array.build_predictor_array(component), ESTIMATOR_AXIS, 0)
    z_scores = np.full(scores.shape, np.nan)
    for scale in scales:
        if scale.predictor == component:
            index = cell_array.estimators.index(scale.estimator)
            z_scores[index] = (scores[index] - scale.mean) / scale.deviation
    return np.moveaxis(z_scores, 0, ESTIMATOR_AXIS)


def compute_pac_logits(
    cell_array: CellArray, scales: Sequence[PacScale], alphas: Mapping[str, float]
) -> dict[str, Float64Array]:
    """Return PAC's logits at each named alpha, of shape `probe_shape`. A saturated sigmoid would add ties."""
    raptor, augmentation = (_standardize_component(cell_array, scales, name) for name in PAC_COMPONENTS)
    return {name: alpha * raptor + (1 - alpha) * augmentation for name, alpha in alphas.items()}


def add_pac_predictor(cell_array: CellArray, pac: PacTuning) -> list[ProbeSummary]:
    """Return copies of the probes of `cell_array` whose predictors include `pac`."""
    logits = np.full(cell_array.probe_shape, np.nan)
    if pac.alpha is not None:
        [logits] = compute_pac_logits(cell_array, pac.scales, {"pac": pac.alpha}).values()
    values = [
        None if math.isnan(value) else round_for_storage(value, PREDICTOR_DIGITS)
        for value in cell_array.list_probe_values(expit(logits))
    ]
    return [
        probe.model_copy(update={"predictors": {**probe.predictors, "pac": value}})
        for probe, value in zip(cell_array.probes, values, strict=True)
    ]


def select_best_alpha(rho: Mapping[float, float]) -> float | None:
    """Return the alpha with the highest rho. Ties go to the alpha closest to 0.5, then to the smaller one."""
    return min(rho, key=lambda alpha: (-rho[alpha], round(abs(alpha - 0.5), 9), alpha), default=None)


def _fit_scales(dev_cells: CellArray) -> list[PacScale]:
    """Return each component's mean and deviation per estimator, since estimators differ in noise."""
    scales = []
    for component in PAC_COMPONENTS:
        scores = dev_cells.build_predictor_array(component)
        for estimator_index, estimator in enumerate(dev_cells.estimators):
            values = scores.take(estimator_index, ESTIMATOR_AXIS)
            values = values[np.isfinite(values)]
            if len(values) > 1 and (deviation := round_for_storage(values.std(ddof=1), PREDICTOR_DIGITS)):
                mean = round_for_storage(values.mean(), PREDICTOR_DIGITS)
                scales.append(
                    PacScale(estimator=estimator, predictor=component, mean=mean, deviation=deviation)
                )
    return scales


def tune_pac(
    dev_cells: CellArray,
    benchmark: BenchmarkSettings,
    correlate_scores: Callable[[Mapping[str, Float64Array], Float64Array], Correlations[Any]],
) -> PacTuning:
    """Fit the scales and select alpha on all estimators; the placebo test is held-out data and is not used."""
    if not dev_cells.concepts:
        return PacTuning(reason=reasons.PAC_NO_DEV_CONCEPTS.format())
    scales = _fit_scales(dev_cells)
    alphas = sorted(set(benchmark.predictors.pac_weights))
    pac_scores = compute_pac_logits(dev_cells, scales, {str(alpha): alpha for alpha in alphas})
    correlations = correlate_scores(pac_scores, -dev_cells.build_measure_array(benchmark.target))
    rho = {
        alpha: statistic.estimate for alpha in alphas if (statistic := correlations.compute_mean(str(alpha)))
    }
    reason = reasons.PAC_NO_VARIATION.format(target=benchmark.target)
    return PacTuning(
        alpha=select_best_alpha(rho),
        reason=None if rho else reason,
        dev_concepts=dev_cells.concepts,
        scales=scales,
        candidates=[PacCandidate(alpha=alpha, rho=value) for alpha, value in rho.items()],
    )
