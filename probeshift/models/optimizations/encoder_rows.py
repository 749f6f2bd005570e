"""Skipping unused tokens in BERT-style classifiers.

The layers after a block's attention act on each token independently and account for three quarters of its
multiplications. Padding skips them in every block. In the last block, so do the tokens that the head ignores.
"""

from typing import Any

import torch
from torch import Tensor, nn

# Fully qualified, so that custom model code never matches.
_SUPPORTED_CLASSES = frozenset(
    f"transformers.models.{package}.modeling_{package}.{family}ForSequenceClassification"
    for package, family in [("bert", "Bert"), ("roberta", "Roberta"), ("deberta_v2", "DebertaV2")]
)


class _UnpaddingHooks:
    """Forward hooks that share the current batch's padding layout."""

    def record_layout(self, _: nn.Module, args: Any, kwargs: dict[str, Tensor]) -> None:
        mask = kwargs.get("attention_mask", torch.ones_like(kwargs["input_ids"]))
        self._token_indices = mask.flatten().nonzero()[:, 0]
        self._source_indices = mask.flatten().cumsum(0).view_as(mask) - 1

    def remove_padding(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(states.flatten(0, 1).index_select(0, self._token_indices)[None] for states in inputs)

    def restore_padding(self, _: nn.Module, inputs: Any, states: Tensor) -> Tensor:
        """Fill padding positions with the sequence's last token, which the attention mask excludes."""
        return nn.functional.embedding(self._source_indices, states[0])


def _keep_first_tokens(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Keep two tokens per sequence: a single row would select a kernel that rounds differently."""
    return tuple(states[:, :2].contiguous() for states in inputs)


def skip_unused_tokens(model: Any) -> None:
    """Install the hooks on a supported `model`, which must get right-padded batches by keyword."""
    if f"{type(model).__module__}.{type(model).__name__}" not in _SUPPORTED_CLASSES:
        return
    *earlier_blocks, last_block = model.base_model.encoder.layer
    hooks = _UnpaddingHooks()
    model.register_forward_pre_hook(hooks.record_layout, with_kwargs=True)
    for block in earlier_blocks:
        block.attention.output.register_forward_pre_hook(hooks.remove_padding)
        block.output.register_forward_hook(hooks.restore_padding)
    last_block.attention.output.register_forward_pre_hook(_keep_first_tokens)
