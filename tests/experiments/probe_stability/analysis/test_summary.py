import json
import random
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from probeshift.experiments.probe_stability.analysis import reasons
from probeshift.experiments.probe_stability.analysis.summarize import summarize_benchmark
from probeshift.experiments.probe_stability.analysis.summary import BenchmarkSummary
from probeshift.experiments.probe_stability.records import Cosines, ProbeRow, ShiftRow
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
    Effects,
    build_synthetic_plan,
    build_synthetic_rows,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FIRST_CONCEPT = "held_out_000"


def compute_reference_correlation(cells, predictor, target, **options):
    return -compute_reference_rho(cells, predictor, target, **options)


@pytest.fixture(scope="module")
def sparse_study():
    """Families, varying training-row counts, named shifts, gated cells and a predictor with holes."""
    plan, rows = build_study(
        held_out=20,
        shifts=("domain:news", "domain:tweets", "paraphrase"),
        estimators=["logistic", "mlp"],
        family_size=2,
        min_concepts=4,
        dev=6,
    )
    generator = random.Random(0)
    rows = update_shift_rows(
        rows, lambda row: generator.random() < 0.15, cosines=None, status="not measurable"
    )
    rows = update_probe_rows(rows, lambda row: {"sip": [None]} if generator.random() < 0.15 else {})
    rows = update_probe_rows(rows, lambda row: {"n_over_d": [1 + int(row.concept[-3:]) % 3]})
    return plan, rows, summarize_benchmark(plan, rows)


def test_leaderboard_matches_pandas_and_scipy_reference(sparse_study):
    plan, _, summary = sparse_study
    cells = build_cell_frame(summary)
    two_class = cells[cells.concept.isin([pin.name for pin in plan.pins.concepts if len(pin.classes) == 2])]
    rows = [row for row in summary.leaderboard if row.predictor in ("sip", "pac", "mahalanobis")]

    assert len(rows) == 3 * 4 * 4
    for row in rows[::3] + rows[1::6]:
        subset = {"overall": cells, "two_class": two_class}.get(
            row.scope, cells[cells.shift_type == row.shift_type]
        )
        assert row.rho == pytest.approx(
            compute_reference_correlation(subset, row.predictor, row.target), abs=1e-5
        )
        for actual, options in [
            (row.tau, {"statistic": stats.kendalltau}),
            (row.raw_rho, {"statistic": stats.spearmanr}),
            (row.rho_given_accuracy.estimate, {"controls": ("classes", "n_over_d", "training_accuracy")}),
        ]:
            expected = compute_reference_correlation(subset, row.predictor, row.target, **options)
            assert actual == pytest.approx(expected, abs=1e-5)
        assert row.rho_lower < row.rho < row.rho_upper
        assert row.concepts == subset.dropna(subset=[row.predictor, row.target]).concept.nunique()


def test_h2_matches_reference_jackknife_over_families(sparse_study):
    plan, _, summary = sparse_study
    cells = build_cell_frame(summary)
    families = cells.concept.map({pin.name: pin.family for pin in plan.pins.concepts})
    z, *deleted = np.arctanh(
        [
            compute_reference_correlation(cells[families != family], "sip", "rotation")
            for family in (None, *set(families))
        ]
    )
    standard_error = np.sqrt(9 * np.var(deleted) * 9 / 7)

    [test] = [test for test in get_outcome(summary, "H2").tests if test.name == "sip"]

    assert test.p == pytest.approx(stats.t.sf((z - np.arctanh(0.4)) / standard_error, 9), rel=1e-4)
    assert test.interval == pytest.approx(
        np.tanh(z + stats.t.ppf([0.01, 0.975], 9) * standard_error), abs=1e-3
    )
    assert "20 held-out concepts in 10 families" in test.note


def test_oracle_is_ranked_last_and_controls_have_only_a_raw_rho(sparse_study):
    ranking = sparse_study[2].get_overall_ranking()
    rho = [row.rho for row in ranking[:-3]]

    assert rho == sorted(rho, reverse=True)
    assert [(row.predictor, row.rho) for row in ranking[-3:-1]] == [("classes", None), ("n_over_d", None)]
    assert all(row.raw_rho is not None for row in ranking)
    assert ranking[-1].kind == "oracle"
    assert ranking[-1].rho > rho[0]


