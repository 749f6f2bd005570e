"""The analysis of one concept from cached activations, against a scikit-learn and SciPy baseline.

Both fit every probe, the rotation, the placebo and every predictor on the same samples.
`benchmarks.intervals` times the next step, across concepts.
"""

import warnings
from pathlib import Path

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

import probeshift
from benchmarks import reference_analysis
from benchmarks.threads import limit_threads
from benchmarks.timing import SpeedComparison, measure_time
from probeshift.data.concept import Concept, ConceptRow
from probeshift.data.concepts import read_concepts
from probeshift.data.locations import DataLocations
from probeshift.data.sources import ConceptSource
from probeshift.experiments.probe_stability.cells import build_trained_probes
from probeshift.experiments.probe_stability.comparisons import build_shift_comparison
from probeshift.experiments.probe_stability.probe_batch import predict_labels
from probeshift.experiments.probe_stability.seed_split import build_seed_split, load_concept_activations
from probeshift.experiments.probe_stability.unit_inputs import build_extraction_layout
from probeshift.experiments.probe_stability.work_unit import list_required_texts, measure_concept
from probeshift.plan.schema import Draft

LINEAR_ESTIMATORS = ["logistic", "mass_mean"]
SHIFTS = "none", "domain", "length", "paraphrase"


def _build_draft(estimators: list[str], seeds: int) -> Draft:
    benchmark = {"models": ["m"], "data": [{"path": "c"}], "estimators": estimators, "seeds": seeds}
    return Draft.model_validate({"benchmark": benchmark})


def _load_builtin_concept(plan: Draft) -> tuple[Concept, np.ndarray]:
    (concept,) = read_concepts(ConceptSource(path="builtin:certainty"), DataLocations(Path.cwd()))
    return concept, probeshift.activations("EleutherAI/pythia-70m", list_required_texts(concept, plan))


def _generate_concept(item_count: int, width: int, plan: Draft) -> tuple[Concept, np.ndarray]:
    """Generate two classes under noise whose variances decay as 1/rank, like a language model's."""
    rows = [
        ConceptRow(f"Text number {item}, in the wording {shift}.", str(item % 2), shift, str(item), str(item))
        for shift in SHIFTS
        for item in range(item_count)
    ]
    concept, rng = Concept("made_up", tuple(rows)), np.random.default_rng(width + item_count)
    layout = build_extraction_layout(concept, plan)
    mixing = (
        rng.standard_normal((width, width), np.float32) / np.arange(1, width + 1, dtype="f")[:, None] ** 0.5
    )
    values = rng.standard_normal((len(layout.texts), width), np.float32) @ mixing
    contrast = rng.standard_normal(width)
    for shift_index in range(len(SHIFTS)):
        shift_contrast = contrast + (0.5 if shift_index else 0.0) * rng.standard_normal(width)
        signs = np.arange(item_count)[:, None] % 2 - 0.5
        values[shift_index * item_count : (shift_index + 1) * item_count] += (
            0.6 * signs * shift_contrast + rng.standard_normal(width)
        )
    is_augmented = layout.augmented_text_indices >= 0
    values[layout.augmented_text_indices[is_augmented]] = (
        0.4 * values[layout.augmented_text_indices[is_augmented]] + values[is_augmented.nonzero()[1]]
    )
    return concept, values


def _load_activations(concept: Concept, values: np.ndarray, plan: Draft):
    return load_concept_activations(
        build_extraction_layout(concept, plan), values, np.zeros(len(values), bool), "m", "cpu"
    )


