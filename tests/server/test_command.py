import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import uvicorn

from probeshift.server import launch
from probeshift.study.selector import Selector
from tests.mock_endpoint import build_completion, serve_endpoint
from tests.server.deployment import create_repository, freeze_release
from tests.server.proxies import MESSAGES, serve_proxy, wait_until
from tests.studies import run_cli

REPLIES = ["bbccbcbcbb", "aaaaaaaaaa", "ccbbcbccbc"]


def sample_replies(body):
    return build_completion(*(REPLIES * 20)[: body["n"]])


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    directory = tmp_path_factory.mktemp("deployment")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROBESHIFT_STATE", str(directory / "state"))
        patch.setenv("PROBESHIFT_CACHE", str(directory / "cache"))
        patch.delenv("PROBESHIFT_SERVER_API_KEY", raising=False)
        yield create_repository(directory)


@pytest.fixture
def request_from_command(repository, monkeypatch):
    """Return a function that runs `serve`, sends one request, stops the server and returns the reply."""
    run_server = uvicorn.Server.run
    texts = []

    def serve_one_request(server, sockets):
        url = f"http://127.0.0.1:{sockets[0].getsockname()[1]}/v1"
        thread = threading.Thread(target=run_server, args=(server, sockets))
        thread.start()
        try:
            wait_until(lambda: server.started)
            with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
                completion = client.chat.completions.create(model="policy", messages=MESSAGES)
            texts.append(completion.choices[0].message.content)
        finally:
            server.should_exit = True
            thread.join()

    def run_command(*arguments):
        with serve_endpoint(sample_replies) as upstream, monkeypatch.context() as patch:
            patch.setattr(uvicorn.Server, "run", serve_one_request)
            run_cli(repository, "serve", *arguments, "--upstream", upstream.url, "--port", 0)
        return texts.pop()

    monkeypatch.setattr(launch.logging, "basicConfig", lambda **options: None)
    return run_command


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("mechanism", ["privbon", "privitp"])
def test_served_request_is_charged_to_the_plan(repository, request_from_command, mechanism):
    freeze_release(repository, mechanism)
    assert request_from_command(mechanism) in REPLIES
    status = run_cli(repository, "budget", mechanism, "--json").json
    assert (status["answered"], status["reserved"], status["spent"] > 0) == (1, 0, True)


def test_serve_never_releases_and_replicas_share_no_state(
    repository, request_from_command, tmp_path, monkeypatch
):
    name, head_path = "output_perturbation", repository.parent / "head.safetensors"
    freeze_release(repository, name)
    with serve_endpoint(sample_replies) as upstream:
        arguments = ["serve", name, "--upstream", upstream.url, "--port", 0]
        assert "reward release" in run_cli(repository, *arguments, expected_exit_code=2).stderr
    assert run_cli(repository, "budget", name, "--json").json["spent"] == 0
    run_cli(repository, "reward", "release", name, "--out", head_path)
    expected_text = request_from_command(name)

    for variable in ("PROBESHIFT_STATE", "PROBESHIFT_CACHE"):
        monkeypatch.setenv(variable, str(tmp_path / "unused"))
    replica_path = shutil.copy(head_path, head_path.with_name("replica.safetensors"))
    initial_files = read_files(repository.parent)
    assert request_from_command("--head", head_path, "--n", 3) == expected_text
    with (
        serve_proxy(Selector.from_head(head_path), sample_replies) as first,
        serve_proxy(Selector.from_head(replica_path), sample_replies) as second,
        ThreadPoolExecutor(2) as executor,
    ):
        completions = list(executor.map(lambda proxy: proxy.request_chat("same key"), (first, second)))
    assert {completion.choices[0].message.content for completion in completions} == {expected_text}
    assert len(first.upstream.requests) == len(second.upstream.requests) == 1
    assert read_files(repository.parent) == initial_files
    assert not (tmp_path / "unused").exists()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example.invalid"])
def test_address_other_than_loopback_requires_a_key(repository, monkeypatch, host):
    monkeypatch.setattr(launch, "_open_listener", lambda *_: pytest.fail("No socket may be bound"))
    with serve_endpoint(sample_replies) as upstream:
        arguments = ["serve", "--head", "head.safetensors", "--upstream", upstream.url, "--host", host]
        assert "PROBESHIFT_SERVER_API_KEY" in run_cli(repository, *arguments, expected_exit_code=2).stderr


def test_invalid_options_are_rejected(repository):
    with serve_endpoint(sample_replies) as upstream, socket.create_server(("127.0.0.1", 0)) as listener:
        for options, expected_message in [
            ([], "needs one reward head"),
            (["live", "--head", "head"], "needs one reward head"),
            (["live", "--n", 4], "apply only to --head"),
            (["--head", "missing"], "no reward head"),
            (["--head", "head", "--upstream", "nowhere"], "not an endpoint URL"),
            (["--head", "head", "--port", upstream.port], "both use port"),
            (["--head", "head", "--port", listener.getsockname()[1]], "Cannot listen"),
        ]:
            arguments = ["serve", "--upstream", upstream.url, "--port", 0, *options]
            assert expected_message in run_cli(repository, *arguments, expected_exit_code=2).stderr
