"""The token ids of a text or a conversation, and the positions that each pooling reads."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from probeshift.data.messages import Conversation, Message
from probeshift.errors import InputError
from probeshift.models.cache import ModelInput, may_contain_special_token
from probeshift.models.chat_templates import ChatTemplate
from probeshift.models.config import Pooling, SpecialTokenMode

_SAMPLE_CONVERSATION = (Message("user", "a"), Message("assistant", "b"))


class TokenizedInput(NamedTuple):
    tokens: list[int]
    positions: dict[Pooling, Sequence[int]]
    """The indices into `tokens` that each pooling averages. Truncation can leave none for `assistant_mean`."""
    is_truncated: bool


class InputTokenizer:
    """Tokenizes the inputs of the probed model `name`. The first token of a sequence is never pooled."""

    def __init__(self, name: str, tokenizer: Any) -> None:
        self._name = name
        self._tokenizer = tokenizer
        self._template = ChatTemplate(name, tokenizer) if tokenizer.chat_template else None

    @cached_property
    def _boundary_tokens(self) -> tuple[int, list[int]]:
        """The start token of a plain text, and its end tokens, which only BERT-style models have."""
        tokenizer = self._tokenizer
        if tokenizer("")["input_ids"] == [tokenizer.cls_token_id, tokenizer.sep_token_id]:
            return tokenizer.cls_token_id, [tokenizer.sep_token_id]
        for start_token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
            if start_token is not None:
                return start_token, []
        raise InputError(
            f"The tokenizer of {self._name} has no start token.", "Set its bos_token or its eos_token."
        )

    @cached_property
    def _chat_tokens(self) -> list[str]:
        """The special tokens, except those like <unk> and [SEP] that the chat template does not emit."""
        tokenizer, rendered = self._tokenizer, ""
        if self._template:
            with suppress(InputError):
                rendered = self._template.render(_SAMPLE_CONVERSATION)
        named_tokens = {
            getattr(tokenizer, f"{kind}_token") for kind in ("bos", "eos", "unk", "pad", "sep", "cls", "mask")
        }
        special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        return [token for token in special_tokens if token not in named_tokens or token in rendered]

    def tokenize_inputs(
        self,
        inputs: Sequence[ModelInput],
        poolings: Collection[Pooling],
        special_tokens: SpecialTokenMode,
        max_tokens: int,
        context_length: int,
    ) -> list[TokenizedInput]:
        """Tokenize texts and conversations.

        Args:
            inputs: The texts and conversations.
            poolings: The poolings that will be applied.
            special_tokens: How to read plain text that spells out a chat token.
            max_tokens: The maximum number of tokens after the first. Later ones are removed.
            context_length: The model's limit on all tokens.

        Returns:
            One result per input.

        Raises:
            InputError: If an input has no tokens, or does not suit the model, `poolings` or `special_tokens`.
        """
        needs_assistant = "assistant_mean" in poolings
        if needs_assistant and any(isinstance(value, str) for value in inputs):
            raise InputError(
                "The pooling assistant_mean needs conversations, and an input is plain text.",
                "Give a `messages` column, or use mean or last.",
            )
        plain_texts = [
            value
            for value in inputs
            if isinstance(value, str) and not self._is_rendered(value, special_tokens)
        ]
        # `split_special_tokens` encodes a literal special token in a text as ordinary characters.
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        contents = (
            self._tokenizer(plain_texts, split_special_tokens=True, **options)["input_ids"]
            if plain_texts
            else []
        )
        content_by_text = dict(zip(plain_texts, contents, strict=True))
        results = []
        for value in inputs:
            end_tokens: list[int] = []
            assistant_positions: list[int] = []
            if not isinstance(value, str):
                tokens, assistant_positions = self._tokenize_conversation(value, needs_assistant)
            elif value in content_by_text:
                start_token, end_tokens = self._boundary_tokens
                tokens = [start_token, *content_by_text[value]]
            else:
                tokens = self._tokenizer(value, **options)["input_ids"]
            if len(tokens) < 2:
                raise InputError(
                    f"{self._name} produces no tokens for the text {value[:40]!r}.", "Remove that row."
                )
            length = min(len(tokens), max_tokens + 1, context_length - len(end_tokens))
            positions: dict[Pooling, Sequence[int]] = {
                "mean": range(1, length),
                "last": [length - 1],
                "assistant_mean": [position for position in assistant_positions if position < length],
            }
            results.append(TokenizedInput(tokens[:length] + end_tokens, positions, length < len(tokens)))
        return results

    def _is_rendered(self, text: str, mode: SpecialTokenMode) -> bool:
        """Return whether `text` is to be read as the output of a chat template."""
        if mode == "text" or not may_contain_special_token(text):
            return False
        token = next((token for token in self._chat_tokens if token in text), None)
        if token and mode == "stop":
            raise InputError(
                f"The text {text[:40]!r} contains {token}, a special token of {self._name}.",
                'Give conversations as lists of messages. Otherwise set special_tokens to "parse" for the output '
                'of a chat template, or to "text" to read such tokens as ordinary characters.',
            )
        return token is not None

    def _tokenize_conversation(
        self, messages: Conversation, needs_assistant: bool
    ) -> tuple[list[int], list[int]]:
        """Return the token ids and, if `needs_assistant`, the positions of the assistant's content."""
        if self._template is None:
            raise InputError(
                f"{self._name} has no chat template, so it cannot read conversations.",
                "Use an instruction-tuned model, or give plain text.",
            )
        rendered = self._template.render(messages)
        encoded = self._tokenizer(
            rendered, add_special_tokens=False, return_offsets_mapping=needs_assistant, verbose=False
        )
        if not needs_assistant:
            return encoded["input_ids"], []
        if "offset_mapping" not in encoded:
            raise InputError(
                f"The tokenizer of {self._name} gives no offsets, which assistant_mean needs.",
                "Use mean or last.",
            )
        spans = [
            self._template.find_content_span(messages, index, rendered)
            for index, message in enumerate(messages)
            if message.role == "assistant"
        ]
        positions = [
            position
            for position, (first, last) in enumerate(encoded["offset_mapping"])
            # A tokenizer that trims offsets gives a token of spaces an empty range at its end.
            if position
            and any(min(first, last - 1) < end and start < last and start < end for start, end in spans)
        ]
        if not positions:
            raise InputError(
                f"The conversation that starts with {messages[0].content[:40]!r} has no assistant text.",
                "Remove it, or use the pooling mean or last.",
            )
        return encoded["input_ids"], positions
