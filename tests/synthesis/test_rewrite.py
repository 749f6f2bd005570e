import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler

import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from typer.testing import CliRunner

from probeshift.cli.app import app
from probeshift.data.concepts import read_concepts
from probeshift.data.locations import DataLocations, list_builtin_files
from probeshift.data.sources import ConceptSource
from probeshift.errors import IncompleteError, InputError
from probeshift.synthesis import rewrite_local
from probeshift.synthesis.rewrite_endpoint import EndpointRewriter, Pricing
from probeshift.synthesis.rewrite_journal import RewriteJournal, open_journal
from probeshift.synthesis.rewrite_rules import RewriteSpec, strip_preamble_and_quotes
from tests import mock_endpoint
from tests.loopback import serve_http
from tests.models.tiny_models import save_tiny_model

SOURCES = [f"Story number {index} ends well" for index in range(12)]
OVERSIZED_TEXT = "word " * 40
ZERO_PRICE_OPTIONS = ["--max-spend", "0", "--price", "0", "0"]


@pytest.fixture(scope="module")
def filter_model(tmp_path_factory):
    """A model that predicts entailment for every pair that fits its context."""
    directory, labels = tmp_path_factory.mktemp("judge"), {0: "entailment", 1: "other"}
    save_tiny_model(directory, "bert", auto_class=AutoModelForSequenceClassification, id2label=labels)
    model = AutoModelForSequenceClassification.from_pretrained(directory).requires_grad_(False)
    model.classifier.bias[0] = 100
    model.save_pretrained(directory)
    return str(directory)


@pytest.fixture
def run_rewrite(tmp_path, monkeypatch, filter_model):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{text},{'ab'[index % 2]}\n" for index, text in enumerate(SOURCES))
    (tmp_path / "mood.csv").write_text(f"text,label\n{rows}")

    def invoke_command(*options, model="writer", output="out.jsonl"):
        arguments = ["data", "rewrite", "mood.csv", "--model", model, "--filter", filter_model, "-o", output]
        return json.loads(
            CliRunner().invoke(app, [*arguments, "--json", *options], catch_exceptions=False).stdout
        )

    return invoke_command


def read_output(directory, name="out.jsonl"):
    [concept] = read_concepts(ConceptSource(path=name), DataLocations(directory))
    return concept


def build_completion(content, finish_reason="stop", **message):
    choice = {"finish_reason": finish_reason, "message": {"content": content, **message}}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 40, "completion_tokens": 10}}


def build_valid_reply(index):
    return build_completion(f"Tale {index} has a happy finish")


def build_error(status, **error):
    return status, {"error": {"message": "No.", **error}}


def create_endpoint(build_response):
    """Return a server that replies with `respond(source index, earlier requests)`, and its request log."""
    request_counts, received, lock = Counter(), [], threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            index = SOURCES.index(request["messages"][0]["content"].partition("Text: ")[2])
            with lock:
                status, body = build_response(index, request_counts[index])
                request_counts[index] += 1
                received.append({**request, "story": index, "status": status, "headers": self.headers})
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    return serve_http(Handler), received


