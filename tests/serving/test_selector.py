import json
import multiprocessing
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest

from probeshift.errors import BudgetExhausted, InputError
from probeshift.privacy.checkpoint import get_checkpoint_path
from probeshift.privacy.config import PrivacySettings
from probeshift.privacy.replay import replay
from tests.serving.selectors import CANDIDATES, open_selector, parse_scores, serve_until_exhausted

parametrize_mechanisms = pytest.mark.parametrize("name", ["privbon", "privitp"])


@pytest.fixture
def ledger_path(tmp_path):
    return tmp_path / "ledger.jsonl"


def verify_ledger(ledger_path):
    [state] = replay(ledger_path.read_bytes().splitlines())
    assert state.issues == []
    return state.budget_status


def sample_replies(prompt, count):
    return [str(random.random()) for _ in range(count)]


@parametrize_mechanisms
def test_reservation_is_written_before_any_reward_is_read(ledger_path, name):
    def score_if_reserved(prompt, replies):
        assert verify_ledger(ledger_path).reserved > 0
        return parse_scores(prompt, replies)

    selector = open_selector(ledger_path, PrivacySettings(epsilon=10.0), name, score_if_reserved)
    answers = []
    with pytest.raises(BudgetExhausted):
        while True:
            answers.append(selector.answer("prompt", CANDIDATES))
    status = verify_ledger(ledger_path)
    assert all(answer.text == CANDIDATES[answer.index] for answer in answers)
    assert (status.answered, status.reserved, status.left) == (len(answers), 0, answers[-1].left)
    assert status.spent == pytest.approx(sum(answer.charge for answer in answers))


@parametrize_mechanisms
@pytest.mark.parametrize("source", [CANDIDATES, sample_replies])
def test_repeated_request_replays_without_charge_after_exhaustion(ledger_path, name, source):
    privacy = PrivacySettings(epsilon=6.0)
    first = open_selector(ledger_path, privacy, name).answer("prompt", source, "id")
    selector = open_selector(ledger_path, privacy, name)
    with suppress(BudgetExhausted):
        while True:
            selector.answer("prompt", source)
    before = ledger_path.read_bytes()
    replayed_answer = selector.answer("prompt", source, "id")
    assert replayed_answer == replace(first, charge=0, replayed=True, left=replayed_answer.left)
    for prompt, other in [("another", source), ("prompt", CANDIDATES[::-1])]:
        with pytest.raises(InputError, match="already used"):
            selector.answer(prompt, other, "id")
    assert ledger_path.read_bytes() == before


def test_privitp_generates_lazily_and_never_scores_its_fallback(ledger_path):
    drawn, scored, steps = [], [], set()

    def record_samples(prompt, count):
        drawn.append(sample_replies(prompt, count))
        return drawn[-1]

    def record_scores(prompt, replies):
        scored.extend(replies)
        return parse_scores(prompt, replies)

    selector = open_selector(ledger_path, PrivacySettings(epsilon=1000.0), scorer=record_scores, n=2)
    for _ in range(120):
        drawn.clear()
        answer = selector.answer("prompt", record_samples)
        assert [len(batch) for batch in drawn] == [2] + [1] * (answer.accepted_at or 3)
        assert [answer.text] == drawn[-1]
        assert (answer.text in scored) == (answer.accepted_at is not None)
        steps.add(answer.accepted_at)
    assert steps == {1, 2, None}


def test_failure_after_admission_keeps_reservation_and_retry_is_charged(ledger_path):
    selector = open_selector(ledger_path, PrivacySettings(), "privbon")
    with pytest.raises(ValueError, match="could not convert"):
        selector.answer("prompt", ["no", "number"], "id")
    with pytest.raises(InputError, match="already used"):
        selector.answer("prompt", CANDIDATES, "id")
    selector = open_selector(ledger_path, PrivacySettings(), "privbon", lambda prompt, replies: [0.5, 0.5])
    assert not selector.answer("prompt", ["no", "number"], "id").replayed
    assert (verify_ledger(ledger_path).spent, verify_ledger(ledger_path).reserved) == (0.8, 0.8)


@pytest.mark.parametrize(
    "arguments",
    [
        ("prompt", []),
        ("prompt", "0.5"),
        ("prompt", ["0.5", None]),
        ("prompt", ["\ud800"]),
        (None, CANDIDATES),
        ("prompt", CANDIDATES, 7),
        ("prompt", lambda prompt, count: ["0.5"]),
    ],
)
def test_invalid_request_is_not_charged(ledger_path, arguments):
    selector = open_selector(ledger_path, PrivacySettings())
    with pytest.raises(InputError):
        selector.answer(*arguments)
    assert selector.budget().left == 50


@parametrize_mechanisms
def test_single_tied_and_nonfinite_rewards_are_answered(ledger_path, name):
    selector = open_selector(ledger_path, PrivacySettings(), name)
    for candidates in (["0.5"], ["0.5"] * 3, ["nan", "nan"], ["inf", "-inf", "1e9"]):
        assert selector.answer("prompt", candidates).text in candidates


def test_ledger_contains_no_reward_prompt_or_request_id(ledger_path):
    selector = open_selector(
        ledger_path, PrivacySettings(), scorer=lambda prompt, replies: [0.123456789] * len(replies)
    )
    selector.answer("my secret", ["one reply", "two replies"], "alice")
    assert not [word for word in ("12345", "secret", "replies", "alice") if word in ledger_path.read_text()]


