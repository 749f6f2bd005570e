"""Held-out accuracy of a released head on human preferences, beside PrivBoN, reply length and DP-SGD.

    pip install -e '.[benchmark]'
    PROBESHIFT_PUBLIC_DATA=DIRECTORY python -m benchmarks.release_accuracy

DIRECTORY/alignment holds the files in `DATASETS`, as JSON Lines of prompt, chosen and rejected. UKP's rows are
single votes, and also have an annotator and a topic.

The head has the default settings. DP-SGD's hyperparameters are tuned on a validation split of the training
pairs, and that tuning is not charged, which favors DP-SGD. Nothing is chosen on the held-out pairs.
"""

import hashlib
import itertools
import os
import statistics
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from opacus.accountants.utils import get_noise_multiplier
from opacus.optimizers import DPOptimizer

from probeshift.data.preferences import PreferencePair
from probeshift.models.model_spec import ModelSpec
from probeshift.privacy.output_perturbation import (
    compute_releasable_rho,
    compute_release_tau,
    perturb_weights,
)
from probeshift.serving.head_training import HeadTrainingConfig, train_head
from probeshift.serving.heads import FloatArray, HeadScorer, RewardHead
from probeshift.serving.sensitivity import compute_raw_sensitivity
from probeshift.study.release_sizing import suggest_privacy_settings
from probeshift.study.reward_evaluation import (
    compute_length_accuracy,
    compute_margin_accuracy,
    simulate_mechanisms,
)

ENCODER = "EleutherAI/pythia-70m"
EPSILON, DELTA = 1.0, 1e-6
RELEASE_COUNT = 20
QUERY_COUNTS = (1000, 100_000)
# By name: the file, and the column whose values are never split between training and held-out pairs.
DATASETS = {
    "UKP": ("prefs_ukp_convincing.jsonl.gz", "topic"),
    "HH": ("prefs_hh_harmless_test.jsonl", "prompt"),
}
TUNING_RUN_COUNT = 3
SAMPLE_RATE = 0.25


@dataclass(frozen=True)
class SgdSettings:
    step_count: int
    learning_rate: float
    max_gradient_norm: float


SGD_GRID = [
    SgdSettings(step_count, total_step_size / step_count / norm, norm)
    for step_count, total_step_size, norm in itertools.product(
        (20, 80), (3, 10, 30, 100, 300), (0.01, 0.1, 0.3)
    )
]


