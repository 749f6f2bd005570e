"""Errors in the format of the OpenAI API."""

import logging
import math
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from probeshift.endpoint.failures import EndpointError
from probeshift.errors import BudgetExhausted, InvalidRequestError, ProbeShiftError, RequestConflictError
from probeshift.text import escape_control_characters

logger = logging.getLogger("probeshift.server")

# The official clients obey this header instead of retrying every 409 and 429.
_NO_RETRY_HEADERS = {"X-Should-Retry": "false"}


@dataclass
class ApiError(Exception):
    """An error whose every field may be shown to a client."""

    status: int
    code: str
    message: str
    parameter: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    def to_response(self) -> JSONResponse:
        """Return the HTTP response."""
        if self.status == 429:
            error_type = self.code if self.code == "insufficient_quota" else "rate_limit_error"
        else:
            error_type = "server_error" if self.status >= 500 else "invalid_request_error"
        body = {"message": self.message, "type": error_type, "param": self.parameter, "code": self.code}
        return JSONResponse({"error": body}, self.status, self.headers)


def convert_error(error: Exception) -> ApiError:
    """Return the client's view of `error`, and log what only the operator may see."""
    match error:
        case ApiError():
            return error
        case EndpointError():
            return _convert_upstream_error(error)
        case BudgetExhausted():
            return ApiError(
                429, "insufficient_quota", "The privacy budget is exhausted.", None, _NO_RETRY_HEADERS
            )
        case RequestConflictError():
            message = "This Idempotency-Key was already used for a different request."
            return ApiError(409, "idempotency_key_reused", message, None, _NO_RETRY_HEADERS)
        case InvalidRequestError():
            return ApiError(400, "invalid_request", str(error))
        case HTTPException():
            message = f"{error.detail}. Send chat requests to POST /v1/chat/completions."
            return ApiError(error.status_code, "unknown_url", message, None, dict(error.headers or {}))
        case ProbeShiftError() | OSError():
            logger.error("%s", escape_control_characters(str(error)))
            return ApiError(
                503, "selector_unavailable", "No reply can be selected. The server's log has the cause."
            )
    logger.error("Unexpected error", exc_info=error)
    return ApiError(500, "internal_error", "The server failed. Its log has the cause.")


def _convert_upstream_error(error: EndpointError) -> ApiError:
    if error.is_invalid_request:
        code = "context_length_exceeded" if error.is_context_overflow else "upstream_rejected_request"
        return ApiError(400, code, f"The upstream {error}", error.parameter)
    # A server error may quote generated text, which would be a rejected candidate.
    may_quote_reply = (error.status or 0) >= 500
    description = f"returned HTTP {error.status}." if may_quote_reply else str(error)
    logger.warning("The upstream %s", escape_control_characters(description))
    if error.status == 404:
        return ApiError(404, "model_not_found", "The upstream has no such model or path.", "model")
    if error.status == 429:
        delay = error.retry_after_seconds
        headers = {} if delay is None else {"Retry-After": str(math.ceil(delay))}
        return ApiError(429, "rate_limit_exceeded", "The upstream is limiting requests.", None, headers)
    if error.kind == "timeout" or error.status in (408, 504):
        return ApiError(504, "upstream_timeout", "The upstream timed out.")
    return ApiError(502, "upstream_error", "The upstream failed. The server's log has the cause.")
