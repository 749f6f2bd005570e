"""Reply sampling from a causal language model at temperature 1, without top-k or top-p truncation."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from probeshift.data.locations import DataLocations
from probeshift.data.messages import Message
from probeshift.data.reasoning import strip_reasoning
from probeshift.errors import InputError
from probeshift.models.architectures import Architecture
from probeshift.models.batching import get_token_budget, map_batches
from probeshift.models.chat_templates import ChatTemplate
from probeshift.models.config import Dtype, ModelPin
from probeshift.models.decoding import can_batch_prompts, create_decoder, sample_tokens
from probeshift.models.devices import select_device
from probeshift.models.loading import get_max_input_length, load_config, load_model, load_tokenizer
from probeshift.models.pinning import resolve_model_directory

SAMPLING_BATCH_SIZE = 256
"""The maximum samples per batch. Requesting this many per call keeps matrix products efficient."""
_MAX_KV_CACHE_BYTES = {"cpu": 2**31, "cuda": 2**34}
_MIN_OPTION_PROBABILITY = 0.01


@dataclass(frozen=True)
class SampledReply:
    text: str
    is_finished: bool
    """False if the reply was truncated at the token limit."""


class TextSampler:
    """Samples replies and option probabilities from a pinned causal language model."""

    def __init__(
        self,
        pin: ModelPin,
        locations: DataLocations,
        *,
        dtype: Dtype,
        device: torch.device | str | None,
        trust_remote_code: bool = False,
    ) -> None:
        self._name = pin.id
        selected_device = select_device(device)
        model_directory = resolve_model_directory(pin, locations, optional_files=["generation_config.json"])
        self._tokenizer = load_tokenizer(model_directory, trust_remote_code=trust_remote_code)
        self._template = ChatTemplate(pin.id, self._tokenizer) if self._tokenizer.chat_template else None
        config = load_config(model_directory, trust_remote_code=trust_remote_code)
        architecture = Architecture(config.to_dict())
        if architecture.is_bidirectional:
            raise InputError(
                f"{pin.id} has bidirectional attention, so it cannot generate text.",
                "Choose a causal language model.",
            )
        self._config = config.get_text_config(decoder=True)
        is_multimodal_only = (
            self._config is not config
            and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
            and "AutoModelForCausalLM" not in architecture.custom_classes
        )
        self._model = load_model(
            AutoModelForImageTextToText if is_multimodal_only else AutoModelForCausalLM,
            model_directory,
            dtype=dtype,
            device=selected_device,
            trust_remote_code=trust_remote_code,
        )
        self._max_length = get_max_input_length(self._model, self._tokenizer)
        eos_tokens = self._model.generation_config.eos_token_id
        self._stop_tokens = {
            self._tokenizer.eos_token_id,
            *(eos_tokens if isinstance(eos_tokens, list) else [eos_tokens]),
        } - {None}

    def encode_prompt(self, prompt: str, new_tokens: int, *, skips_reasoning: bool = False) -> list[int]:
        """Tokenize a prompt, as a user message if the model has a chat template.

        Args:
            prompt: The prompt text.
            new_tokens: The number of tokens to reserve for the reply.
            skips_reasoning: Whether a thinking model is to answer at once.

        Returns:
            The token ids.

        Raises:
            InputError: If the prompt is empty, or it and `new_tokens` exceed the context length.
        """
        if self._template:
            options = {"enable_thinking": False, "thinking": False} if skips_reasoning else {}
            text = self._template.render([Message("user", prompt)], add_generation_prompt=True, **options)
            if skips_reasoning and text.rstrip().endswith("<think>"):  # the template has no such switch
                text += "\n</think>\n\n"
            tokens = self._tokenizer.encode(text, add_special_tokens=False)
        else:
            tokens = self._tokenizer.encode(prompt)
        max_length = self._max_length
        if not tokens:
            raise InputError("A prompt is empty.", "Pass a prompt with at least one token.")
        if len(tokens) + new_tokens > max_length:
            raise InputError(
                f"A prompt of {len(tokens)} tokens and {new_tokens} new tokens exceed the {max_length}-token "
                f"context length of {self._name}.",
                "Shorten the prompt, or allow fewer new tokens.",
            )
        return list(tokens)

    def generate_replies(
        self,
        prompts: Sequence[str],
        count: int = 1,
        *,
        seeds: Sequence[int] | None = None,
        max_new_tokens: int = 256,
    ) -> list[list[SampledReply]]:
        """Sample independent replies.

        A reply's random numbers depend only on its prompt's seed and its index. Other prompts in the call
        affect it through rounding, so only an identical call reproduces it exactly.

        Args:
            prompts: The prompt texts.
            count: The number of replies per prompt.
            seeds: One seed per prompt, or None for unpredictable seeds.
            max_new_tokens: The maximum reply length.

        Returns:
            `count` replies for each prompt.

        Raises:
            InputError: If a prompt is empty or too long, or the logits are not finite.
        """
        if not prompts or not count:
            return [[] for _ in prompts]
        prompt_seeds = [secrets.randbits(128) for _ in prompts] if seeds is None else seeds
        encoded = [self.encode_prompt(prompt, max_new_tokens) for prompt in prompts]
        if len(prompts) > 1 and not can_batch_prompts(self._model, encoded, max_new_tokens):
            return [
                self.generate_replies([prompt], count, seeds=[seed], max_new_tokens=max_new_tokens)[0]
                for prompt, seed in zip(prompts, prompt_seeds, strict=True)
            ]

        def sample_batch(batch: list[int]) -> list[list[int]]:
            """Sample index `prompt_index * count + reply_index` identifies one reply to one prompt."""
            batch_prompts, prompt_indices = np.unique(np.array(batch) // count, return_inverse=True)
            generators = (
                np.random.default_rng([sample_index % count, prompt_seeds[sample_index // count]])
                for sample_index in batch
            )
            uniforms = np.stack(
                [generator.random((max_new_tokens, 2), np.float32) for generator in generators]
            )
            return sample_tokens(
                self._model,
                [encoded[index] for index in batch_prompts],
                prompt_indices,
                uniforms,
                self._stop_tokens,
            )

        lengths = [len(tokens) + max_new_tokens for tokens in encoded for _ in range(count)]
        try:
            sampled_tokens = map_batches(
                sample_batch, lengths, min(SAMPLING_BATCH_SIZE * max(lengths), self._get_max_cached_tokens())
            )
        except FloatingPointError:
            raise self._build_non_finite_error() from None
        replies = [self._decode_reply(tokens) for tokens in sampled_tokens]
        return [replies[start : start + count] for start in range(0, len(replies), count)]

    @torch.inference_mode()
    def compute_option_probabilities(
        self, prompts: Sequence[str], options: Sequence[str]
    ) -> list[list[float]]:
        """Compute the distribution of the reply's first token, restricted to `options`.

        Args:
            prompts: The prompt texts.
            options: Strings that each encode to one token.

        Returns:
            [prompts][options] probabilities that sum to 1 for each prompt.

        Raises:
            InputError: If an option is not a single token, the logits are not finite, or the options together
                have less than 1% of the probability, so that the model would not answer with one of them.
        """
        # SentencePiece encodes a single digit as a word-start token followed by the digit.
        option_tokens = [self._tokenizer.encode(option, add_special_tokens=False) for option in options]
        prefix = option_tokens[0][:-1]
        if any(tokens[:-1] != prefix for tokens in option_tokens) or self._tokenizer.decode(prefix).strip():
            raise InputError(
                f"{self._name} has no single token for each of {', '.join(options)}.", "Choose another judge."
            )
        encoded = [
            self.encode_prompt(prompt, len(prefix), skips_reasoning=True) + prefix for prompt in prompts
        ]

        def score_batch(batch: list[int]) -> list[list[float]]:
            logits = create_decoder(
                self._model, [encoded[index] for index in batch], len(batch), 0
            ).logits.float()
            option_logits = logits[:, [tokens[-1] for tokens in option_tokens]]
            total, row = (option_logits.logsumexp(1) - logits.logsumexp(1)).exp().min(0)
            if not total.isfinite():
                raise self._build_non_finite_error()
            if total < _MIN_OPTION_PROBABILITY:
                raise InputError(
                    f"{self._name} starts its reply with {self._tokenizer.decode(int(logits[row].argmax()))!r}, and "
                    f"gives {', '.join(options)} a probability of only {float(total):.1g} together.",
                    "Choose a judge that follows the instruction and does not reason before it answers.",
                )
            return option_logits.softmax(1).tolist()

        is_batchable = len(encoded) > 1 and can_batch_prompts(self._model, encoded, 0)
        token_budget = get_token_budget(self._model.device) if is_batchable else 0
        return map_batches(score_batch, [len(tokens) for tokens in encoded], token_budget)

    def _build_non_finite_error(self) -> InputError:
        return InputError(
            f"{self._name} gave probabilities that are not finite.", "Try float32, or another model."
        )

    def _get_max_cached_tokens(self) -> int:
        """Return the key-value cache capacity in tokens. It ignores free memory, for reproducibility."""
        head_count = getattr(self._config, "num_attention_heads", 1)
        kv_head_fraction = (getattr(self._config, "num_key_value_heads", None) or head_count) / head_count
        values_per_token = 2 * self._config.num_hidden_layers * self._config.hidden_size * kv_head_fraction
        max_bytes = _MAX_KV_CACHE_BYTES.get(self._model.device.type, _MAX_KV_CACHE_BYTES["cpu"])
        return int(max_bytes / (values_per_token * self._model.dtype.itemsize))

    def _decode_reply(self, tokens: list[int]) -> SampledReply:
        is_finished = tokens[-1] in self._stop_tokens
        decode = partial(
            self._tokenizer.decode, tokens[:-1] if is_finished else tokens, clean_up_tokenization_spaces=False
        )
        # Some models delimit their reasoning with special tokens, without which it would read as the reply.
        text = str(decode(skip_special_tokens=False))
        if strip_reasoning(text) == text:
            text = str(decode(skip_special_tokens=True))
        return SampledReply(text.strip(), is_finished)
