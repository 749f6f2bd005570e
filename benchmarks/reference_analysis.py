"""A reference analysis of one seed: one scikit-learn fit per sample, and SciPy.

It is the baseline of `benchmarks.analysis` and the oracle in the tests. It takes only the splits from
ProbeShift, so that the results can be compared value by value.
"""

from itertools import combinations

import numpy as np
from scipy import linalg, optimize, stats
from scipy.sparse.linalg import eigsh
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.utils.class_weight import compute_sample_weight

from probeshift.experiments.probe_stability.comparisons import build_shift_comparison, draw_placebo_samples


class ReferenceProbe:
    def __init__(self, estimator, x, y, ridge, weights=None):
        classes = np.unique(y)
        if estimator == "logistic":
            model = LogisticRegression(alpha=len(y) * ridge, max_iter=1000)
            model.fit(
                x, y, sample_weight=compute_sample_weight("balanced", y) if weights is None else weights
            )
            self.coefficients, self.intercepts = model.coef_, model.intercept_
        else:
            class_weights = [None if weights is None else weights[y == k] for k in classes]
            self.coefficients = np.array(
                [np.average(x[y == k], axis=0, weights=class_weights[k]) for k in classes], dtype=x.dtype
            )
            self.intercepts = -(self.coefficients**2).sum(1) / 2
            if len(classes) == 2:
                self.coefficients, self.intercepts = (
                    np.diff(self.coefficients, axis=0),
                    np.diff(self.intercepts),
                )
        if len(classes) > 2:
            self.coefficients, self.intercepts = (
                self.coefficients - self.coefficients.mean(0),
                self.intercepts - self.intercepts.mean(),
            )

    def compute_scores(self, x):
        return x @ self.coefficients.T + self.intercepts

    def predict(self, x):
        return predict_labels(self.compute_scores(x))


def predict_labels(scores):
    """Return the class indices for `scores`, [..., 1] if binary and [..., classes] otherwise."""
    return (scores[..., 0] > 0).astype(int) if scores.shape[-1] == 1 else scores.argmax(-1)


def compute_cosine(first, second):
    """Return the mean cosine between corresponding rows of `first` and `second`."""
    return np.mean((first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1))


def compute_auroc(scores, y):
    """Return the AUROC of `scores` for the labels `y`, averaged one-vs-rest if multiclass."""
    if scores.shape[1] == 1:
        return roc_auc_score(y, scores[:, 0])
    other_class_maxima = [np.delete(scores, k, axis=1).max(1) for k in range(scores.shape[1])]
    return np.mean(
        [
            roc_auc_score(y == k, scores[:, k] - other_maximum)
            for k, other_maximum in enumerate(other_class_maxima)
        ]
    )


def compute_whitened_means(x, y):
    """Return U with U'U = W^(-1/2) Sb W^(-1/2). A thin SVD avoids decomposing a [width, width] matrix."""
    means = np.array([x[y == k].mean(0) for k in np.unique(y)])
    between = (means - x.mean(0)) * np.sqrt(np.bincount(y) / len(y))[:, None].astype(x.dtype)
    _, singular, axes = linalg.svd((x - means[y]) / len(y) ** 0.5, full_matrices=False)
    ridge = (singular**2).sum() / (2 * x.shape[1])
    projections = between @ axes.T
    return (projections / np.sqrt(singular**2 / 2 + ridge)) @ axes + (between - projections @ axes) / np.sqrt(
        ridge
    )


def compute_data_predictors(training_set):
    """Return the predictors that need no probe, by name."""
    x, y, classes = training_set.features.numpy(), training_set.labels, training_set.class_count
    halves = training_set.draw_split_positions(training_set.settings.predictors.sip_halves, "sip") < 0.5

    def compute_log_gap_ratio(compute_factor, compute_eigengap):
        errors = []
        for half in halves:
            first, second = compute_factor(x[half], y[half]), compute_factor(x[~half], y[~half])
            difference = first.T @ first - second.T @ second
            errors.append(abs(eigsh(difference, k=1, tol=1e-4, return_eigenvectors=False)[0]) / 2)
        return np.log(compute_eigengap(linalg.svdvals(compute_factor(x, y)) ** 2) / np.median(errors))

    between = sum(np.mean(y == k) * ((x[y == k].mean(0) - x.mean(0)) ** 2).sum() for k in range(classes))
    return {
        "sip": compute_log_gap_ratio(compute_whitened_means, lambda values: values[classes - 2]),
        "sip_unlabelled": compute_log_gap_ratio(
            lambda rows, _: rows / len(rows) ** 0.5, lambda values: values[classes - 2] - values[classes - 1]
        ),
        "dispersion": np.log(between / ((classes - 1) * x.var(0).sum())),
    }


