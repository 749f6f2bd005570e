"""Jackknife intervals and layer selection, on synthetic activations."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from probeshift.experiments.probe_stability.cells import ConceptMeasurement
from probeshift.experiments.probe_stability.config import ProtocolSettings
from probeshift.experiments.probe_stability.sites import Site
from probeshift.experiments.probe_stability.transfer.arrays import LabeledFeatures, load_array_activations
from probeshift.experiments.probe_stability.transfer.jackknife import JackknifeStatistic, ProbeSeries
from probeshift.experiments.probe_stability.transfer.replicates import (
    _draw_domain_training_masks,
    measure_replicates,
)
from probeshift.experiments.probe_stability.transfer.settings import HypothesisMetric, TransferMetric
from probeshift.experiments.probe_stability.transfer.summarize import iter_domain_accuracies
from tests.experiments.probe_stability.synthetic import SyntheticConcept, build_draft

FAST_PROTOCOL = {"rotation_splits": 3}


def build_series(*rows):
    return ProbeSeries(rows, 2, ProtocolSettings())


def measure_series(synthetic, estimator="mass_mean"):
    measurement = ConceptMeasurement(synthetic.build_unit(build_draft([estimator], protocol=FAST_PROTOCOL)))
    return measurement, build_series(*measure_replicates(measurement))


def generate_layers(sample_seed, separations, row_count=200, width=16, rotation=0.3, group_size=1):
    """Return each layer's domains. Half of the noise variance is shared between layers, and within groups."""
    generator, labels = np.random.default_rng(sample_seed), np.arange(row_count) // group_size % 2
    directions = {"none": [1, 0], "domain": [1 - rotation, np.sqrt(1 - (1 - rotation) ** 2)]}
    layers = [{} for _ in separations]
    for shift, direction in directions.items():
        shared_noise = generator.normal(size=(row_count // group_size, width)).repeat(group_size, 0)
        groups = [f"{shift} {index // group_size}" for index in range(row_count)]
        for domains, separation in zip(layers, separations, strict=True):
            features = (shared_noise + generator.normal(size=(row_count, width))) / np.sqrt(2)
            features[:, :2] += separation * np.outer(labels - 0.5, direction)
            domains[shift] = LabeledFeatures(features, labels, groups)
    return layers


def load_layers(layers, estimator="mass_mean", seeds=2):
    settings = {"estimators": [estimator], "seeds": seeds, "protocol": FAST_PROTOCOL}
    return [
        replace(load_array_activations(domains, **settings), site=Site(layer, "mean", False))
        for layer, domains in enumerate(layers, 1)
    ]


def measure_layers(layer_activations):
    return [measure_replicates(ConceptMeasurement(activations))[0] for activations in layer_activations]


def test_intervals_contain_true_rotation_and_narrow_with_item_count():
    measurement, small_sample = measure_series(SyntheticConcept(item_count=150), "logistic")
    _, large_sample = measure_series(SyntheticConcept(item_count=2000), "logistic")
    shift_row = measurement.build_rows()[1]
    assert small_sample.compute_statistic("paraphrase", "rotation").estimate == pytest.approx(
        shift_row.cosines.rotation, abs=1e-4
    )
    assert small_sample.compute_statistic("paraphrase", "ood_auroc").estimate == pytest.approx(
        np.mean(shift_row.ood_auroc)
    )
    lower, upper = large_sample.compute_statistic("paraphrase", "rotation").compute_interval()
    assert lower < 0.3 < upper
    for metric in get_args(TransferMetric):
        large_width, small_width = (
            np.ptp(series.compute_statistic("paraphrase", metric).compute_interval())
            for series in (large_sample, small_sample)
        )
        assert 0 < large_width < small_width


def compute_exact_lower_bound(trial_count, tail):
    return stats.binomtest(trial_count, trial_count, alternative="greater").proportion_ci(1 - tail).low


@pytest.mark.parametrize(("positive_count", "is_paired"), [(100, False), (20, False), (100, True)])
def test_perfect_score_has_the_exact_binomial_bound_of_the_scored_groups(positive_count, is_paired):
    generator, labels = np.random.default_rng(0), (np.arange(200) < positive_count).astype(int)
    domains = {
        domain: LabeledFeatures(
            generator.normal(size=(200, 4)) + 50 * labels[:, None],
            labels,
            [f"{domain} {index % 100 if is_paired else index}" for index in range(200)],
        )
        for domain in ("none", "domain")
    }
    [activations] = load_layers([domains], seeds=1)
    series, arrays = build_series(*measure_layers([activations])), activations.layout.concept_arrays
    is_scored_positive = ~activations.layout.training_masks[0] & (arrays.labels == 1)
    for side, domain in ("id", "none"), ("ood", "domain"):
        group_count = int((is_scored_positive & arrays.domain_masks[domain]).sum())
        assert side == "ood" or group_count == 0.6 * positive_count
        accuracy, auroc = (
            series.compute_statistic("domain", f"{side}_{name}") for name in ("accuracy", "auroc")
        )
        trial_count = group_count if is_paired else 2 * group_count
        for tail in (0.1, 0.025, 0.001):
            for statistic, count in (accuracy, trial_count), (auroc, trial_count // 2):
                expected = compute_exact_lower_bound(count, tail)
                assert statistic.compute_interval(tail) == pytest.approx((expected, 1))
                assert statistic.compute_p_value(expected, is_greater=True) == pytest.approx(tail)
            # A probe that errs only on the rare class is not excluded by the data either.
            assert (
                accuracy.compute_interval(tail)[0] <= (1 + compute_exact_lower_bound(group_count, tail)) / 2
            )


def test_mean_and_difference_of_perfect_scores_keep_the_binomial_bound():
    small, large = (JackknifeStatistic(np.ones(11), (0, 1), trial_count=count) for count in (10, 100))
    bounds = [compute_exact_lower_bound(count, 0.025) for count in (10, 100)]
    assert bounds[0] < JackknifeStatistic.average([small, large]).compute_interval()[0] <= np.mean(bounds)
    assert (small - large).compute_interval()[0] == pytest.approx(bounds[0] - 1)


def test_unmeasurable_rotation_has_no_interval():
    _, series = measure_series(SyntheticConcept(item_count=300, separation=0))
    assert not series.passes_accuracy_gate
    assert series.compute_statistic("paraphrase", "rotation") is None
    assert series.compute_statistic("paraphrase", "accuracy_drop") is not None


def test_standard_error_of_a_mean_equals_the_textbook_formula():
    block_means = np.random.default_rng(0).normal(size=10)
    replicates = (block_means.sum() - block_means) / 9
    statistic = JackknifeStatistic(np.r_[block_means.mean(), replicates], (-np.inf, np.inf), 0)
    assert statistic.standard_error == pytest.approx(block_means.std(ddof=1) / np.sqrt(10))
    lower, upper = statistic.compute_interval(0.01)
    assert statistic.compute_p_value(lower, is_greater=True) == pytest.approx(0.01)
    assert statistic.compute_p_value(upper, is_greater=False) == pytest.approx(0.01)
    assert (statistic - statistic).standard_error == 0


def test_selected_layer_ignores_evaluation_and_shifted_rows():
    layer_activations = load_layers(generate_layers(1, [1.5, 1.5, 1.5]), seeds=3)
    original = build_series(*measure_layers(layer_activations))
    assert len(set(original.selected_layers)) > 1
    for seed_index, training_mask in enumerate(layer_activations[0].layout.training_masks):
        generator = torch.Generator().manual_seed(seed_index)
        noisy = [
            replace(
                activations,
                values=activations.values.where(
                    torch.as_tensor(training_mask)[:, None],
                    10 * torch.randn(activations.values.shape, generator=generator),
                ),
            )
            for activations in layer_activations
        ]
        series = build_series(*measure_layers(noisy))
        assert series.selected_layers[seed_index] == original.selected_layers[seed_index]
        for row, original_row in zip(series.rows, original.rows, strict=True):
            for sample, original_sample in zip(row.samples, original_row.samples, strict=True):
                assert sample.training_accuracy[seed_index] == original_sample.training_accuracy[seed_index]
                assert sample.shifts != original_sample.shifts


def test_layer_is_selected_again_in_each_seed_and_replicate():
    rows = measure_layers(load_layers(generate_layers(1, [1.5, 1.5])))
    training = np.array([[sample.training_accuracy for sample in row.samples] for row in rows])
    shifted = np.array([[sample.shifts["domain"].ood_accuracy for sample in row.samples] for row in rows])
    uses_second_layer = training[1] > training[0]
    assert len(np.unique(uses_second_layer, axis=0)) > 1
    expected = np.where(uses_second_layer, shifted[1], shifted[0]).mean(1)
    assert build_series(*rows).compute_statistic("domain", "ood_accuracy").values == pytest.approx(expected)


def test_domain_matrix_equals_scikit_learn():
    [activations] = load_layers(generate_layers(0, [2.0], rotation=0.8, group_size=2), seeds=1)
    series, arrays = build_series(*measure_layers([activations])), activations.layout.concept_arrays
    features, entries = activations.values.numpy(), list(iter_domain_accuracies(series))
    assert len(entries) == 4
    for entry in entries:
        [training_mask] = _draw_domain_training_masks(activations.layout, entry.training_domain)
        assert not (training_mask & ~arrays.domain_masks[entry.training_domain]).any()
        test_mask = arrays.domain_masks[entry.test_domain] & ~training_mask
        assert not set(arrays.group_ids[test_mask]) & set(arrays.group_ids[training_mask])
        model = make_pipeline(StandardScaler(), NearestCentroid())
        predicted = model.fit(features[training_mask], arrays.labels[training_mask]).predict(
            features[test_mask]
        )
        assert entry.accuracy == pytest.approx(
            balanced_accuracy_score(arrays.labels[test_mask], predicted), abs=1e-5
        )


COVERAGE_SCENARIOS = {
    "tied layers": {"separations": [2.0, 2.0]},
    "distinct layers, grouped rows": {"separations": [1.6, 2.4], "row_count": 400, "group_size": 4},
    "near-perfect accuracy": {"separations": [4.0, 4.5], "rotation": 0.1},
}


@pytest.mark.slow
@pytest.mark.parametrize("scenario", COVERAGE_SCENARIOS)
def test_intervals_cover_the_mean_over_new_samples(scenario):
    statistics, estimator = {}, "logistic" if scenario == "tied layers" else "mass_mean"
    for sample_seed in range(200):
        layers = generate_layers(sample_seed, **COVERAGE_SCENARIOS[scenario])
        rows = measure_layers(load_layers(layers, estimator))
        for metric in get_args(HypothesisMetric):
            first, second, selected = (
                build_series(*candidates).compute_statistic("domain", metric)
                for candidates in (rows[:1], rows[1:], rows)
            )
            if first and second and selected:
                for kind, statistic in {
                    "fixed": first,
                    "selected": selected,
                    "paired": second - first,
                }.items():
                    statistics.setdefault((metric, kind), []).append(statistic)
    coverages = {}
    for key, samples in statistics.items():
        estimates = np.array([statistic.estimate for statistic in samples])
        lower, upper = np.array([statistic.compute_interval() for statistic in samples]).T
        coverages[key] = np.mean((lower <= estimates.mean()) & (estimates.mean() <= upper))
        relative_width = np.mean(upper - lower) / (2 * 1.96 * estimates.std())
        print(
            f"{estimator}, {scenario}, {key}: {coverages[key]:.3f} of {len(samples)}, width x{relative_width:.2f}"
        )
    assert len(coverages) == 18 and min(coverages.values()) >= 0.92
