import time
from email.utils import formatdate

import pytest
from aiohttp import web

from probeshift.endpoint import batch
from probeshift.endpoint.client import EndpointClient
from probeshift.endpoint.completions import Reply, parse_completion
from probeshift.endpoint.failures import EndpointError, parse_http_error
from probeshift.errors import IncompleteError, InputError
from tests.mock_endpoint import build_completion, build_error, serve_endpoint


async def request_completion(url):
    async with EndpointClient(url, 10) as client:
        return await client.create_completion({"model": "writer", "messages": []}, 8)


@pytest.mark.parametrize("api_key", [None, "own-key"])
async def test_only_the_probeshift_key_is_sent(tmp_path, monkeypatch, api_key):
    (tmp_path / "netrc").write_text("default login secret password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer secret\nX-Team: secret")
    monkeypatch.setenv("PROBESHIFT_API_KEY", f"{api_key}\n" if api_key else "")
    with serve_endpoint(lambda body: build_completion("Hello")) as endpoint:
        await request_completion(endpoint.url)
    [request] = endpoint.requests
    assert "secret" not in str(request.headers)
    assert request.headers.get("Authorization") == (api_key and f"Bearer {api_key}")


async def test_redirect_is_not_followed():
    with (
        serve_endpoint(lambda body: build_completion("Hello")) as target,
        serve_endpoint(lambda body: web.Response(status=307, headers={"Location": target.url})) as endpoint,
        pytest.raises(EndpointError, match="HTTP 307"),
    ):
        await request_completion(endpoint.url)
    assert not target.requests


async def test_echoed_key_is_redacted(monkeypatch):
    monkeypatch.setenv("PROBESHIFT_API_KEY", "own-key")
    with (
        serve_endpoint(lambda body: build_error(401, "Wrong key own-key")) as endpoint,
        pytest.raises(EndpointError, match=r"Wrong key \[PROBESHIFT_API_KEY\]"),
    ):
        await request_completion(endpoint.url)


@pytest.mark.parametrize("suffix", ["", "/", "/chat/completions", "?api-version=1"])
async def test_base_url_variants_reach_the_same_path(suffix):
    with serve_endpoint(lambda body: build_completion("Hello")) as endpoint:
        await request_completion(endpoint.url + suffix)
    assert endpoint.requests[0].path == "/v1/chat/completions"


@pytest.mark.parametrize("url", ["", "localhost:8000/v1", "http://", "http://127.0.0.1:port", "ftp://x"])
def test_invalid_url_is_rejected(url):
    with pytest.raises(InputError, match="not an endpoint URL"):
        EndpointClient(url, 1)


@pytest.mark.parametrize(
    ("usage", "expected_count"),
    [
        ({"total_tokens": 50}, 10),
        ({"total_tokens": 50, "completion_tokens_details": {"reasoning_tokens": 6}}, 10),
        ({"total_tokens": 56, "completion_tokens_details": {"reasoning_tokens": 6}}, 16),
        ({"total_tokens": 250}, 210),
        ({"completion_tokens_details": {"reasoning_tokens": 200}}, 210),
        ({"total_tokens": 50, "reasoning_tokens": 200}, 210),
        ({"completion_tokens": None}, None),
    ],
)
def test_output_tokens_include_reasoning_once(usage, expected_count):
    body = build_completion("Hello", usage={"prompt_tokens": 40, "completion_tokens": 10} | usage)
    assert parse_completion(body).output_tokens == expected_count


@pytest.mark.parametrize(
    ("finish_reason", "expected_status"),
    [
        ("stop", "complete"),
        ("STOP", "complete"),
        ("length", "truncated"),
        ("repetition", "truncated"),
        ("abort", "aborted"),
        ("error", "aborted"),
        ("insufficient_system_resource", "aborted"),
        ("content_filter", "refused"),
    ],
)
def test_finish_reason_determines_status(finish_reason, expected_status):
    [reply] = parse_completion(build_completion("Hello", finish_reason=finish_reason)).replies
    assert reply.status == expected_status


def test_list_content_keeps_text_and_omits_reasoning():
    parts = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hmm."}]},
        {"type": "reasoning", "text": "Hmm."},
        {"type": "text", "text": "Hello, "},
        {"type": "text", "text": "world"},
    ]
    assert parse_completion(build_completion(parts)).replies == [Reply("Hello, world", "complete")]


@pytest.mark.parametrize(
    "body", ["<html>", [], {}, {"choices": [3]}, {"choices": [{"text": "Hello"}]}, build_completion(3)]
)
def test_malformed_completion_is_rejected(body):
    with pytest.raises(EndpointError, match="malformed"):
        parse_completion(body)


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"message": "Out of memory"}},
        {"error": "Out of memory"},
        {"object": "error", "message": "Out of memory"},
        {"detail": "Out of memory"},
        [{"error": {"message": "Out of memory"}}],
        "Out of\nmemory\n",
    ],
)
def test_error_keeps_the_server_message(body):
    assert str(parse_http_error(503, {}, body)) == "returned HTTP 503: Out of memory."


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 2048 tokens. However, you requested 4000 tokens.",
        "The input (4000 tokens) is longer than the model's context length (2048 tokens).",
        "request (4000 tokens) exceeds the available context size (2048 tokens)",
        "The decoder prompt (length 4000) is longer than the maximum model length of 2048.",
        "prompt is too long: 4000 tokens > 2048 maximum",
    ],
)
def test_context_overflow_is_recognized(message):
    assert parse_http_error(400, {}, {"error": message}).is_context_overflow
    assert not parse_http_error(400, {}, {"error": "Unknown model"}).is_context_overflow


def test_retry_after_accepts_fractions_and_dates():
    def parse_delay(value):
        return parse_http_error(429, {"retry-after": value}, "").retry_after_seconds

    assert [parse_delay(value) for value in ("0.25", "3", "nan", "-1", "soon")] == [0.25, 3, None, None, None]
    assert parse_delay(formatdate(time.time() + 1000, usegmt=True)) == pytest.approx(1000, abs=100)


async def test_retries_wait_for_retry_after_and_report_the_server_message(monkeypatch):
    delays = []

    async def record_delay(awaitable, timeout):
        awaitable.close()
        delays.append(timeout)

    monkeypatch.setattr(batch.asyncio, "wait_for", record_delay)
    with (
        serve_endpoint(lambda body: build_error(429, "Quota reached", {"Retry-After": "7.5"})) as endpoint,
        pytest.raises(IncompleteError, match="HTTP 429: Quota reached"),
    ):
        await batch.run_requests([endpoint.url], request_completion, concurrency=2, max_attempts=3)
    assert delays == [7.5, 7.5]
