"""The forward pass that computes pooled activation vectors of several layers."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import AutoModel

from probeshift.errors import InputError
from probeshift.models.architectures import Architecture
from probeshift.models.batching import get_token_budget
from probeshift.models.cache import ModelInput
from probeshift.models.config import ActivationSettings, Dtype, ModelPin, Pooling
from probeshift.models.devices import select_device
from probeshift.models.loading import (
    get_max_input_length,
    load_config,
    load_model,
    load_tokenizer,
    summarize_exception,
)
from probeshift.models.optimizations.prefix_tree import TREE_ATTENTION, PrefixTree, build_tree_batches
from probeshift.models.optimizations.replica_pool import ModelReplicaPool
from probeshift.models.tokenization import InputTokenizer, TokenizedInput

_TRIAL_TEXT = "The river burst its banks."
_TRIAL_TOLERANCE = 1e-4


class PooledBatch(NamedTuple):
    row_indices: list[int]
    values: dict[tuple[int, Pooling], np.ndarray]
    """float32 [rows, width], by layer and pooling"""
    truncated: np.ndarray
    """bool [rows]"""


class _StopForwardPass(Exception):
    """Skips the blocks after the deepest probed one, and the final norm."""


class ActivationExtractor:
    """Loads the first `block_count` blocks of a model, and pools the outputs of any of them."""

    def __init__(
        self, pin: ModelPin, model_directory: Path, block_count: int, dtype: Dtype, device: str | None
    ) -> None:
        self.block_count = block_count
        self._name = pin.id
        self._device = select_device(device)
        config = load_config(model_directory)
        architecture = Architecture(config.to_dict())
        architecture.validate_probeable(pin.id)
        self._is_tested = architecture.is_tested("extraction")
        self._uses_prefix_tree = architecture.supports_prefix_tree("extraction")
        tokenizer = load_tokenizer(model_directory)
        self._tokenizer = InputTokenizer(pin.id, tokenizer)
        self._model = self._load_model(model_directory, config, dtype)
        self._context_length = get_max_input_length(self._model, tokenizer)
        self._blocks_name = self._find_blocks_name(block_count if self._uses_prefix_tree else pin.blocks)
        if self._is_tested:
            blocks = self._model.get_submodule(self._blocks_name)
            for index in range(block_count, len(blocks)):
                blocks[index] = nn.Identity()
        else:
            self._compare_with_transformers(pin)
        self._replica_pool = ModelReplicaPool(self._model, is_tested=self._is_tested)

    def _load_model(self, model_directory: Path, config: Any, dtype: Dtype) -> Any:
        options: dict[str, Any] = {}
        if self._uses_prefix_tree:
            # Not valid for every model type: some scale their blocks by `num_hidden_layers`.
            config.num_hidden_layers = self.block_count
            if getattr(config, "layer_types", None):
                config.layer_types = config.layer_types[: self.block_count]
            options["attn_implementation"] = TREE_ATTENTION
        config.use_cache = config.get_text_config(decoder=True).use_cache = False
        return load_model(
            AutoModel, model_directory, dtype=dtype, device=self._device, config=config, **options
        )

    def _find_blocks_name(self, block_count: int) -> str:
        """Return the module name of the language model's blocks. An image encoder may have as many."""
        prefix = "language_model" if hasattr(self._model, "language_model") else ""
        for name, module in self._model.get_submodule(prefix).named_modules(prefix=prefix):
            if isinstance(module, nn.ModuleList) and len(module) == block_count:
                return str(name)
        raise self._build_unsupported_error(f"it has no list of {block_count} blocks.")

    @torch.inference_mode()
    def _compare_with_transformers(self, pin: ModelPin) -> None:
        """Require that the blocks' outputs on one text are the hidden states that transformers reports."""
        [trial] = self._tokenizer.tokenize_inputs([_TRIAL_TEXT], ["mean"], "text", 16, self._context_length)
        entries: list[tuple[int, Pooling]] = [(layer, "mean") for layer in range(1, self.block_count + 1)]
        try:
            actual = self._encode_batch(self._model, [trial], entries)
            tokens = torch.tensor([trial.tokens], device=self._device)
            hidden_states = self._model(input_ids=tokens, output_hidden_states=True).hidden_states
            expected = [
                states[0, trial.positions["mean"]].float().mean(0).cpu().numpy() for states in hidden_states
            ]
        except InputError:
            raise
        except Exception as error:  # an untested architecture can raise any type
            raise self._build_unsupported_error(
                f"a forward pass fails: {summarize_exception(error)}"
            ) from None
        for (layer, _), [vector] in actual.items():
            # Some architectures report no embeddings first, and most apply a norm to the last block's output.
            matches = (
                candidate.shape == vector.shape
                and np.linalg.norm(vector - candidate) <= _TRIAL_TOLERANCE * np.linalg.norm(candidate)
                for candidate in expected[layer - 1 : layer + 1]
            )
            if len(vector) != pin.width or not (layer == pin.blocks or any(matches)):
                raise self._build_unsupported_error(
                    f"the output of block {layer} is not the hidden state that transformers reports."
                )

    def _build_unsupported_error(self, cause: str) -> InputError:
        return InputError(f"{self._name} cannot be probed: {cause}", "Probe another model.")

    def extract_batches(
        self,
        texts: Sequence[ModelInput],
        entries: Sequence[tuple[int, Pooling]],
        settings: ActivationSettings,
    ) -> Iterator[PooledBatch]:
        """Extract activations batch by batch, in unspecified order.

        Args:
            texts: The texts and conversations. One over the token limit is truncated at its end and flagged.
            entries: The layers and poolings to compute.
            settings: Gives the token limit and the treatment of special tokens.

        Yields:
            Each batch's indices into `texts`, with their activations. A pooling of no token gives zeros.

        Raises:
            InputError: If `InputTokenizer` rejects a text, or an activation is not finite.
        """
        inputs = self._tokenizer.tokenize_inputs(
            texts,
            {pooling for _, pooling in entries},
            settings.special_tokens,
            settings.max_tokens,
            self._context_length,
        )
        truncated = np.array([tokenized.is_truncated for tokenized in inputs])
        build_batches = build_tree_batches if self._uses_prefix_tree else _iter_equal_length_batches
        token_budget = get_token_budget(self._device) if self._is_tested else 0
        batch_results = self._replica_pool.run_batches(
            lambda model, rows: self._encode_batch(model, [inputs[row] for row in rows], entries),
            build_batches([tokenized.tokens for tokenized in inputs], token_budget),
        )
        for rows, values in batch_results:
            if not all(np.isfinite(pooled).all() for pooled in values.values()):
                raise InputError(
                    f"{self._name} gave activations that are not finite.",
                    "Use float32, and check that the checkpoint is not corrupt.",
                )
            yield PooledBatch(rows, values, truncated[rows])

    @torch.inference_mode()
    def _encode_batch(
        self, model: Any, batch: list[TokenizedInput], entries: Sequence[tuple[int, Pooling]]
    ) -> dict[tuple[int, Pooling], np.ndarray]:
        sequences = [tokenized.tokens for tokenized in batch]
        paths: Sequence[Sequence[int]]
        if self._uses_prefix_tree:
            tree = PrefixTree(sequences, self._device)
            paths = tree.paths
            inputs = {"input_ids": tree.tokens, "position_ids": tree.positions, "tree": tree}
            length = tree.tokens.shape[1]
        else:
            length = len(sequences[0])
            paths = [range(row * length, (row + 1) * length) for row in range(len(sequences))]
            inputs = {"input_ids": torch.tensor(sequences, device=self._device)}
        bags = {
            pooling: self._build_bags(batch, paths, pooling)
            for pooling in {pooling for _, pooling in entries}
        }
        layers = sorted({layer for layer, _ in entries})
        values: dict[tuple[int, Pooling], torch.Tensor] = {}

        def pool_block_output(layer: int, block: nn.Module, block_inputs: Any, output: Any) -> None:
            states = output[0] if isinstance(output, tuple | list) else output
            states = states[..., :length, :].float().flatten(0, -2)  # Longformer appends padding
            for pooling, (nodes, offsets) in bags.items():
                values[layer, pooling] = nn.functional.embedding_bag(nodes, states, offsets, mode="mean")
            if layer == layers[-1]:
                raise _StopForwardPass

        blocks = model.get_submodule(self._blocks_name)
        with ExitStack() as hooks, suppress(_StopForwardPass):
            for layer in layers:
                hooks.enter_context(
                    blocks[layer - 1].register_forward_hook(partial(pool_block_output, layer))
                )
            model(**inputs)
        if skipped_layers := set(layers) - {layer for layer, _ in values}:
            raise self._build_unsupported_error(f"it never runs block {min(skipped_layers)} on text.")
        return {entry: values[entry].cpu().numpy() for entry in entries}

    def _build_bags(
        self, batch: list[TokenizedInput], paths: Sequence[Sequence[int]], pooling: Pooling
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the indices of the states that `pooling` averages, and each row's offset among them."""
        bags = [tokenized.positions[pooling] for tokenized in batch]
        nodes = [path[position] for path, bag in zip(paths, bags, strict=True) for position in bag]
        offsets = [0, *accumulate(map(len, bags[:-1]))]
        return torch.tensor(nodes, dtype=torch.int64, device=self._device), torch.tensor(
            offsets, device=self._device
        )


_shared_extractors: dict[tuple[str, Dtype, torch.device], ActivationExtractor] = {}


def get_shared_extractor(
    pin: ModelPin, model_directory: Path, block_count: int, dtype: Dtype, device: str | None
) -> ActivationExtractor:
    """Return an extractor as `ActivationExtractor` does, reusing the previous one if it has enough blocks."""
    key = (pin.revision, dtype, select_device(device))
    if key in _shared_extractors:
        if _shared_extractors[key].block_count >= block_count:
            return _shared_extractors[key]
        block_count = pin.blocks  # a loop over ascending depths then reloads only once
    _shared_extractors.clear()
    _shared_extractors[key] = ActivationExtractor(pin, model_directory, block_count, dtype, device)
    return _shared_extractors[key]


def _iter_equal_length_batches(sequences: Sequence[Sequence[int]], token_budget: int) -> Iterator[list[int]]:
    """Yield batches that need no padding or mask, since models differ in how they handle those."""
    longest_first = sorted(range(len(sequences)), key=lambda row: -len(sequences[row]))
    for length, group in groupby(longest_first, key=lambda row: len(sequences[row])):
        rows, batch_size = list(group), max(1, token_budget // length)
        yield from (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))
