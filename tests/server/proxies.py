"""An in-process proxy on the loopback interface, whose selector reads each reply as its reward."""

import itertools
import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from probeshift.privacy.config import PrivacySettings
from probeshift.server.config import ServerSettings
from probeshift.server.launch import create_server
from probeshift.serving.selector import PublicHeadSelector
from probeshift.study.selector import Selector
from tests.mock_endpoint import build_completion, serve_endpoint
from tests.serving.selectors import open_selector, parse_scores

REPLIES = ["0.1357", "0.9753", "0.2468", "0.3579"]
BEST_REPLY = "0.9753"
MESSAGES = [{"role": "user", "content": "Which?"}]


def sample_replies(body):
    return build_completion(*itertools.islice(itertools.cycle(REPLIES), body.get("n", 1)))


def build_selector(mechanism="output_perturbation", directory=None, scorer=parse_scores, epsilon=50.0):
    if mechanism == "output_perturbation":
        return Selector(PublicHeadSelector(scorer, n=4), mechanism)
    privacy = PrivacySettings(rule="basic", epsilon=epsilon, sensitivity=0.01)
    selector = open_selector(directory / "ledger.jsonl", privacy, mechanism, scorer)
    return Selector(selector, mechanism, selector.budget)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def read_metrics(response):
    families = text_string_to_metric_families(response.text)
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


@contextmanager
def serve_proxy(selector, respond=sample_replies, api_key=None, **settings):
    with serve_endpoint(respond) as upstream, socket.create_server(("127.0.0.1", 0)) as listener:
        server = create_server(selector, ServerSettings(upstream.url, **settings), api_key)
        address = listener.getsockname()
        url = f"http://127.0.0.1:{address[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with httpx2.Client(base_url=url, trust_env=False, verify=False, timeout=60) as http:
                client = openai.OpenAI(
                    base_url=f"{url}/v1", api_key=api_key or "client-key", max_retries=0, http_client=http
                )

                def request_chat(key=None, **parameters):
                    return client.chat.completions.create(
                        **{"model": "policy", "messages": MESSAGES} | parameters,
                        extra_headers={"Idempotency-Key": key} if key else None,
                    )

                wait_until(lambda: server.started)
                yield SimpleNamespace(
                    address=address, http=http, client=client, upstream=upstream, request_chat=request_chat
                )
        finally:
            server.should_exit = True
            thread.join()
