"""Responses in the format of the OpenAI API. They hold the selected reply, and nothing about the others."""

import secrets
import time
from collections.abc import Iterable
from typing import Any

from pydantic_core import to_json
from starlette.responses import JSONResponse, Response

from probeshift.endpoint.completions import Reply

_FINISH_REASON_BY_STATUS = {"complete": "stop", "truncated": "length", "refused": "content_filter"}


def build_chat_response(reply: Reply, model: str, *, stream: bool) -> Response:
    """Return `reply` as a chat completion, or as server-sent events if `stream`.

    There is no `usage`: the upstream's token counts include the rejected candidates.
    """
    common_fields = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
    message = {"role": "assistant", "content": reply.text}
    finish_reason = _FINISH_REASON_BY_STATUS[reply.status]

    def serialize_choice(object_type: str, **choice: Any) -> bytes:
        return to_json({**common_fields, "object": object_type, "choices": [{"index": 0, **choice}]})

    if not stream:
        body = serialize_choice(
            "chat.completion", message=message, finish_reason=finish_reason, logprobs=None
        )
        return Response(body, media_type="application/json")
    events = [
        serialize_choice("chat.completion.chunk", delta=message, finish_reason=None),
        serialize_choice("chat.completion.chunk", delta={}, finish_reason=finish_reason),
        b"[DONE]",
    ]
    # Some clients split lines at every Unicode line separator, so those are escaped.
    body = b"".join(b"data: " + event + b"\n\n" for event in events)
    for separator in "\x85\u2028\u2029":
        body = body.replace(separator.encode(), f"\\u{ord(separator):04x}".encode())
    return Response(body, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")


def build_models_response(model_ids: Iterable[str]) -> Response:
    """Return the list of models with the ids `model_ids`."""
    models = [
        {"id": model_id, "object": "model", "created": 0, "owned_by": "probeshift"} for model_id in model_ids
    ]
    return JSONResponse({"object": "list", "data": models})
