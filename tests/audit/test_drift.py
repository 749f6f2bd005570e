"""Each kind of deviation from the plan, made in a real repository."""

import json
import shutil

import pytest

from probeshift.privacy.ledger import build_entry, parse_entry
from tests.audit.tampering import (
    CELL_ID,
    LEDGER_PATH,
    PLAN_PATH,
    RUN_DIRECTORY,
    TABLE_PATH,
    edit_json,
    edit_lines,
    list_findings,
    list_violations,
    recompute_plan_digest,
    recompute_run_digests,
    remove_history,
    replace_in_file,
)
from tests.studies import commit_all, run_cli, run_git


def test_unmodified_study_passes_and_audit_prints_limitations(finished):
    assert run_cli(finished, "audit", "--strict", "--json").json["status"] == "as registered"
    assert "runs made elsewhere" in run_cli(finished, "audit", "tiny").stdout
    assert run_git(finished, "status", "--porcelain") == ""


@pytest.mark.parametrize("recompute_digests", [False, True])
def test_edited_threshold_is_reported_with_both_values(finished, recompute_digests):
    replace_in_file(finished / PLAN_PATH, "min_rho = 0.4", "min_rho = 0.1")
    if recompute_digests:
        recompute_plan_digest(finished)
        recompute_run_digests(finished)
        commit_all(finished)
    assert "hypotheses.h2.min_rho :: 0.4 :: 0.1" in list_violations(finished)
    run_cli(finished, "run", "tiny", expected_exit_code=2)
    assert run_cli(finished, "results", "tiny", expected_exit_code=None).exit_code in (2, 3)


def test_deleted_plan_is_a_violation(finished):
    run_git(finished, "rm", "--quiet", PLAN_PATH)
    commit_all(finished)
    assert "deleted" in list_violations(finished)


@pytest.mark.parametrize("recompute_digests", [False, True])
def test_edited_cell_is_reported_with_both_values(finished, recompute_digests):
    def edit_rows(rows):
        next(row for row in rows if row["cell"] == CELL_ID)["ood_accuracy"][1] = 0.123

    edit_lines(finished / TABLE_PATH, edit_rows)
    if recompute_digests:
        recompute_run_digests(finished)
        commit_all(finished)
    line = next(
        line for line in list_violations(finished).splitlines() if f"{CELL_ID}.ood_accuracy[1]" in line
    )
    assert line.endswith(":: 0.123")


@pytest.mark.parametrize(
    ("edit", "expected_message"),
    [
        (lambda rows: [row for row in rows if row["cell"] != CELL_ID], f"{CELL_ID} :: one row :: missing"),
        (
            lambda rows: rows + [row for row in rows if row["cell"] == CELL_ID],
            f"{CELL_ID} :: one row :: duplicated",
        ),
        (lambda rows: [*rows, rows[0] | {"cell": "extra"}], "extra :: not in the grid :: added"),
        (
            lambda rows: [row | {"shift": "paraphrase"} if row["cell"] == CELL_ID else row for row in rows],
            "another cell",
        ),
        (
            lambda rows: [row | {"ood_accuracy": [1.0]} if row["cell"] == CELL_ID else row for row in rows],
            "2 seeds",
        ),
        (
            lambda rows: [row | {"ood_accuracy": [0, 0]} if row["cell"] == CELL_ID else row for row in rows],
            "summary",
        ),
    ],
)
def test_grid_is_checked_even_without_history(finished, edit, expected_message):
    edit_lines(finished / TABLE_PATH, edit)
    remove_history(finished)
    assert expected_message in list_violations(finished)


def test_added_table_is_a_violation(finished):
    (finished / RUN_DIRECTORY / "cells/more.jsonl").write_text("")
    assert "cells/more.jsonl :: no such file :: added" in list_violations(finished)


def test_edited_verdict_is_recomputed(finished):
    edit_json(
        finished / RUN_DIRECTORY / "results.json",
        lambda results: results["benchmark"]["hypotheses"][1].update(verdict="supported"),
    )
    assert "not what the run stored" in run_cli(finished, "results", "tiny", expected_exit_code=2).stderr
    remove_history(finished)
    assert 'hypotheses[H2].verdict :: "inconclusive" :: "supported"' in list_violations(finished)


def test_run_committed_before_its_plan_is_not_covered(finished):
    shutil.rmtree(finished / ".git")
    run_git(finished, "init", "--quiet")
    run_git(finished, "add", "runs")
    run_git(finished, "commit", "--quiet", "--message", "Results first")
    commit_all(finished)
    assert "no earlier freeze covers this run" in list_violations(finished)


@pytest.mark.parametrize("name", ["v2-1", "best"])
def test_run_of_no_frozen_version_is_not_covered(finished, name):
    shutil.copytree(finished / RUN_DIRECTORY, finished / "runs/tiny" / name)
    assert "no freeze covers this run" in list_violations(finished)


