import numpy as np
import pytest
import torch
from scipy.stats import rankdata
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.neural_network import MLPClassifier

from benchmarks import reference_analysis
from probeshift.experiments.probe_stability.cells import build_trained_probes
from probeshift.experiments.probe_stability.config import ProbeSettings
from probeshift.experiments.probe_stability.fitting import ProbeFitter
from probeshift.experiments.probe_stability.metrics import compute_auroc
from probeshift.experiments.probe_stability.predictors.fragility import compute_fragility
from probeshift.experiments.probe_stability.predictors.spectral import compute_sip
from probeshift.experiments.probe_stability.probe_batch import compute_mean_cosine, predict_labels
from probeshift.experiments.probe_stability.seed_split import build_seed_split
from probeshift.experiments.probe_stability.splits import compute_ranks_within_cells
from tests.experiments.probe_stability.synthetic import SyntheticConcept, build_draft


@pytest.mark.parametrize("class_count, width, natural", [(2, 150, False), (3, 16, False), (2, 24, True)])
def test_stored_values_match_reference_implementation(class_count, width, natural):
    shifts = {"domain": 0.4, "paraphrase": 0.1}
    synthetic = SyntheticConcept(
        item_count=150, width=width, class_count=class_count, separation=4, natural=natural, shifts=shifts
    )
    plan = build_draft(["logistic", "mass_mean"], seeds=1, protocol={"rotation_splits": 2})
    reference = reference_analysis.analyze_seed(build_seed_split(synthetic.build_unit(plan), 0))
    differences = reference_analysis.compute_max_differences(synthetic.measure_unit(plan), [reference])
    assert {"sip", "pstat", "placebo", "cosines", "mahalanobis", "ood_auroc"} <= set(differences)
    # With more than two classes both implementations simulate the noise. A row at the threshold may flip.
    tolerances = {"fragility": 0.002 if class_count == 2 else 0.15}
    tolerances |= {name: 0.02 for name in differences if name.endswith(("accuracy", "flip_rate", "drop"))}
    assert {name: error for name, error in differences.items() if error > tolerances.get(name, 0.002)} == {}


@pytest.mark.parametrize("class_count, width", [(2, 200), (4, 40), (2, 3)])
def test_sip_matches_dense_matrix_definition(class_count, width):
    synthetic = SyntheticConcept(item_count=160, width=max(width, 12), class_count=class_count)
    synthetic.vectors, synthetic.width = (
        {text: vector[:width] for text, vector in synthetic.vectors.items()},
        width,
    )
    activations = synthetic.build_unit(build_draft(predictors={"sip_halves": 3}))
    (probe,) = build_trained_probes(activations, build_seed_split(activations, 0))
    training_set = probe.training_set

    def compute_whitened_scatter(rows):
        features, labels = training_set.features.double().numpy()[rows], training_set.labels[rows]
        row_means = np.array([features[labels == label].mean(0) for label in range(class_count)])[labels]
        within, between = np.cov((features - row_means).T, bias=True), np.cov(row_means.T, bias=True)
        values, vectors = np.linalg.eigh(within / 2 + np.trace(within) / (2 * width) * np.eye(width))
        root = vectors / np.sqrt(values) @ vectors.T
        return root @ between @ root

    gap = np.linalg.eigvalsh(compute_whitened_scatter(slice(None)))[-(class_count - 1)]
    halves = training_set.draw_split_positions(3, "sip") < 0.5
    errors = [
        np.linalg.norm(compute_whitened_scatter(half) - compute_whitened_scatter(~half), 2) / 2
        for half in halves
    ]
    assert compute_sip(probe) == pytest.approx(np.log(gap / np.median(errors)), abs=1e-3)


@pytest.mark.parametrize(
    "estimator, class_count", [("logistic", 2), ("mass_mean", 4), ("mlp", 2), ("mlp", 3)]
)
def test_noise_at_fragility_level_reduces_accuracy_to_chance_plus_margin(estimator, class_count):
    activations = SyntheticConcept(
        item_count=200, width=16, class_count=class_count, separation=4
    ).build_unit(build_draft([estimator]))
    (probe,) = build_trained_probes(activations, build_seed_split(activations, 0))
    training_set, generator = probe.training_set, torch.Generator().manual_seed(0)
    raw_features = training_set.features * training_set.scale + training_set.mean
    noise = (
        compute_fragility(probe)
        * raw_features.square().mean().sqrt()
        * torch.randn(500, *raw_features.shape, generator=generator)
    )
    scores = probe.folds.probes.compute_scores(
        ((raw_features + noise - training_set.mean) / training_set.scale).flatten(0, 1)
    )
    predicted = (predict_labels(scores).numpy() * np.tile(probe.folds.held_out_masks, 500)).sum(0)
    assert balanced_accuracy_score(np.tile(training_set.labels, 500), predicted) == pytest.approx(
        1 / class_count + 0.1, abs=0.012
    )


def test_auroc_with_ties_matches_scikit_learn():
    random_state = np.random.RandomState(0)
    scores, labels = random_state.randint(4, size=(1, 60)).astype(float), random_state.randint(2, size=60)
    assert compute_auroc(scores, labels) == pytest.approx(roc_auc_score(labels, scores[0]))


def fit_probes(estimator, features, labels, samples=None, **settings):
    samples = np.ones((1, len(labels)), bool) if samples is None else samples
    fitter = ProbeFitter(estimator, len(set(labels)), ProbeSettings(**settings), ("test",))
    return fitter.fit(torch.tensor(features).float(), labels, samples, "test")


def predict_classes(probes, features):
    return predict_labels(probes.compute_scores(torch.tensor(features).float())).numpy()


