"""Conversations: lists of chat messages in a table cell or in Python."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from probeshift.data.row import parse_text
from probeshift.data.table_schemas import MAX_TEXT_CHARACTERS

# Chat templates silently skip a message with any other role.
_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_BY_ALIAS = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    **{role: role for role in _ROLES},
}


class Message(NamedTuple):
    """One turn. `_asdict()` returns the form that chat templates take."""

    role: str
    content: str


type Conversation = tuple[Message, ...]


def is_message_list(value: Any) -> bool:
    """Return whether `value` is a list whose first element has the keys of a message."""
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], Mapping)
        and ({"role", "content"} <= value[0].keys() or {"from", "value"} <= value[0].keys())
    )


def _parse_content(content: Any) -> str:
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("has a message with a content part that is not text")
        content = "".join(part["text"] for part in content)
    text = parse_text(content)
    if text is None:
        raise ValueError("has a message without `content`")
    return text


def _parse_message(fields: Any) -> Message:
    if isinstance(fields, Message):
        return fields
    role = fields.get("role") or fields.get("from") if isinstance(fields, Mapping) else None
    if not isinstance(role, str):
        raise ValueError("has an element that is not an object with `role` and `content`")
    if fields.get("tool_calls") or fields.get("function_call"):
        raise ValueError("has a message with a tool call, which is not supported")
    if (role := role.strip().lower()) not in _ROLE_BY_ALIAS:
        raise ValueError(f"has a message whose role is not one of {', '.join(_ROLES)}")
    return Message(_ROLE_BY_ALIAS[role], _parse_content(fields.get("content", fields.get("value"))))


def parse_conversation(messages: Any) -> Conversation:
    """Parse a list of chat messages.

    Args:
        messages: Objects with `role` and `content` (text, or a list of text parts), or ShareGPT's `from` and
            `value`.

    Returns:
        The messages, with lowercase roles.

    Raises:
        ValueError: `messages` is empty, malformed or too long. The error never quotes a value.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ValueError('is not a list of messages such as [{"role": "user", "content": "Hi"}]')
    conversation = tuple(map(_parse_message, messages))
    if sum(len(message.content) for message in conversation) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters")
    return conversation


def format_transcript(conversation: Conversation) -> str:
    """Return `conversation` as plain text, with one `Role: content` paragraph per message."""
    return "\n\n".join(f"{message.role.capitalize()}: {message.content}" for message in conversation)
