"""`measure_transfer` and `compute_predictors` on Gaussian classes, whose metrics are known."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm
from sklearn.linear_model import RidgeClassifier

import probeshift
from probeshift.errors import InputError

WIDTH, SEPARATION = 12, 2.5
METRICS = [
    "id_accuracy",
    "ood_accuracy",
    "accuracy_drop",
    "id_auroc",
    "ood_auroc",
    "rotation",
    "rotation_raw",
]


def draw_domain(generator, row_count, angle=0.0, separation=SEPARATION):
    """Draw two unit-variance classes. The direction is dense, so that the scaler treats all features alike."""
    labels = np.arange(row_count) % 2
    direction = (np.cos(angle) + np.sin(angle) * (-1) ** np.arange(WIDTH)) / math.sqrt(WIDTH)
    return generator.normal(size=(row_count, WIDTH)) + np.outer(labels - 0.5, direction * separation), labels


def draw_arguments(seed, row_count, angle=math.pi / 3):
    generator = np.random.default_rng(seed)
    return *draw_domain(generator, row_count), *draw_domain(generator, row_count, angle)


def test_metrics_equal_their_closed_forms():
    result = probeshift.measure_transfer(*draw_arguments(0, 4000), estimator="mass_mean", seeds=1)
    expected = {
        "id_accuracy": norm.cdf(SEPARATION / 2),
        "ood_accuracy": norm.cdf(SEPARATION / 4),
        "id_auroc": norm.cdf(SEPARATION / math.sqrt(2)),
        "rotation": 1 - math.cos(math.pi / 3),
    }
    for metric, value in expected.items():
        actual = getattr(result, metric)
        assert actual.lower < value < actual.upper < actual.lower + 0.15, metric
    assert result.reason is None and len(repr(result).splitlines()) == 8


def test_result_is_independent_of_container_types():
    features, labels, shifted_features, _ = draw_arguments(1, 80)
    options = {"estimator": "mass_mean", "seeds": 1}
    names = pd.Series(np.array(["no", "yes"])[labels], index=np.arange(80)[::-1])
    expected = probeshift.measure_transfer(
        features, labels, shifted_features, labels.astype(float), **options
    )
    actual = probeshift.measure_transfer(
        torch.tensor(features, requires_grad=True),
        names,
        pd.DataFrame(shifted_features),
        list(names),
        **options,
    )
    assert repr(actual) == repr(expected)


def test_groups_keep_duplicates_out_of_the_evaluation_rows():
    generator = np.random.default_rng(2)
    groups = np.repeat(np.arange(40), 6)
    features, labels = generator.normal(size=(40, 200))[groups], groups % 2
    arguments, options = (features, labels, features, labels), {"estimator": "mass_mean", "seeds": 1}
    assert probeshift.measure_transfer(*arguments, **options).id_accuracy.estimate > 0.9
    grouped = probeshift.measure_transfer(*arguments, groups, shifted_groups=groups.astype(float), **options)
    assert max(grouped.id_accuracy.estimate, grouped.ood_accuracy.estimate) < 0.75
    assert math.isnan(grouped.rotation.estimate) and grouped.reason in repr(grouped)


def test_predictors_use_all_rows_and_accept_a_classifier():
    features, labels = draw_domain(np.random.default_rng(3), 120)
    values = probeshift.compute_predictors(features, labels, estimator=RidgeClassifier())
    assert (values["n_over_d"], values["classes"]) == (120 / WIDTH, 2)
    assert values["id_accuracy"] == pytest.approx(norm.cdf(SEPARATION / 2), abs=0.08)
    assert {name for name, value in values.items() if math.isnan(value)} == {"augmentation", "pstat"}
    noise = probeshift.compute_predictors(*draw_domain(np.random.default_rng(3), 120, separation=0))
    assert noise["raptor"] < probeshift.compute_predictors(features, labels)["raptor"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": np.zeros((2, 40, 3))}, "one layer"),
        ({"features": np.full((40, WIDTH), np.inf)}, "row 0"),
        ({"features": ["text"] * 40}, "not a numeric array"),
        ({"shifted_features": np.zeros((40, 3))}, "width"),
        ({"labels": [0, 1]}, "2 values for 40 rows"),
        ({"labels": [0, None] * 20}, r"labels\[1\]"),
        ({"labels": [0, "a"] * 20}, "mixes"),
        ({"labels": [1] * 40}, "at least two"),
        ({"labels": [7] * 39 + [9], "shifted_labels": [7, 9] * 20}, "class 9 has fewer"),
        ({"shifted_labels": ["0", "1"] * 20}, "same classes"),
        ({"shifted_groups": range(40)}, "without `groups`"),
        ({"estimator": "svm"}, "logistic"),
        ({"seeds": 0}, "seeds"),
    ],
)
def test_invalid_argument_error_names_the_cause(changes, message):
    names = ["features", "labels", "shifted_features", "shifted_labels"]
    with pytest.raises(InputError, match=message):
        probeshift.measure_transfer(**dict(zip(names, draw_arguments(0, 40), strict=True)) | changes)


@pytest.mark.slow
def test_intervals_cover_the_mean_over_samples():
    results = [probeshift.measure_transfer(*draw_arguments(seed, 300), seeds=2) for seed in range(200)]
    for metric in METRICS:
        estimates = [getattr(result, metric) for result in results]
        mean = np.mean([value.estimate for value in estimates])
        coverage = np.mean([value.lower <= mean <= value.upper for value in estimates])
        print(f"{metric}: mean {mean:.3f}, coverage {coverage:.1%}")
        assert coverage >= 0.92, metric