def test_later_attempt_cannot_replace_first(finished):
    shutil.copytree(finished / RUN_DIRECTORY, finished / "runs/tiny/v1-2")
    edit_json(finished / "runs/tiny/v1-2/manifest.json", lambda manifest: manifest.update(run="v1-2"))
    edit_json(
        finished / RUN_DIRECTORY / "manifest.json", lambda manifest: manifest.update(status="abandoned")
    )
    commit_all(finished)
    violations = list_violations(finished)
    assert 'manifest: status :: "complete" :: "abandoned"' in violations
    assert "only the first complete attempt counts" in violations


def test_deleted_run_is_a_violation_and_cannot_be_rerun(finished):
    shutil.rmtree(finished / "runs")
    commit_all(finished)
    assert "run v1-1 :: a committed run is never deleted :: deleted" in list_violations(finished)
    assert "missing" in run_cli(finished, "run", "tiny", expected_exit_code=2).stderr


def test_run_dropped_by_merge_is_a_violation(finished):
    run_git(finished, "branch", "with-run")
    run_git(finished, "reset", "--quiet", "--hard", "HEAD~2")
    run_git(finished, "merge", "--quiet", "--no-ff", "--strategy=ours", "--message", "Merge", "with-run")
    assert "deleted" in list_violations(finished)


def test_deleted_study_is_a_violation(finished):
    run_git(finished, "rm", "--quiet", "-r", "prereg", "runs")
    commit_all(finished)
    assert "deleted" in list_violations(finished)


def rebuild_hash_chain(rows):
    """Recompute the hash chain of modified entries, so that only their values are invalid."""
    entries, previous_hash, seq = [], "", 0
    for row in rows:
        if row["event"] == "open":
            previous_hash, seq = "", 0
        entry = build_entry(parse_entry(json.dumps(row)).event, seq, previous_hash)
        entries.append(json.loads(entry.to_json_line()))
        previous_hash, seq = entry.hash, seq + 1
    return entries


def edit_first_event(rows, event, **values):
    index = next(index for index, row in enumerate(rows) if row["event"] == event)
    return rebuild_hash_chain([*rows[:index], rows[index] | values, *rows[index + 1 :]])


@pytest.mark.parametrize(
    ("edit", "expected_message"),
    [
        (lambda rows: rows[:4] + rows[6:], "removed"),
        (lambda rows: rows[:2] + rows[4:6] + rows[2:4] + rows[6:], "reordered"),
        (lambda rows: edit_first_event(rows, "settle", charge=0.1), "undercharged"),
        (lambda rows: edit_first_event(rows, "open", epsilon=2.0), "overspent"),
        (lambda rows: edit_first_event(rows, "open", epsilon=500.0), "epsilon :: 20.0 :: 500.0"),
        (
            lambda rows: edit_first_event(rows, "use", parameters={"sensitivity": 0.01, "sigma": 0.25}),
            "mechanism and ceiling",
        ),
        (lambda rows: rows[[row["event"] for row in rows].index("close") + 1 :], "ledger list"),
    ],
)
def test_ledger_is_replayed_even_without_history(finished, edit, expected_message):
    edit_lines(finished / LEDGER_PATH, edit)
    remove_history(finished)
    assert expected_message in list_violations(finished)


def test_changed_data_blocks_run_and_is_a_violation(frozen):
    replace_in_file(frozen / "concepts/concept3.jsonl", '"text": "', '"text": "x')
    assert "concept3" in run_cli(frozen, "run", "tiny", expected_exit_code=2).stderr
    assert not (frozen / "runs").exists()
    assert "data concepts/concept3.jsonl :: sha256:" in list_violations(frozen)


def test_changed_model_blocks_run_and_is_a_violation(frozen):
    replace_in_file(frozen / "model/config.json", '"initializer_range": 0.2', '"initializer_range": 0.3')
    assert "has changed" in run_cli(frozen, "run", "tiny", expected_exit_code=2).stderr
    assert "model model :: sha256:" in list_violations(frozen)


def test_other_versions_and_other_plans_are_listed(finished, monkeypatch):
    run_cli(finished, "new", "other", "--only", "alignment", "--pool", "pool.jsonl")
    run_cli(finished, "freeze", "other")
    monkeypatch.setattr("probeshift.storage.manifest.__version__", "9.9")
    listed = "\n".join(list_findings(finished, "listed", "tiny", "--strict", expected_exit_code=0))
    assert "other plans in the history :: tiny :: other" in listed
    assert "probeshift 9.9 in this audit" in listed


def test_study_that_has_not_run_is_incomplete(drafted, frozen):
    assert list_findings(drafted, "could not check", expected_exit_code=3) == [
        "plan :: a frozen plan :: none"
    ]
    assert list_findings(frozen, "could not check", expected_exit_code=3) == [
        "run of v1 :: a complete run :: none yet"
    ]