def test_imbalanced_classes_require_balanced_weights():
    random_state = np.random.RandomState(0)
    labels = (np.arange(2000) % 10 == 0).astype(int)
    features = random_state.randn(2000, 20) + 0.8 * labels[:, None]
    features = (features - features.mean(0)) / features.std(0)
    unweighted = LogisticRegression(alpha=1000).fit(features[:1000], labels[:1000])
    assert balanced_accuracy_score(labels[1000:], unweighted.predict(features[1000:])) < 0.55
    assert (
        balanced_accuracy_score(
            labels[1000:],
            predict_classes(fit_probes("logistic", features[:1000], labels[:1000]), features[1000:])[0],
        )
        > 0.9
    )


def generate_xor_data(random_state, row_count, width):
    features, labels, sign = (
        random_state.randn(row_count, width),
        np.arange(row_count) % 2,
        random_state.choice([-1, 1], row_count),
    )
    features[:, :2] = 0.3 * features[:, :2] + np.c_[sign, sign * (2 * labels - 1)]
    return features, labels


def generate_wide_xor_data(random_state, row_count, width):
    features, labels = generate_xor_data(random_state, row_count, 6)
    return features @ random_state.randn(6, width) / 3 + 0.5 * random_state.randn(row_count, width), labels


def generate_linear_data(random_state, row_count, width):
    labels = np.arange(row_count) % 3
    return random_state.randn(row_count, width) + 2.5 / width**0.5 * random_state.randn(3, width)[
        labels
    ], labels


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "generate_data, width",
    [
        (generate_xor_data, 10),
        (generate_wide_xor_data, 200),
        (generate_linear_data, 10),
        (generate_linear_data, 200),
    ],
)
def test_mlp_accuracy_matches_scikit_learn(generate_data, width):
    features, labels = generate_data(np.random.RandomState(3), 1200, width)
    reference = (
        MLPClassifier((32,), max_iter=500, random_state=0)
        .fit(features[:200], labels[:200])
        .score(features[200:], labels[200:])
    )
    accuracies = (
        predict_classes(
            fit_probes("mlp", features[:200], labels[:200], np.ones((4, 200), bool)), features[200:]
        )
        == labels[200:]
    ).mean(1)
    assert accuracies.min() > max(0.8, reference - 0.03)


def test_mlp_gram_and_primal_parameterizations_match():
    features, labels = generate_xor_data(np.random.RandomState(0), 60, 10)
    padded = np.pad(features, ((0, 0), (0, 50)))
    samples = np.random.RandomState(1).rand(3, 60) < 0.8
    narrow, wide = (
        fit_probes("mlp", features, labels, samples, mlp_steps=10),
        fit_probes("mlp", padded, labels, samples, mlp_steps=10),
    )
    np.testing.assert_allclose(wide.weights[..., :10], narrow.weights, atol=1e-4)
    np.testing.assert_allclose(wide.biases, narrow.biases, atol=1e-4)


@pytest.mark.parametrize("width", [250, 400], ids=["primal", "gram"])
def test_mlp_weights_are_independent_of_group_size(monkeypatch, width):
    features, labels = generate_linear_data(np.random.RandomState(0), 1400, width)
    samples = np.random.RandomState(1).rand(8, 1400) < 0.5
    grouped = fit_probes("mlp", features, labels, samples, mlp_steps=5)
    monkeypatch.setattr(
        "probeshift.experiments.probe_stability.estimators.mlp._MAX_ELEMENTS_PER_GROUP", 2**40
    )
    monkeypatch.setattr("probeshift.linalg.matmul.is_onednn_supported", lambda: False)
    for name, expected in fit_probes("mlp", features, labels, samples, mlp_steps=5).get_tensors().items():
        np.testing.assert_allclose(grouped.get_tensors()[name], expected, atol=1e-3)


def test_ranks_within_cells_match_scipy():
    random_state = np.random.RandomState(0)
    for cell_count in (1, 4, 300, 70_000):
        cells, priority = random_state.randint(cell_count, size=500), random_state.rand(500)
        expected = [
            rankdata(priority[cells == cell])[(cells[:row] == cell).sum()] for row, cell in enumerate(cells)
        ]
        assert (compute_ranks_within_cells(cells, priority) + 1).tolist() == expected


def test_mlp_direction_is_mean_input_gradient_and_varies_with_initialization():
    features, labels = generate_linear_data(np.random.RandomState(0), 90, 12)
    probes = fit_probes("mlp", features, labels, np.ones((2, 90), bool))
    anchor_features = torch.tensor(features[:30]).float()
    gradients = torch.autograd.functional.jacobian(
        lambda rows: probes.compute_scores(rows).mean(2), anchor_features
    ).sum(2)
    directions = probes.compute_directions(anchor_features)
    np.testing.assert_allclose(directions, gradients - gradients.mean(1, keepdim=True), atol=1e-5)
    assert 0.5 < compute_mean_cosine(directions[0], directions[1]) < 0.9999


@pytest.mark.parametrize("estimator", ["logistic", "mass_mean", "mlp"])
def test_fit_ignores_rows_outside_its_sample(estimator):
    features, labels = generate_linear_data(np.random.RandomState(0), 60, 100)
    sample_mask = np.arange(60) < 27
    perturbed = np.where(sample_mask[:, None], features, 3 * np.random.RandomState(1).randn(60, 100))
    before, after = (
        fit_probes(estimator, inputs, labels, np.array([sample_mask, ~sample_mask])).weights[0]
        for inputs in (features, perturbed)
    )
    np.testing.assert_allclose(before, after, atol=5e-4)
