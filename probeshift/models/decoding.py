"""Autoregressive sampling with one batch row per distinct unfinished sequence."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from probeshift.models.architectures import Architecture
from probeshift.models.loading import is_builtin

IndexArray = NDArray[np.int64]
_VOCABULARY_BLOCK_SIZE = 256


class _PreallocatedCacheLayer(DynamicLayer):
    """A key-value cache in fixed buffers. `DynamicLayer` copies the whole cache at every token."""

    def __init__(self, row_count: int, length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._max_rows, self._length, self._used_length = row_count, length, 0
        self._buffers: list[torch.Tensor] = []

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        states = (key_states, value_states)
        if not self._buffers:
            self._buffers = [
                new_states.new_empty(self._max_rows, new_states.shape[1], self._length, new_states.shape[3])
                for new_states in states
            ]
            self.is_initialized = True
        row_count, start = len(key_states), self._used_length
        self._used_length += key_states.shape[2]
        for buffer, new_states in zip(self._buffers, states, strict=True):
            buffer[:row_count, :, start : self._used_length] = new_states
        self.keys, self.values = (buffer[:row_count, :, : self._used_length] for buffer in self._buffers)
        return self.keys, self.values

    def copy_rows(self, sources: torch.Tensor, targets: torch.Tensor) -> None:
        """Copy the cached keys and values of rows `sources` to rows `targets`."""
        for buffer in self._buffers:
            used_slice = buffer[:, :, : self._used_length]
            used_slice.index_copy_(0, targets, used_slice.index_select(0, sources))


def _supports_padding_mask(model: PreTrainedModel) -> bool:
    """Return whether every layer uses attention. A recurrent model cannot mask padding."""
    layers = DynamicCache(config=model.config).layers
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)


def _supports_cache(model: PreTrainedModel, min_length: int, max_length: int) -> bool:
    """Return whether `BatchDecoder` is exact for sequences of `min_length` to `max_length` tokens."""
    architecture = Architecture(model.config.to_dict())
    switch_length = architecture.rope_switch_length
    crosses_switch = switch_length is not None and min_length <= switch_length < max_length
    return is_builtin(model) and architecture.is_tested("sampling") and not crosses_switch


def can_batch_prompts(model: PreTrainedModel, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> bool:
    """Return whether `prompts` may share a padded batch without changing each other's logits."""
    lengths = list(map(len, prompts))
    return _supports_cache(model, min(lengths), max(lengths) + max_new_tokens) and _supports_padding_mask(
        model
    )


def create_decoder(
    model: PreTrainedModel, prompts: Sequence[Sequence[int]], max_rows: int, max_new_tokens: int
) -> BatchDecoder | PlainDecoder:
    """Return the fastest exact decoder for one prompt, or for several that `can_batch_prompts` accepts."""
    lengths = list(map(len, prompts))
    if _supports_cache(model, min(lengths), max(lengths) + max_new_tokens):
        return BatchDecoder(model, prompts, max_rows, max_new_tokens)
    return PlainDecoder(model, prompts)


class PlainDecoder:
    """Decoding without a cache or padding: every step is a full forward pass. It has `BatchDecoder`'s interface."""

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Sequence[int]]) -> None:
        self._model = model
        parameters = inspect.signature(model.forward).parameters
        options = {"logits_to_keep": 1, "use_cache": False}
        self._options = {name: value for name, value in options.items() if name in parameters}
        self._tokens = torch.tensor(prompts, device=model.device)
        self.logits = self._compute_next_logits()

    def append_tokens(self, parents: IndexArray, tokens: IndexArray) -> None:
        """Continue the rows `parents` [new rows] with `tokens` [new rows], and update `logits`."""
        parent_rows, new_tokens = (
            torch.from_numpy(array).to(self._tokens.device) for array in (parents, tokens)
        )
        self._tokens = torch.cat([self._tokens[parent_rows], new_tokens[:, None]], dim=1)
        self.logits = self._compute_next_logits()

    def _compute_next_logits(self) -> torch.Tensor:
        return torch.stack(
            [self._model(input_ids=row[None], **self._options)[0][0, -1].clone() for row in self._tokens]
        )


