import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from aiohttp import web

from probeshift.endpoint.completions import Reply
from probeshift.privacy.config import PrivacySettings
from probeshift.server import idempotency
from probeshift.study.selector import Selector
from tests.mock_endpoint import build_completion, build_error
from tests.server.proxies import (
    BEST_REPLY,
    MESSAGES,
    REPLIES,
    build_selector,
    read_metrics,
    sample_replies,
    serve_proxy,
    wait_until,
)
from tests.serving.selectors import open_ledger, parse_scores

CHAT_PATH = "/v1/chat/completions"
PER_QUERY_MECHANISMS = ["privbon", "privitp"]


def get_text(completion):
    [choice] = completion.choices
    return choice.message.content


def send_raw_request(proxy, headers=""):
    """Send a request, and return the open connection."""
    body = json.dumps({"messages": MESSAGES})
    connection = socket.create_connection(proxy.address)
    connection.sendall(
        f"POST {CHAT_PATH} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    return connection


def count_disconnects(proxy):
    metrics = read_metrics(proxy.http.get("/metrics"))
    return metrics.get(("probeshift_requests_total", "client_disconnected", "499"), 0)


@pytest.mark.parametrize("mechanism", ["output_perturbation", *PER_QUERY_MECHANISMS])
def test_official_client_receives_only_the_selected_reply(tmp_path, caplog, mechanism):
    selector = build_selector(mechanism, tmp_path)
    with serve_proxy(selector) as proxy:
        completion = proxy.request_chat()
        openai.types.chat.ChatCompletion.model_validate(completion.to_dict())
        with proxy.client.chat.completions.stream(model="policy", messages=MESSAGES) as stream:
            streamed_completion = stream.get_final_completion()
        response, metrics = (
            proxy.http.post(CHAT_PATH, json={"messages": MESSAGES}),
            proxy.http.get("/metrics"),
        )
    expected_replies = {BEST_REPLY} if mechanism == "output_perturbation" else set(REPLIES)
    assert {get_text(completion), get_text(streamed_completion)} <= expected_replies
    assert streamed_completion.choices[0].finish_reason == "stop"
    assert response.json().keys() == {"id", "object", "created", "model", "choices"}
    assert set(response.headers) == {"date", "content-length", "content-type"}
    assert sum(reply in response.text for reply in REPLIES) == 1
    assert not any(reply in caplog.text for reply in REPLIES)
    values = read_metrics(metrics)
    assert {label for key in values if "bucket" not in key[0] for label in key[1:]} == {"", "200"}
    assert [request.body["n"] for request in proxy.upstream.requests] == [
        9 if mechanism == "privitp" else 4
    ] * 3
    if status := selector.budget():
        assert (status.answered, values["probeshift_epsilon_spent",]) == (3, status.spent)


def test_conversation_and_options_reach_the_upstream_without_the_client_key(monkeypatch):
    monkeypatch.setenv("PROBESHIFT_API_KEY", "upstream-key")
    prompts = []

    def score_replies(prompt, replies):
        prompts.append(prompt)
        return parse_scores(prompt, replies)

    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": "Hello"},
        *MESSAGES,
    ]
    with serve_proxy(build_selector(scorer=score_replies), model="pinned", max_new_tokens=20) as proxy:
        assert (
            proxy.request_chat(messages=messages, temperature=0.5, max_tokens=99, user="ann").model
            == "pinned"
        )
        proxy.request_chat(max_completion_tokens=5)
        assert [model.id for model in proxy.client.models.list()] == ["pinned"]
    first, second = proxy.upstream.requests
    assert first.body == {
        "model": "pinned",
        "messages": messages,
        "temperature": 0.5,
        "max_tokens": 20,
        "n": 4,
    }
    assert second.body["max_tokens"] == 5
    assert first.headers["Authorization"] == "Bearer upstream-key"
    assert "client-key" not in str(first.headers)
    assert prompts == ["System: Be brief.\n\nUser: Hi\n\nAssistant: Hello\n\nUser: Which?", "Which?"]


