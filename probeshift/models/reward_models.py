"""Reply scoring with a transformers sequence-classification reward model."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple, cast

import torch
from transformers import AutoModelForSequenceClassification

from probeshift.data.locations import DataLocations
from probeshift.data.messages import Message
from probeshift.errors import InputError
from probeshift.models.architectures import Architecture
from probeshift.models.batching import build_length_batches, collect_in_row_order, get_token_budget, pad_right
from probeshift.models.chat_templates import ChatTemplate
from probeshift.models.config import Dtype, ModelPin
from probeshift.models.devices import select_device
from probeshift.models.gated_reward import (
    GATED_REWARD_CLASS_NAME,
    REPLY_HEADER,
    GatedRewardModel,
    find_prompt_end,
)
from probeshift.models.loading import (
    get_max_input_length,
    is_builtin,
    load_config,
    load_model,
    load_tokenizer,
)
from probeshift.models.optimizations.prefix_tree import TREE_ATTENTION, PrefixTree, build_tree_batches
from probeshift.models.optimizations.replica_pool import ModelReplicaPool
from probeshift.models.pinning import resolve_model_directory

PromptReplyPair = tuple[str, str]


class RewardScore(NamedTuple):
    value: float
    truncated: bool


class _EncodedPair(NamedTuple):
    tokens: list[int]
    token_type_ids: list[int] | None
    truncated: bool


class RewardModel:
    """Scores a reply by the model's single logit or, for a classifier, the log-odds of `label`."""

    def __init__(
        self,
        pin: ModelPin,
        locations: DataLocations,
        *,
        dtype: Dtype,
        device: str | None,
        label: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self._name = pin.id
        self._device = select_device(device)
        model_directory = resolve_model_directory(pin, locations)
        config = load_config(model_directory, trust_remote_code=trust_remote_code)
        self._is_gated = config.model_type == "llama" and config.architectures == [GATED_REWARD_CLASS_NAME]
        if self._is_gated:
            config.auto_map = {}
        architecture = Architecture(config.to_dict())
        runs_own_code = trust_remote_code and bool(architecture.config.get("auto_map"))
        self._uses_prefix_tree = architecture.supports_prefix_tree("classification") and not runs_own_code
        if self._is_gated and not self._uses_prefix_tree:
            raise InputError(f"{pin.id} is a quantized or modified ArmoRM.", "Use the original checkpoint.")
        options = {"attn_implementation": TREE_ATTENTION} if self._uses_prefix_tree else {}
        config.use_cache = False
        self._tokenizer = load_tokenizer(model_directory, trust_remote_code=trust_remote_code)
        self._tokenizer.truncation_side = "left"  # a reply's final answer is at its end
        model = load_model(
            GatedRewardModel if self._is_gated else AutoModelForSequenceClassification,
            model_directory,
            dtype=dtype,
            device=self._device,
            trust_remote_code=trust_remote_code,
            config=config,
            **options,
        )
        self._max_length = get_max_input_length(model, self._tokenizer)
        is_batchable = architecture.supports_padded_batches and not runs_own_code
        self._token_budget = get_token_budget(self._device) if is_batchable else 0
        # bfloat16 has about three significant digits, so the top candidates would often tie.
        output_layer = getattr(model, "score", None) or getattr(model, "classifier", None)
        if output_layer and is_builtin(model):
            output_layer.float().register_forward_pre_hook(lambda _, inputs: (inputs[0].float(), *inputs[1:]))
        self._replica_pool = ModelReplicaPool(model, is_tested=is_batchable)
        self._pad_token_id = getattr(config.get_text_config(), "pad_token_id", None)
        self._label_indices: dict[str, int] = {name: index for index, name in config.id2label.items()}
        self._label = label
        self._reply_header_tokens = (
            self._tokenizer.encode(REPLY_HEADER, add_special_tokens=False) if self._is_gated else []
        )

    def score_replies(self, pairs: Sequence[PromptReplyPair]) -> list[RewardScore]:
        """Score (prompt, reply) pairs.

        Args:
            pairs: The pairs. One over the context length is truncated and flagged.

        Returns:
            One score per pair, in input order.

        Raises:
            InputError: If a score is not finite, or `label` does not match the model's outputs.
        """
        unique_pairs = list(dict.fromkeys(pairs))
        inputs = self._encode_pairs(unique_pairs) if unique_pairs else []
        sequences, token_budget = [encoded.tokens for encoded in inputs], self._token_budget
        if self._uses_prefix_tree:
            batches, compute_logits = build_tree_batches(sequences, token_budget), self._compute_tree_logits
        else:
            batches, compute_logits = (
                build_length_batches([len(sequence) for sequence in sequences], token_budget),
                self._compute_padded_logits,
            )

        @torch.inference_mode()
        def score_batch(model: Any, rows: list[int]) -> list[float]:
            logits = compute_logits(model, [inputs[row] for row in rows])
            return self._convert_to_rewards(logits.reshape(len(rows), -1).float())

        values = collect_in_row_order(self._replica_pool.run_batches(score_batch, batches), len(inputs))
        scores = {
            pair: RewardScore(value, encoded.truncated)
            for pair, value, encoded in zip(unique_pairs, values, inputs, strict=True)
        }
        return [scores[pair] for pair in pairs]

    def _encode_pairs(self, pairs: Sequence[PromptReplyPair]) -> list[_EncodedPair]:
        tokenizer = self._tokenizer
        if tokenizer.chat_template:
            template = ChatTemplate(self._name, tokenizer)
            chats = [
                template.render([Message("user", prompt), Message("assistant", reply)])
                for prompt, reply in pairs
            ]
            sequences = tokenizer(chats, add_special_tokens=False, verbose=False)["input_ids"]
        elif tokenizer.sep_token:
            return self._encode_with_separator(pairs)
        else:
            joined = [f"{prompt}\n\n{reply}" for prompt, reply in pairs]
            sequences = tokenizer(joined, split_special_tokens=True, verbose=False)["input_ids"]
        # The head reads the last token, so truncate from the left and keep the start token.
        return [
            _EncodedPair(
                sequence[:1] + sequence[1:][1 - self._max_length :], None, len(sequence) > self._max_length
            )
            for sequence in sequences
        ]

    def _encode_with_separator(self, pairs: Sequence[PromptReplyPair]) -> list[_EncodedPair]:
        prompts, replies = map(list, zip(*pairs, strict=True))
        encoded = self._tokenizer(
            prompts, replies, split_special_tokens=True, truncation=True, max_length=self._max_length
        )
        token_type_ids = encoded.get("token_type_ids", [None] * len(prompts))
        return [
            _EncodedPair(tokens, token_type_ids[row], bool(encoded.encodings[row].overflowing))
            for row, tokens in enumerate(encoded["input_ids"])
        ]

    def _compute_tree_logits(self, model: Any, batch: list[_EncodedPair]) -> torch.Tensor:
        tree = PrefixTree([encoded.tokens for encoded in batch], self._device)
        states = model.base_model(input_ids=tree.tokens, position_ids=tree.positions, tree=tree)[0][0]
        # Match transformers: read the last non-padding token. The padding token may also end a turn.
        last_nodes = [
            max(
                (
                    node
                    for node, token in zip(path, sequence.tokens, strict=True)
                    if token != self._pad_token_id
                ),
                default=path[0],
            )
            for path, sequence in zip(tree.paths, batch, strict=True)
        ]
        if self._is_gated:
            prompt_nodes = [
                path[find_prompt_end(encoded.tokens, self._reply_header_tokens)]
                for path, encoded in zip(tree.paths, batch, strict=True)
            ]
            logits = model.score_states(states[prompt_nodes], states[last_nodes])
        else:
            logits = model.score(states[last_nodes])
        return cast(torch.Tensor, logits)

    def _compute_padded_logits(self, model: Any, batch: list[_EncodedPair]) -> torch.Tensor:
        pad_token_id = self._pad_token_id
        if pad_token_id is None:
            # A decoder locates the last token by the padding token, so pick an id unused in this batch.
            used_tokens = {token for encoded in batch for token in encoded.tokens}
            pad_token_id = model.config.get_text_config().pad_token_id = next(
                token for token in count() if token not in used_tokens
            )
        inputs = {
            "input_ids": pad_right([encoded.tokens for encoded in batch], pad_token_id, self._device),
            "attention_mask": pad_right([[1] * len(encoded.tokens) for encoded in batch], 0, self._device),
        }
        if token_type_ids := [encoded.token_type_ids for encoded in batch if encoded.token_type_ids]:
            inputs["token_type_ids"] = pad_right(token_type_ids, 0, self._device)
        output = model(**inputs)
        if isinstance(output, tuple | list):
            output = next(
                (value for value in output if value is not None), None
            )  # a loss of None may be first
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
        valid_counts = (len(batch), len(batch) * len(self._label_indices))
        if not isinstance(logits, torch.Tensor) or logits.ndim > 2 or logits.numel() not in valid_counts:
            raise InputError(
                f"{self._name} returns no `logits` with one row of scores per reply.",
                "Score the replies with its own code, and add the scores to the pool.",
            )
        return logits

    def _convert_to_rewards(self, logits: torch.Tensor) -> list[float]:
        if not logits.isfinite().all():
            raise InputError(f"{self._name} gave scores that are not finite.", "Pass --dtype float32.")
        if logits.shape[1] == 1:
            if self._label is not None:
                raise InputError(f"{self._name} has one output and no labels.", "Omit --label.")
            return logits[:, 0].tolist()
        if self._label not in self._label_indices:
            raise InputError(
                f"{self._name} has {logits.shape[1]} outputs: {', '.join(list(self._label_indices)[:8])}.",
                "Pass the label of a preferred reply as --label.",
            )
        label_index = self._label_indices[self._label]
        other_logits = torch.cat([logits[:, :label_index], logits[:, label_index + 1 :]], dim=1)
        return (logits[:, label_index] - other_logits.logsumexp(1)).tolist()