def test_invalid_drafts_are_counted_and_retried(tmp_path, run_rewrite, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another-endpoint")
    first_replies = {
        0: build_completion(None, refusal="I will not."),
        1: build_error(400, code="content_filter"),
        2: build_completion(""),
        3: (200, {"choices": []}),
        4: build_completion("Tale 4 has", "length"),
        5: build_completion('"story number 5 ends well!"'),
        6: build_error(429),
        7: build_error(503),
        8: build_completion(OVERSIZED_TEXT),
    }

    def build_response(index, previous_count):
        if index == 9:
            return build_completion(f"{OVERSIZED_TEXT}{previous_count}")
        return (
            build_valid_reply(index) if previous_count else first_replies.get(index, build_valid_reply(index))
        )

    server, received = create_endpoint(build_response)
    with server as url:
        report = run_rewrite("--endpoint", url, *ZERO_PRICE_OPTIONS)
    assert report["drafts"] == {
        "kept": 11,
        "refused": 2,
        "empty": 2,
        "cut off": 1,
        "copy": 1,
        "not entailed": 4,
    }
    assert [(row["label"], row["texts"], row["kept"]) for row in report["yields"]] == [
        ("a", 6, 6),
        ("b", 6, 5),
    ]
    concept = read_output(tmp_path)
    sources = {row.item: row for row in concept.rows if row.shift == "none"}
    rewrites = [row for row in concept.retained_rows if row.shift == "paraphrase"]
    assert (concept.name, len(concept.rows), len(rewrites)) == ("mood", 24, 11)
    for row in rewrites:
        source = sources[row.item]
        assert (row.text.split()[1], row.label, row.group) == (
            source.text.split()[2],
            source.label,
            source.group,
        )
    assert "mood" in received[0]["messages"][0]["content"]
    assert "another-endpoint" not in str(received[0]["headers"])


@pytest.mark.parametrize(("status", "error"), [(429, IncompleteError), (401, InputError)])
def test_resume_requests_no_reply_twice(tmp_path, run_rewrite, status, error):
    remaining_successes = [5]

    def build_response(index, previous_count):
        remaining_successes[0] -= 1
        return build_valid_reply(index) if remaining_successes[0] >= 0 else build_error(status)

    server, received = create_endpoint(build_response)
    with server as url:
        with pytest.raises(error, match="Rerun the command"):
            run_rewrite("--endpoint", url, *ZERO_PRICE_OPTIONS)
        assert not (tmp_path / "out.jsonl").exists()
        with (tmp_path / "out.jsonl.journal").open("a") as journal:
            journal.write('\n{"format":1,"request":"cut sh')
        remaining_successes[0] = 100
        assert run_rewrite("--endpoint", url, *ZERO_PRICE_OPTIONS)["drafts"] == {"kept": 12}
    assert sorted(request["story"] for request in received if request["status"] == 200) == list(range(12))


def test_spending_cap_holds_across_resumes_with_maximum_length_replies(run_rewrite):
    def build_response(index, previous_count):
        return 200, build_valid_reply(index)[1] | {"usage": {"prompt_tokens": 40, "completion_tokens": 256}}

    server, received = create_endpoint(build_response)
    with server as url:
        for _ in range(3):
            with pytest.raises(IncompleteError, match="cap of 1"):
                run_rewrite("--endpoint", url, "--max-spend", "1", "--price", "100", "1000")
        assert len(received) == 3  # at 0.26 each
        report = run_rewrite("--endpoint", url, "--max-spend", "9", "--price", "100", "1000")
    assert (len(received), report["spent"]) == (12, pytest.approx(12 * 0.26))


@pytest.mark.parametrize(
    ("status", "max_spend", "expected_requests", "expected_cost", "message"),
    [(503, 2.5, 2, 2, "cap of 2.5"), (503, 9, 6, 6, "HTTP 503"), (429, 1, 6, 0, "HTTP 429")],
)
def test_every_retry_reserves_its_maximum_cost(
    tmp_path, status, max_spend, expected_requests, expected_cost, message
):
    server, received = create_endpoint(lambda index, previous_count: build_error(status))
    with server as url, open_journal(tmp_path / "out.jsonl") as journal:
        # The maximum cost of an attempt is 1: free input, and 100 output tokens at 0.01 each.
        rewriter = EndpointRewriter(url, "writer", Pricing(max_spend, 0, 10_000), max_new_tokens=100)
        with pytest.raises(IncompleteError, match=message):
            rewriter.generate_drafts({"request": f"Text: {SOURCES[0]}"}, journal, lambda count: None)
    assert (len(received), journal.total_cost) == (expected_requests, expected_cost)


def test_reasoning_is_removed_and_incomplete_or_oversized_drafts_are_dropped(tmp_path, run_rewrite):
    first_replies = {
        0: build_completion("<think>Be brief.</think>\n\nTale 0 has a happy finish"),
        1: build_completion([{"type": "text", "text": "Tale 1 has a happy finish"}]),
        2: build_completion("Tale 2 has", "abort"),
        3: build_completion("Tale 3 has", "error"),
        4: build_completion("Tale 4 has has has", "repetition"),
    }

    def build_response(index, previous_count):
        if index == 5:
            return build_error(400, message="This model's maximum context length is 64 tokens.")
        if previous_count or index not in first_replies:
            return build_valid_reply(index)
        return first_replies[index]

    server, _ = create_endpoint(build_response)
    with server as url:
        assert run_rewrite("--endpoint", url, *ZERO_PRICE_OPTIONS)["drafts"] == {"kept": 11, "cut off": 6}
    assert [row.text for row in read_output(tmp_path).rows if row.shift == "paraphrase"] == [
        f"Tale {index} has a happy finish" for index in range(12) if index != 5
    ]


def test_spending_cap_counts_reasoning_tokens_beyond_the_token_limit(tmp_path):
    usage = {"prompt_tokens": 40, "completion_tokens": 10, "total_tokens": 250}
    server, received = create_endpoint(lambda index, _: (200, build_valid_reply(index)[1] | {"usage": usage}))
    prompts = {text: f"Text: {text}" for text in SOURCES}
    with server as url, open_journal(tmp_path / "out.jsonl") as journal:
        rewriter = EndpointRewriter(url, "writer", Pricing(1, 0, 1000), max_new_tokens=10)
        with pytest.raises(IncompleteError, match="cap of 1"):
            rewriter.generate_drafts(prompts, journal, lambda count: None)
    assert (len(received), journal.total_cost) == (4, pytest.approx(4 * 0.21))


def test_rejected_max_tokens_falls_back_to_max_completion_tokens(run_rewrite):
    def respond(body):
        if "max_tokens" in body:
            return mock_endpoint.build_error(400, param="max_tokens")
        return mock_endpoint.build_completion("A tale with a happy finish")

    with mock_endpoint.serve_endpoint(respond) as endpoint:
        run_rewrite("--endpoint", endpoint.url, *ZERO_PRICE_OPTIONS)
    assert {request.body["max_completion_tokens"] for request in endpoint.requests[1:]} == {256}


def test_resumed_local_job_matches_uninterrupted_job(tmp_path, run_rewrite, monkeypatch):
    config_overrides = {"eos_token_id": list(range(1, 30)), "max_position_embeddings": 256}
    generator_path = str(
        save_tiny_model(tmp_path / "writer", "llama", auto_class=AutoModelForCausalLM, **config_overrides)
    )
    monkeypatch.setattr(rewrite_local, "_PROMPTS_PER_BATCH", 6)
    append_entries = RewriteJournal.append_entries

    def append_then_interrupt(journal, *entries):
        append_entries(journal, *entries)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(json.JSONDecodeError):
        patch.setattr(RewriteJournal, "append_entries", append_then_interrupt)
        run_rewrite("--max-new-tokens", "12", model=generator_path)
    with open_journal(tmp_path / "out.jsonl") as journal:
        assert len(journal.drafts) == 6
    assert run_rewrite("--max-new-tokens", "12", model=generator_path)["drafts"]["kept"]
    run_rewrite("--max-new-tokens", "12", model=generator_path, output="uninterrupted.jsonl")
    assert read_output(tmp_path) == read_output(tmp_path, "uninterrupted.jsonl")


def test_invalid_options_are_rejected_before_any_work(tmp_path, run_rewrite):
    for options, message in [
        (["--make", "domain"], "not a shift"),
        (["--max-spend", "1"], "must be used together"),
        (["-o", "out.csv"], "JSON Lines"),
        (["--endpoint", "nowhere", *ZERO_PRICE_OPTIONS], "not an endpoint"),
        (["--endpoint", "nowhere", "--max-spend", "nan", "--price", "0", "0"], "finite and nonnegative"),
    ]:
        with pytest.raises(InputError, match=message):
            run_rewrite(*options)
    assert [path.name for path in tmp_path.iterdir()] == ["mood.csv"]
    (tmp_path / "out.jsonl").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        run_rewrite()


@pytest.mark.parametrize(
    ("shift", "reply", "expected_reason"),
    [
        ("paraphrase", "Sure! Here it is:\n\n“THE OLD CAT SAT ON THE WARM MAT”", "copy"),
        ("paraphrase", "The old cat sat on the warm rug.", "copy"),
        ("paraphrase", " ... ", "empty"),
        ("paraphrase", "An aged cat rested on a cosy rug.", None),
        ("length:longer", "An aged cat rested on a cosy rug.", "wrong length"),
        ("length:shorter", "An aged cat rested on a cosy rug.", "wrong length"),
        ("length:shorter", "Old cat on warm mat.", None),
    ],
)
def test_get_rejection_reason(shift, reply, expected_reason):
    source = "The old cat sat on the warm mat."
    assert (
        RewriteSpec.from_name(shift).get_rejection_reason(source, strip_preamble_and_quotes(reply, source))
        == expected_reason
    )


def test_filter_marks_rewrites_and_skips_natural_shifts(tmp_path, filter_model):
    rows = [
        {"item": 1, "label": "a", "text": "one"},
        {"item": 2, "label": "b", "text": "two"},
        {"item": 1, "label": "a", "shift": "length", "text": "just the one"},
        {"item": 2, "label": "b", "shift": "length", "text": OVERSIZED_TEXT},
        {"label": "a", "shift": "domain:tweets", "text": "1 lol"},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = [
        str(tmp_path / "in.jsonl"),
        "-o",
        str(tmp_path / "out.jsonl"),
        "--model",
        filter_model,
        "--json",
    ]
    report = json.loads(
        CliRunner().invoke(app, ["data", "filter", *arguments], catch_exceptions=False).stdout
    )
    assert [(row["label"], row["kept"]) for row in report["yields"]] == [("a", 1), ("b", 0)]
    filtered_rows = read_output(tmp_path).rows
    assert [row.entailed for row in filtered_rows] == [None, None, True, False, None]
    assert [bool(row.filtered_by) for row in filtered_rows] == [False, False, True, True, False]


def test_every_english_builtin_rewrite_has_a_verdict():
    for name, path in list_builtin_files("concepts").items():
        for row in map(json.loads, path.read_bytes().splitlines()):
            has_verdict = row["shift"] != "none" and name != "language_id"
            assert ("entailed" in row, "filtered_by" in row) == (has_verdict, has_verdict)


def test_directory_tables_remain_separate_concepts(tmp_path, filter_model):
    (directory := tmp_path / "concepts").mkdir()
    for name in ("mood", "tense"):
        rows = "".join(
            f"{name}{n},{n},none,{name} {n}\n{name}{n},{n},paraphrase,{n} {name}\n" for n in (0, 1)
        )
        (directory / f"{name}.csv").write_text(f"item,label,shift,text\n{rows}")
    arguments = ["data", "filter", str(directory), "--model", filter_model, "-o", str(tmp_path / "out.jsonl")]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    concepts = read_concepts(ConceptSource(path="out.jsonl"), DataLocations(tmp_path))
    assert [concept.name for concept in concepts] == ["mood", "tense"]
    with pytest.raises(InputError, match="would be read as one concept"):
        read_concepts(ConceptSource(path="concepts"), DataLocations(tmp_path))
