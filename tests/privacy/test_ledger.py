import io
import json

import numpy as np
import pytest

from probeshift.privacy.accounting import ACCOUNTANTS
from probeshift.privacy.budget import Budget
from probeshift.privacy.budget_status import BudgetStatusReader
from probeshift.privacy.config import PrivacySettings
from probeshift.privacy.ledger import OpenEvent, build_entry, parse_entry
from probeshift.privacy.replay import replay


def simulate_ledger(rule="fsrc", name="privitp"):
    privacy, stream, rng = PrivacySettings(rule=rule), io.BytesIO(), np.random.RandomState(0)
    mechanism = privacy.build_mechanism(name, 16)
    budget = Budget.open_ledger(
        OpenEvent.from_settings(privacy, name), mechanism, privacy.get_max_query_epsilon(name), stream
    )
    while budget.can_admit_query():
        outcome = (round(rng.uniform(0, 0.9), 5), rng.randint(4) or None) if name == "privitp" else ()
        budget.settle_query(budget.reserve_query(), *outcome)
    budget.close()
    return stream.getvalue().splitlines(keepends=True)


def edit_line(lines, index, **changes):
    return [*lines[:index], json.dumps(json.loads(lines[index]) | changes).encode(), *lines[index + 1 :]]


def recompute_hashes(lines):
    """Return `lines` with a valid hash chain."""
    hashed_lines, previous_hash = [], ""
    for seq, line in enumerate(lines):
        entry = build_entry(parse_entry(line).event, seq, previous_hash)
        hashed_lines.append(entry.to_json_line())
        previous_hash = entry.hash
    return hashed_lines


def list_issue_kinds(lines):
    return {issue.kind for state in replay(lines) for issue in state.issues}


@pytest.mark.parametrize("rule", ACCOUNTANTS.list_names())
def test_valid_ledgers_replay_without_issues_with_crlf(rule):
    lines = simulate_ledger(rule, "privbon") + simulate_ledger(rule)
    assert lines == simulate_ledger(rule, "privbon") + simulate_ledger(rule)
    states = replay(line.decode().replace("\n", "\r\n") for line in lines)
    assert [(state.open_event.label, state.issues) for state in states] == [("privbon", []), ("privitp", [])]
    assert [state.mechanisms for state in states] == [
        [PrivacySettings().build_mechanism(name, 16)] for name in ("privbon", "privitp")
    ]
    assert all(state.budget_status.exhausted and 40 < state.budget_status.spent <= 50 for state in states)


def test_replay_detects_removed_and_swapped_lines():
    lines = simulate_ledger()
    for index in range(len(lines)):
        assert "removed" in list_issue_kinds(lines[:index] + lines[index + 1 :])
    for index in range(len(lines) - 1):
        assert list_issue_kinds([*lines[:index], lines[index + 1], lines[index], *lines[index + 2 :]]) & {
            "reordered",
            "removed",
        }
    assert "reordered" in list_issue_kinds([*lines[:2], *lines[4:6], *lines[2:4], *lines[6:]])
    assert "reordered" in list_issue_kinds([*lines[:4], *lines[2:]])


@pytest.mark.parametrize("rule", ACCOUNTANTS.list_names())
def test_replay_detects_undercharge_with_valid_hash_chain(rule):
    lines = simulate_ledger(rule)
    undercharged_lines = edit_line(lines, 3, charge=json.loads(lines[3])["charge"] - 1e-6)
    assert list_issue_kinds(undercharged_lines) == {"edited", "undercharged"}
    assert [
        (issue.kind, issue.line_number) for issue in replay(recompute_hashes(undercharged_lines))[0].issues
    ] == [("undercharged", 4)]
    assert list_issue_kinds(recompute_hashes(edit_line(lines, 2, amount=0.5))) == {"undercharged"}


def test_replay_detects_overspending_with_valid_hash_chain():
    lines = simulate_ledger()
    assert list_issue_kinds(recompute_hashes(edit_line(lines, 0, epsilon=20.0))) == {"overspent"}
    assert list_issue_kinds(recompute_hashes(edit_line(lines, 1, ceiling=2.0))) == {"overspent"}


@pytest.mark.parametrize(
    "line", [b"{", b"[]", b"\xff\xfe\xfd", b'{"event": "refund"}', b'{"event": "close"}', b"[" * 100_000]
)
def test_replay_reports_malformed_line(line):
    assert list_issue_kinds([line]) == list_issue_kinds([*simulate_ledger(), line]) == {"malformed"}


def test_replay_never_raises_on_invalid_field_values():
    lines = simulate_ledger("zcdp")[:4]
    for index, line in enumerate(lines):
        for key in json.loads(line):
            for value in (None, -1, 1e308, 1e-320, float("nan"), 10**400, "x", {}, {"n": 3}):
                assert list_issue_kinds(edit_line(lines, index, **{key: value})) - {"removed"} or key == "seq"


def test_status_reader_ignores_incomplete_lines(tmp_path):
    path, lines = tmp_path / "ledger.jsonl", simulate_ledger()
    reader = BudgetStatusReader(path)
    assert reader.poll_statuses() == []
    statuses = []
    with path.open("wb", buffering=0) as stream:
        for line in lines:
            before = reader.poll_statuses()
            stream.write(line[:-1])
            assert reader.poll_statuses() == before
            stream.write(b"\n")
            statuses += reader.poll_statuses()
    assert (statuses[2].spent, statuses[2].reserved) == (0, pytest.approx(7.474135))
    assert (statuses[3].answered, statuses[3].reserved, statuses[3].last_charge) == (1, 0, statuses[3].spent)
    assert (
        statuses[-1].worst_case_queries,
        statuses[-1].ceiling,
        statuses[-1].simulated,
        statuses[-1].proven,
    ) == (
        6,
        8,
        True,
        False,
    )
    assert statuses[-1] == replay(lines)[0].budget_status


def test_status_reader_resets_when_file_is_rewritten(tmp_path):
    path = tmp_path / "ledger.jsonl"
    reader = BudgetStatusReader(path)
    for lines in (
        simulate_ledger(),
        simulate_ledger()[:4],
        simulate_ledger(name="privbon") + simulate_ledger(),
    ):
        path.write_bytes(b"".join(lines))
        assert reader.poll_statuses() == [state.budget_status for state in replay(lines)]


@pytest.mark.parametrize(
    ("change", "message"), [({"format": 2}, "format 2"), ({"rule": "rdp"}, "basic, fsrc, zcdp")]
)
def test_replay_names_unsupported_format_or_rule(change, message):
    [state] = replay(edit_line(simulate_ledger(), 0, **change))
    assert state.budget_status is None
    assert message in state.issues[0].detail


def test_replay_lists_known_mechanisms_for_unknown_name():
    [state] = replay(recompute_hashes(edit_line(simulate_ledger(), 1, mechanism="laplace")))
    assert state.mechanisms == []
    assert "privbon, privitp" in state.issues[0].detail
