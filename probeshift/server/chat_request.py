"""Validation of a client's chat completion request."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from probeshift.data.messages import Message
from probeshift.data.prompts import format_prompt
from probeshift.server.api_errors import ApiError

# They do not affect the reply, and are not forwarded.
_IGNORED_PARAMETERS = {
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "safety_identifier",
    "service_tier",
    "store",
    "stream_options",
    "user",
}


class _StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)


class _TextPart(_StrictModel):
    type: Literal["text"]
    text: str


class _ChatMessage(_StrictModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart]
    name: str | None = None
    tool_calls: Annotated[list[Any], Field(max_length=0)] | None = Field(default=None, exclude=True)

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class ChatRequest(_StrictModel):
    """The supported parameters. Those without `exclude` are forwarded to the upstream."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    messages: list[_ChatMessage] = Field(min_length=1)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    response_format: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    max_tokens: int | None = Field(default=None, ge=1, exclude=True)
    max_completion_tokens: int | None = Field(default=None, ge=1, exclude=True)
    n: Literal[1] | None = Field(default=None, exclude=True)
    stream: bool | None = Field(default=None, exclude=True)

    def build_upstream_parameters(self, model: str | None) -> dict[str, Any]:
        """Return the upstream's request body, without `n` and the token limit. `model` overrides the client's."""
        parameters = self.model_dump(exclude_none=True, exclude=set(self.model_extra or ()))
        return parameters | ({"model": model} if model else {})

    def get_token_limit(self, max_new_tokens: int) -> int:
        """Return the client's token limit, capped at `max_new_tokens`."""
        return min(self.max_completion_tokens or self.max_tokens or max_new_tokens, max_new_tokens)

    def format_prompt(self) -> str:
        """Return the conversation in the form of the reward head's training prompts."""
        return format_prompt([Message(message.role, message.text) for message in self.messages])


def parse_chat_request(body: bytes) -> ChatRequest:
    """Parse and validate a request.

    Args:
        body: The JSON body.

    Returns:
        The request.

    Raises:
        ApiError: The body is invalid, or uses an unsupported parameter such as `tools` or `logprobs`.
    """
    try:
        request = ChatRequest.model_validate_json(body)
    except ValidationError as error:
        issue = error.errors()[0]
        location = issue["loc"][: 3 if issue["loc"][:1] == ("messages",) else 1]
        parameter = ".".join(map(str, location))
        is_content = location[2:] in (("content",), ("tool_calls",))
        reason = "Only text content is supported" if is_content else issue["msg"]
        message = f"`{parameter}` is invalid: {reason}." if parameter else f"The body is invalid: {reason}."
        raise ApiError(400, "invalid_request", message, parameter or None) from None
    for name, value in (request.model_extra or {}).items():
        if value and name not in _IGNORED_PARAMETERS:
            raise ApiError(400, "unsupported_parameter", f"`{name}` is not supported. Omit it.", name)
    return request
