from dataclasses import replace

import numpy as np
import pytest

from probeshift.data.concept import Concept
from probeshift.experiments.probe_stability.augmentation import augment_text
from probeshift.experiments.probe_stability.comparisons import build_shift_comparison, draw_placebo_samples
from probeshift.experiments.probe_stability.predictors.registry import list_computed_predictors
from probeshift.experiments.probe_stability.seed_split import build_seed_split
from probeshift.experiments.probe_stability.splits import draw_split_positions
from probeshift.experiments.probe_stability.unit_inputs import build_extraction_layout
from probeshift.experiments.probe_stability.work_unit import (
    export_fit_arrays,
    list_required_texts,
    measure_concept,
)
from tests.experiments.probe_stability.synthetic import SyntheticConcept, build_draft

SHIFTS = {"domain": 0.4, "paraphrase": 0.1}


def get_predictor_values(rows, seed):
    return [
        {name: values[seed] for name, values in (row.predictors | {"flips": row.pstat_flip_rate}).items()}
        for row in rows
        if row.kind == "probe"
    ]


@pytest.mark.parametrize("class_count, natural", [(2, False), (3, True)])
def test_predictors_are_independent_of_shifted_and_evaluation_rows(class_count, natural):
    synthetic = SyntheticConcept(class_count=class_count, natural=natural, shifts=SHIFTS)
    plan = build_draft(["logistic", "mass_mean", "mlp"], protocol={"rotation_splits": 2})
    texts, values = synthetic.generate_activations(plan)
    arguments = np.zeros(len(texts), bool), "m", plan, "cpu"
    training_rows = set(export_fit_arrays(synthetic.concept, values, *arguments)["seed0/training_rows"])
    non_training_texts = [
        row.text for index, row in enumerate(synthetic.concept.rows) if index not in training_rows
    ]
    augmented_texts = [
        augment_text(text, kind, plan.seed)
        for text in non_training_texts
        for kind in plan.benchmark.predictors.augmentations
    ]
    noisy = np.where(
        np.isin(texts, non_training_texts + augmented_texts)[:, None],
        9 * synthetic.random_state.randn(*values.shape),
        values,
    )

    before, after = (measure_concept(synthetic.concept, inputs, *arguments) for inputs in (values, noisy))
    assert get_predictor_values(before, 0) == get_predictor_values(after, 0)
    assert set(get_predictor_values(before, 0)[0]) == {*list_computed_predictors(), "flips"}
    assert all(None not in scores.values() for scores in get_predictor_values(before, 0))
    # The other seed trains on some of the noise, and the ground truth is computed from it.
    assert get_predictor_values(before, 1) != get_predictor_values(after, 1)
    assert before[-1].ood_accuracy[0] != after[-1].ood_accuracy[0]


def test_predictors_are_independent_of_the_presence_of_shifts():
    synthetic, plan = SyntheticConcept(natural=True), build_draft()
    unshifted = replace(
        synthetic.concept, rows=tuple(row for row in synthetic.concept.rows if row.shift == "none")
    )
    assert synthetic.measure_unit(plan, unshifted)[0].predictors == synthetic.measure_unit(plan)[0].predictors


def test_shifted_rows_of_training_groups_are_never_scored():
    synthetic, plan = SyntheticConcept(), build_draft(seeds=1)
    before = synthetic.measure_unit(plan)
    split = build_seed_split(synthetic.build_unit(plan), 0)
    for row in np.flatnonzero(~split.evaluation_mask & ~split.concept_arrays.in_distribution_mask):
        synthetic.vectors[split.concept_arrays.texts[row]] = 9 * synthetic.random_state.randn(synthetic.width)
    assert synthetic.measure_unit(plan) == before