def split_by_group(rows: pd.DataFrame, column: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Set aside the quarter of the values of `column` that come first in SHA-256 order."""
    groups = sorted(set(rows[column]), key=lambda group: hashlib.sha256(group.encode()).digest())
    is_set_aside = rows[column].isin(groups[: len(groups) // 4])
    return rows[~is_set_aside], rows[is_set_aside]


def list_pairs(rows: pd.DataFrame) -> list[PreferencePair]:
    columns = [name for name in PreferencePair._fields if name in rows]
    return [PreferencePair(*values) for values in rows[columns].itertuples(index=False)]


def list_unit_ids(rows: pd.DataFrame) -> list[object]:
    return list(rows["annotator"] if "annotator" in rows else rows.index)


@cache
def find_noise_multiplier(step_count: int, is_replace: bool) -> float:
    """Calibrate Opacus's PRV accountant, which is for adding or removing a unit.

    A head's guarantee is for replacing one, which is two such steps. By group privacy that needs half the
    epsilon and delta / (1 + exp(epsilon / 2)).
    """
    epsilon, delta = (EPSILON / 2, DELTA / (1 + np.exp(EPSILON / 2))) if is_replace else (EPSILON, DELTA)
    return float(
        get_noise_multiplier(
            target_epsilon=epsilon,
            target_delta=delta,
            sample_rate=SAMPLE_RATE,
            steps=step_count,
            accountant="prv",
        )
    )


def train_dp_sgd(
    differences: FloatArray, unit_ids: list[object], settings: SgdSettings, is_replace: bool, seed: int
) -> FloatArray:
    """Fit Bradley-Terry weights to `differences` (pairs, width). Opacus clips and noises each unit's gradient."""
    torch.manual_seed(seed)
    unit_indices = torch.from_numpy(pd.factorize(pd.Series(unit_ids))[0])
    pair_counts = torch.bincount(unit_indices)
    inputs = torch.from_numpy(differences).float()
    weights = torch.nn.Parameter(torch.zeros(inputs.shape[1]))
    optimizer = DPOptimizer(
        torch.optim.SGD([weights], lr=settings.learning_rate),
        noise_multiplier=find_noise_multiplier(settings.step_count, is_replace),
        max_grad_norm=settings.max_gradient_norm,
        expected_batch_size=round(SAMPLE_RATE * len(pair_counts)),
    )
    for _ in range(settings.step_count):
        optimizer.zero_grad(set_to_none=True)
        is_sampled = torch.rand(len(pair_counts)) < SAMPLE_RATE
        rows = is_sampled[unit_indices].nonzero()[:, 0]
        batch, batch_units = inputs[rows], unit_indices[rows]
        batch *= (-torch.sigmoid(-batch @ weights.detach()) / pair_counts[batch_units])[:, None]
        gradients = torch.zeros(int(is_sampled.sum()), len(weights))
        weights.grad_sample = gradients.index_add_(0, (is_sampled.cumsum(0) - 1)[batch_units], batch)
        optimizer.step()
    return weights.detach().double().numpy()


def measure_dp_sgd(
    rows: pd.DataFrame, column: str, differences: FloatArray, held_out: FloatArray, is_replace: bool
) -> tuple[SgdSettings, list[float]]:
    """Tune on a validation split of the training `rows`, whose index selects from `differences`, then retrain."""
    fitting_rows, validation_rows = split_by_group(rows, column)

    def list_accuracies(
        subset: pd.DataFrame, scored: FloatArray, settings: SgdSettings, count: int
    ) -> list[float]:
        inputs, unit_ids = differences[subset.index], list_unit_ids(subset)
        runs = (train_dp_sgd(inputs, unit_ids, settings, is_replace, seed) for seed in range(count))
        return [compute_margin_accuracy(scored @ weights) for weights in runs]

    validation = differences[validation_rows.index]
    best = max(
        SGD_GRID,
        key=lambda settings: sum(list_accuracies(fitting_rows, validation, settings, TUNING_RUN_COUNT)),
    )
    return best, list_accuracies(rows, held_out, best, RELEASE_COUNT)


def measure_releases(head: RewardHead, held_out: FloatArray) -> list[float]:
    """Return the accuracy of `RELEASE_COUNT` releases, each with the noise of `reward release`."""
    privacy = suggest_privacy_settings(head.parameters, EPSILON)
    assert privacy.delta == DELTA
    rho, sensitivity = (
        compute_releasable_rho(privacy.create_accountant().capacity),
        compute_raw_sensitivity(head.parameters),
    )
    tau = compute_release_tau(sensitivity, rho)
    return [
        compute_margin_accuracy(held_out @ perturb_weights(head.weights[0], sensitivity, tau, rho))
        for _ in range(RELEASE_COUNT)
    ]


def report_dataset(name: str, path: Path, column: str) -> None:
    rows = pd.read_json(path, lines=True, dtype=False)
    training_rows, held_out_rows = split_by_group(rows, column)
    training = HeadTrainingConfig(ModelSpec(ENCODER, "float32", "cpu"))
    head = train_head(list_pairs(training_rows), training, is_private=False)
    exchanges = [(pair.prompt, reply) for pair in list_pairs(rows) for reply in pair[1:3]]
    features = HeadScorer(head, "cpu").compute_features(exchanges).reshape(len(rows), 2, -1)
    differences = features[:, 0] - features[:, 1]
    held_out = differences[held_out_rows.index]
    no_privacy = compute_margin_accuracy(held_out @ head.weights[0])
    print(
        f"\n{name}: {len(training_rows):,} training pairs from {head.parameters.units:,} units of "
        f"`{head.parameters.unit}`, {len(held_out_rows):,} held out by {column}\n\n"
        "| Selection | Accuracy (%) | Standard deviation | Lift kept |\n|---|---|---|---|"
    )

    def print_row(label: str, accuracies: list[float]) -> None:
        mean = statistics.mean(accuracies)
        deviation = f"{100 * statistics.stdev(accuracies):.1f}" if len(accuracies) > 1 else "-"
        print(
            f"| {label} | {100 * mean:.1f} | {deviation} | {(mean - 0.5) / (no_privacy - 0.5):.1%} |",
            flush=True,
        )

    print_row("No privacy", [no_privacy])
    print_row("Longer reply", [compute_length_accuracy(list_pairs(held_out_rows))])
    print_row(f"Released head, {RELEASE_COUNT} releases", measure_releases(head, held_out))
    for result in simulate_mechanisms(
        head, features[held_out_rows.index].reshape(2 * len(held_out), -1), EPSILON, QUERY_COUNTS
    ):
        print_row(f"{result.mechanism}, expected, {result.queries or 'unlimited'} queries", [result.accuracy])
    for relation, is_replace in {"replace": True, "add or remove": False}.items():
        settings, accuracies = measure_dp_sgd(training_rows, column, differences, held_out, is_replace)
        print_row(f"DP-SGD for {relation}, {settings}", accuracies)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="opacus")
    for dataset_name, (file_name, group_column) in DATASETS.items():
        report_dataset(
            dataset_name, Path(os.environ["PROBESHIFT_PUBLIC_DATA"], "alignment", file_name), group_column
        )
