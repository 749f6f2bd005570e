from itertools import product

import numpy as np
import pytest
from scipy.stats import spearmanr

from probeshift.experiments.probe_stability.records import Cosines
from tests.experiments.probe_stability.synthetic import SyntheticConcept, build_draft

ESTIMATORS = "logistic", "mass_mean", "mlp"
TRUE_ROTATIONS = {f"turn:{step}": step / 10 for step in range(7)}


def test_rotation_is_signed_and_unclipped():
    assert Cosines(r_id=0.25, r_shift=1.0, cross=0.4).rotation == pytest.approx(0.2)
    assert Cosines(r_id=0.5, r_shift=0.5, cross=0.6).rotation == pytest.approx(-0.2)
    reversed_probe = Cosines(r_id=0.5, r_shift=0.5, cross=-0.5)
    assert (reversed_probe.rotation, reversed_probe.rotation_raw) == pytest.approx((2.0, 0.5))
    assert Cosines(r_id=-0.1, r_shift=-0.1, cross=0.1).rotation is None


def assert_recovers_true_rotation(synthetics, plan):
    rows = [row for synthetic in synthetics for row in synthetic.measure_unit(plan)]
    for estimator in ESTIMATORS:
        estimator_rows = [row for row in rows if row.estimator == estimator]
        cells = [row for row in estimator_rows if row.kind == "shift"]
        measurable_cells = [row for row in cells if row.status == "done"]
        expected = np.array([TRUE_ROTATIONS[row.shift] for row in measurable_cells])
        measured = np.array([row.cosines.rotation for row in measurable_cells])
        placebos = [row.placebo for row in estimator_rows if row.kind == "probe"]
        placebo = np.mean(
            [cosines.rotation for cosines in placebos if min(cosines.r_id, cosines.r_shift) >= 0.2]
        )
        rho, bias = spearmanr(expected, measured).statistic, np.mean(measured - expected)
        raw_placebo = np.mean([cosines.rotation_raw for cosines in placebos])
        print(
            f"{estimator}: Spearman {rho:.3f}, bias {bias:+.3f}, {len(measurable_cells)} of {len(cells)} cells; "
            f"placebo {placebo:+.3f}, uncorrected {raw_placebo:.3f}"
        )
        assert len(measurable_cells) > 0.6 * len(cells)
        assert rho >= 0.9
        assert abs(bias) < 0.06
        assert abs(placebo) < 0.05 < raw_placebo


def test_measured_rotation_matches_true_rotation():
    synthetics = [
        SyntheticConcept(item_count=300, separation=3, shifts=TRUE_ROTATIONS, seed=1),
        SyntheticConcept(
            item_count=300, separation=4, class_count=3, natural=True, shifts=TRUE_ROTATIONS, seed=2
        ),
    ]
    assert_recovers_true_rotation(synthetics, build_draft(ESTIMATORS, seeds=1))


@pytest.mark.slow
def test_measured_rotation_matches_true_rotation_across_sizes_and_separations():
    designs = product((150, 300, 1000), (2, 3, 5), (False, True))
    synthetics = (
        SyntheticConcept(
            item_count,
            width=128,
            separation=separation,
            natural=natural,
            shifts=TRUE_ROTATIONS,
            seed=100 + index,
        )
        for index, (item_count, separation, natural) in enumerate(designs)
    )
    assert_recovers_true_rotation(synthetics, build_draft(ESTIMATORS, seeds=5))


def test_chance_level_probe_is_not_measurable_but_stores_metrics():
    _, row = SyntheticConcept(item_count=300, separation=0).measure_unit(build_draft())
    assert (row.status, row.reason) == ("not measurable", "cross-validated accuracy is under chance + 0.1")
    assert row.cosines is not None
    assert None not in row.id_accuracy + row.ood_accuracy


def test_shift_without_class_information_is_not_measurable():
    synthetic = SyntheticConcept(item_count=300, width=128, separation=6)
    for row in synthetic.concept.rows:
        if row.shift != "none":
            synthetic.vectors[row.text] = synthetic.random_state.randn(128)
    _, row = synthetic.measure_unit(build_draft())
    assert row.status == "not measurable"
    assert "shifted halves" in row.reason
    assert np.mean(row.id_accuracy) - np.mean(row.ood_accuracy) > 0.4
