import asyncio
import json
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from aiohttp import web
from scipy.special import expit, softmax

from probeshift.endpoint import batch
from probeshift.errors import IncompleteError, InputError
from probeshift.synthesis import pool_scoring
from probeshift.synthesis.reply_store import open_reply_store
from tests.mock_endpoint import build_completion, build_error, serve_endpoint
from tests.synthesis.test_pool_commands import read_records, run_command, write_records

OVERFLOW_MESSAGE = "This model's maximum context length is 64 tokens."


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PROBESHIFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(batch, "_INITIAL_RETRY_DELAY_SECONDS", 0)
    write_tasks(4)


def write_tasks(count):
    write_records("tasks.jsonl", [{"id": f"t{n}", "prompt": f"{n}+1", "answer": 1} for n in range(count)])


def sample_pool(endpoint, options="", output="pool.jsonl"):
    return run_command(
        f"pool sample tasks.jsonl --model policy --endpoint {endpoint.url} --grader number --instruction '' "
        f"--samples 8 --concurrency 4 --out {output} {options}"
    )


def echo_seed(body):
    return build_completion(f"Seed {body['seed']}. The answer is {body['seed'] % 2}")


def test_every_sampling_option_is_explicit_and_replies_are_graded():
    with serve_endpoint(echo_seed) as endpoint:
        summary = sample_pool(endpoint)
    assert (summary["prompts"], summary["candidates"], summary["base_accuracy"]) == (4, 32, 0.5)
    expected = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    assert all(expected.items() <= request.body.items() for request in endpoint.requests)
    assert len({request.body["seed"] for request in endpoint.requests}) == 32
    assert [row["id"] for row in read_records("pool.jsonl")] == ["t0", "t1", "t2", "t3"]
    assert "127.0.0.1" not in Path("pool.jsonl").read_text()
    assert sorted(path.name for path in Path().iterdir()) == ["pool.jsonl", "tasks.jsonl"]


def test_resume_on_another_server_loses_and_repeats_no_reply():
    answered_seeds = []

    def fail_after_eleven(body):
        if len(answered_seeds) == 11:
            return build_error(503, "Shutting down")
        answered_seeds.append(body["seed"])
        return echo_seed(body)

    with serve_endpoint(fail_after_eleven) as endpoint, pytest.raises(IncompleteError, match="Shutting down"):
        sample_pool(endpoint)
    with serve_endpoint(echo_seed) as endpoint:
        sample_pool(endpoint)
        answered_seeds += [request.body["seed"] for request in endpoint.requests]
        sample_pool(endpoint, output="uninterrupted.jsonl")
    assert len(answered_seeds) == len(set(answered_seeds)) == 32
    assert read_records("pool.jsonl") == read_records("uninterrupted.jsonl")


def test_aborted_replies_are_requested_again_and_truncated_replies_are_marked():
    attempt_counts = Counter()

    def handle_request(body):
        attempt_counts[body["seed"]] += 1
        reasons = ["abort", "error", ["stop", "stop", "length", "repetition"][body["seed"] % 4]]
        finish_reason = reasons[attempt_counts[body["seed"]] - 1]
        return build_completion(finish_reason, finish_reason=finish_reason)

    with serve_endpoint(handle_request) as endpoint:
        assert sample_pool(endpoint)["cut_off"] == 16
    candidates = [candidate for row in read_records("pool.jsonl") for candidate in row["candidates"]]
    assert {(candidate["text"], "cut_off" in candidate) for candidate in candidates} == {
        ("stop", False),
        ("length", True),
        ("repetition", True),
    }


def test_oversized_prompt_is_reported_and_does_not_stop_the_pool():
    def handle_request(body):
        is_oversized = body["messages"][0]["content"] == "0+1" or body["max_tokens"] > 512
        return build_error(400, OVERFLOW_MESSAGE) if is_oversized else echo_seed(body)

    with serve_endpoint(handle_request) as endpoint:
        with pytest.raises(InputError, match="rejected every prompt: This model's maximum context"):
            sample_pool(endpoint, "--max-new-tokens 600")
        assert sample_pool(endpoint)["skipped_tasks"] == {"t0": OVERFLOW_MESSAGE}
    assert [row["id"] for row in read_records("pool.jsonl")] == ["t1", "t2", "t3"]


@pytest.mark.parametrize(
    ("accepted_names", "has_unknown_top_k"),
    [({"top_k"}, False), ({"generation_config"}, False), (set(), True)],
)
def test_rejected_parameters_are_replaced(accepted_names, has_unknown_top_k):
    def handle_request(body):
        standard_names = {"model", "messages", "max_tokens", "temperature", "top_p", "seed"}
        if unknown_names := body.keys() - standard_names - accepted_names:
            return web.json_response({"detail": f"Unexpected fields: {unknown_names}"}, status=422)
        return build_error(400, "top_k must be at least 0") if body.get("top_k") == -1 else echo_seed(body)

    with serve_endpoint(handle_request) as endpoint:
        assert sample_pool(endpoint)["has_unknown_top_k"] == has_unknown_top_k
    body = endpoint.requests[-1].body
    top_k = json.loads(body.get("generation_config", "{}")).get("top_k", body.get("top_k"))
    assert top_k == (None if has_unknown_top_k else 0)


