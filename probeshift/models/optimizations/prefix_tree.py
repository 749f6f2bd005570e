"""A causal forward pass that computes each distinct prefix in a batch once, without padding.

A token's hidden state depends only on earlier tokens, so sequences with a common prefix share states. The
batch is one flat sequence of tree nodes. Only attention needs each sequence's path through the tree.
"""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

TREE_ATTENTION = "probeshift_prefix_tree"
_FIRST_SPAN_LENGTH = 16
_NODE_MULTIPLE = 16  # limits the distinct shapes, each of which compiles a kernel
_MAX_SHARING_FACTOR = 4  # bounds attention's memory, which grows with the unshared lengths

TokenIds = Sequence[int]


def get_common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the number of leading elements that `first` and `second` share."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (left, right) in pairs if left != right), min(len(first), len(second)))


def _list_common_prefix_lengths(sequences: Sequence[TokenIds]) -> list[int]:
    """Return the length of each sequence's common prefix with its predecessor."""
    return [get_common_prefix_length(*pair) for pair in zip([(), *sequences], sequences, strict=False)]


def _pad_nodes(nodes: np.ndarray) -> np.ndarray:
    return np.concatenate([nodes, np.zeros(-len(nodes) % _NODE_MULTIPLE, np.int64)])


def build_tree_batches(sequences: Sequence[TokenIds], token_budget: int) -> list[list[int]]:
    """Group lexicographically sorted sequences into batches of about equal cost.

    Args:
        sequences: The token ids of each sequence.
        token_budget: The approximate number of tree nodes per batch.

    Returns:
        The sequence indices of each batch. The target batch count is 1 or even, to suit `ModelReplicaPool`.
    """
    order = sorted(range(len(sequences)), key=lambda index: tuple(sequences[index]))
    lengths = np.array([len(sequences[index]) for index in order])
    costs = np.maximum(
        lengths - _list_common_prefix_lengths([sequences[index] for index in order]),
        lengths / _MAX_SHARING_FACTOR,
    )
    batch_count = max(1, 2 * round(costs.sum() / token_budget / 2))
    batch_indices = (costs.cumsum() - costs / 2) * batch_count // costs.sum()
    batches = groupby(zip(batch_indices, order, strict=True), key=itemgetter(0))
    return [[index for _, index in batch] for _, batch in batches]


class PrefixTree:
    """The nodes of a batch, in which each sequence shares its common prefix with its predecessor."""

    def __init__(self, sequences: Sequence[TokenIds], device: torch.device) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        self.paths: list[list[int]] = []
        """The node indices of each sequence, in order."""
        prefix_lengths = _list_common_prefix_lengths(sequences)
        path: list[int] = []
        for sequence, start in zip(sequences, prefix_lengths, strict=True):
            path = [*path[:start], *range(len(tokens), len(tokens) + len(sequence) - start)]
            self.paths.append(path)
            tokens += sequence[start:]
            positions += range(start, len(sequence))
        self.tokens = torch.tensor(_pad_nodes(np.array(tokens))[None], device=device)
        self.positions = torch.tensor(_pad_nodes(np.array(positions))[None], device=device)
        self._build_attention_spans(np.array(prefix_lengths), device)

    def _build_attention_spans(self, prefix_lengths: np.ndarray, device: torch.device) -> None:
        """Precompute the gather indices for fixed position spans: 0-15, 16-31, 32-63 and so on.

        A node's kernel shapes, and therefore its rounding, then depend only on its position, so results are
        independent of batch composition.
        """
        lengths = np.array([len(path) for path in self.paths])
        span_ends = [_FIRST_SPAN_LENGTH]
        while span_ends[-1] < lengths.max():
            span_ends.append(2 * span_ends[-1])
        nodes = np.zeros((len(self.paths), span_ends[-1]), np.int64)
        nodes[np.arange(span_ends[-1]) < lengths[:, None]] = np.concatenate(self.paths)
        output_indices = np.zeros(self.tokens.shape[1], np.int64)
        self._spans = []
        output_count = 0
        for start, end in zip([0, *span_ends], span_ends, strict=False):
            span = np.arange(start, end)
            is_new = (prefix_lengths[:, None] <= span) & (span < lengths[:, None])
            has_new_nodes = is_new.any(axis=1)
            queries, is_new = nodes[has_new_nodes, start:end], is_new[has_new_nodes]
            output_indices[queries[is_new]] = output_count + np.flatnonzero(is_new)
            output_count += queries.size
            arrays = (queries, nodes[has_new_nodes, :end], np.arange(end) <= span[:, None])
            self._spans.append([torch.tensor(array, device=device) for array in arrays])
        self._output_indices = torch.tensor(output_indices, device=device)

    def compute_attention(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """Compute causal attention along each sequence's path.

        Args:
            query: [1, heads, nodes, head width].
            key: [1, key-value heads, nodes, head width].
            value: The same shape as `key`.
            scale: The factor applied to the attention scores.

        Returns:
            [1, nodes, heads, head width].
        """
        query, key, value = (states[0].transpose(0, 1).contiguous() for states in (query, key, value))

        def gather_nodes(states: torch.Tensor, nodes: torch.Tensor) -> torch.Tensor:
            gathered = states.index_select(0, nodes.flatten())
            return gathered.view(*nodes.shape, *states.shape[1:]).transpose(1, 2)

        outputs = [
            scaled_dot_product_attention(
                gather_nodes(query, queries),
                gather_nodes(key, keys),
                gather_nodes(value, keys),
                attn_mask=causal_mask,
                scale=scale,
                enable_gqa=key.shape[1] != query.shape[1],
            )
            .transpose(1, 2)
            .flatten(0, 1)
            for queries, keys, causal_mask in self._spans
        ]
        return torch.cat(outputs).index_select(0, self._output_indices)[None]


def _compute_tree_attention(
    module: Any, query: Any, key: Any, value: Any, mask: None, *, tree: PrefixTree, scaling: float, **_: Any
) -> tuple[torch.Tensor, None]:
    return tree.compute_attention(query, key, value, scaling), None


AttentionInterface.register(TREE_ATTENTION, _compute_tree_attention)
