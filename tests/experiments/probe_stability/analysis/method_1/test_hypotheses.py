"""The rules of method 1, which stored studies keep."""

import itertools

import numpy as np
import pytest
from scipy import stats

from probeshift.experiments.hypothesis import find_untestable_hypotheses
from probeshift.experiments.methods import get_method
from probeshift.experiments.probe_stability.analysis.method_1.hypotheses.h3 import NO_IMPROVEMENT_NOTE
from probeshift.experiments.probe_stability.analysis.method_1.hypotheses.h5 import evaluate_h5
from probeshift.experiments.probe_stability.predictors.registry import list_existing_predictors
from probeshift.experiments.probe_stability.records import EntailmentRow
from probeshift.plan.schema import DraftHypothesisSettings
from tests.experiments.probe_stability.analysis import studies
from tests.experiments.probe_stability.analysis.studies import (
    build_cell_frame,
    get_outcome,
    update_probe_rows,
    update_shift_rows,
)
from tests.experiments.probe_stability.analysis.synthetic import (
    PREDICTOR_STRENGTHS,
    Effects,
    build_synthetic_plan,
    build_synthetic_ratings,
    build_synthetic_rows,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
LARGE_GRID = {"held_out": 40, "estimators": ["logistic"], "shifts": ("paraphrase",)}
UNINFORMATIVE_STRENGTHS = dict.fromkeys(list_existing_predictors(), -0.2)
summarize_benchmark = get_method(1).summarize_benchmark


def build_study(effects=None, **grid):
    plan, rows = studies.build_study(effects, **grid)
    return studies.convert_to_method_1(plan), rows


def summarize_study(effects=None, **grid):
    return summarize_benchmark(*build_study(effects, **grid))


@pytest.mark.parametrize(
    ("strength", "verdict"), [(-0.2, "supported"), (0.5, "inconclusive"), (0.98, "contradicted")]
)
def test_h1(strength, verdict):
    summary = summarize_study(Effects(predictor_strengths={"id_accuracy": strength}), **LARGE_GRID)
    cells, outcome = build_cell_frame(summary), get_outcome(summary, "H1")

    assert (outcome.verdict, outcome.supported_if) == (verdict, "below")
    assert outcome.estimate == pytest.approx(
        stats.spearmanr(cells.training_accuracy, cells.retention)[0], abs=1e-5
    )


def test_h1_is_not_evaluable_when_every_probe_is_perfect():
    plan, rows = build_study()
    summary = summarize_benchmark(plan, update_probe_rows(rows, lambda row: {"id_accuracy": [1.0]}))
    assert get_outcome(summary, "H1").verdict == "not evaluable"


@pytest.mark.parametrize(
    ("strength", "verdict"), [(0.9, "supported"), (0.45, "inconclusive"), (-0.2, "contradicted")]
)
def test_h2(strength, verdict):
    # Only the existing predictors count, however good another predictor is.
    strengths = UNINFORMATIVE_STRENGTHS | {"fragility": strength, "pstat": 0.99}
    outcome = get_outcome(summarize_study(Effects(predictor_strengths=strengths), **LARGE_GRID), "H2")

    assert outcome.verdict == verdict
    assert sorted(test.name for test in outcome.tests) == sorted(list_existing_predictors())


@pytest.mark.parametrize(("strength", "verdict"), [(0.9, "supported"), (-0.2, "inconclusive")])
def test_undefined_predictor_stays_in_holm_family_and_prevents_contradiction(strength, verdict):
    plan, rows = build_study(
        Effects(predictor_strengths=UNINFORMATIVE_STRENGTHS | {"raptor": strength}), **LARGE_GRID
    )
    rows = update_probe_rows(rows, lambda row: {"sip": [None], "fragility": [0.0]})

    outcome = get_outcome(summarize_benchmark(plan, rows), "H2")

    assert outcome.verdict == verdict
    assert outcome.p_holm == pytest.approx(min(1, 5 * outcome.p), rel=1e-4)
    assert [test.verdict for test in outcome.tests[-2:]] == ["not evaluable"] * 2


def test_h2_tests_frozen_holm_family():
    plan, rows = build_study()
    plan = plan.model_copy(update={"holm_families": {"H2": ["raptor", "sip"]}})
    outcome = get_outcome(summarize_benchmark(plan, rows), "H2")
    assert (len(outcome.tests), outcome.p_holm) == (2, pytest.approx(2 * outcome.p, rel=1e-4))


def test_perfect_ranking_of_few_concepts_has_nonzero_interval_width():
    effects = Effects(predictor_strengths={"raptor": 1}, target_noise=0)
    outcome = get_outcome(summarize_study(effects, **LARGE_GRID | {"held_out": 8, "models": 1}), "H2")

    assert (outcome.verdict, outcome.estimate) == ("supported", 1)
    assert outcome.interval[0] < 0.95
    assert outcome.p > 1e-4


def test_h2_to_h4_are_not_evaluable_when_no_estimator_passes_the_placebo():
    effects = Effects(placebo={"logistic": 0.2})
    verdicts = [outcome.verdict for outcome in summarize_study(effects, **LARGE_GRID).hypotheses]
    other_target = [
        outcome.verdict
        for outcome in summarize_study(effects, **LARGE_GRID, target="accuracy_drop").hypotheses
    ]

    assert verdicts[1:4] == ["not evaluable"] * 3
    assert "not evaluable" not in [verdicts[0], *other_target]


def test_h1_to_h4_are_not_evaluable_when_nothing_was_measurable():
    plan, rows = build_study()
    summary = summarize_benchmark(plan, update_shift_rows(rows, cosines=None, ood_accuracy=[]))
    assert [outcome.verdict for outcome in summary.hypotheses[:4]] == ["not evaluable"] * 4


def test_frozen_not_evaluable_hypothesis_is_not_evaluated():
    plan, rows = build_study()
    plan = plan.model_copy(update={"not_evaluable": {"H2": "Frozen so.", "H5": "Frozen so."}})
    summary = summarize_benchmark(plan, rows)
    for outcome in get_outcome(summary, "H2"), get_outcome(summary, "H5"):
        assert (outcome.verdict, outcome.note, outcome.estimate) == ("not evaluable", "Frozen so.", None)


def build_study_with_alpha(alpha, strengths):
    return build_study(
        Effects(predictor_strengths=strengths), **LARGE_GRID, dev=20, predictors={"pac_weights": [alpha]}
    )


def test_h3_is_supported_when_component_errors_cancel():
    plan, rows = build_study_with_alpha(0.5, {"raptor": 1, "augmentation": 1})
    errors = itertools.cycle([0.15, -0.15, -0.15, 0.15])

    def add_opposite_errors(row):
        truth, error = np.mean(row.predictors["raptor"]), next(errors)
        return {"raptor": [truth + error], "augmentation": [truth - error]}

    summary = summarize_benchmark(plan, update_probe_rows(rows, add_opposite_errors))

    assert get_outcome(summary, "H3").verdict == "supported"
    cells = build_cell_frame(summary)
    ranks = cells[["pac", "raptor"]].assign(stability=-cells.rotation).rank() / len(cells)
    errors = ranks.sub(ranks.stability, axis=0).abs().groupby(cells.concept).mean().round(10)
    outcome = summary.pac_comparisons[0]
    u = stats.mannwhitneyu(errors.raptor, errors.pac).statistic
    assert (outcome.pac_error, outcome.part_error) == pytest.approx(
        (errors.pac.mean(), errors.raptor.mean()), abs=1e-5
    )
    assert outcome.cliffs_delta.estimate == pytest.approx(2 * u / 40**2 - 1, abs=1e-5)
    assert outcome.cohens_d > 0.8


def test_h3_is_contradicted_when_one_component_is_uninformative():
    outcome = get_outcome(
        summarize_benchmark(*build_study_with_alpha(0.3, {"raptor": 0.99, "augmentation": 0})), "H3"
    )

    assert (outcome.verdict, outcome.estimate < -0.33, outcome.p_holm < 0.05) == ("contradicted", True, True)
    assert NO_IMPROVEMENT_NOTE in outcome.note


def test_h3_p_value_is_one_when_pac_equals_component():
    outcome = get_outcome(
        summarize_benchmark(*build_study_with_alpha(1.0, {"raptor": 0.99, "augmentation": 0})), "H3"
    )

    assert (outcome.verdict, outcome.estimate, outcome.p) == ("inconclusive", 0, 1)
    assert [test.verdict for test in outcome.tests] == ["inconclusive", "supported"]
    assert NO_IMPROVEMENT_NOTE in outcome.note


def test_without_dev_concepts_there_is_no_pac_and_no_h3():
    summary = summarize_study(dev=0)

    assert get_outcome(summary, "H3").verdict == "not evaluable"
    assert summary.pac.alpha is None
    assert {probe.predictors["pac"] for probe in summary.probes} == {None}
    assert get_outcome(summary, "H2").verdict == "supported"


def test_h4_is_supported_and_equals_scipys_tau_between_the_stored_rankings():
    summary = summarize_study(held_out=30, models=3)
    outcome = get_outcome(summary, "H4")

    assert outcome.verdict == "supported"
    lowest = min(test.interval[0] for test in outcome.tests)
    assert lowest < 0.6 and f"down to {lowest:.2f}, so agreement on other concepts is not" in outcome.note
    for test in outcome.tests:
        rankings = [ranking.rho for ranking in summary.rankings if ranking.axis == test.name]
        assert [set(rho) for rho in rankings] == [{*PREDICTOR_STRENGTHS, "pac"} - {"id_accuracy"}] * 3
        pairs = itertools.combinations([[rho[name] for name in sorted(rho)] for rho in rankings], 2)
        assert test.estimate == pytest.approx(
            np.mean([stats.kendalltau(*pair)[0] for pair in pairs]), abs=1e-5
        )


@pytest.mark.parametrize(("axis", "reversed_level"), [("estimators", "mlp"), ("models", "example/toy-40m")])
def test_h4_is_contradicted_by_either_axis(axis, reversed_level):
    effects = Effects(
        get_predictor_strength=lambda name, *level: -level[2] if reversed_level in level else level[2]
    )
    outcome = get_outcome(
        summarize_study(effects, **LARGE_GRID | {"estimators": ["logistic", "mlp"], "dev": 0}), "H4"
    )

    assert outcome.verdict == "contradicted"
    assert {test.name: test.verdict for test in outcome.tests}[axis] == "contradicted"


def test_h4_is_inconclusive_when_no_predictor_is_better_than_another():
    effects = Effects(predictor_strengths=dict.fromkeys(PREDICTOR_STRENGTHS, 0.3), clustering=0)
    assert get_outcome(summarize_study(effects, estimators=["logistic"]), "H4").verdict == "inconclusive"


def test_h4_is_not_evaluable_with_one_estimator_and_one_model():
    plan, rows = build_study(estimators=["logistic"], models=1)
    assert list(plan.not_evaluable) == ["H4"]
    summary = summarize_benchmark(plan.model_copy(update={"not_evaluable": {}}), rows)
    assert get_outcome(summary, "H4").verdict == "not evaluable"


def build_judged_study(entailment=0.95, **thresholds):
    plan = build_synthetic_plan(held_out=2, dev=0, models=1, estimators=["logistic"])
    plan = plan.model_copy(update={"hypotheses": DraftHypothesisSettings(h5=thresholds)})
    rows = build_synthetic_rows(plan, Effects(entailment=entailment))
    return plan, [row for row in rows if isinstance(row, EntailmentRow)]


@pytest.mark.parametrize(
    ("entailment", "rated", "disagreements", "verdict"),
    [
        (0.95, 50, 5, "supported"),
        (0.95, 0, 0, "inconclusive"),
        (0.95, 49, 0, "inconclusive"),
        (0.945, 0, 0, "contradicted"),
        (0.95, 50, 6, "contradicted"),
        (0.95, 200, 6, "contradicted"),
    ],
)
def test_h5(entailment, rated, disagreements, verdict):
    plan, rows = build_judged_study(entailment)
    outcome = evaluate_h5(plan, rows, build_synthetic_ratings(rows, rated, disagreements))

    assert outcome.verdict == verdict
    assert ("pending" in outcome.note) == (rated < 50)


def test_h5_counts_each_judged_rewrite_once_and_needs_every_shift_type():
    plan, rows = build_judged_study()
    ratings = build_synthetic_ratings(rows)
    unjudged_ratings = [rating.model_copy(update={"item": f"x{rating.item}"}) for rating in ratings]
    repeated_ratings = build_synthetic_ratings(rows, disagreements=6) + ratings

    assert (
        evaluate_h5(plan, rows, build_synthetic_ratings(rows, 25) * 2 + unjudged_ratings).verdict
        == "inconclusive"
    )
    assert evaluate_h5(plan, rows, repeated_ratings).verdict == "contradicted"
    assert evaluate_h5(plan, rows, build_synthetic_ratings(rows[1:])).verdict == "inconclusive"
    assert evaluate_h5(plan, rows[1:], ratings).verdict == "inconclusive"


def test_h5_needs_no_more_ratings_than_there_are_judged_rewrites():
    plan, rows = build_judged_study(1, sample=20)
    assert evaluate_h5(plan, rows, build_synthetic_ratings(rows)).verdict == "supported"


@pytest.mark.parametrize(
    ("thresholds", "reason"),
    [
        ({"judge": "Example/filter@abc"}, "also filtered"),
        ({"exempt": ["held_out_000", "held_out_001"]}, "exempt"),
    ],
)
def test_h5_is_not_evaluable_without_an_independent_judge(thresholds, reason):
    plan, rows = build_judged_study(1, **thresholds)
    outcome = evaluate_h5(plan, rows, build_synthetic_ratings(rows))

    assert outcome.verdict == "not evaluable"
    assert reason in outcome.note
    assert find_untestable_hypotheses(plan, plan.pins, 1)["H5"] == outcome.note


def test_natural_shifts_leave_h5_not_evaluable():
    assert get_outcome(summarize_study(shifts=("domain:news",)), "H5").verdict == "not evaluable"
