"""Weighted class means for a batch of weightings."""

import torch
from torch import Tensor

from probeshift.linalg.matmul import matmul


def compute_class_means(
    features: Tensor, labels: Tensor, weights: Tensor, class_count: int
) -> tuple[Tensor, Tensor]:
    """Compute each class's weighted mean, once per row of `weights`.

    Args:
        features: [rows, width].
        labels: [rows], from 0 to `class_count` - 1.
        weights: [fits, rows].
        class_count: The number of classes.

    Returns:
        The means [fits, classes, width] and the total class weights [fits, classes].
    """
    class_rows = [(labels == label).nonzero()[:, 0] for label in range(class_count)]
    totals = torch.stack([weights[:, rows].sum(1) for rows in class_rows], 1)
    sums = torch.stack([matmul(weights[:, rows], features.index_select(0, rows)) for rows in class_rows], 1)
    return sums / totals[..., None], totals
