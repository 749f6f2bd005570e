"""H1 to H6 under the current method, on planted effects and against independent computations."""

import itertools

import numpy as np
import pytest
from scipy import stats

from probeshift.experiments.members import derive_verdict
from probeshift.experiments.probe_stability.analysis.cell_array import CellArray
from probeshift.experiments.probe_stability.analysis.hypotheses.h5 import evaluate_h5
from probeshift.experiments.probe_stability.analysis.power import estimate_power, list_power_warnings
from probeshift.experiments.probe_stability.analysis.summarize import summarize_benchmark
from probeshift.experiments.probe_stability.predictors.registry import list_existing_predictors
from probeshift.experiments.probe_stability.ratings import get_rewrite_key, select_rewrites_to_rate
from probeshift.experiments.probe_stability.records import Cosines, Rating, ShiftRow, select_entailment_rows
from tests.experiments.probe_stability.analysis.studies import (
    build_cell_frame,
    build_study,
    compute_reference_rho,
    get_outcome,
    summarize_study,
    update_probe_rows,
    update_shift_rows,
)
from tests.experiments.probe_stability.analysis.synthetic import (
    PREDICTOR_STRENGTHS,
    Effects,
    build_synthetic_plan,
    build_synthetic_rows,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
LARGE_GRID = {"held_out": 40, "estimators": ["logistic"], "shifts": ("paraphrase",)}
USELESS_STRENGTHS = dict.fromkeys(PREDICTOR_STRENGTHS, -0.2)


def get_member(outcome, name):
    return next(member for member in outcome.tests if member.name == name)


@pytest.fixture(scope="module")
def layered_summary():
    shifts = ("length:longer", "length:shorter")
    return summarize_study(
        held_out=24,
        family_size=2,
        dev=4,
        layers=(2, 4, 6),
        shifts=shifts,
        estimators=["logistic"],
        draws=10_000,
    )


def test_every_verdict_but_h5_follows_from_its_interval(layered_summary):
    outcomes = [outcome for outcome in layered_summary.hypotheses if outcome.id != "H5"]
    for result in [*outcomes, *(member for outcome in outcomes for member in outcome.tests)]:
        if result.interval is None:
            assert result.unit in ("Cliff's delta", "Holm-adjusted p")
            margin = (result.estimate - result.threshold) * (1 if result.supported_if == "above" else -1)
            assert result.verdict == ("supported" if margin > 0 else "inconclusive")
        else:
            assert result.verdict == derive_verdict(result.interval, result.threshold, result.supported_if)


def test_strata_separate_layers_models_and_opposite_length_shifts(layered_summary):
    cells = build_cell_frame(layered_summary)
    assert {row.shift_type for row in layered_summary.leaderboard} == {
        None,
        "length:longer",
        "length:shorter",
    }
    assert get_outcome(layered_summary, "H1").estimate == pytest.approx(
        compute_reference_rho(cells, "training_accuracy", "retention"), rel=5e-3
    )


def test_layers_of_models_with_different_depth_line_up_by_index():
    plan = build_synthetic_plan(layers=(2, 4))
    layers = {"example/toy-10m": [2, 4], "example/toy-40m": [4, 8]}
    plan = plan.model_copy(update={"pins": plan.pins.model_copy(update={"layers": layers})})
    summary = summarize_benchmark(plan, build_synthetic_rows(plan))
    levels = [ranking.level for ranking in summary.rankings if ranking.axis == "layers"]
    assert levels == ["layer 2/4", "layer 4/8"]


@pytest.mark.parametrize(
    ("strength", "h1_verdict", "h2_verdict"),
    [
        (-0.2, "supported", "contradicted"),
        (0.5, "inconclusive", "inconclusive"),
        (0.98, "contradicted", "supported"),
    ],
)
def test_h1_and_h2(strength, h1_verdict, h2_verdict):
    # Only the existing predictors count in H2, however good another predictor is.
    strengths = USELESS_STRENGTHS | {"id_accuracy": strength, "fragility": strength, "pstat": 0.99}
    summary = summarize_study(Effects(predictor_strengths=strengths), **LARGE_GRID)
    assert [get_outcome(summary, name).verdict for name in ("H1", "H2")] == [h1_verdict, h2_verdict]


def test_predictor_of_the_class_count_does_not_support_h2():
    plan, rows = build_study(Effects(predictor_strengths=USELESS_STRENGTHS), **LARGE_GRID)
    random = np.random.default_rng(0)
    row_counts = {pin.name: index % 4 + 4 * len(pin.classes) for index, pin in enumerate(plan.pins.concepts)}
    rows = update_probe_rows(
        rows,
        lambda row: {
            "n_over_d": [row_counts[row.concept]],
            "sip": [row_counts[row.concept] + random.random()],
        },
    )
    rows = [
        row.model_copy(
            update={
                "cosines": Cosines(r_id=1, r_shift=1, cross=(row_counts[row.concept] + random.random()) / 20)
            }
        )
        if isinstance(row, ShiftRow)
        else row
        for row in rows
    ]
    summary = summarize_benchmark(plan, rows)
    [sip] = [row for row in summary.get_overall_ranking() if row.predictor == "sip"]
    assert sip.raw_rho > 0.9 and sip.rho_lower < 0.1
    assert get_outcome(summary, "H2").verdict != "supported"


def test_undefined_predictor_prevents_contradiction_of_h2():
    plan, rows = build_study(Effects(predictor_strengths=USELESS_STRENGTHS), **LARGE_GRID)
    outcome = get_outcome(
        summarize_benchmark(plan, update_probe_rows(rows, lambda row: {"sip": [None]})), "H2"
    )
    assert (outcome.verdict, outcome.interval[1], outcome.headline_member) == ("inconclusive", np.inf, "sip")


def test_perfect_ranking_of_few_concepts_does_not_support_h2():
    effects = Effects(predictor_strengths={"raptor": 1}, target_noise=0, clustering=1)
    outcome = get_outcome(summarize_study(effects, held_out=4, min_concepts=4, models=9), "H2")
    assert (outcome.estimate, outcome.verdict) == (1, "inconclusive")


def summarize_with_opposite_errors(error, **grid):
    effects = Effects(
        predictor_strengths={"raptor": 1, "augmentation": 1}, target_noise=grid.pop("noise", 0.2)
    )
    plan, rows = build_study(effects, **LARGE_GRID | grid, dev=20, predictors={"pac_weights": [0.5]})
    errors = itertools.cycle([error, -error, -error, error])

    def add_opposite_errors(row):
        truth, offset = np.mean(row.predictors["raptor"]), next(errors)
        return {"raptor": [truth + offset], "augmentation": [truth - offset]}

    return summarize_benchmark(plan, update_probe_rows(rows, add_opposite_errors))


def get_pac_kinds(summary):
    return {row.kind for row in summary.leaderboard if row.predictor == "pac"}


def test_h3_is_supported_when_component_errors_cancel():
    summary = summarize_with_opposite_errors(0.15)
    outcome, rho = (
        get_outcome(summary, "H3"),
        {row.predictor: row.rho for row in summary.get_overall_ranking()},
    )
    assert (outcome.verdict, get_pac_kinds(summary)) == ("supported", {"composite"})
    assert get_member(outcome, "raptor").estimate == pytest.approx(rho["pac"] - rho["raptor"], abs=1e-3)


def test_h3_says_when_only_its_gate_blocks_support():
    summary = summarize_with_opposite_errors(0.1, held_out=150, noise=1)
    outcome = get_outcome(summary, "H3")
    assert [member.verdict for member in outcome.tests if not member.is_gate] == ["supported"] * 2
    assert (outcome.verdict, outcome.unit, get_pac_kinds(summary)) == (
        "inconclusive",
        "Cliff's delta",
        {"other"},
    )
    assert "Only the stricter test" in outcome.note
    assert [row.interval for row in (outcome, *(test for test in outcome.tests if test.is_gate))] == [
        None
    ] * 5
    assert outcome.estimate == get_member(outcome, outcome.headline_member).estimate <= outcome.threshold


def test_h3_is_contradicted_when_pac_equals_a_component():
    outcome = get_outcome(summarize_study(**LARGE_GRID, predictors={"pac_weights": [1.0]}), "H3")
    assert (outcome.verdict, outcome.interval, outcome.headline_member) == ("contradicted", (0, 0), "raptor")


def test_h4_regret_equals_reference_on_the_stored_rankings():
    def get_strength(name, model, estimator, strength):
        return (
            -0.3 if (name, estimator) == ("raptor", "mlp") else 0.99 if name == "raptor" else 0.45 * strength
        )

    summary = summarize_study(
        Effects(get_predictor_strength=get_strength), held_out=60, dev=0, shifts=("length",)
    )
    outcome = get_outcome(summary, "H4")
    rankings = [ranking.rho for ranking in summary.rankings if ranking.axis == "estimators"]
    winner = max(rankings[0], key=lambda name: sum(rho[name] for rho in rankings))

    assert (outcome.verdict, outcome.headline_member) == ("contradicted", "estimators")
    assert outcome.estimate == pytest.approx(
        max(max(rho.values()) - rho[winner] for rho in rankings), abs=1e-3
    )
    assert "loses most under mlp" in outcome.note


def test_h4_needs_a_useful_predictor():
    useful = get_outcome(summarize_study(**LARGE_GRID, dev=0), "H4")
    plan, rows = build_study(Effects(predictor_strengths={"raptor": 0}), **LARGE_GRID)
    rows = update_probe_rows(rows, lambda row: dict.fromkeys(PREDICTOR_STRENGTHS, row.predictors["raptor"]))
    useless = get_outcome(summarize_benchmark(plan, rows), "H4")

    assert (useful.verdict, get_member(useless, "models").verdict) == ("supported", "supported")
    assert (useless.verdict, useless.headline_member) == ("inconclusive", "a useful predictor")


def test_h6_equals_reference_over_families(layered_summary):
    cells, dev = build_cell_frame(layered_summary), build_cell_frame(layered_summary, "dev")
    cells["default"] = cells.layer.map(dev.groupby("layer").ood_accuracy.mean())
    blocks = cells.groupby(["concept", "shift", "model"])

    def compute_family_means(function):
        by_concept = blocks[["sip", "default", "ood_accuracy"]].apply(function).groupby("concept").mean()
        return by_concept.groupby(np.arange(24) // 2).mean()

    def compute_tau(name):
        pairs = list(itertools.combinations(range(3), 2))
        return compute_family_means(
            lambda block: np.mean(
                [
                    np.sign(np.diff(block[[name, "ood_accuracy"]].values[list(pair)], axis=0)).prod()
                    for pair in pairs
                ]
            )
        )

    tau, default = compute_tau("sip"), compute_tau("default")
    gain = compute_family_means(
        lambda block: block.ood_accuracy[block.sip.idxmax()] - block.ood_accuracy[block.default.idxmax()]
    )
    weights = stats.dirichlet(np.ones(13)).rvs(20_000, random_state=0)
    lower_end = min(np.quantile(weights @ values, 0.01) for values in ([*tau, -1], [*(tau - default), -2]))
    member = get_member(get_outcome(layered_summary, "H6"), "sip")
    [row] = [row for row in layered_summary.selection if (row.axis, row.predictor) == ("layers", "sip")]

    assert member.interval[0] == pytest.approx(lower_end, abs=0.04)
    assert (row.tau.estimate, row.tau_minus_default.estimate, row.accuracy_gain.estimate) == pytest.approx(
        (tau.mean(), (tau - default).mean(), gain.mean()), abs=1e-5
    )


def test_h6_is_supported_by_a_predictor_that_orders_the_models():
    outcome = get_outcome(summarize_study(**LARGE_GRID | {"held_out": 80}), "H6")
    assert (outcome.verdict, outcome.headline_member) == ("supported", "raptor")


@pytest.mark.parametrize("is_dev_misleading", [False, True])
def test_score_that_knows_only_the_usual_order_or_nothing_does_not_support_h6(is_dev_misleading):
    plan, rows = build_study(**LARGE_GRID)
    rows = update_shift_rows(
        rows,
        lambda row: (row.model == "example/toy-10m") != (is_dev_misleading and row.concept.startswith("dev")),
        ood_accuracy=[0.5],
    )
    random = np.random.default_rng(0)

    def build_scores(row):
        order = 0 if is_dev_misleading else 10 * (row.model != "example/toy-10m")
        return {name: [order + random.random()] for name in list_existing_predictors()}

    outcome = get_outcome(summarize_benchmark(plan, update_probe_rows(rows, build_scores)), "H6")
    assert outcome.verdict == "inconclusive"
    assert is_dev_misleading or outcome.estimate == 0


def test_excess_families_share_resampling_units():
    cell_array = CellArray(build_synthetic_plan(held_out=500, family_size=2), "held_out", [], [])
    assert (cell_array.family_count, cell_array.unit_count) == (250, 100)
    assert np.array_equal(cell_array.units[::2], cell_array.units[1::2])


def test_plan_freezes_quantifiers_and_counts_families():
    plan, few_families = build_synthetic_plan(held_out=8), build_synthetic_plan(held_out=14, family_size=2)
    quantifiers = {entry.id: entry.quantifier for entry in plan.components.hypotheses}

    assert quantifiers == {"H1": "all", "H2": "any", "H3": "all", "H4": "all", "H5": "all", "H6": "any"}
    assert (plan.not_evaluable, list(few_families.not_evaluable)) == ({}, ["H1", "H2", "H3", "H4", "H6"])
    assert list(build_synthetic_plan(dev=0).not_evaluable) == ["H3", "H6"]
    assert list(build_synthetic_plan(models=1, estimators=["mlp"]).not_evaluable) == ["H4", "H6"]
    assert estimate_power(few_families) is None


def test_power_follows_the_noncentral_t_and_warns_about_h4():
    small, large = build_synthetic_plan(20), build_synthetic_plan(100)
    power, deviation, inflation = estimate_power(small), 0.6 / np.sqrt(20), np.sqrt(19 / 17)

    def compute_power(rho, tail):
        distance = abs(np.arctanh(rho) - np.arctanh(0.4)) / deviation
        return stats.nct.sf(stats.t.isf(tail, 19) * inflation, 19, distance)

    assert power.decisions["H2"].supported[0.7] == pytest.approx(compute_power(0.7, 0.01))
    assert power.decisions["H2"].contradicted[0] == pytest.approx(compute_power(0, 0.025))
    assert "H4 is unlikely to be decided" in list_power_warnings(small, power)[0]
    assert list_power_warnings(large, estimate_power(large)) == []


def build_judged_study(entailment):
    plan = build_synthetic_plan(held_out=2, dev=0, models=1, estimators=["logistic"], shifts=("paraphrase",))
    return plan, select_entailment_rows(build_synthetic_rows(plan, Effects(entailment=entailment)))


def build_sheet_ratings(plan, rows, changed_items=()):
    return [
        Rating(
            concept=concept,
            item=item,
            shift=shift,
            label="a",
            chosen="b" if int(item) in changed_items else "a",
        )
        for concept, item, shift in select_rewrites_to_rate(plan, rows)
    ]


@pytest.mark.parametrize("entailment", [0, 0.5, 0.91, 1])
def test_judge_alone_never_contradicts_h5(entailment):
    plan, rows = build_judged_study(entailment)
    ratings = build_sheet_ratings(plan, rows)
    unrated, incomplete, complete = (
        evaluate_h5(plan, rows, subset) for subset in ([], ratings[:-1], ratings)
    )

    assert [unrated.verdict, incomplete.verdict, complete.verdict] == [
        "inconclusive",
        "inconclusive",
        "supported",
    ]
    assert "contradicted" not in {member.verdict for member in unrated.tests}
    raw_rate = f"facebook/bart-large-mnli found {round(200 * entailment)} of 200"
    assert "pending" in unrated.note and raw_rate in unrated.note and raw_rate in complete.tests[0].note


@pytest.mark.parametrize(
    ("changed_items", "verdict", "note"),
    [
        (range(5), "supported", "45 of 50, needs 45"),
        (range(6), "inconclusive", "44 of 50, needs 45"),
        (range(11), "contradicted", "39 of 50, needs 45"),
        (range(190, 200), "supported", "190 of 200, needs 190"),
        (range(189, 200), "inconclusive", "189 of 200, needs 190"),
        (range(180, 200), "contradicted", "180 of 200, needs 190"),
    ],
)
def test_h5_counts(changed_items, verdict, note):
    plan, rows = build_judged_study(0.9)
    # A second rating of a rewrite does not count.
    outcome = evaluate_h5(
        plan, rows, build_sheet_ratings(plan, rows, changed_items) + build_sheet_ratings(plan, rows)
    )
    assert outcome.verdict == verdict and note in outcome.note


def test_sheet_has_the_judges_rejections_except_under_method_1():
    plan, rows = build_judged_study(0.9)
    keys = list(map(get_rewrite_key, rows[0].judgements))
    assert select_rewrites_to_rate(plan, rows) == keys[:50] + keys[180:]
    assert select_rewrites_to_rate(plan.model_copy(update={"method_version": 1}), rows) == keys[:50]