def test_only_the_rejected_parameter_is_omitted_and_only_before_the_first_reply():
    def handle_request(body):
        if "repeat_penalty" in body:
            return build_error(
                422, "unknown field `repeat_penalty`, expected one of `top_k`, `min_p`, `seed`"
            )
        return (
            build_error(400, f"Invalid top_k in {body}") if len(endpoint.requests) == 9 else echo_seed(body)
        )

    with serve_endpoint(handle_request) as endpoint, pytest.raises(InputError, match="Invalid top_k"):
        sample_pool(endpoint)
    assert all((request.body["top_k"], request.body["min_p"]) == (-1, 0) for request in endpoint.requests)


def test_default_concurrency_fills_256_slots():
    barrier = asyncio.Barrier(256)

    async def handle_request(body):
        if len(endpoint.requests) > 1:
            await asyncio.wait_for(barrier.wait(), 60)
        return echo_seed(body)

    write_tasks(1)
    with serve_endpoint(handle_request) as endpoint:
        run_command(
            f"pool sample tasks.jsonl --model m --endpoint {endpoint.url} --grader number --samples 513 "
            "--out pool.jsonl"
        )
    assert len(endpoint.requests) == 513
    assert len({request.body["seed"] for request in endpoint.requests}) == 513


def test_peak_memory_does_not_grow_with_the_number_of_tasks():
    with serve_endpoint(lambda body: build_completion("word " * 10_000 + "#### 1")) as endpoint:
        sample_pool(endpoint, "--samples 1", output="imports.jsonl")
        write_tasks(40)
        tracemalloc.start()
        try:
            sample_pool(endpoint, "--samples 4")
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak_bytes < Path("pool.jsonl").stat().st_size / 2


def test_invalid_sampling_input_is_rejected():
    with serve_endpoint(lambda body: build_error(404, "The model `policy` does not exist.")) as endpoint:
        with pytest.raises(InputError, match="`policy` does not exist"):
            sample_pool(endpoint)
        with pytest.raises(InputError, match="do not apply to an --endpoint"):
            sample_pool(endpoint, "--dtype bfloat16")
        with open_reply_store(Path("pool.jsonl")), pytest.raises(InputError, match="Another command"):
            sample_pool(endpoint)
        Path("pool.jsonl.replies").write_text("Not a database. " * 20)
        with pytest.raises(InputError, match="Cannot use the saved replies"):
            sample_pool(endpoint)
    assert len(endpoint.requests) == 1


def create_classifier(output_count, supports_logits=True):
    """Return a mock of vLLM's /classify. Output i of a reply is (i + 1) times its length, minus 3."""

    def classify_text(body):
        length = len(body["messages"][1]["content"])
        if length > 10 and "truncate_prompt_tokens" not in body:
            return build_error(400, OVERFLOW_MESSAGE)
        values = np.arange(1, output_count + 1) * min(length, 10) - 3.0
        if body["use_activation"] or not supports_logits:
            values = expit(values) if output_count == 1 else softmax(values)
        return {"data": [{"index": 0, "probs": values.tolist(), "num_classes": output_count}]}

    return classify_text


def score_pool(endpoint, options=""):
    candidates = [{"text": "x" * length, "correct": True} for length in (1, 5, 20)]
    write_records("pool.jsonl", [{"prompt": prompt, "candidates": candidates} for prompt in "abc"])
    return run_command(
        f"pool score pool.jsonl --model org/reward --endpoint {endpoint.url} --out pool.jsonl {options}"
    )


@pytest.mark.parametrize(
    ("output_count", "options", "expected_scores"), [(1, "", [-2, 2, 7]), (2, "--label 1", [1, 5, 10])]
)
def test_endpoint_scores_are_logits(monkeypatch, output_count, options, expected_scores):
    monkeypatch.setattr(pool_scoring, "_CANDIDATES_PER_CHUNK", 4)
    with serve_endpoint(create_classifier(output_count)) as endpoint:
        assert score_pool(endpoint, options)["truncated"] == 3
    assert {request.path for request in endpoint.requests} == {"/classify"}
    scores = [
        [entry["scores"]["reward"] for entry in row["candidates"]] for row in read_records("pool.jsonl")
    ]
    assert scores == [expected_scores] * 3


@pytest.mark.parametrize(
    ("respond", "message"),
    [
        (create_classifier(1, supports_logits=False), "ignores `use_activation`"),
        (create_classifier(2), "from 0 to 1"),
        (lambda body: {"data": [{"probs": [None]}]}, "finite scores"),
    ],
)
def test_unusable_classifier_is_rejected(respond, message):
    with serve_endpoint(respond) as endpoint, pytest.raises(InputError, match=message):
        score_pool(endpoint)