@pytest.mark.parametrize("rejects_n", [False, True])
def test_upstream_without_n_receives_parallel_requests_with_distinct_seeds(rejects_n):
    def handle_request(body):
        if rejects_n and "n" in body:
            return build_error(400, "Only one completion choice is allowed")
        return build_completion(f"<think>Hmm.</think>{REPLIES[body['seed'] - 10]}", finish_reason="length")

    with serve_proxy(build_selector(), handle_request) as proxy:
        for _ in range(2):
            proxy.upstream.requests.clear()
            completion = proxy.request_chat(seed=10)
            assert (get_text(completion), completion.choices[0].finish_reason) == (BEST_REPLY, "length")
    assert sorted(request.body["seed"] for request in proxy.upstream.requests) == [10, 11, 12, 13]
    assert not any("n" in request.body for request in proxy.upstream.requests)


@pytest.mark.parametrize("temperatures", [(1, 0, 1), (0, 1)])
def test_greedy_request_neither_sends_nor_disables_n(temperatures):
    def handle_request(body):
        if body["temperature"] == 0 and body.get("n", 1) > 1:
            return build_error(400, "n must be 1 when using greedy sampling")
        return sample_replies(body)

    with serve_proxy(build_selector(), handle_request) as proxy:
        for temperature in temperatures:
            assert get_text(proxy.request_chat(temperature=temperature)) in REPLIES
    assert proxy.upstream.requests[-1].body.get("n") == 4


def test_metrics_distinguish_a_lowered_limit_from_the_guarantee(tmp_path):
    selector = build_selector("privbon", tmp_path, epsilon=4.0)
    with serve_proxy(selector) as proxy:
        proxy.request_chat()
        open_ledger(tmp_path / "ledger.jsonl", PrivacySettings(rule="basic", epsilon=1.0)).apply_terms()
        values = read_metrics(proxy.http.get("/metrics"))
    assert values["probeshift_epsilon_limit",] == 1
    assert values["probeshift_epsilon_guarantee",] == 4


def test_mechanism_may_draw_more_replies_than_were_prefetched(tmp_path):
    selector = Selector(build_selector("privitp", tmp_path), "custom")
    with serve_proxy(selector) as proxy:
        assert get_text(proxy.request_chat()) in REPLIES
    assert len(proxy.upstream.requests) > 1


async def wait_forever(body):
    await asyncio.Event().wait()


@pytest.mark.parametrize("mechanism", PER_QUERY_MECHANISMS)
def test_upstream_failures_are_openai_errors_and_cost_nothing(tmp_path, caplog, mechanism):
    failures = [
        (lambda body: build_error(429, headers={"Retry-After": "2.5"}), 429, "rate_limit_exceeded"),
        (lambda body: build_error(500, f"Cannot parse {BEST_REPLY}"), 502, "upstream_error"),
        (lambda body: build_error(401, "Operator's account is suspended"), 502, "upstream_error"),
        (lambda body: build_error(404), 404, "model_not_found"),
        (lambda body: build_error(400, "Exceeds the context size"), 400, "context_length_exceeded"),
        (lambda body: web.Response(text=f"<html>{BEST_REPLY}"), 502, "upstream_error"),
        (lambda body: {"choices": []}, 502, "upstream_error"),
        (lambda body: {"error": {"message": "Overloaded"}}, 502, "upstream_error"),
        (lambda body: build_completion(*REPLIES, finish_reason="abort"), 502, "upstream_error"),
        (
            lambda body: build_completion(*REPLIES[:3]) if "n" in body else build_error(503),
            502,
            "upstream_error",
        ),
    ]
    selector = build_selector(mechanism, tmp_path)
    with serve_proxy(selector) as proxy:
        for respond, expected_status, expected_code in failures:
            proxy.upstream.respond = respond
            with pytest.raises(openai.APIStatusError) as raised:
                proxy.request_chat(stream=True)
            response = raised.value.response
            assert (response.status_code, raised.value.code) == (expected_status, expected_code)
            assert response.json()["error"].keys() == {"message", "type", "param", "code"}
            assert response.headers.get("retry-after") == ("3" if expected_status == 429 else None)
            assert "suspended" not in response.text
            assert BEST_REPLY not in response.text + caplog.text
    assert "account is suspended" in caplog.text
    assert (selector.budget().spent, selector.budget().reserved) == (0, 0)