def test_incomplete_last_line_is_truncated_without_freeing_budget(ledger_path):
    checkpoint_path, checkpoints = get_checkpoint_path(ledger_path), []

    def score_and_copy_checkpoint(prompt, replies):
        checkpoints.append(checkpoint_path.read_bytes())
        return parse_scores(prompt, replies)

    open_selector(ledger_path, PrivacySettings(), "privbon", score_and_copy_checkpoint).answer(
        "prompt", CANDIDATES
    )
    content = ledger_path.read_bytes()
    for removed_byte_count in range(1, len(content.splitlines()[-1]), 7):
        # This is the state after a crash during the write of the settlement.
        ledger_path.write_bytes(content[:-removed_byte_count])
        checkpoint_path.write_bytes(checkpoints[0])
        open_selector(ledger_path, PrivacySettings(), "privbon").answer("prompt", CANDIDATES)
        assert (verify_ledger(ledger_path).spent, verify_ledger(ledger_path).reserved) == (0.8, 0.8)


@pytest.mark.parametrize(
    "corrupt_lines",
    [
        lambda lines: [],
        lambda lines: lines[:2] + lines[4:],
        lambda lines: [*lines, b"garbage\n"],
        lambda lines: [*lines, *lines[:2]],
        lambda lines: [line.replace(b'"charge":0.8', b'"charge":0.1') for line in lines],
    ],
)
def test_corrupt_ledger_blocks_answers(ledger_path, corrupt_lines):
    open_instance = open_selector(ledger_path, PrivacySettings(), "privbon")
    for _ in range(2):
        open_instance.answer("prompt", CANDIDATES)
    ledger_path.write_bytes(b"".join(corrupt_lines(ledger_path.read_bytes().splitlines(keepends=True))))
    with pytest.raises(InputError, match="nothing more is released"):
        open_instance.answer("prompt", CANDIDATES)
    with pytest.raises(InputError, match="nothing more is released"):
        open_selector(ledger_path, PrivacySettings(), "privbon")


def test_concurrent_threads_with_two_mechanisms_use_one_budget(ledger_path):
    selectors = [
        open_selector(ledger_path, PrivacySettings(rule="zcdp"), name) for name in ("privbon", "privitp")
    ]

    def exhaust_budget(selector):
        answers = []
        with suppress(BudgetExhausted):
            while True:
                answers.append(selector.answer("prompt", CANDIDATES))
        return answers

    with ThreadPoolExecutor(6) as executor:
        answers = [
            answer
            for thread_answers in executor.map(exhaust_budget, selectors * 3)
            for answer in thread_answers
        ]
    assert verify_ledger(ledger_path).answered == len(answers)
    assert 18 < sum(answer.rho for answer in answers) < 19.09  # rho(50, 1e-6)


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs kill -9")
@pytest.mark.parametrize(
    ("kill_count", "epsilon"), [(12, 600.0), pytest.param(200, 4000.0, marks=pytest.mark.slow)]
)
def test_killed_processes_never_overspend_or_release_uncharged_answers(ledger_path, kill_count, epsilon):
    privacy, rng = PrivacySettings(epsilon=epsilon), random.Random(0)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.serving.selectors", "tests.serving.releases"])

    def start_worker(worker, delay_seconds):
        process = context.Process(
            target=serve_until_exhausted, args=(ledger_path, privacy, worker, delay_seconds), daemon=True
        )
        process.start()
        return process

    workers, killed_count = [start_worker(worker, 0.01) for worker in range(8)], 0
    for worker in range(8, 8 + kill_count):
        size = ledger_path.stat().st_size if ledger_path.exists() else 0
        while not ledger_path.exists() or (
            ledger_path.stat().st_size == size and any(process.is_alive() for process in workers)
        ):
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.005))
        killed_process = workers.pop(rng.randrange(8))
        killed_process.kill()
        killed_process.join()
        killed_count += (
            killed_process.exitcode == -signal.SIGKILL
        )  # False if the budget was already exhausted.
        workers.append(start_worker(worker, 0.01))
    for process in workers:
        process.join()
        assert process.exitcode == 0

    assert open_selector(ledger_path, privacy).budget().spent <= epsilon
    status = verify_ledger(ledger_path)
    assert killed_count > kill_count / 2
    assert status.reserved > 0
    assert epsilon - 50 < status.spent + status.reserved <= epsilon
    entries = map(json.loads, ledger_path.read_bytes().splitlines())
    charged = {
        (entry.get("accepted_at"), entry["threshold"]) for entry in entries if entry["event"] == "settle"
    }
    released = {
        tuple(json.loads(line)) for line in ledger_path.with_name("released.jsonl").read_bytes().splitlines()
    }
    assert {answer[2:] for answer in released} <= charged
    assert len({answer[0] for answer in released}) == len(released) <= status.answered
    print(f"{killed_count} kills: {len(released)} released, {status}")


def test_ledger_with_later_format_requires_upgrade(ledger_path):
    open_selector(ledger_path, PrivacySettings())
    content = ledger_path.read_bytes().replace(b'"format":1', b'"format":2')
    ledger_path.write_bytes(content)
    get_checkpoint_path(ledger_path).unlink()
    with pytest.raises(InputError, match=r"format 2 is not supported.*Upgrade"):
        open_selector(ledger_path, PrivacySettings())
    assert ledger_path.read_bytes() == content
