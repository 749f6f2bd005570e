"""Descriptive analyses, which determine no verdict."""

import numpy as np

from probeshift.experiments.probe_stability.analysis.cell_array import (
    ESTIMATOR_AXIS,
    MODEL_AXIS,
    SHIFT_TYPE_AXIS,
    compute_concept_means,
    mask_along_axis,
    propagate_nans,
)
from probeshift.experiments.probe_stability.analysis.context import AnyContext
from probeshift.experiments.probe_stability.analysis.correlations import CorrelationEstimate
from probeshift.experiments.probe_stability.analysis.inverse_scaling import analyze_inverse_scaling
from probeshift.experiments.probe_stability.analysis.summary import (
    CosineComparison,
    MeasureCorrelation,
    ModelCorrelation,
    NoShiftAnalysis,
    NoShiftPoint,
    PacDispersionComparison,
    SecondaryAnalyses,
)
from probeshift.stats.bootstrap import Float64Array
from probeshift.stats.estimate import round_for_storage


def _count_concepts(rho: CorrelationEstimate | None) -> int:
    return rho.concept_count if rho else 0


def _correlate_accuracy_drop(context: AnyContext, rotation_form: str) -> MeasureCorrelation:
    drop, rotation = (
        context.cell_array.build_measure_array("accuracy_drop", rotation_form),
        context.cell_array.build_measure_array(rotation_form, "accuracy_drop"),
    )
    rho = context.compute_rho(
        drop, context.mask_placebo_failures(rotation) if rotation_form == "rotation" else rotation
    )
    return MeasureCorrelation(
        first="accuracy_drop",
        second=rotation_form,
        rho=context.compute_interval(rho),
        concepts=_count_concepts(rho),
    )


def _average_over_concepts(values: Float64Array) -> float | None:
    by_concept = compute_concept_means(values)
    return round_for_storage(np.nanmean(by_concept)) if np.isfinite(by_concept).any() else None


def _compare_cosines(context: AnyContext) -> CosineComparison:
    fields = "rotation", "rotation_covariance", "accuracy_drop"
    plain, covariance, drop = (
        context.cell_array.mask_unusable_strata(
            context.mask_placebo_failures(context.cell_array.build_measure_array(field, *fields)),
            context.benchmark.min_concepts,
        )
        for field in fields
    )
    agreement = context.compute_rho(plain, covariance)
    return CosineComparison(
        plain_mean=_average_over_concepts(plain),
        covariance_mean=_average_over_concepts(covariance),
        agreement=context.compute_interval(agreement),
        plain_with_drop=context.compute_interval(context.compute_rho(plain, drop)),
        covariance_with_drop=context.compute_interval(context.compute_rho(covariance, drop)),
        concepts=_count_concepts(agreement),
    )


def _compare_pac_with_dispersion(context: AnyContext) -> PacDispersionComparison:
    scores = {name: context.get_scores(name) for name in ("pac", "dispersion")}
    paraphrase_mask = [shift_type == "paraphrase" for shift_type in context.cell_array.shift_types]
    stability = mask_along_axis(
        context.compute_stability(context.benchmark.target), SHIFT_TYPE_AXIS, paraphrase_mask
    )
    correlations = context.correlate_scores(scores, propagate_nans(stability, *scores.values()))
    pac, dispersion = correlations.compute_mean("pac"), correlations.compute_mean("dispersion")
    if pac is None or dispersion is None:
        return PacDispersionComparison()
    return PacDispersionComparison(
        pac=context.compute_interval(pac),
        dispersion=context.compute_interval(dispersion),
        difference=pac.estimate_difference(dispersion, context.plan.hypotheses.confidence),
        concepts=pac.concept_count,
    )


def _list_model_correlations(context: AnyContext) -> list[ModelCorrelation]:
    rho_by_model = context.compute_rho_by_level(MODEL_AXIS)
    return [
        ModelCorrelation(
            model=model.id,
            family=model.family,
            parameters=model.parameters,
            predictor=predictor,
            rho=context.compute_interval(rho),
            concepts=rho.concept_count,
        )
        for model in context.cell_array.models
        for predictor, rho in rho_by_model[model.id].items()
    ]


def _analyze_placebo(context: AnyContext) -> list[NoShiftAnalysis]:
    """Correlate `raptor` with the placebo rotation, including estimators that failed the placebo test."""
    cell_array = context.cell_array
    results = []
    for estimator in cell_array.estimators:
        raptor = mask_along_axis(
            context.get_scores("raptor"),
            ESTIMATOR_AXIS,
            [name == estimator for name in cell_array.estimators],
        )
        corrected, raw = (
            context.compute_rho(raptor, -rotation_form) for rotation_form in context.placebo_rotations
        )
        points = [
            NoShiftPoint(
                concept=probe.concept,
                model=probe.model,
                raptor=score,
                rotation=probe.placebo_rotation,
                rotation_raw=probe.placebo_rotation_raw,
            )
            for probe in cell_array.probes
            if probe.estimator == estimator
            and (score := probe.predictors.get("raptor")) is not None
            and probe.placebo_rotation is not None
            and probe.placebo_rotation_raw is not None
        ]
        results.append(
            NoShiftAnalysis(
                estimator=estimator,
                raw=context.compute_interval(raw),
                corrected=context.compute_interval(corrected),
                concepts=len({point.concept for point in points}),
                points=points,
            )
        )
    return results


def run_secondary_analyses(context: AnyContext) -> SecondaryAnalyses:
    """Return every descriptive analysis of the held-out concepts."""
    return SecondaryAnalyses(
        drop_against_rotation=[
            _correlate_accuracy_drop(context, rotation_form) for rotation_form in ("rotation", "rotation_raw")
        ],
        cosines=_compare_cosines(context),
        pac_against_dispersion=_compare_pac_with_dispersion(context),
        by_model=_list_model_correlations(context),
        inverse_scaling=analyze_inverse_scaling(context),
        no_shift=_analyze_placebo(context),
    )