def test_upstream_timeout_is_an_openai_error_and_costs_nothing(tmp_path):
    selector = build_selector("privitp", tmp_path)
    with (
        serve_proxy(selector, wait_forever, timeout_seconds=1) as proxy,
        pytest.raises(openai.APIStatusError) as raised,
    ):
        proxy.request_chat()
    assert (raised.value.status_code, raised.value.code) == (504, "upstream_timeout")
    assert (selector.budget().spent, selector.budget().reserved) == (0, 0)


@pytest.mark.parametrize("mechanism", PER_QUERY_MECHANISMS)
def test_concurrent_clients_exhaust_the_budget_without_overspending(tmp_path, mechanism):
    selector = build_selector(mechanism, tmp_path, epsilon=2.0)
    capacity = selector.budget().worst_case_queries
    with serve_proxy(selector) as proxy, ThreadPoolExecutor(8) as executor:
        first_text = get_text(proxy.request_chat("first"))
        statuses = list(
            executor.map(
                lambda _: proxy.http.post(CHAT_PATH, json={"messages": MESSAGES}).status_code,
                range(capacity + 15),
            )
        )
        assert (statuses.count(200), statuses.count(429)) == (capacity - 1, 16)
    with serve_proxy(selector) as restarted_proxy:
        with pytest.raises(openai.RateLimitError) as raised:
            restarted_proxy.request_chat()
        assert get_text(restarted_proxy.request_chat("first")) == first_text
        with pytest.raises(openai.ConflictError):
            restarted_proxy.request_chat("first", messages=[{"role": "user", "content": "Other"}])
    assert (raised.value.code, raised.value.type) == ("insufficient_quota", "insufficient_quota")
    assert not restarted_proxy.upstream.requests
    assert selector.budget().spent <= 2


@pytest.mark.parametrize("mechanism", ["output_perturbation", "privbon"])
def test_concurrent_retries_share_one_selection(tmp_path, mechanism):
    selector = build_selector(mechanism, tmp_path)
    with serve_proxy(selector) as proxy, ThreadPoolExecutor(6) as executor:
        assert len(set(executor.map(lambda _: get_text(proxy.request_chat("same")), range(6)))) == 1
        with pytest.raises(openai.ConflictError):
            proxy.request_chat("same", temperature=0.1)
    assert len(proxy.upstream.requests) == 1
    assert mechanism != "privbon" or selector.budget().answered == 1


async def test_idempotency_cache_evicts_its_oldest_entries(monkeypatch):
    monkeypatch.setattr(idempotency, "MAX_CACHE_BYTES", 25_000)
    cache, computed_keys = idempotency.IdempotencyCache(), []
    for key in "abcbca":

        async def compute_reply(key=key):
            computed_keys.append(key)
            return Reply(key * 10_000, "complete")

        assert (await cache.get_or_compute(key, "digest", compute_reply)).text[0] == key
    assert computed_keys == list("abca")


def test_disconnect_during_sampling_frees_its_slot_and_costs_nothing(tmp_path):
    selector = build_selector("privitp", tmp_path)
    with serve_proxy(selector, wait_forever, max_concurrency=1) as proxy:
        with send_raw_request(proxy):
            wait_until(lambda: proxy.upstream.requests)
            with pytest.raises(openai.RateLimitError, match="limit of 1 concurrent"):
                proxy.request_chat()
        wait_until(lambda: count_disconnects(proxy))
        assert (selector.budget().spent, selector.budget().reserved) == (0, 0)
        proxy.upstream.respond = sample_replies
        proxy.request_chat()


