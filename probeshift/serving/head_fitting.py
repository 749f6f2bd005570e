"""Bradley-Terry head fitting, in the two forms whose sensitivity `serving.sensitivity` bounds."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress

import numpy as np
import torch
from scipy.special import expit

from probeshift.linalg.logistic import ConvergenceError, fit_logistic
from probeshift.serving.config import HeadSettings
from probeshift.serving.heads import FloatArray
from probeshift.serving.sensitivity import MAX_GRADIENT_NORM

# The number of standard deviations of a shard's training scores that map to [0, 1].
_SHARD_SCORE_SPAN = 3.0


def fit_linear_head(
    chosen: FloatArray, rejected: FloatArray, unit_ids: Sequence[Hashable], settings: HeadSettings
) -> FloatArray:
    """Fit one ridge-regularized head to clipped feature differences.

    Args:
        chosen: Features of the preferred replies, of shape (pairs, width).
        rejected: Features of the other replies, of shape (pairs, width).
        unit_ids: The privacy unit of each pair. All units have the same total weight.
        settings: Provides `clip` and `ridge`.

    Returns:
        The weights, of shape (width,).

    Raises:
        ConvergenceError: The gradient norm exceeds `MAX_GRADIENT_NORM`.
    """
    differences = chosen - rejected
    differences *= settings.clip / np.linalg.norm(differences, axis=1, keepdims=True).clip(min=settings.clip)
    pair_counts = Counter(unit_ids)
    sample_weights = 1 / (len(pair_counts) * np.array([pair_counts[unit_id] for unit_id in unit_ids]))
    fits = fit_logistic(
        torch.from_numpy(differences),
        torch.ones(len(differences)),
        torch.from_numpy(sample_weights)[None],
        ridge=settings.ridge,
        fit_intercept=False,
        tolerance=MAX_GRADIENT_NORM / 2,
    )
    weights: FloatArray = fits.coefficients[0, 0].numpy()
    # The sensitivity proof depends on this gradient norm, so verify it independently of the solver.
    gradient = settings.ridge * weights - (sample_weights * expit(-differences @ weights)) @ differences
    if not np.linalg.norm(gradient) <= MAX_GRADIENT_NORM:
        raise ConvergenceError(
            f"The head did not reach the gradient norm {MAX_GRADIENT_NORM:g} that its sensitivity proof requires.",
            "Raise --ridge.",
        )
    return weights


def fit_sharded_head(
    chosen: FloatArray, rejected: FloatArray, keys: Sequence[bytes], settings: HeadSettings
) -> tuple[FloatArray, FloatArray]:
    """Fit one head per shard, separately, so that not even rounding depends on another shard's pairs.

    Args:
        chosen: Features of the preferred replies, of shape (pairs, width).
        rejected: Features of the other replies, of shape (pairs, width).
        keys: One key per pair. Equal keys are assigned to the same shard.
        settings: Provides `shards`, `clip` and `ridge`.

    Returns:
        Weights (shards, width) and offsets (shards,). An empty or unconverged shard scores every text 1/2.
    """
    assert settings.shards
    rows_by_shard = defaultdict(list)
    for row, key in enumerate(keys):
        rows_by_shard[int.from_bytes(hashlib.sha256(key).digest()) % settings.shards].append(row)
    weights, offsets = np.zeros((settings.shards, chosen.shape[1])), np.full(settings.shards, 0.5)
    for shard, rows in rows_by_shard.items():
        with suppress(ConvergenceError):
            direction = fit_linear_head(chosen[rows], rejected[rows], [keys[row] for row in rows], settings)
            training_scores = np.concatenate([chosen[rows], rejected[rows]]) @ direction
            if (span := _SHARD_SCORE_SPAN * training_scores.std()) > 1e-12:
                weights[shard], offsets[shard] = direction / span, 0.5 - training_scores.mean() / span
    return weights, offsets