def test_summary_ignores_row_order_and_unplanned_rows(sparse_study):
    plan, rows, summary = sparse_study
    unplanned_rows = [
        rows[0].model_copy(update={"concept": "stray"}),
        rows[1].model_copy(update={"shift": "stray"}),
    ]
    assert summarize_benchmark(plan, random.Random(1).sample(rows + unplanned_rows, len(rows) + 2)) == summary


def test_demo_summary_is_small_and_round_trips():
    plan = build_synthetic_plan()
    summary = summarize_benchmark(plan, build_synthetic_rows(plan))
    stored = json.dumps(summary.model_dump(mode="json"), indent=1)

    assert len(stored) < 400_000
    assert BenchmarkSummary.model_validate_json(stored) == summary


def summarize_single_cell(training_accuracy=0.9, **fields):
    plan = build_synthetic_plan(
        held_out=1, dev=0, models=1, shifts=("length",), estimators=["logistic"], draws=100
    )
    names = {"cell": "", "concept": FIRST_CONCEPT, "model": plan.pins.models[0].id, "estimator": "logistic"}
    measured = {
        "id_accuracy": [0.8, 1.0, None],
        "ood_accuracy": [0.7, 0.9, None],
        "cosines": Cosines(r_id=0.8, r_shift=0.2, cross=0.42),
    }
    probe = ProbeRow(**names, predictors={"id_accuracy": [training_accuracy]})
    return summarize_benchmark(plan, [probe, ShiftRow(**names, shift="length", **measured | fields)]).cells[0]


def test_cell_averages_seeds_and_does_not_clip_rotation():
    cell = summarize_single_cell(training_accuracy=0.6)
    assert (cell.id_accuracy, cell.accuracy_drop, cell.retention) == (0.9, 0.1, 0.75)
    assert (cell.rotation, cell.rotation_raw, cell.reason) == (-0.05, 0.58, None)


def test_each_gate_nulls_only_its_measures():
    inaccurate = summarize_single_cell(training_accuracy=0.599)
    unreliable = summarize_single_cell(cosines=Cosines(r_id=0.8, r_shift=0.19, cross=0.3))
    near_chance = summarize_single_cell(id_accuracy=[0.549])

    assert (inaccurate.rotation, inaccurate.retention, inaccurate.reason) == (
        None,
        None,
        reasons.LOW_ACCURACY.format(),
    )
    assert (inaccurate.accuracy_drop, inaccurate.rotation_raw) == (0.1, 0.58)
    assert (unreliable.rotation, unreliable.retention, unreliable.reason) == (
        None,
        0.75,
        reasons.LOW_RELIABILITY.format(),
    )
    assert (near_chance.rotation, near_chance.retention) == (-0.05, None)


def test_shift_type_below_min_concepts_is_excluded():
    plan, rows = build_study(estimators=["logistic"])
    weak = Cosines(r_id=0.1, r_shift=0.1, cross=0.1)
    rows = update_shift_rows(
        rows, lambda row: row.shift == "domain" and row.concept > "held_out_006", cosines=weak
    )

    summary = summarize_benchmark(plan, rows)

    assert [(entry.what, entry.name, entry.of, entry.count) for entry in summary.left_out] == [
        ("shift type", "domain", "rotation", 1),
        ("cells", "logistic", "rotation", 12),
    ]
    cells = build_cell_frame(summary)
    best = summary.get_overall_ranking()[0]
    assert best.rho == pytest.approx(
        compute_reference_correlation(cells.query("shift_type != 'domain'"), best.predictor, "rotation"),
        abs=1e-5,
    )


def test_placebo_failure_excludes_estimator_from_rotation_only():
    summary = summarize_study(Effects(placebo={"mlp": -0.07}))
    cells = build_cell_frame(summary)
    rho = {
        row.target: row.rho for row in summary.leaderboard if (row.predictor, row.scope) == ("sip", "overall")
    }

    assert [placebo.passed for placebo in summary.placebo] == [True, True, False]
    assert summary.placebo[2].rotation.estimate == pytest.approx(-0.07, abs=0.01)
    assert [(entry.what, entry.name) for entry in summary.left_out] == [("estimator", "mlp")]
    assert rho["rotation"] == pytest.approx(
        compute_reference_correlation(cells.query("estimator != 'mlp'"), "sip", "rotation"), abs=1e-5
    )
    assert rho["accuracy_drop"] == pytest.approx(
        compute_reference_correlation(cells, "sip", "accuracy_drop"), abs=1e-5
    )
    assert "mlp" not in {ranking.level for ranking in summary.rankings}


