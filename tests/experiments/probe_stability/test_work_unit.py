from dataclasses import replace

import numpy as np
import pytest

from probeshift.data.concept import Concept
from probeshift.errors import InputError
from probeshift.experiments.cell_ids import build_cell_id
from probeshift.experiments.probe_stability.augmentation import augment_text
from probeshift.experiments.probe_stability.comparisons import build_shift_comparison
from probeshift.experiments.probe_stability.seed_split import build_seed_split
from probeshift.experiments.probe_stability.work_unit import export_fit_arrays, list_required_texts
from tests.experiments.probe_stability.synthetic import SyntheticConcept, build_draft

ESTIMATORS = "logistic", "mass_mean", "mlp"
FAST_SETTINGS = {"protocol": {"rotation_splits": 2}, "predictors": {"raptor_fits": 3, "sip_halves": 3}}


def transform_rows(synthetic, transform):
    rows = (transform(index, row) for index, row in enumerate(synthetic.concept.rows))
    return Concept("changed", tuple(row for row in rows if row))


def test_rows_match_grid_cells_and_are_compact_and_deterministic():
    synthetic, plan = (
        SyntheticConcept(shifts={"length": 0.1, "domain:a|b": 0.2}),
        build_draft(ESTIMATORS, seeds=5, **FAST_SETTINGS),
    )
    rows = synthetic.measure_unit(plan)
    unit_id = build_cell_id("benchmark", "m", synthetic.concept.name)
    cells = [build_cell_id(unit_id, name, shift) for name in ESTIMATORS for shift in ("domain:a|b", "length")]
    assert [row.cell for row in rows] == [build_cell_id(unit_id, name) for name in ESTIMATORS] + cells
    assert max(len(row.model_dump_json()) for row in rows) < 1000
    assert synthetic.measure_unit(plan) == rows
    assert synthetic.measure_unit(build_draft(["mlp"], seeds=5, **FAST_SETTINGS)) == [
        row for row in rows if row.estimator == "mlp"
    ]


def test_rewrites_are_paired_with_their_sources():
    synthetic, plan = SyntheticConcept(item_count=200, separation=1.5), build_draft(seeds=1)
    for source, rewrite in zip(synthetic.concept.rows[:200], synthetic.concept.rows[200:], strict=True):
        synthetic.vectors[rewrite.text] = synthetic.vectors[source.text]
    filtered = transform_rows(
        synthetic, lambda index, row: row._replace(entailed=index % 3 > 0) if index >= 200 else row
    )
    _, row = synthetic.measure_unit(plan, filtered)
    assert row.id_accuracy == row.ood_accuracy < [0.95]
    assert row.flip_rate == [0]
    assert row.cosines.rotation == pytest.approx(0, abs=0.05)
    split = build_seed_split(synthetic.build_unit(plan, filtered), 0)
    assert (
        split.concept_arrays.original_row_indices[build_shift_comparison(split, "paraphrase").shifted_rows]
        % 3
        > 0
    ).all()


def test_single_natural_shift_has_null_flip_rate_and_mixed_drop():
    _, row = SyntheticConcept(natural=True).measure_unit(build_draft())
    assert row.flip_rate == row.mixed_drop == [None, None]


def test_too_long_policy_drops_truncates_or_raises():
    synthetic = SyntheticConcept()
    long_texts = [synthetic.concept.rows[index].text for index in (3, 103, 140)]
    assert synthetic.measure_unit(build_draft(), too_long=long_texts)[0].dropped_items == 2
    assert np.flatnonzero(
        ~synthetic.build_unit(build_draft(), too_long=long_texts).retained_row_mask
    ).tolist() == [
        3,
        40,
        103,
        140,
    ]
    before = synthetic.measure_unit(build_draft(), too_long=long_texts)
    for index in 3, 40, 103, 140:
        synthetic.vectors[synthetic.concept.rows[index].text] = 9 * synthetic.random_state.randn(
            synthetic.width
        )
    assert synthetic.measure_unit(build_draft(), too_long=long_texts) == before

    assert synthetic.measure_unit(
        build_draft(activations={"too_long": "truncate"}), too_long=long_texts
    ) == synthetic.measure_unit(build_draft())
    with pytest.raises(InputError, match=r"3 of the texts .* exceed max_tokens"):
        synthetic.measure_unit(build_draft(activations={"too_long": "stop"}), too_long=long_texts)


def test_overlong_generated_texts_affect_only_their_predictors():
    synthetic, plan = SyntheticConcept(), build_draft(activations={"too_long": "stop"})
    generated_texts = set(list_required_texts(synthetic.concept, plan)) - {
        row.text for row in synthetic.concept.rows
    }
    probe, shift = synthetic.measure_unit(plan, too_long=list(generated_texts))
    assert [name for name, values in probe.predictors.items() if None in values] == ["augmentation", "pstat"]
    assert (probe.dropped_items, shift) == (0, synthetic.measure_unit(plan)[1])


