"""Rendering of conversations by a tokenizer's chat template, independently of the current date."""

from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import Any

from probeshift.data.messages import Message
from probeshift.errors import InputError
from probeshift.models.loading import summarize_exception
from probeshift.models.optimizations.prefix_tree import get_common_prefix_length

TEMPLATE_DATE = datetime(2024, 7, 26)
"""The date that templates see. Llama 3's use the same one when no clock is available."""

_DATE_CODES = "aAbBcdDeFfHIjmMpRSTuUwWxXyYzZ"
_PLACEHOLDER = "\ue000content\ue001"


class ChatTemplate:
    """The chat template of the model `name`, which must have one."""

    def __init__(self, name: str, tokenizer: Any) -> None:
        self._name = name
        self._tokenizer = tokenizer

    def render(self, messages: Sequence[Message], **options: Any) -> str:
        """Return `messages` as the model reads them.

        Args:
            messages: The conversation.
            **options: Template variables, such as `add_generation_prompt`.

        Returns:
            The text with its special tokens spelled out, including any start token.

        Raises:
            InputError: If the template is invalid or rejects the messages.
        """
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    [message._asdict() for message in messages],
                    chat_template=_pin_template_date(self._tokenizer.get_chat_template()),
                    tokenize=False,
                    **options,
                )
            )
        except Exception as error:  # a template can raise any type
            roles = ", ".join(message.role for message in messages[:6])
            raise InputError(
                f"The chat template of {self._name} fails on a conversation ({roles}): {summarize_exception(error)}",
                "Change the messages to suit the template, or choose another model.",
            ) from None

    def find_content_span(self, messages: Sequence[Message], index: int, rendered: str) -> tuple[int, int]:
        """Return the start and end offsets of the content of `messages[index]` in `rendered`.

        Templates trim and rearrange content, so it is located by rendering a placeholder in its place.
        """
        placeholder = messages[index]._replace(content=_PLACEHOLDER)
        before, separator, after = self.render(
            [*messages[:index], placeholder, *messages[index + 1 :]]
        ).partition(_PLACEHOLDER)
        if not separator:
            return 0, 0
        start = get_common_prefix_length(before, rendered)
        return start, len(rendered) - get_common_prefix_length(after[::-1], rendered[start:][::-1])


@cache
def _pin_template_date(template: str) -> str:
    """Shadow the `strftime_now` global with a macro, since transformers passes no function to a template."""
    if "strftime_now" not in template:
        return template
    values = {f"%{code}": TEMPLATE_DATE.strftime(f"%{code}") for code in _DATE_CODES}
    values |= {f"%-{code}": values[f"%{code}"].removeprefix("0") for code in "dmHIMS"}
    replacements = "".join(f"|replace('{directive}', '{value}')" for directive, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + replacements + " }}{% endmacro %}" + template
