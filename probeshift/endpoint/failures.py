"""Failed requests, and the error formats of OpenAI-compatible servers."""

import math
import re
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, Literal

MAX_MESSAGE_LENGTH = 500
_REFUSAL_CODES = ("content_filter", "content_policy_violation", "invalid_prompt")
_CONTEXT_OVERFLOW_PATTERN = re.compile(
    r"context[ _](length|size|window)|max(imum)?[ _]model[ _]len|(prompt|input|string)( is)?[ _]too[ _]long"
    r"|string_above_max_length|exceeds the maximum (allowed length|number of tokens)"
    r"|`inputs`.* must (be <=|have less than)",
    re.IGNORECASE,
)


@dataclass
class EndpointError(Exception):
    """One failed request."""

    kind: Literal["http", "connection", "timeout", "malformed", "aborted"]
    message: str
    status: int | None = None
    code: str | None = None
    parameter: str | None = None
    retry_after_seconds: float | None = None

    def __str__(self) -> str:
        summary = {
            "http": f"returned HTTP {self.status}",
            "connection": "could not be reached",
            "timeout": "timed out",
            "malformed": "returned a malformed response",
            "aborted": "aborted a reply",
        }
        return f"{summary[self.kind]}: {self.message.rstrip('.')}."

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later."""
        if self.status is None:
            return self.kind != "malformed"
        return self.status >= 500 or self.status in (408, 429)

    @property
    def is_invalid_request(self) -> bool:
        """Whether the server rejected the request's content."""
        return self.status in (400, 413, 422)

    @property
    def is_refusal(self) -> bool:
        return self.code in _REFUSAL_CODES

    @property
    def is_context_overflow(self) -> bool:
        """Whether the prompt and the token limit exceed what the server accepts."""
        return self.status == 413 or (
            self.is_invalid_request and bool(_CONTEXT_OVERFLOW_PATTERN.search(f"{self.code} {self.message}"))
        )

    def find_rejected_parameter(self, names: Collection[str]) -> str | None:
        """Return the first of `names` that a rejection mentions. A later one may be listed as accepted."""
        if not self.is_invalid_request or self.is_context_overflow:
            return None
        return next(
            (word for word in re.findall(r"\w+", f"{self.parameter} {self.message}") if word in names), None
        )


def parse_http_error(status: int, headers: Mapping[str, str], body: Any) -> EndpointError:
    """Read an error in the format of OpenAI, vLLM, SGLang, llama.cpp, Gemini or FastAPI.

    Args:
        status: The HTTP status. With 200, the error's numeric `code` replaces it.
        headers: The response headers, with case-insensitive keys.
        body: The parsed JSON body, or its text.

    Returns:
        The error, with the server's message on one line.
    """
    details = body[0] if isinstance(body, list) and body else body
    if isinstance(details, dict):
        details = details.get("error") or details.get("detail") or details
    fields = details if isinstance(details, dict) else {}
    code, parameter = fields.get("code"), fields.get("param")
    if status == 200:
        status = code if isinstance(code, int) and 400 <= code < 600 else 502
    message = " ".join(str(fields.get("message") or details).split())[:MAX_MESSAGE_LENGTH]
    return EndpointError(
        "http",
        message or "no message",
        status,
        code if isinstance(code, str) else None,
        parameter if isinstance(parameter, str) else None,
        _parse_retry_after(headers),
    )


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the delay in seconds from `Retry-After-Ms`, or from a number or a date in `Retry-After`."""
    for name, units_per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(ValueError):
            if 0 <= (seconds := float(headers.get(name, "")) / units_per_second) < math.inf:
                return seconds
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time())
    return None