class BatchDecoder:
    """Decoding state that starts with one row per prompt and can branch to `max_rows` rows.

    Prompts are left-padded and given explicit position ids, which absolute embeddings (GPT-2) require.
    """

    def __init__(
        self, model: PreTrainedModel, prompts: Sequence[Sequence[int]], max_rows: int, max_new_tokens: int
    ) -> None:
        self._model = model
        self._forward_parameters = inspect.signature(model.forward).parameters.keys()
        # The name of the cache parameter varies by transformers release.
        self._cache_keyword = "cache" if "cache" in self._forward_parameters else "past_key_values"
        max_prompt_length = max(map(len, prompts))
        self._pad_lengths = torch.tensor(
            [max_prompt_length - len(prompt) for prompt in prompts], device=model.device
        )
        self._uses_mask = _supports_padding_mask(model)
        self._length = 0
        self._cache = DynamicCache(config=model.config)
        max_length = max_prompt_length + max_new_tokens
        for index, layer in enumerate(self._cache.layers):
            window_never_fills = (
                type(layer) is DynamicSlidingWindowLayer and layer.sliding_window > max_length
            )
            if type(layer) is DynamicLayer or window_never_fills:
                self._cache.layers[index] = _PreallocatedCacheLayer(max_rows, max_length)
        padded = [[0] * (max_prompt_length - len(prompt)) + list(prompt) for prompt in prompts]
        self.logits = self._compute_next_logits(torch.tensor(padded, device=model.device))
        """[rows, vocabulary]: the next-token logits."""

    def append_tokens(self, parents: IndexArray, tokens: IndexArray) -> None:
        """Advance one step and update `logits`.

        Args:
            parents: [new rows]: the current row that each new row continues.
            tokens: [new rows]: the token appended to each new row.
        """
        device = self._model.device
        parent_rows = torch.from_numpy(parents).to(device)
        moved_rows = torch.from_numpy(np.flatnonzero(parents != np.arange(len(parents)))).to(device)
        sources = parent_rows[moved_rows]
        for layer in self._cache.layers:
            if not isinstance(layer, _PreallocatedCacheLayer):
                layer.reorder_cache(cast(torch.LongTensor, parent_rows))
            elif len(moved_rows):
                layer.copy_rows(sources, moved_rows)
        self._pad_lengths = self._pad_lengths[parent_rows]
        self.logits = self._compute_next_logits(torch.from_numpy(tokens).to(device)[:, None])

    def _compute_next_logits(self, tokens: torch.Tensor) -> torch.Tensor:
        self._length += tokens.shape[1]
        positions = torch.arange(self._length, device=tokens.device) - self._pad_lengths[:, None]
        candidate_inputs = {
            "attention_mask": (positions >= 0).long() if self._uses_mask else None,
            "position_ids": positions[:, -tokens.shape[1] :].clamp(min=0),
            "logits_to_keep": 1,
            "use_cache": True,
            self._cache_keyword: self._cache,
        }
        inputs = {name: value for name, value in candidate_inputs.items() if name in self._forward_parameters}
        logits: torch.Tensor = self._model(input_ids=tokens, **inputs).logits[:, -1]
        return logits