def _compare_linear_probes(name: str, concept: Concept, values: np.ndarray, plan: Draft) -> SpeedComparison:
    def run_baseline():
        activations = _load_activations(concept, values, plan)
        return [
            reference_analysis.analyze_seed(build_seed_split(activations, seed))
            for seed in range(plan.benchmark.seeds)
        ]

    truncated = np.zeros(len(values), bool)
    seconds, rows = measure_time(
        lambda: measure_concept(concept, values, truncated, "m", plan, "cpu"), repeats=2
    )
    baseline_seconds, by_seed = measure_time(run_baseline)

    activations, cosines = _load_activations(concept, values, plan), []
    split = build_seed_split(activations, 0)
    for probe in build_trained_probes(activations, split):
        samples, baseline_directions = zip(*by_seed[0][probe.fitter.estimator][2][::5], strict=True)
        fitted = probe.fitter.fit(split.features, split.concept_arrays.labels, np.array(samples), "check")
        cosines += map(
            reference_analysis.compute_cosine,
            probe.compute_directions(fitted).numpy(),
            baseline_directions,
            strict=True,
        )
    differences = reference_analysis.compute_max_differences(rows, by_seed)
    worst_metric = max(differences, key=differences.get)
    assert min(cosines) >= 0.999, min(cosines)
    assert differences[worst_metric] <= plan.tolerance, (
        f"{worst_metric} differs by {differences[worst_metric]}"
    )
    agreement = (
        f"direction cosines >= {min(cosines):.5f}; "
        f"largest difference {differences[worst_metric]:.4f} ({worst_metric})"
    )
    return SpeedComparison(f"analysis, {name}", baseline_seconds, seconds, agreement)


def _compare_mlp_probes(name: str, concept: Concept, values: np.ndarray, plan: Draft) -> SpeedComparison:
    """Time the 20 in-distribution half-sample fits of one shift, at equal width and step count."""
    activations = _load_activations(concept, values, plan)
    split = build_seed_split(activations, 0)
    samples = np.concatenate(build_shift_comparison(split, "paraphrase").sample_masks[:, :2])
    (probe,), settings, labels = (
        build_trained_probes(activations, split),
        plan.benchmark.probes,
        split.concept_arrays.labels,
    )

    def run_baseline():
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return [
                MLPClassifier(
                    (settings.mlp_hidden,),
                    batch_size=sample.sum(),
                    max_iter=settings.mlp_steps,
                    random_state=0,
                ).fit(split.features.numpy()[sample], labels[sample])
                for sample in samples
            ]

    with torch.inference_mode():
        seconds, fitted = measure_time(
            lambda: probe.fitter.fit(split.features, labels, samples, "check"), repeats=2
        )
    baseline_seconds, models = measure_time(run_baseline)
    test_features, test_labels = split.training_set.features, split.training_set.labels
    accuracy = (predict_labels(fitted.compute_scores(test_features)).numpy() == test_labels).mean()
    baseline_accuracy = np.mean([model.score(test_features.numpy(), test_labels) for model in models])
    assert accuracy >= baseline_accuracy - plan.tolerance, (
        f"MLP accuracy is {accuracy} against {baseline_accuracy}"
    )
    return SpeedComparison(
        f"MLP probes, {name}",
        baseline_seconds,
        seconds,
        f"held-out accuracy {accuracy:.3f} against {baseline_accuracy:.3f}",
    )


def compare_at_size(item_count: int, width: int) -> list[SpeedComparison]:
    """Compare the linear and MLP analyses with their baselines on [`item_count`, `width`] activations."""
    # Seeds are independent and of equal cost, so use one where the baseline takes minutes.
    seeds = 5 if item_count * width < 5_000_000 else 1
    name, plan = f"{item_count:,} items, width {width:,}", _build_draft(LINEAR_ESTIMATORS, seeds)
    data = _generate_concept(item_count, width, plan)
    return [
        _compare_linear_probes(name, *data, plan),
        _compare_mlp_probes(name, *data, _build_draft(["mlp"], seeds)),
    ]


def run_benchmark(large: bool) -> list[SpeedComparison]:
    """Use one thread, as a run does per unit. Two threads slow down scikit-learn's many small fits."""
    plan = _build_draft(LINEAR_ESTIMATORS, 5)
    sizes = [(300, 512), (300, 2560), *([(5000, 512), (5000, 2560)] if large else [])]
    concept = _load_builtin_concept(plan)
    with limit_threads(1):
        comparisons = [_compare_linear_probes("a built-in concept in Pythia-70M", *concept, plan)]
        comparisons += [comparison for size in sizes for comparison in compare_at_size(*size)]
    return comparisons
