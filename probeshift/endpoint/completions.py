"""Parsing of chat completion responses."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, ValidationError

from probeshift.endpoint.failures import EndpointError

type ReplyStatus = Literal["complete", "truncated", "refused", "aborted"]

# Any other reason, such as `abort` or `error`, is `aborted`.
_STATUS_BY_FINISH_REASON: dict[str | None, ReplyStatus] = {
    **dict.fromkeys((None, "stop", "eos", "eos_token", "end_turn", "stop_sequence"), "complete"),
    **dict.fromkeys(("length", "max_tokens", "model_length", "repetition"), "truncated"),
    **dict.fromkeys(("content_filter", "refusal"), "refused"),
}


@dataclass(frozen=True)
class Reply:
    text: str
    status: ReplyStatus


@dataclass(frozen=True)
class Completion:
    replies: list[Reply]
    input_tokens: int | None
    output_tokens: int | None
    """Includes reasoning tokens. A count is None if the server did not report it."""


class _ContentPart(BaseModel):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


class _Message(BaseModel):
    content: str | list[_ContentPart | str] | None = None
    refusal: str | None = None


class _Choice(BaseModel):
    message: _Message = _Message()
    finish_reason: str | None = None

    def to_reply(self) -> Reply:
        content = self.message.content or ""
        parts = [
            _ContentPart(text=part) if isinstance(part, str) else part
            for part in ([content] if isinstance(content, str) else content)
        ]
        text = "".join(part.text or "" for part in parts if part.type in ("text", "output_text"))
        if refusal := self.message.refusal or "".join(part.refusal or "" for part in parts):
            return Reply(refusal, "refused")
        finish_reason = self.finish_reason.lower() if self.finish_reason else None
        status = _STATUS_BY_FINISH_REASON.get(finish_reason, "aborted")
        if status == "complete" and "message" not in self.model_fields_set:
            raise EndpointError("malformed", "a choice has no `message`")
        return Reply(text, status)


class _TokenDetails(BaseModel):
    reasoning_tokens: NonNegativeInt | None = None


class _Usage(_TokenDetails):
    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None
    total_tokens: NonNegativeInt | None = None
    completion_tokens_details: _TokenDetails | None = None

    def count_output_tokens(self) -> int | None:
        """Return the billed output tokens. Some servers exclude reasoning from `completion_tokens`."""
        if self.completion_tokens is None and self.total_tokens is None:
            return None
        count = self.completion_tokens or 0
        reasoning_count = (self.completion_tokens_details or self).reasoning_tokens or 0
        if reasoning_count > count:
            count += reasoning_count
        return max(count, (self.total_tokens or 0) - (self.prompt_tokens or 0))


class _Response(BaseModel):
    choices: list[_Choice]
    usage: _Usage | None = None


def parse_completion(body: Any) -> Completion:
    """Convert a response body to replies and token counts.

    Args:
        body: The parsed JSON of a chat completion.

    Returns:
        One reply per choice, without the parts that are marked as reasoning.

    Raises:
        EndpointError: `body` is not a chat completion.
    """
    try:
        response = _Response.model_validate(body)
    except ValidationError as error:
        location = ".".join(map(str, error.errors()[0]["loc"])) or "the body"
        raise EndpointError("malformed", f"not a chat completion ({location} is invalid)") from None
    usage = response.usage or _Usage()
    return Completion(
        [choice.to_reply() for choice in response.choices],
        usage.prompt_tokens or None,
        usage.count_output_tokens(),
    )
