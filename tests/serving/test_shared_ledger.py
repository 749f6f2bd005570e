"""The ledger of a real budget: lost tails, terms, checkpoints, stored answers and file systems."""

import json
import os
import stat
import time
from types import SimpleNamespace

import pytest
from filelock import FileLock

from probeshift.errors import BudgetExhausted, InputError, RequestConflictError
from probeshift.privacy import checkpoint
from probeshift.privacy.budget_status import BudgetStatusReader
from probeshift.privacy.checkpoint import get_checkpoint_path, read_ledger_totals
from probeshift.privacy.config import PrivacySettings
from probeshift.privacy.ledger import TermsEvent, build_entry, parse_entry
from probeshift.privacy.mechanisms.privbon import PrivBoN
from probeshift.privacy.replay import replay
from tests.serving.selectors import CANDIDATES, open_ledger, open_selector
from tests.serving.test_selector import verify_ledger


@pytest.fixture
def ledger_path(tmp_path):
    return tmp_path / "ledger.jsonl"


def open_privbon(ledger_path, **settings):
    return open_selector(ledger_path, PrivacySettings(**settings), "privbon")


def apply_terms(ledger_path, **settings):
    open_ledger(ledger_path, PrivacySettings(**settings)).apply_terms()


def test_truncation_at_any_line_is_detected_by_new_and_idle_selectors(ledger_path):
    idle_selector, active_selector = open_privbon(ledger_path), open_privbon(ledger_path)
    for _ in range(3):
        active_selector.answer("prompt", CANDIDATES)
    lines = ledger_path.read_bytes().splitlines(keepends=True)
    for line_count in range(1, len(lines)):
        ledger_path.write_bytes(b"".join(lines[:line_count]))
        for use_ledger in (
            lambda: open_privbon(ledger_path),
            lambda: idle_selector.answer("prompt", CANDIDATES),
            idle_selector.budget,
        ):
            with pytest.raises(InputError, match="has lost"):
                use_ledger()
    ledger_path.write_bytes(b"".join(lines))
    assert idle_selector.answer("prompt", CANDIDATES).left == pytest.approx(50 - 4 * 0.8)


def test_edited_checkpoint_is_rejected(ledger_path):
    open_privbon(ledger_path).answer("prompt", CANDIDATES)
    path = get_checkpoint_path(ledger_path)
    path.write_bytes(path.read_bytes().replace(b'"spent":8', b'"spent":1'))
    with pytest.raises(InputError, match="is corrupt"):
        open_privbon(ledger_path)


@pytest.mark.parametrize(
    "change",
    [{"epsilon": 60.0}, {"rule": "fsrc"}, {"delta": 1e-7}, {"unit": "person"}, {"relation": "add_remove"}],
)
def test_terms_can_change_only_before_the_first_charge(ledger_path, change):
    original, changed = {"rule": "zcdp"}, {"rule": "zcdp"} | change
    selector = open_privbon(ledger_path, **original)
    with pytest.raises(InputError, match="--init"):
        open_privbon(ledger_path, **changed).answer("prompt", CANDIDATES)
    apply_terms(ledger_path, **changed)
    with pytest.raises(InputError, match="--init"):
        selector.answer("prompt", CANDIDATES)
    apply_terms(ledger_path, **original)
    selector.answer("prompt", CANDIDATES)
    with pytest.raises(InputError, match=f"immutable.*privacy.{next(iter(change))} = "):
        apply_terms(ledger_path, **changed)
    assert verify_ledger(ledger_path).answered == 1


def test_lowered_total_stops_queries_and_keeps_the_guarantee(ledger_path):
    open_privbon(ledger_path, epsilon=50.0)
    apply_terms(ledger_path, epsilon=8.0)
    selector = open_privbon(ledger_path, epsilon=8.0)
    for _ in range(2):
        selector.answer("prompt", CANDIDATES)
    apply_terms(ledger_path, epsilon=1.0)
    with pytest.raises(BudgetExhausted):
        selector.answer("prompt", CANDIDATES)
    status = verify_ledger(ledger_path)
    assert (status.total, status.limit, status.left, status.queries_left) == (8, 1, 0, 0)
    with pytest.raises(InputError, match=r"privacy\.epsilon = 8\.0"):
        apply_terms(ledger_path, epsilon=50.0)
    apply_terms(ledger_path, epsilon=8.0)
    assert selector.budget().queries_left == 8


def test_replay_reports_a_total_raised_after_a_charge(ledger_path):
    open_privbon(ledger_path).answer("prompt", CANDIDATES)
    lines = ledger_path.read_bytes().splitlines()
    terms = TermsEvent.from_open_event(parse_entry(lines[0]).event).model_copy(update={"epsilon": 51.0})
    lines.append(build_entry(terms, len(lines), parse_entry(lines[-1]).hash).to_json_line())
    assert [issue.kind for issue in replay(lines)[0].issues] == ["overspent"]


def test_replay_uses_the_costs_of_the_recorded_method_version(ledger_path):
    class CostlierPrivBoN(PrivBoN):
        worst_case_cost = PrivBoN(sensitivity=0.11, sigma=0.25).worst_case_cost

    def list_issue_kinds(costlier_version):
        [state] = replay(
            ledger_path.read_bytes().splitlines(),
            get_overrides=lambda version: {"privbon": CostlierPrivBoN} if version == costlier_version else {},
        )
        return {issue.kind for issue in state.issues}

    open_selector(ledger_path, PrivacySettings(), "privbon", method_version=7).answer("prompt", CANDIDATES)
    assert (list_issue_kinds(1), list_issue_kinds(7)) == (set(), {"undercharged"})