def test_disconnect_during_scoring_is_charged_once_and_replayed(tmp_path):
    scoring_started, may_finish = threading.Event(), threading.Event()

    def score_replies(prompt, replies):
        scoring_started.set()
        may_finish.wait(60)
        return parse_scores(prompt, replies)

    selector = build_selector("privbon", tmp_path, score_replies)
    with serve_proxy(selector) as proxy:
        with send_raw_request(proxy, "Idempotency-Key: retried\r\n"):
            assert scoring_started.wait(60)
        wait_until(lambda: count_disconnects(proxy))
        may_finish.set()
        assert get_text(proxy.request_chat("retried")) in REPLIES
    assert (selector.budget().answered, selector.budget().reserved) == (1, 0)


def test_unusable_ledger_is_reported_to_the_operator_only(tmp_path, caplog):
    with serve_proxy(build_selector("privbon", tmp_path)) as proxy:
        proxy.request_chat()
        (tmp_path / "ledger.jsonl").write_text("")
        response = proxy.http.post(CHAT_PATH, json={"messages": MESSAGES})
    assert (response.status_code, "ledger" in response.text, "ledger" in caplog.text) == (503, False, True)


def test_invalid_requests_never_reach_the_upstream():
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    invalid_fields = [
        ({"messages": []}, "messages"),
        ({"messages": image}, "messages.0.content"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "messages.0.role"),
        ({"n": 2}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": "high"}, "temperature"),
        ({"logprobs": True}, "logprobs"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"upstream": "other"}, "upstream"),
    ]
    with serve_proxy(build_selector(), max_body_bytes=1000) as proxy:
        for fields, expected_parameter in invalid_fields:
            response = proxy.http.post(CHAT_PATH, json={"messages": MESSAGES} | fields)
            assert (response.status_code, response.json()["error"]["param"]) == (400, expected_parameter)
        responses = [
            proxy.http.post(CHAT_PATH, content=b"\xff{"),
            proxy.http.post(CHAT_PATH, content='{"messages": [{"role": "user", "content": "\\ud800"}]}'),
            proxy.http.post(CHAT_PATH, json={"messages": MESSAGES}, headers={"Idempotency-Key": "k" * 256}),
            proxy.http.post(CHAT_PATH, content=b" " * 1001),
            proxy.http.post(CHAT_PATH, content=iter([b" " * 600] * 2)),
            proxy.http.get(CHAT_PATH),
            proxy.http.post("/v1/completions"),
        ]
    assert [response.status_code for response in responses] == [400, 400, 400, 413, 413, 405, 404]
    assert all(response.json()["error"]["message"] for response in responses)
    assert not proxy.upstream.requests


def test_api_key_protects_every_route_but_health():
    with serve_proxy(build_selector(), api_key="server-key") as proxy:
        for headers in ({}, {"Authorization": "Bearer other"}, {"Authorization": b"Bearer \xe9"}):
            statuses = [
                proxy.http.get(path, headers=headers).status_code for path in ("/metrics", "/v1/models")
            ]
            assert [*statuses, proxy.http.post(CHAT_PATH, headers=headers).status_code] == [401] * 3
        assert proxy.http.get("/health").json() == {"status": "ok"}
        assert get_text(proxy.request_chat()) == BEST_REPLY
    assert "Authorization" not in proxy.upstream.requests[0].headers


def test_server_without_a_key_rejects_web_pages():
    with serve_proxy(
        build_selector(), lambda body: {"data": [{"id": "policy", "root": "/models/a"}]}
    ) as proxy:
        for headers in ({"Origin": "https://example.invalid"}, {"Host": "example.invalid"}):
            assert proxy.http.post(CHAT_PATH, json={"messages": MESSAGES}, headers=headers).status_code == 403
        assert [(model.id, model.model_extra) for model in proxy.client.models.list()] == [("policy", {})]


def test_streamed_text_is_unchanged():
    text = 'data: [DONE]\n\n"caf\u00e9" \u2028\x85 \\u2028 \U0001f600'
    with serve_proxy(build_selector(), lambda body: build_completion(*[text] * 4)) as proxy:
        assert (
            "".join(chunk.choices[0].delta.content or "" for chunk in proxy.request_chat(stream=True)) == text
        )
