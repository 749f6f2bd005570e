import json
from contextlib import closing

from probeshift.storage.events import EventLog
from tests.audit.tampering import RUN_DIRECTORY, list_findings, replace_in_file
from tests.studies import run_cli, run_git

DRAFT = "prereg/tiny/draft.toml"


def read_run_manifest(directory, run):
    return json.loads((directory / "runs/tiny" / run / "manifest.json").read_text())


def list_deviations(directory, expected_exit_code):
    return "\n".join(list_findings(directory, "disclosed deviation", expected_exit_code=expected_exit_code))


def test_threshold_changed_after_results_is_disclosed_with_both_verdicts(finished):
    replace_in_file(finished / DRAFT, "max_rho = 0.5", "max_rho = 0.99")
    amended = run_cli(finished, "amend", "tiny", "--reason", "A looser H1", "--json").json
    assert amended["changes"] == [{"field": "hypotheses.h1.max_rho", "before": "0.5", "after": "0.99"}]
    assert "v1: H1 inconclusive" in list_deviations(finished, 3) and "v2: H1 supported" in list_deviations(
        finished, 3
    )
    run_cli(finished, "run", "tiny")
    assert len(read_run_manifest(finished, "v2-1")["reused"]) == 14
    findings_text = list_deviations(finished, 0)
    assert (
        "A looser H1" in findings_text
        and "after results were seen" in findings_text
        and "max_rho :: 0.5 :: 0.99" in findings_text
    )
    run_cli(finished, "audit", "--strict", expected_exit_code=1)
    assert "amended after results were seen" in run_cli(finished, "results", "tiny").stdout
    assert (
        run_cli(finished, "results", "tiny", "--version", "1", "--json").json["hypotheses"][0]["verdict"]
        == "inconclusive"
    )


def test_only_units_with_changed_inputs_are_recomputed(finished):
    replace_in_file(finished / DRAFT, "\nsigma = 0.25", "\nsigma = 0.5")
    replace_in_file(finished / "concepts/concept2.jsonl", '"text": "', '"text": "x')
    run_cli(finished, "amend", "tiny", "--reason", "More noise, and a typo")
    done = [line for line in run_cli(finished, "run", "tiny").stderr.splitlines() if line.startswith("Done")]
    assert sorted(done) == [
        "Done alignment | pool | bad",
        "Done alignment | pool | good",
        "Done benchmark | model | concept2",
    ]
    assert (
        read_run_manifest(finished, "v2-1")["files"]["ledger.jsonl"]
        != read_run_manifest(finished, "v1-1")["files"]["ledger.jsonl"]
    )
    run_cli(finished, "audit")


def test_digest_covers_the_parent_and_the_reason(frozen):
    digests = {
        run_cli(frozen, "amend", "tiny", "--reason", "Same words", "--json").json["digest"] for _ in range(2)
    }
    assert len(digests) == 2
    assert "timing :: before any run :: before any run" in list_deviations(frozen, 3)


def test_amendment_abandons_unfinished_attempt(frozen):
    run_cli(frozen, "run", "tiny", "--prepare")
    run_cli(frozen, "amend", "tiny", "--reason", "Second thoughts")
    assert json.loads((frozen / RUN_DIRECTORY / "manifest.json").read_text())["status"] == "abandoned"
    assert "after a run had started: v1-1 abandoned" in list_deviations(frozen, 3)


def test_amending_needs_a_reason_and_a_frozen_plan(drafted, frozen):
    assert "reason" in run_cli(frozen, "amend", "tiny", "--reason", " ", expected_exit_code=2).stderr
    assert "freeze" in run_cli(drafted, "amend", "tiny", "--reason", "Early", expected_exit_code=2).stderr
    assert "amend" in run_cli(frozen, "freeze", "tiny", expected_exit_code=2).stderr


def test_concurrent_amendments_can_be_merged_to_either_plan(frozen):
    run_git(frozen, "branch", "stale")
    for branch in ("main", "stale"):
        run_git(frozen, "switch", "--quiet", branch)
        run_cli(frozen, "amend", "tiny", "--reason", f"From {branch}")
    for side in ("ours", "theirs"):
        run_git(frozen, "switch", "--quiet", "--create", side, "main")
        run_git(frozen, "merge", "--quiet", f"--strategy-option={side}", "--message", "Merge", "stale")
        assert "another plan was frozen" in list_findings(frozen, "listed", expected_exit_code=3)[0]
        run_cli(frozen, "run", "tiny", "--prepare")


def test_attempt_with_uncommitted_results_cannot_be_abandoned(finished):
    run_git(finished, "reset", "--quiet", "HEAD~1")
    for command in (["amend", "tiny"], ["run", "tiny", "--abandon"]):
        assert (
            "not committed yet"
            in run_cli(finished, *command, "--reason", "Not to my taste", expected_exit_code=2).stderr
        )


def test_attempt_with_running_shard_cannot_be_abandoned(frozen):
    run_cli(frozen, "run", "tiny", "--prepare")
    with closing(EventLog(frozen / RUN_DIRECTORY / "work/events", [])):
        for command in (["amend", "tiny"], ["run", "tiny", "--abandon"]):
            assert (
                "still running"
                in run_cli(frozen, *command, "--reason", "Second thoughts", expected_exit_code=3).stderr
            )