def compute_fragility(training_set, folds, probes):
    """Return the relative noise level at which out-of-fold accuracy falls to chance plus the margin."""
    x, y, scale = training_set.features.numpy(), training_set.labels, training_set.scale.numpy()
    rms = np.sqrt(np.mean((x * scale + training_set.mean.numpy()) ** 2))
    scores = [probe.compute_scores(x[fold]) for fold, probe in zip(folds, probes, strict=True)]
    covariances = [(probe.coefficients / scale) @ (probe.coefficients / scale).T for probe in probes]
    rng, copies = np.random.default_rng(0), -(-8192 // len(y))
    noises = [
        rng.multivariate_normal(
            np.zeros(len(covariance)), covariance, (copies, len(score)), check_valid="ignore"
        )
        for score, covariance in zip(scores, covariances, strict=True)
    ]

    def compute_excess_accuracy(log_level):
        sigma, correct_probabilities = rms * np.exp(log_level), np.zeros(len(y))
        for fold, score, covariance, noise in zip(folds, scores, covariances, noises, strict=True):
            if training_set.class_count == 2:
                correct_probabilities[fold] = stats.norm.cdf(
                    score[:, 0] * (2 * y[fold] - 1) / (sigma * covariance[0, 0] ** 0.5)
                )
            else:
                correct_probabilities[fold] = (predict_labels(score + sigma * noise) == y[fold]).mean(0)
        accuracy = np.mean([correct_probabilities[y == k].mean() for k in range(training_set.class_count)])
        return accuracy - 1 / training_set.class_count - training_set.settings.predictors.fragility_margin

    return (
        np.exp(optimize.brentq(compute_excess_accuracy, -14, 14, xtol=1e-4))
        if compute_excess_accuracy(-14) > 0
        else 0.0
    )


def compute_probe_predictors(training_set, estimator):
    """Return the probe fitted to all of `training_set`, and its predictors by name."""
    x, y, settings = training_set.features.numpy(), training_set.labels, training_set.settings

    def fit_probe(rows, labels, weights=None):
        return ReferenceProbe(estimator, rows, labels, settings.probes.ridge, weights)

    def fit_with_off_concept_rows(rows, target_class):
        off_concept_features, weight_fraction = (
            training_set.off_concept_features.numpy(),
            settings.predictors.pstat_share,
        )
        labels = np.r_[y[rows], np.full(len(off_concept_features), target_class)]
        sample_weights = (
            np.where(y[rows] == target_class, 1 - weight_fraction, 1) / np.bincount(y[rows])[y[rows]]
        )
        weights = (
            np.r_[
                sample_weights,
                np.full(len(off_concept_features), weight_fraction / len(off_concept_features)),
            ]
            * len(labels)
            / training_set.class_count
        )
        return fit_probe(np.vstack([x[rows], off_concept_features]), labels, weights)

    main_probe = fit_probe(x, y)
    fold_indices = (training_set.draw_split_positions(1, "folds")[0] * settings.protocol.folds).astype(int)
    folds = [fold_indices == fold for fold in np.unique(fold_indices)]
    fold_probes = [fit_probe(x[~fold], y[~fold]) for fold in folds]
    predicted, perturbed_predictions = np.empty_like(y), np.empty_like(y)
    for fold_index, (fold, probe) in enumerate(zip(folds, fold_probes, strict=True)):
        predicted[fold] = probe.predict(x[fold])
        perturbed_predictions[fold] = fit_with_off_concept_rows(
            ~fold, fold_index % training_set.class_count
        ).predict(x[fold])
    samples = (
        training_set.draw_split_positions(settings.predictors.raptor_fits, "raptor")
        < settings.predictors.raptor_fraction
    )
    subsampled = [fit_probe(x[sample], y[sample]).coefficients for sample in samples]
    clean = fit_probe(x[training_set.augmented_mask], y[training_set.augmented_mask]).coefficients
    return main_probe, {
        "id_accuracy": balanced_accuracy_score(y, predicted),
        "raptor": np.mean(
            [abs(compute_cosine(first, second)) for first, second in combinations(subsampled, 2)]
        ),
        "fragility": compute_fragility(training_set, folds, fold_probes),
        "augmentation": np.mean(
            [
                compute_cosine(
                    clean, fit_probe(augmented.features.numpy(), y[augmented.row_indices]).coefficients
                )
                for augmented in training_set.augmented_copies
            ]
        ),
        "pstat": np.mean(
            [
                compute_cosine(main_probe.coefficients, fit_with_off_concept_rows(y >= 0, k).coefficients)
                for k in range(training_set.class_count)
            ]
        ),
        "pstat_flip_rate": np.mean(predicted != perturbed_predictions),
    }


def compute_ground_truth(split, estimator, main_probe, placebo, comparisons):
    """Return the metrics of each shift and of the placebo, and the (sample, coefficients) pairs."""
    x, y, training = split.features.numpy(), split.concept_arrays.labels, split.training_set.features.numpy()
    directions = []

    def fit_probe(sample):
        return ReferenceProbe(estimator, x[sample], y[sample], split.training_set.settings.probes.ridge)

    def compute_rotation(samples):
        probes = [[fit_probe(sample) for sample in sample_group] for sample_group in samples]
        for sample_group, fitted in zip(samples, probes, strict=True):
            directions.extend(
                (sample, probe.coefficients) for sample, probe in zip(sample_group, fitted, strict=True)
            )
        metrics = {}
        for name, project in (
            ("cosines", lambda coefficients: coefficients),
            ("covariance_cosines", lambda coefficients: coefficients @ training.T),
        ):
            direction_groups = [
                [project(probe.coefficients) for probe in sample_group] for sample_group in probes
            ]
            metrics[name] = np.mean(
                [
                    (
                        compute_cosine(a, b),
                        compute_cosine(c, d),
                        (compute_cosine(a, d) + compute_cosine(b, c)) / 2,
                    )
                    for a, b, c, d in direction_groups
                ],
                axis=0,
            )
        return probes, metrics

    results = {"placebo": compute_rotation(placebo)[1]["cosines"]}
    for comparison in comparisons:
        probes, metrics = compute_rotation(comparison.sample_masks)
        for side, rows in ("id", comparison.reference_rows), ("ood", comparison.shifted_rows):
            metrics[f"{side}_accuracy"] = balanced_accuracy_score(y[rows], main_probe.predict(x[rows]))
            metrics[f"{side}_auroc"] = compute_auroc(main_probe.compute_scores(x[rows]), y[rows])
        if (split.concept_arrays.source_row_indices[comparison.shifted_rows] >= 0).all():
            metrics["flip_rate"] = np.mean(
                main_probe.predict(x[comparison.reference_rows])
                != main_probe.predict(x[comparison.shifted_rows])
            )
        metrics["mahalanobis"] = np.mean(
            [
                np.corrcoef(main_scores, probe_scores)[0, 1]
                for sample_group, fitted in zip(comparison.sample_masks, probes, strict=True)
                for probe, held_out_features in (
                    (fitted[2], x[sample_group[3]]),
                    (fitted[3], x[sample_group[2]]),
                )
                for main_scores, probe_scores in zip(
                    main_probe.compute_scores(held_out_features).T,
                    probe.compute_scores(held_out_features).T,
                    strict=True,
                )
            ]
        )
        if comparison.mixed_training_mask is not None:
            mixed = fit_probe(comparison.mixed_training_mask)
            before, after = (
                balanced_accuracy_score(y[rows], mixed.predict(x[rows]))
                for rows in (comparison.reference_rows, comparison.shifted_rows)
            )
            metrics["mixed_drop"] = before - after
        results[comparison.shift] = metrics
    return results, directions


def analyze_seed(split):
    """Return each estimator's predictors, ground truth and half-sample directions."""
    training_set, results = split.training_set, {}
    shared = compute_data_predictors(training_set)
    placebo, comparisons = (
        draw_placebo_samples(split),
        [build_shift_comparison(split, shift) for shift in split.concept_arrays.shift_masks],
    )
    for estimator in training_set.settings.estimators:
        main_probe, predictors = compute_probe_predictors(training_set, estimator)
        results[estimator] = (
            shared | predictors,
            *compute_ground_truth(split, estimator, main_probe, placebo, comparisons),
        )
    return results


def compute_max_differences(rows, by_seed):
    """Return the largest difference between ProbeShift's `rows` and the reference, by metric."""
    max_differences = {}

    def record_difference(name, actual, expected):
        if "cosines" in name or name == "placebo":
            actual, expected = list(actual.model_dump().values()), np.mean(expected, axis=0)
        relative_to = np.maximum(expected, 1e-9) if name == "fragility" else 1
        max_differences[name] = max(
            max_differences.get(name, 0), float((np.abs(np.subtract(actual, expected)) / relative_to).max())
        )

    for row in rows:
        predictors, truths, _ = zip(*(seed[row.estimator] for seed in by_seed), strict=True)
        if row.kind == "probe":
            actual = row.predictors | {"pstat_flip_rate": row.pstat_flip_rate}
            for name in predictors[0]:
                record_difference(name, actual[name], [seed[name] for seed in predictors])
            record_difference("placebo", row.placebo, [seed["placebo"] for seed in truths])
        else:
            for name in truths[0][row.shift]:
                record_difference(name, getattr(row, name), [seed[row.shift][name] for seed in truths])
    return max_differences