def discard_first_attempt(directory, status):
    """Commit the first attempt's results under a manifest with `status`, then complete a second attempt."""
    run_git(directory, "reset", "--quiet", "HEAD~1")
    complete = json.loads((directory / RUN_DIRECTORY / "manifest.json").read_text())
    second_run = shutil.copytree(directory / RUN_DIRECTORY, directory / "runs/tiny/v1-2")
    run_git(directory, "checkout", "--quiet", "--", RUN_DIRECTORY)
    (second_run / "manifest.json").write_text(
        (directory / RUN_DIRECTORY / "manifest.json").read_text().replace("v1-1", "v1-2")
    )
    edit_json(directory / RUN_DIRECTORY / "manifest.json", lambda manifest: manifest.update(status=status))
    run_git(directory, "add", RUN_DIRECTORY, second_run / "manifest.json")
    run_git(directory, "commit", "--quiet", "--message", "Start again")
    (second_run / "manifest.json").write_text(json.dumps(complete | {"run": "v1-2"}))
    run_git(
        directory,
        "rm",
        "--quiet",
        "-r",
        f"{RUN_DIRECTORY}/cells",
        f"{RUN_DIRECTORY}/results.json",
        LEDGER_PATH,
    )
    commit_all(directory)


@pytest.mark.parametrize("status", ["abandoned", "started"])
def test_unfinished_attempt_with_results_is_a_violation(finished, status):
    discard_first_attempt(finished, status)
    assert list_violations(finished).endswith(f"{status}, yet it has stored results.json")


def test_results_without_a_manifest_are_a_violation(finished):
    shutil.copytree(
        finished / RUN_DIRECTORY, finished / "runs/tiny/v1-2", ignore=shutil.ignore_patterns("manifest.*")
    )
    assert "run v1-2 manifest :: a manifest beside the results :: missing" in list_violations(finished)


def test_other_results_committed_before_the_reported_ones_are_a_violation(finished):
    reported = run_git(finished, "rev-parse", "HEAD")
    run_git(finished, "reset", "--quiet", "HEAD~1")
    edit_lines(finished / TABLE_PATH, lambda rows: rows[1:])
    run_git(finished, "add", TABLE_PATH)
    run_git(finished, "commit", "--quiet", "--message", "A first try")
    run_git(finished, "checkout", "--quiet", reported, "--", RUN_DIRECTORY)
    commit_all(finished)
    assert "had stored other results before" in list_violations(finished)


def test_results_made_on_a_branch_without_the_plan_are_not_covered(finished):
    reported = run_git(finished, "rev-parse", "HEAD")
    run_git(finished, "switch", "--quiet", "--create", "early", "HEAD~3")
    run_git(finished, "checkout", "--quiet", reported, "--", RUN_DIRECTORY)
    commit_all(finished)
    run_git(finished, "switch", "--quiet", "--create", "late", f"{reported}~1")
    run_git(finished, "merge", "--quiet", "--strategy-option=theirs", "--message", "Merge", "early")
    assert "no earlier freeze covers this run" in list_violations(finished)


def test_abandonment_on_other_branch_does_not_override_completion(finished):
    run_git(finished, "switch", "--quiet", "--create", "other", "HEAD~1")
    edit_json(
        finished / RUN_DIRECTORY / "manifest.json",
        lambda manifest: manifest.update(status="abandoned", ended="2000"),
    )
    commit_all(finished)
    run_git(finished, "merge", "--quiet", "--strategy=ours", "--message", "Merge", "main")
    assert 'status :: "complete" :: "abandoned"' in list_violations(finished)


@pytest.mark.parametrize("setting", ["log.follow=true", "log.diffMerges=off", "diff.renames=copies"])
def test_git_configuration_does_not_hide_plan_edit(finished, setting):
    run_git(finished, "config", *setting.split("="))
    run_git(finished, "switch", "--quiet", "--create", "side", "HEAD~3")
    run_git(finished, "commit", "--quiet", "--allow-empty", "--message", "Other work")
    run_git(finished, "merge", "--quiet", "--no-ff", "--no-commit", "main")
    replace_in_file(finished / PLAN_PATH, "min_rho = 0.4", "min_rho = 0.1")
    recompute_plan_digest(finished)
    commit_all(finished)
    assert (
        "not the plan that was first committed"
        in run_cli(finished, "run", "tiny", expected_exit_code=2).stderr
    )
    run_git(finished, "checkout", "--quiet", "main", "--", PLAN_PATH)
    commit_all(finished)
    assert "edited, since restored" in list_findings(finished, "listed", expected_exit_code=0)[0]


def test_renamed_study_is_a_violation_and_does_not_run(frozen):
    run_git(frozen, "mv", "prereg/tiny", "prereg/renamed")
    commit_all(frozen)
    assert "cannot be renamed" in run_cli(frozen, "run", "renamed", expected_exit_code=2).stderr
    assert "name :: tiny v1 :: renamed v1" in list_violations(frozen)
    assert (
        "already contains a study named tiny"
        in run_cli(frozen, "new", "tiny", "--only=alignment", expected_exit_code=2).stderr
    )


@pytest.mark.parametrize("line", ["seed = " + "9" * 400, "seed = " + "9" * 5000, "seed = " + "[" * 5000])
def test_oversized_plan_value_is_a_violation(finished, line):
    replace_in_file(finished / PLAN_PATH, "\nseed = 0", f"\n{line}")
    assert "plan v1" in list_violations(finished)
