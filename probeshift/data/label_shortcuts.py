"""Baselines that predict a concept's label from text length or from a bag of words."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

from probeshift.data.concept import ConceptRow

_FOLD_COUNT = 5
_MAX_ROWS = 5_000
_MAX_CLASSES = 50
_MIN_GROUPS_PER_CLASS = 10


@dataclass(frozen=True)
class ShortcutAccuracies:
    """Cross-validated balanced accuracies."""

    chance: float
    length: float
    bag_of_words: float


def _sample_rows(rows: Sequence[ConceptRow]) -> list[ConceptRow]:
    """Return a bounded, seeded sample of the classes that are large enough to cross-validate."""
    group_counts = Counter(label for label, _ in dict.fromkeys((row.label, row.group) for row in rows))
    eligible_labels = [
        label for label, count in group_counts.most_common(_MAX_CLASSES) if count >= _MIN_GROUPS_PER_CLASS
    ]
    rows_by_label: dict[str, list[ConceptRow]] = {label: [] for label in eligible_labels}
    for index in np.random.RandomState(0).permutation(len(rows)):
        class_rows = rows_by_label.get(rows[index].label)
        if class_rows is not None and len(class_rows) < _MAX_ROWS // len(eligible_labels):
            class_rows.append(rows[index])
    return [row for class_rows in rows_by_label.values() for row in class_rows]


def measure_shortcuts(rows: Sequence[ConceptRow]) -> ShortcutAccuracies | None:
    """Cross-validate the baselines on `rows` with grouped folds. Return None if there are too few rows."""
    sample = _sample_rows(rows)
    labels, groups = [row.label for row in sample], [row.group for row in sample]
    class_count = len(set(labels))
    if class_count < 2 or len(set(groups)) < _FOLD_COUNT:
        return None
    folds = list(GroupKFold(_FOLD_COUNT, shuffle=True, random_state=0).split(sample, labels, groups))
    if any(len({labels[index] for index in train}) < 2 for train, _ in folds):
        return None

    def compute_accuracy(model: Any, features: Any) -> float:
        with warnings.catch_warnings(action="ignore"):
            predictions = cross_val_predict(model, features, labels, cv=folds)
        return round(float(balanced_accuracy_score(labels, predictions)), 5)

    lengths = [(len(row.text), len(row.text.split())) for row in sample]
    tree = DecisionTreeClassifier(
        max_leaf_nodes=2 * class_count, min_samples_leaf=5, class_weight="balanced", random_state=0
    )
    vectorizer = HashingVectorizer(token_pattern=r"\w+|[^\w\s]", n_features=2**16, binary=True)
    return ShortcutAccuracies(
        chance=1 / class_count,
        length=compute_accuracy(tree, lengths),
        bag_of_words=compute_accuracy(
            LinearSVC(class_weight="balanced", random_state=0),
            vectorizer.transform(row.text for row in sample),
        ),
    )