@pytest.mark.parametrize(
    "transform, reason",
    [
        (lambda index, row: row if index % 100 < 8 else None, "fewer than 3 training groups"),
        (lambda index, row: row._replace(label="one"), "fewer than two classes"),
        (lambda index, row: row._replace(label=str(index % 100)), "fewer than 3 training groups"),
        (lambda index, row: row._replace(label="rare") if index % 100 == 0 else row, "class rare has fewer"),
        (lambda index, row: row._replace(group="all"), "fewer than 3 training groups"),
        (lambda index, row: row if index >= 100 else None, "fewer than 3 training groups"),
        (lambda index, row: row._replace(entailed=False) if index >= 100 else row, "no shifted row is left"),
        (lambda index, row: None if index >= 100 and index % 2 else row, "no shifted row of class c1"),
        (lambda index, row: row if index < 108 else None, "too few"),
    ],
)
def test_unmeasurable_cell_stores_reason(transform, reason):
    synthetic = SyntheticConcept(separation=8)
    rows = synthetic.measure_unit(
        build_draft(ESTIMATORS, **FAST_SETTINGS), transform_rows(synthetic, transform)
    )
    assert len(rows) == 6
    for row in rows[3:]:
        assert row.status == "not measurable"
        assert reason in row.reason


def test_constant_activations_are_not_measurable():
    synthetic = SyntheticConcept()
    synthetic.vectors = dict.fromkeys(synthetic.vectors, np.full(synthetic.width, 0.3))
    assert {row.reason for row in synthetic.measure_unit(build_draft(ESTIMATORS))} == {
        "the training activations are all the same"
    }


def test_constant_features_do_not_affect_rotation():
    synthetic, plan = SyntheticConcept(), build_draft()
    before = synthetic.measure_unit(plan)[1]
    synthetic.vectors = {text: np.r_[vector, 0.1, 0, 1e4] for text, vector in synthetic.vectors.items()}
    synthetic.width += 3
    after = synthetic.measure_unit(plan)[1]
    assert after.cosines.rotation == pytest.approx(before.cosines.rotation, abs=1e-3)


@pytest.mark.parametrize("seed", range(30))
def test_degenerate_concepts_produce_valid_rows(seed):
    """Row validation rejects NaN and infinity, so every returned value is finite."""
    random_state = np.random.RandomState(seed)
    class_count, width = random_state.choice([2, 2, 3, 7]), random_state.choice([1, 2, 30, 150])
    synthetic = SyntheticConcept(
        class_count * random_state.randint(6, 25),
        150,
        class_count,
        separation=20,
        natural=seed % 2,
        shifts={"a": 0.2, "b": 0},
        seed=seed,
    )
    keep_probabilities, group_size, features_equal_labels = (
        random_state.uniform(0.5, 1, class_count),
        random_state.choice([1, 1, 3]),
        seed % 5 == 0,
    )
    shifted_scale = random_state.choice([0, 1, 1e4])
    for row in synthetic.concept.rows:
        vector = (
            np.full(width, int(row.label[1:]))
            if features_equal_labels
            else synthetic.vectors[row.text][:width].round()
        )
        synthetic.vectors[row.text] = vector * (shifted_scale if row.shift == "a" else 1)
    synthetic.width = width
    concept = transform_rows(
        synthetic,
        lambda index, row: (
            random_state.rand() < keep_probabilities[int(row.label[1:])] ** 0.3
            and row._replace(group=str(index // group_size))
        ),
    )
    rows = synthetic.measure_unit(
        build_draft(
            ESTIMATORS, seeds=1, probes={"ridge": float(random_state.choice([1e-3, 1, 1e3]))}, **FAST_SETTINGS
        ),
        concept,
    )
    assert len(rows) == 9
    assert all((row.status == "done") == (row.reason is None) for row in rows)


def test_exported_fits_reproduce_stored_accuracy():
    synthetic, plan = SyntheticConcept(separation=2), build_draft(ESTIMATORS, **FAST_SETTINGS)
    rows = synthetic.concept.rows
    concept = replace(synthetic.concept, rows=(rows[-1]._replace(entailed=False), *rows[:-1]))
    texts, values = synthetic.generate_activations(plan, concept)
    arrays = export_fit_arrays(concept, values, np.zeros(len(texts), bool), "m", plan, "cpu")
    scored_rows = [
        concept.rows[index]
        for index in arrays["seed1/evaluation_rows"]
        if concept.rows[index].shift != "none"
    ]
    features = (
        np.array([synthetic.vectors[row.text] for row in scored_rows]) - arrays["seed1/mean"]
    ) / arrays["seed1/scale"]
    labels = np.array([row.label == "c1" for row in scored_rows])
    for row in synthetic.measure_unit(plan, concept)[3:]:
        key = f"seed1/{row.estimator}/"
        scores = features @ arrays[key + "weights"].T + arrays[key + "biases"]
        if row.estimator == "mlp":
            scores = scores.clip(0) @ arrays[key + "output_weights"].T + arrays[key + "output_biases"]
        correct = (scores[:, 0] > 0) == labels
        assert row.ood_accuracy[1] == pytest.approx(
            (correct[labels].mean() + correct[~labels].mean()) / 2, abs=1e-5
        )


def test_each_augmentation_changes_only_its_text_feature():
    text = "The river burst its banks, and by noon it had flooded the lower meadow."
    typos, punctuation, case = (augment_text(text, kind, 0) for kind in ("typos", "punctuation", "case"))
    assert len({text, typos, punctuation, case}) == 4
    assert [sorted(word) for word in typos.split()] == [sorted(word) for word in text.split()]
    assert [word.strip(".,;:!?") for word in punctuation.split()] == [
        word.strip(".,") for word in text.split()
    ]
    assert case.lower() == text.lower()
    assert augment_text(text, "typos", 0) == typos != augment_text(text, "typos", 1)


@pytest.mark.parametrize("text", ["a", "?", "  ", "今天天气很好。", "1 2\n3"])
def test_augmented_text_is_never_empty(text):
    assert all(augment_text(text, kind, 0) for kind in ("typos", "punctuation", "case"))
