"""Removal of the reasoning blocks that thinking models emit before a reply."""

import re

_TAG_NAMES = ("think", "thinking", "thought", "reasoning", "scratchpad", "seed:think")
_DELIMITERS = (
    *((f"<{name}>", f"</{name}>") for name in _TAG_NAMES),
    ("[think]", "[/think]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|start_thinking|>", "<|end_thinking|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
)
_CLOSING_BY_OPENING = dict(_DELIMITERS)
_DELIMITER_PATTERN = re.compile(
    "|".join(re.escape(delimiter) for pair in _DELIMITERS for delimiter in pair), re.IGNORECASE | re.ASCII
)


def strip_reasoning(text: str) -> str:
    """Remove reasoning blocks, such as `<think>...</think>`, from a model's output.

    An unclosed block extends to the end of `text`. A closing delimiter without an opening one ends a block
    that the chat template opened in the prompt, so all text before it is removed.

    Args:
        text: The generated text.

    Returns:
        The text outside the blocks without surrounding whitespace, which is empty if the output ended inside
        its only block. A `text` without a delimiter is returned unchanged.
    """
    segments: list[str] = []
    offset = 0
    expected_closing: str | None = None
    for match in _DELIMITER_PATTERN.finditer(text):
        delimiter = match[0].lower()
        if expected_closing is not None:
            if delimiter == expected_closing:
                expected_closing = None
        elif delimiter in _CLOSING_BY_OPENING:
            segments.append(text[offset : match.start()])
            expected_closing = _CLOSING_BY_OPENING[delimiter]
        else:
            segments.clear()
        offset = match.end()
    if offset == 0:
        return text
    if expected_closing is None:
        segments.append(text[offset:])
    return "".join(segments).strip()
