import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from probeshift.experiments.probe_stability.analysis.inverse_scaling import analyze_inverse_scaling
from probeshift.experiments.probe_stability.analysis.summarize import summarize_benchmark
from probeshift.experiments.probe_stability.records import Cosines
from tests.experiments.probe_stability.analysis.studies import (
    build_cell_frame,
    build_study,
    build_study_context,
    compute_reference_rho,
    summarize_study,
    update_shift_rows,
)
from tests.experiments.probe_stability.analysis.synthetic import PREDICTOR_STRENGTHS, SHIFTS, Effects

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
# Predictors of equal worth, so that folds disagree about the winner.
EQUAL_STRENGTH_EFFECTS = Effects(
    predictor_strengths=dict.fromkeys(PREDICTOR_STRENGTHS, 0.6), target_noise=0.8
)
GRID = {"held_out": 10, "shifts": SHIFTS, "estimators": ["logistic"]}


@pytest.fixture(scope="module")
def summary():
    plan, rows = build_study(EQUAL_STRENGTH_EFFECTS, **GRID)
    gap = update_shift_rows(
        rows, lambda row: (row.concept, row.shift) == ("held_out_003", "length"), cosines=None
    )
    return summarize_benchmark(plan, gap)


def compute_mean_rho(cells, first, second):
    return compute_reference_rho(cells, first, second, min_concepts=4)


@pytest.mark.parametrize(("scheme", "folds"), [(0, 10), (1, 29)])
def test_stored_folds_reproduce_selected_predictors_and_out_of_fold_error(summary, scheme, folds):
    validation = summary.validation[scheme]
    cells = build_cell_frame(summary).dropna(subset="rotation").eval("stability = -rotation")
    candidates = {*PREDICTOR_STRENGTHS, "pac"} - {"id_accuracy"}

    assert len(validation.folds) == folds
    for fold_index, fold in enumerate(validation.folds):
        training = cells[
            cells.concept.isin(fold.training_concepts) & cells["shift"].isin(fold.training_shift_types)
        ]
        assert fold.scored_concept not in fold.training_concepts
        assert set(fold.scored_shift_types).isdisjoint(fold.training_shift_types) == bool(scheme)
        if fold_index % 4 == 0:
            rho = {name: compute_mean_rho(training, name, "stability") for name in candidates}
            assert rho[fold.winner] == pytest.approx(max(rho.values()), abs=1e-5)
        for shift, model in itertools.product(fold.scored_shift_types, set(cells.model)):
            fitted = training[(training.model == model) & (bool(scheme) | (training["shift"] == shift))]
            scored = (
                (cells.concept == fold.scored_concept) & (cells["shift"] == shift) & (cells.model == model)
            )
            # PAC is calibrated before its sigmoid.
            score = stats.logistic.ppf(cells.pac) if fold.winner == "pac" else cells[fold.winner].to_numpy()
            coefficients = np.polyfit(score[cells.index.isin(fitted.index)], fitted.stability, 1)
            cells.loc[scored, "predicted"] = np.polyval(coefficients, score[scored])
            cells.loc[scored, "baseline"] = fitted.stability.mean()

    actual = validation.scores[0]
    assert len({fold.winner for fold in validation.folds}) > 1
    assert (actual.procedure, actual.cells) == ("winner", len(cells))
    assert actual.error == pytest.approx((cells.predicted - cells.stability).abs().mean(), abs=1e-5)
    assert actual.baseline_error == pytest.approx((cells.baseline - cells.stability).abs().mean(), abs=1e-5)
    assert actual.rho is None


def test_fold_is_independent_of_scored_concept_and_shift_type():
    plan, rows = build_study(EQUAL_STRENGTH_EFFECTS, **GRID)

    def is_scored(row):
        return row.concept == "held_out_002" or (row.shift == "length" and row.concept.startswith("held_out"))

    modified_rows = rows
    for pin_index, pin in enumerate(plan.pins.concepts):
        cosines = Cosines(r_id=0.9, r_shift=0.9, cross=0.05 * pin_index)
        modified_rows = update_shift_rows(
            modified_rows, lambda row, name=pin.name: is_scored(row) and row.concept == name, cosines=cosines
        )
    before, after = (
        summarize_benchmark(plan, subset).validation[1].folds for subset in (rows, modified_rows)
    )

    [index] = [
        index
        for index, fold in enumerate(before)
        if (fold.scored_concept, fold.scored_shift_types) == ("held_out_002", ["length"])
    ]
    assert before != after
    assert before[index] == after[index]


