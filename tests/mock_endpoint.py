"""A scriptable OpenAI-compatible server on the loopback interface."""

import asyncio
import inspect
import threading
from contextlib import contextmanager
from types import SimpleNamespace

from aiohttp import web


def build_completion(*contents, finish_reason="stop", usage=None):
    choices = [{"finish_reason": finish_reason, "message": {"content": content}} for content in contents]
    return {"choices": choices, "usage": usage or {"prompt_tokens": 40, "completion_tokens": 10}}


def build_error(status, message="No.", headers=None, **fields):
    body = {"error": {"message": message, **fields}}
    return web.json_response(body, status=status, headers={"Retry-After": "0"} | (headers or {}))


@contextmanager
def serve_endpoint(respond, port=0):
    """Serve `respond(body)`, which returns a JSON value or a response, and may be a coroutine function."""
    endpoint = SimpleNamespace(requests=[], respond=respond)

    async def handle_request(request):
        body = await request.json() if request.can_read_body else None
        endpoint.requests.append(SimpleNamespace(path=request.path, headers=request.headers, body=body))
        result = endpoint.respond(body)
        result = await result if inspect.isawaitable(result) else result
        return result if isinstance(result, web.StreamResponse) else web.json_response(result)

    async def start_server():
        runner = web.ServerRunner(
            web.Server(handle_request, handler_cancellation=True), shutdown_timeout=0.01
        )
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, backlog=1024).start()
        return runner

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    runner = asyncio.run_coroutine_threadsafe(start_server(), loop).result()
    endpoint.port = runner.addresses[0][1]
    endpoint.url = f"http://127.0.0.1:{endpoint.port}/v1"
    try:
        yield endpoint
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
