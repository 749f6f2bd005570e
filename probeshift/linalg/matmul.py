"""Matrix products, dispatched to oneDNN where it is faster than torch's default backend."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from probeshift.linalg.onednn import apply_linear, is_onednn_supported, pack_weight

# Below this many multiplications, setting up oneDNN for a new shape costs more than it saves.
_MIN_ONEDNN_MULTIPLICATIONS = 2**22
_GRAM_STRIP_WIDTH = 256


def _should_use_onednn(matrix: Tensor, vector_count: int) -> bool:
    return (
        is_onednn_supported()
        and matrix.is_cpu
        and matrix.dtype == torch.float32
        and vector_count * matrix.numel() >= _MIN_ONEDNN_MULTIPLICATIONS
    )


def _apply_onednn_linear(vectors: Tensor, weight: Tensor) -> Tensor:
    return apply_linear(vectors.contiguous(), weight)


def matmul(vectors: Tensor, matrix: Tensor) -> Tensor:
    """Multiply a batch of vectors by one matrix, as a single matrix product.

    Args:
        vectors: [..., k].
        matrix: [k, n].

    Returns:
        [..., n].
    """
    if _should_use_onednn(matrix, vectors.shape[:-1].numel()):
        return _apply_onednn_linear(vectors, matrix.T)
    return vectors.contiguous() @ matrix


def compute_gram_matrix(rows: Tensor) -> Tensor:
    """Multiply each matrix of a batch by its transpose.

    Args:
        rows: [batch, n, k].

    Returns:
        [batch, n, n].
    """
    batch_size, row_count, _ = rows.shape
    if not _should_use_onednn(rows[0], row_count):
        return rows @ rows.mT
    result = rows.new_empty(batch_size, row_count, row_count)
    # The result is symmetric, so compute the lower triangle in strips and mirror it.
    edges = np.linspace(0, row_count, max(1, row_count // _GRAM_STRIP_WIDTH) + 1, dtype=int)
    for matrix, gram in zip(rows, result, strict=True):
        for start, end in pairwise(edges):
            strip = _apply_onednn_linear(matrix[start:], matrix[start:end])
            gram[start:, start:end], gram[start:end, end:] = strip, strip[end - start :].T
    return result


def build_packed_matmul(right: Tensor, left_row_count: int) -> Callable[[Tensor], Tensor]:
    """Pack the right operand once for repeated batched products.

    Args:
        right: [batch, k, n].
        left_row_count: The size m of the left operands.

    Returns:
        A function from `left` [batch, m, k] to `left @ right` [batch, m, n].
    """
    if not _should_use_onednn(right[0], left_row_count):
        return lambda left: left @ right
    packed = [pack_weight(matrix.T, left_row_count) for matrix in right]
    return lambda left: torch.stack([_apply_onednn_linear(*pair) for pair in zip(left, packed, strict=True)])
