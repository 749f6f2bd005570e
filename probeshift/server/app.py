"""The ASGI application: routes, access control and limits."""

import asyncio
import hmac
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from probeshift.endpoint.client import is_loopback_host
from probeshift.endpoint.failures import EndpointError
from probeshift.errors import ProbeShiftError
from probeshift.server.api_errors import ApiError, convert_error
from probeshift.server.chat_request import parse_chat_request
from probeshift.server.config import (
    BODY_TIMEOUT_SECONDS,
    MAX_IDEMPOTENCY_KEY_LENGTH,
    SERVER_API_KEY_VARIABLE,
    ServerSettings,
)
from probeshift.server.metrics import ServerMetrics
from probeshift.server.responses import build_chat_response, build_models_response
from probeshift.server.selection import ReplySelection
from probeshift.server.upstream import Upstream
from probeshift.study.selector import Selector


def create_app(selector: Selector, settings: ServerSettings, api_key: str | None) -> Starlette:
    """Create the proxy.

    Args:
        selector: Selects among the upstream's replies.
        settings: The upstream and the limits.
        api_key: The bearer token that clients must send. None accepts local programs only.

    Returns:
        The application. It needs the ASGI lifespan protocol.
    """
    proxy = _Proxy(selector, settings, api_key)
    return Starlette(
        routes=[
            Route("/v1/chat/completions", proxy.complete_chat, methods=["POST"]),
            Route("/v1/models", proxy.list_models),
            Route("/health", _report_health),
            Route("/metrics", proxy.export_metrics),
        ],
        exception_handlers=dict.fromkeys(
            (ApiError, EndpointError, HTTPException, ProbeShiftError, Exception), _handle_error
        ),
        lifespan=proxy.manage_lifespan,
    )


async def _report_health(request: Request) -> Response:
    return JSONResponse({"status": "ok"})


async def _handle_error(request: Request, error: Exception) -> Response:
    return convert_error(error).to_response()


class _Proxy:
    def __init__(self, selector: Selector, settings: ServerSettings, api_key: str | None) -> None:
        self._settings = settings
        self._api_key = api_key
        self._upstream = Upstream(settings)
        self._selection = ReplySelection(selector, self._upstream, settings)
        self._metrics = ServerMetrics(selector)
        self._in_flight_count = 0
        self._metrics.in_flight.set_function(lambda: self._in_flight_count)

    @asynccontextmanager
    async def manage_lifespan(self, app: Starlette) -> AsyncIterator[None]:
        async with self._upstream.client:
            yield
            # A selection whose client disconnected must still settle its reservation.
            await asyncio.to_thread(self._selection.executor.shutdown)

    async def list_models(self, request: Request) -> Response:
        self._authorize_request(request)
        model = self._settings.model
        return build_models_response([model] if model else await self._upstream.list_models())

    async def export_metrics(self, request: Request) -> Response:
        self._authorize_request(request)
        body = await asyncio.to_thread(generate_latest, self._metrics.registry)
        return Response(body, media_type=CONTENT_TYPE_LATEST)

    async def complete_chat(self, request: Request) -> Response:
        code, concurrent_count = "", self._in_flight_count
        self._in_flight_count += 1
        try:
            with self._metrics.duration.time():
                self._authorize_request(request)
                if concurrent_count >= self._settings.max_concurrency:
                    message = f"The limit of {self._settings.max_concurrency} concurrent requests is reached."
                    raise ApiError(429, "rate_limit_exceeded", message, None, {"Retry-After": "1"})
                response = await self._answer_request(request)
        except ClientDisconnect:
            code, response = "client_disconnected", Response(status_code=499)
        except Exception as error:
            api_error = convert_error(error)
            code, response = api_error.code, api_error.to_response()
        finally:
            self._in_flight_count -= 1
        self._metrics.requests.labels(response.status_code, code).inc()
        return response

    async def _answer_request(self, request: Request) -> Response:
        request_id = request.headers.get("idempotency-key") or None
        if request_id and len(request_id) > MAX_IDEMPOTENCY_KEY_LENGTH:
            message = f"Idempotency-Key must have at most {MAX_IDEMPOTENCY_KEY_LENGTH} characters."
            raise ApiError(400, "invalid_request", message)
        chat_request = parse_chat_request(await self._read_body(request))
        reply = await _run_until_disconnect(request, self._selection.select_reply(chat_request, request_id))
        model = self._settings.model or chat_request.model or ""
        return build_chat_response(reply, model, stream=bool(chat_request.stream))

    def _authorize_request(self, request: Request) -> None:
        if self._api_key:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(
                token.strip().encode(), self._api_key.encode()
            ):
                headers = {"WWW-Authenticate": "Bearer"}
                raise ApiError(401, "invalid_api_key", "The API key is missing or incorrect.", None, headers)
        # Without this check, any web page in a local browser could spend the budget.
        elif "origin" in request.headers or not is_loopback_host(request.url.hostname or ""):
            message = (
                "A request from a web page or for a host other than loopback requires an API key. "
                f"Start the server with {SERVER_API_KEY_VARIABLE} set."
            )
            raise ApiError(403, "api_key_required", message)

    async def _read_body(self, request: Request) -> bytes:
        body, max_bytes = bytearray(), self._settings.max_body_bytes
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > max_bytes:
                        raise ApiError(413, "request_too_large", f"The body exceeds {max_bytes:,} bytes.")
        except TimeoutError:
            message = f"The body did not arrive within {BODY_TIMEOUT_SECONDS} s."
            raise ApiError(408, "request_timeout", message) from None
        return bytes(body)


async def _run_until_disconnect[Result](request: Request, work: Coroutine[Any, Any, Result]) -> Result:
    """Await `work`, or cancel it and raise ClientDisconnect. The request's body must have been read."""
    work_task, disconnect_task = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((work_task, disconnect_task), return_when=asyncio.FIRST_COMPLETED)
        if not work_task.done():
            raise ClientDisconnect
        return work_task.result()
    finally:
        work_task.cancel()
        disconnect_task.cancel()