def test_fold_excludes_the_whole_family():
    folds = summarize_study(held_out=16, family_size=2, estimators=["logistic"]).validation[0].folds
    assert (len(folds), folds[0].scored_concept) == (8, "held_out_000, held_out_001")
    assert folds[0].training_concepts == [f"held_out_{index:03}" for index in range(2, 16)]


def test_leave_one_shift_out_requires_two_shift_types():
    concepts, shifts = summarize_study(shifts=("length",), estimators=["logistic"]).validation
    assert (len(concepts.folds), shifts.folds, shifts.reason) == (13, [], "Only one shift type is usable.")


def test_secondary_correlations_match_reference(summary):
    cells, secondary = build_cell_frame(summary).dropna(subset="rotation"), summary.secondary
    paraphrase = cells[cells["shift"] == "paraphrase"]
    gap = compute_mean_rho(paraphrase, "dispersion", "rotation") - compute_mean_rho(
        paraphrase, "pac", "rotation"
    )
    largest = next(row for row in reversed(secondary.by_model) if row.predictor == "sip")

    for actual, expected in [
        (secondary.drop_against_rotation[0].rho, compute_mean_rho(cells, "accuracy_drop", "rotation")),
        (secondary.cosines.agreement, compute_mean_rho(cells, "rotation_covariance", "rotation")),
        (
            secondary.cosines.covariance_with_drop,
            compute_mean_rho(cells, "rotation_covariance", "accuracy_drop"),
        ),
        (secondary.pac_against_dispersion.difference, gap),
        (largest.rho, -compute_mean_rho(cells[cells.model == "example/toy-40m"], "sip", "rotation")),
    ]:
        assert actual.estimate == pytest.approx(expected, abs=2e-5)
        assert actual.lower <= actual.estimate <= actual.upper


def test_with_no_shift_raptor_predicts_raw_rotation_and_not_the_corrected_one():
    summary = summarize_study(held_out=40, estimators=["logistic"])
    [actual] = summary.secondary.no_shift
    points = build_cell_frame(summary)[
        ["concept", "model", "layer", "shift_type", "estimator", "classes", "n_over_d"]
    ].merge(pd.DataFrame(map(dict, actual.points)))

    assert actual.raw.estimate == pytest.approx(-compute_mean_rho(points, "raptor", "rotation_raw"), abs=1e-5)
    assert actual.raw.lower > 0.9
    assert actual.corrected.lower < 0 < actual.corrected.upper


@pytest.mark.parametrize(
    ("slope", "mixed", "interpretation"),
    [
        (0.1, 0.0, "then not significant"),
        (0.1, 0.05, "remains positive"),
        (0.1, 0.1, "does not significantly reduce"),
        (0.0, 0.0, "no significant trend"),
        (-0.1, 0.0, "no evidence about other families"),
    ],
)
def test_inverse_scaling_recovers_planted_slopes(slope, mixed, interpretation):
    grid = {"held_out": 20, "dev": 0, "models": 3, "estimators": ["logistic"], "draws": 100}
    effects = [Effects(size_slope=slope, mixed_size_slope=mixed, seed=seed) for seed in range(7)]
    results = [analyze_inverse_scaling(build_study_context(subset, **grid))[0] for subset in effects]

    for name, planted in ("id_trained", slope), ("mixed_trained", mixed), ("difference", slope - mixed):
        slopes = [getattr(actual, name).slope.estimate for actual in results]
        assert np.mean(slopes) == pytest.approx(planted, abs=0.01)
    # One study in twenty shows a slope that is not there.
    assert sum(interpretation in actual.reading for actual in results) >= 5


def test_size_slope_clusters_errors_by_concept(summary):
    drops = build_cell_frame(summary).pivot_table("accuracy_drop", "concept", "model")
    slopes = (drops["example/toy-40m"] - drops["example/toy-10m"]) / np.log10(4)
    expected = stats.ttest_1samp(slopes, 0)

    actual = summary.secondary.inverse_scaling[0].id_trained

    assert actual.slope.interval == pytest.approx(tuple(expected.confidence_interval()), abs=1e-5)
    assert actual.p == pytest.approx(expected.pvalue, rel=1e-4)


def test_models_of_different_families_are_not_compared_by_size():
    plan, rows = build_study(estimators=["logistic"])
    models = [pin.model_copy(update={"family": pin.id}) for pin in plan.pins.models]
    plan = plan.model_copy(update={"pins": plan.pins.model_copy(update={"models": models})})
    assert summarize_benchmark(plan, rows).secondary.inverse_scaling == []