class SoftmaxSampler:
    """Samples the full softmax by inverse CDF in two steps: a vocabulary block, then a token in it.

    This is cheaper than `torch.multinomial`, which draws one random number per vocabulary entry.
    """

    def __init__(self, max_rows: int, vocabulary_size: int, device: torch.device) -> None:
        # Reused, because allocating this buffer at every token costs more than the arithmetic.
        self._blocks = torch.zeros(
            max_rows, -(-vocabulary_size // _VOCABULARY_BLOCK_SIZE), _VOCABULARY_BLOCK_SIZE, device=device
        )

    def draw_tokens(self, logits: torch.Tensor, rows: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
        """Sample one token for each entry of `rows`.

        Args:
            logits: [batch, vocabulary].
            rows: [samples]: each sample's row of `logits`.
            uniforms: [samples, 2] in [0, 1).

        Returns:
            [samples] token ids.

        Raises:
            FloatingPointError: If the logits are not finite.
        """
        blocks = self._blocks[: len(logits)]
        weights = blocks.flatten(1)[:, : logits.shape[1]].copy_(logits)
        weights.sub_(weights.amax(1, keepdim=True)).exp_()
        block_weights = blocks.sum(2)
        if not block_weights.isfinite().all():
            raise FloatingPointError("the logits are not finite")
        block = _invert_cdf(block_weights[rows], uniforms[:, 0])
        return block * _VOCABULARY_BLOCK_SIZE + _invert_cdf(blocks[rows, block], uniforms[:, 1])


def _invert_cdf(weights: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    # 1 - u lies in (0, 1], so the first entry that reaches it never has zero weight.
    cumulative_weights = weights.cumsum(1)
    return torch.searchsorted(cumulative_weights, (1 - uniforms[:, None]) * cumulative_weights[:, -1:])[:, 0]


def _assign_row_indices(parents: IndexArray) -> IndexArray:
    """Assign a row to each child of the sorted `parents`, minimizing the cache rows copied."""
    is_first_child = np.r_[True, parents[1:] != parents[:-1]]
    keeps_row = is_first_child & (parents < len(parents))
    row_indices = parents.copy()
    row_indices[~keeps_row] = np.setdiff1d(np.arange(len(parents)), parents[keeps_row])
    return row_indices


@torch.inference_mode()
def sample_tokens(
    model: PreTrainedModel,
    prompts: Sequence[Sequence[int]],
    prompt_indices: IndexArray,
    uniforms: NDArray[np.float32],
    stop_tokens: Collection[int],
) -> list[list[int]]:
    """Sample independent continuations. Samples with identical prefixes share one batch row.

    Args:
        model: A causal language model.
        prompts: The token ids of each prompt.
        prompt_indices: [samples]: the prompt that each sample continues.
        uniforms: [samples, max new tokens, 2] in [0, 1), which determine the samples.
        stop_tokens: The token ids that end a sample.

    Returns:
        Each sample's new tokens, including its stop token if it has one.
    """
    sample_count, max_new_tokens, _ = uniforms.shape
    decoder = create_decoder(model, prompts, sample_count, max_new_tokens)
    vocabulary_size = decoder.logits.shape[1]
    sampler = SoftmaxSampler(sample_count, vocabulary_size, model.device)
    device_uniforms = torch.from_numpy(uniforms).to(model.device)
    sampled_tokens = np.full((sample_count, max_new_tokens), -1)
    active_samples, rows = np.arange(sample_count), prompt_indices
    for step in range(max_new_tokens):
        tokens = sampler.draw_tokens(
            decoder.logits,
            torch.from_numpy(rows).to(model.device),
            device_uniforms[torch.from_numpy(active_samples), step],
        )
        sampled_tokens[active_samples, step] = tokens.cpu().numpy()
        is_unfinished = ~np.isin(sampled_tokens[active_samples, step], list(stop_tokens))
        active_samples, rows = active_samples[is_unfinished], rows[is_unfinished]
        if not len(active_samples) or step == max_new_tokens - 1:
            break
        branches, branch_indices = np.unique(
            rows * vocabulary_size + sampled_tokens[active_samples, step], return_inverse=True
        )
        row_indices = _assign_row_indices(branches // vocabulary_size)
        rows = row_indices[branch_indices]
        decoder.append_tokens(*np.divmod(branches[np.argsort(row_indices)], vocabulary_size))
    return [tokens[tokens >= 0].tolist() for tokens in sampled_tokens]