def test_alpha_and_z_depend_only_on_dev_concepts():
    summary = summarize_study()
    replaced = summarize_study(Effects(held_out_seed=1))
    pilot = summarize_study(held_out=0)

    assert replaced.get_overall_ranking() != summary.get_overall_ranking()
    assert replaced.pac == pilot.pac == summary.pac
    assert summarize_study(Effects(seed=1)).pac != summary.pac
    assert pilot.cells == [cell for cell in replaced.cells if cell.role == "dev"]


def test_pac_follows_its_formula_and_alpha_is_the_best_on_dev(sparse_study):
    summary = sparse_study[2]
    dev, held_out = build_cell_frame(summary, "dev"), build_cell_frame(summary)

    def compute_pac(cells, alpha):
        probes = dev.drop_duplicates(["concept", "model", "estimator"]).groupby("estimator")
        raptor, augmentation = (
            (cells[part] - cells.estimator.map(probes[part].mean())) / cells.estimator.map(probes[part].std())
            for part in ("raptor", "augmentation")
        )
        return stats.logistic.cdf(alpha * raptor + (1 - alpha) * augmentation)

    rho = {
        step / 10: compute_reference_correlation(
            dev.assign(mix=compute_pac(dev, step / 10)),
            "mix",
            "rotation",
            min_concepts=2,
            statistic=stats.spearmanr,
        )
        for step in range(11)
    }
    assert {actual.alpha: actual.rho for actual in summary.pac.candidates} == pytest.approx(rho, abs=1e-5)
    assert rho[summary.pac.alpha] == pytest.approx(max(rho.values()))
    assert np.allclose(held_out.pac, compute_pac(held_out, summary.pac.alpha), atol=1e-6)


@pytest.mark.parametrize(
    "grid",
    [
        {"held_out": 0},
        {"held_out": 1, "dev": 0, "models": 1},
        {"shifts": ()},
        {"held_out": 0, "dev": 1, "models": 1},
    ],
)
def test_small_study_reports_cells_without_predictor_verdicts(grid):
    plan, rows = build_study(**grid)
    for frozen in (plan, plan.model_copy(update={"not_evaluable": {}})):
        summary = summarize_benchmark(frozen, rows)
        assert len(summary.cells) == sum(isinstance(row, ShiftRow) for row in rows)
        assert [actual.verdict for actual in summary.hypotheses[:4]] == ["not evaluable"] * 4
        assert all(actual.note for actual in summary.hypotheses)
        assert summary.leaderboard == []


@pytest.mark.parametrize("seed", range(12))
def test_summary_tolerates_missing_rows_nulls_and_constants(seed):
    generator = random.Random(seed)
    plan, rows = build_study(
        held_out=9, models=1 + seed % 3, estimators=["logistic", "mlp"], min_concepts=4, draws=100
    )
    corruption_rate = (0.1, 0.3, 0.6, 1.0)[seed % 4]

    def draw_missing_values(fields):
        return {
            name: generator.choice([[], [None], [0.75]])
            for name in fields
            if generator.random() < corruption_rate
        }

    def corrupt_row(row):
        if isinstance(row, ProbeRow):
            return row.model_copy(update={"predictors": row.predictors | draw_missing_values(row.predictors)})
        if isinstance(row, ShiftRow):
            missing_cosines = {"cosines": None} if generator.random() < corruption_rate / 2 else {}
            return row.model_copy(
                update=draw_missing_values(["id_accuracy", "ood_accuracy", "mixed_drop"]) | missing_cosines
            )
        return row

    summary = summarize_benchmark(
        plan, [corrupt_row(row) for row in rows if generator.random() > corruption_rate / 3]
    )

    assert BenchmarkSummary.model_validate_json(summary.model_dump_json()) == summary
    assert [actual.id for actual in summary.hypotheses] == ["H1", "H2", "H3", "H4", "H5", "H6"]
    assert all(
        -1 <= row.rho_lower <= row.rho <= row.rho_upper <= 1
        for row in summary.leaderboard
        if row.rho is not None
    )


def test_result_types_and_hypotheses_do_not_import_numpy():
    code = (
        "import sys, probeshift.experiments.probe_stability.analysis.summary;"
        "import probeshift.plan.rule_text;"
        "assert not {'numpy', 'scipy', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