def test_sampled_replies_are_stored_outside_the_ledger_only_with_an_id_and_can_be_pruned(ledger_path):
    def sample_replies(prompt, count):
        return [f"0.{prompt}{index}" for index in range(count)]

    def list_files_containing(text):
        return [
            path for path in ledger_path.parent.rglob("*.*") if path.is_file() and text in path.read_text()
        ]

    selector, requests = open_privbon(ledger_path), open_ledger(ledger_path, PrivacySettings()).requests
    assert list_files_containing(selector.answer("1234567", sample_replies).text) == []
    old_text, new_text = (selector.answer(key, sample_replies, key).text for key in ("7654321", "2468024"))
    [old_path] = list_files_containing(old_text)
    assert old_path.is_relative_to(requests.directory)
    os.utime(old_path, (0, 0))
    assert requests.prune_answers(time.time() - 3600) == 1
    assert list_files_containing(old_text) == []
    assert selector.answer("2468024", sample_replies, "2468024").text == new_text
    assert selector.answer("7654321", sample_replies, "7654321").charge == 0.8
    assert verify_ledger(ledger_path).answered == 4
    keys = {key for line in ledger_path.read_bytes().splitlines() for key in json.loads(line)}
    assert keys.isdisjoint({"request", "content", "index", "text"})


def test_directory_is_synced_after_the_ledger_is_created(ledger_path, monkeypatch):
    synced_inodes, fsync = [], os.fsync

    def record_fsync(descriptor):
        if stat.S_ISDIR((status := os.fstat(descriptor)).st_mode) and ledger_path.exists():
            synced_inodes.append(status.st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    open_privbon(ledger_path)
    assert ledger_path.parent.stat().st_ino in synced_inodes


@pytest.mark.parametrize("file_system", ["nfs4", "cifs", "lustre", "fuse.sshfs"])
def test_network_file_system_is_rejected(tmp_path, monkeypatch, file_system):
    mounts = {tmp_path.anchor: "ext4", tmp_path / "home": file_system, tmp_path / "home" / "local": "xfs"}
    partitions = [
        SimpleNamespace(mountpoint=str(path), fstype=kind, opts="rw") for path, kind in mounts.items()
    ]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: partitions)
    with pytest.raises(InputError, match=f"{file_system} file system"):
        open_privbon(tmp_path / "home" / "ledger.jsonl")
    for directory in ("home/local", "home2"):
        assert open_privbon(tmp_path / directory / "ledger.jsonl").answer("prompt", CANDIDATES).charge


def test_opening_parses_no_checkpointed_entry_and_readers_take_no_lock(ledger_path, monkeypatch):
    selector = open_privbon(ledger_path)
    for _ in range(20):
        selector.answer("prompt", CANDIDATES)
    expected = verify_ledger(ledger_path)
    for module in ("checkpoint", "budget_status", "request_store"):
        monkeypatch.setattr(f"probeshift.privacy.{module}.parse_entry", pytest.fail)
    assert open_privbon(ledger_path).budget() == expected
    with FileLock(ledger_path.with_suffix(".lock")):
        monkeypatch.setattr(FileLock, "acquire", lambda *args, **kwargs: pytest.fail("took the lock"))
        assert [selector.budget()] == BudgetStatusReader(ledger_path).poll_statuses() == [expected]


def test_entries_after_a_stale_checkpoint_are_counted(ledger_path):
    selector = open_privbon(ledger_path)
    stale_checkpoint = get_checkpoint_path(ledger_path).read_bytes()
    selector.answer("prompt", CANDIDATES)
    get_checkpoint_path(ledger_path).write_bytes(stale_checkpoint)
    assert read_ledger_totals(ledger_path).answered_count == 1
    open_privbon(ledger_path)
    assert checkpoint.load_checkpoint(ledger_path).tail.offset == ledger_path.stat().st_size


@pytest.mark.parametrize("rule", ["basic", "zcdp"])
def test_queries_left_counts_down_under_the_rule_in_force(ledger_path, rule):
    selector = open_privbon(ledger_path, rule=rule, epsilon=8.0)
    statuses = [selector.budget()]
    with pytest.raises(BudgetExhausted):
        while selector.answer("prompt", CANDIDATES):
            statuses.append(selector.budget())
    assert [status.queries_left for status in statuses] == list(reversed(range(len(statuses))))
    assert statuses[-1].rho_spent == (pytest.approx(13 * 0.08) if rule == "zcdp" else None)


@pytest.mark.parametrize("name", ["privbon", "privitp"])
def test_one_distinct_candidate_is_free_and_reads_no_reward(ledger_path, name):
    selector = open_selector(ledger_path, PrivacySettings(epsilon=0.001), name, scorer=pytest.fail)
    before = ledger_path.read_bytes()
    for candidates, request_id in [(["only"], None), (["only"] * 3, "id")]:
        answer = selector.answer("prompt", candidates, request_id)
        assert (answer.text, answer.index, answer.charge) == ("only", 0, 0)
    assert ledger_path.read_bytes() == before
    with pytest.raises(RequestConflictError):
        selector.answer("prompt", CANDIDATES, "id")


@pytest.mark.parametrize(("name", "is_free"), [("privbon", True), ("privitp", False)])
def test_identical_samples_are_free_unless_the_mechanism_draws_more(ledger_path, name, is_free):
    selector = open_selector(ledger_path, PrivacySettings(), name)
    assert (selector.answer("prompt", lambda prompt, count: ["0.5"] * count).charge == 0) == is_free