@pytest.mark.parametrize("seed", range(6))
def test_no_group_crosses_a_split(seed):
    """Groups contain several labels, and some groups of the natural shifts have no in-distribution row."""
    synthetic, random_state = (
        SyntheticConcept(item_count=240, class_count=2 + seed % 2, natural=True, shifts=SHIFTS),
        np.random.RandomState(seed),
    )
    rows = [
        row._replace(group=str(random_state.randint(90 if row.shift == "none" else 150)))
        for row in synthetic.concept.rows
    ]
    split = build_seed_split(synthetic.build_unit(build_draft(seed=seed), Concept("grouped", tuple(rows))), 0)
    arrays, training_set = split.concept_arrays, split.training_set

    def are_groups_disjoint(*samples):
        groups = [set(arrays.group_ids[sample]) for sample in samples]
        return sum(map(len, groups)) == len(set().union(*groups))

    training_rows = np.flatnonzero(arrays.in_distribution_mask & ~split.evaluation_mask)
    folds = (training_set.draw_split_positions(1, "folds")[0] * 5).astype(int)
    assert are_groups_disjoint(*(training_rows[folds == fold] for fold in range(5)))
    comparison, quarters = build_shift_comparison(split, "domain"), draw_placebo_samples(split)
    assert are_groups_disjoint(training_rows, np.r_[comparison.shifted_rows, comparison.reference_rows])
    assert are_groups_disjoint(
        comparison.mixed_training_mask, np.r_[comparison.shifted_rows, comparison.reference_rows]
    )
    assert np.array_equal(
        np.bincount(arrays.labels[comparison.mixed_training_mask]), np.bincount(training_set.labels)
    )
    assert not (comparison.mixed_training_mask & arrays.shift_masks["domain"]).any()
    assert len(quarters) == len(comparison.sample_masks) == 10
    assert all(are_groups_disjoint(training_rows, *sample_masks) for sample_masks in quarters)
    assert all(
        are_groups_disjoint(training_rows, id_a | s_a, id_b | s_b)
        for id_a, id_b, s_a, s_b in comparison.sample_masks
    )
    for sample_masks in [*quarters, *comparison.sample_masks]:
        assert (
            np.ptp(
                [
                    np.bincount(arrays.labels[sample], minlength=training_set.class_count)
                    for sample in sample_masks
                ]
            )
            == 0
        )


def test_thresholded_positions_are_stratified_and_uniform():
    labels = np.repeat([0, 1, 2], [50, 20, 130])
    masks = draw_split_positions(np.arange(200), labels, 400, np.random.RandomState(0)) < 0.4
    assert all(np.bincount(labels[mask]).tolist() == [20, 8, 52] for mask in masks)
    assert np.abs(masks.mean(0) - 0.4).max() < 0.1


def test_splits_depend_on_plan_seed_and_not_on_model():
    synthetic, plan = SyntheticConcept(), build_draft()
    first, second = build_extraction_layout(synthetic.concept, plan).training_masks
    assert (first != second).any()
    assert (first != build_extraction_layout(synthetic.concept, build_draft(seed=1)).training_masks[0]).any()

    complete_set = build_seed_split(synthetic.build_unit(plan), 0).training_set
    reduced_set = build_seed_split(
        synthetic.build_unit(plan, too_long=[synthetic.concept.rows[first.argmax()].text]), 0
    ).training_set
    assert np.array_equal(
        reduced_set.draw_split_positions(1, "folds"), complete_set.draw_split_positions(1, "folds")[:, 1:]
    )
    assert (
        synthetic.measure_unit(plan, model="a")[1].cosines
        == synthetic.measure_unit(plan, model="b")[1].cosines
    )


def test_required_texts_are_distinct_and_minimal():
    synthetic = SyntheticConcept(item_count=2000, width=8)
    filtered_row = synthetic.concept.rows[-1]._replace(entailed=False)
    concept = replace(synthetic.concept, rows=(*synthetic.concept.rows[:-1], filtered_row))
    texts = list_required_texts(concept, build_draft(seeds=5))
    assert len(set(texts)) == len(texts)
    assert set(texts) >= {row.text for row in concept.retained_rows}
    assert filtered_row.text not in texts
    # Three edits of 300 rows a seed, and the seeds share most of those rows.
    assert 3 * 300 < len(texts) - len(concept.rows) < 3 * 800
