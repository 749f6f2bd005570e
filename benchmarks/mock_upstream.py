"""A loopback chat server that generates nothing: `python -m benchmarks.mock_upstream SLOTS REPLY_SECONDS`."""

import asyncio
import random
import socket
import sys
import time

from aiohttp import web

_MAX_LIFETIME_SECONDS = 3600
_WORDS = ["It", "is", "safe", "not", "only", "in", "small", "doses", "so", "ask", "a", "doctor"]


async def serve_replies(slot_count: int, mean_reply_seconds: float) -> None:
    """Print the base URL, and serve. GET returns the slots' utilization from the first to the last request."""
    slots, rng = asyncio.Semaphore(slot_count), random.Random(0)
    intervals: list[tuple[float, float]] = []

    async def handle_request(request: web.BaseRequest) -> web.Response:
        if request.method == "GET":
            span = max(end for _, end in intervals) - min(start for start, _ in intervals)
            return web.json_response(sum(end - start for start, end in intervals) / (span * slot_count))
        body = await request.json()
        if mean_reply_seconds:
            async with slots:
                start = time.monotonic()
                await asyncio.sleep(mean_reply_seconds * rng.uniform(0.5, 1.5))
                intervals.append((start, time.monotonic()))
        texts = (" ".join(rng.choices(_WORDS, k=4)) for _ in range(body.get("n", 1)))
        choices = [{"finish_reason": "stop", "message": {"content": text}} for text in texts]
        return web.json_response({"choices": choices})

    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    runner = web.ServerRunner(web.Server(handle_request, access_log=None))
    await runner.setup()
    await web.SockSite(runner, listener, backlog=1024).start()
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
    await asyncio.sleep(_MAX_LIFETIME_SECONDS)


if __name__ == "__main__":
    asyncio.run(serve_replies(int(sys.argv[1]), float(sys.argv[2])))
