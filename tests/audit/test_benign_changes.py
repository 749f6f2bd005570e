"""Ordinary git operations and release upgrades cause no violation."""

import re
import shutil

import pytest

from probeshift.experiments.methods import METHODS, Method
from probeshift.experiments.notes import REASON_TEMPLATES
from tests.audit.tampering import PLAN_PATH, TABLE_PATH, edit_lines, list_findings
from tests.studies import commit_all, run_cli, run_git


def is_as_registered(directory):
    return run_cli(directory, "audit", "--strict", "--json").json["status"] == "as registered"


def commit_unrelated_branch(directory, branch):
    run_git(directory, "switch", "--quiet", "--create", branch, "HEAD~3")
    (directory / "notes.txt").write_text("Other work")
    commit_all(directory)


def test_crlf_checkout_passes(finished, tmp_path):
    run_git(tmp_path, "clone", "--quiet", "--config", "core.autocrlf=true", finished, "windows")
    clone = tmp_path / "windows"
    assert b"\r\n" in (clone / PLAN_PATH).read_bytes() and b"\r\n" in (clone / TABLE_PATH).read_bytes()
    # The committed model files are converted too, unlike a real model directory outside git.
    shutil.rmtree(clone / "model")
    shutil.rmtree(clone / "judge")
    assert is_as_registered(clone)
    run_cli(clone, "results", "tiny")


def test_rebase_passes(finished):
    commit_unrelated_branch(finished, "upstream")
    run_git(finished, "rebase", "--quiet", "upstream", "main")
    assert is_as_registered(finished)


def test_merge_passes(finished):
    commit_unrelated_branch(finished, "side")
    run_git(finished, "merge", "--quiet", "--no-ff", "--message", "Merge", "main")
    assert is_as_registered(finished)


def test_worktree_subdirectory_passes(finished, tmp_path):
    run_git(finished, "worktree", "add", "--quiet", "-b", "second", tmp_path / "second")
    assert is_as_registered(tmp_path / "second/concepts")


def test_moved_repository_passes(finished, tmp_path):
    assert is_as_registered(finished.rename(tmp_path / "a new näme"))


def test_reformatted_plan_passes(finished):
    (finished / PLAN_PATH).write_text(
        "# A comment\n" + re.sub(r"(?m)^(\w+) = ", r"\1   = ", (finished / PLAN_PATH).read_text())
    )
    assert is_as_registered(finished)


def test_sha256_repository_with_version_4_index_passes(drafted):
    shutil.rmtree(drafted / ".git")
    run_git(drafted, "init", "--quiet", "--object-format=sha256")
    run_git(drafted, "config", "index.version", "4")
    run_cli(
        drafted, "new", "pools", "--only", "alignment", "--pool", "pool.jsonl", "--set", "alignment.n=[1,16]"
    )
    assert len(run_cli(drafted, "freeze", "pools", "--json").json["commit"]) == 64
    run_cli(drafted, "--no-tui", "pools")
    assert is_as_registered(drafted)


@pytest.mark.parametrize("history_loss", ["shallow", "squash", "no history"])
def test_incomplete_history_leaves_only_order_unchecked(finished, tmp_path, history_loss):
    if history_loss == "shallow":
        run_git(tmp_path, "clone", "--quiet", "--depth=1", finished.as_uri(), "shallow")
        finished = tmp_path / "shallow"
    elif history_loss == "squash":
        run_git(finished, "reset", "--quiet", "--soft", "HEAD~3")
        commit_all(finished)
    else:
        shutil.rmtree(finished / ".git")
    (unchecked_finding,) = list_findings(finished, "could not check", expected_exit_code=3)
    assert unchecked_finding.startswith("run v1-1 order")
    assert any("cells" in line for line in list_findings(finished, "as registered", expected_exit_code=3))


def test_cherry_picked_freeze_passes(finished):
    run_git(finished, "switch", "--quiet", "--create", "upstream", "HEAD~3")
    run_git(finished, "cherry-pick", "-x", "main~2")
    branch_heads = run_git(finished, "rev-parse", "upstream", "main").split()
    for parents in (branch_heads, branch_heads[::-1]):
        run_git(finished, "switch", "--quiet", "--detach", parents[0])
        run_git(finished, "merge", "--quiet", "--message", "Merge", parents[1])
        assert is_as_registered(finished)


def test_modified_and_restored_cell_is_listed(finished):
    edit_lines(finished / TABLE_PATH, lambda rows: rows[1:])
    commit_all(finished)
    run_git(finished, "revert", "--no-edit", "HEAD")
    assert "but is intact now" in list_findings(finished, "listed", "--strict", expected_exit_code=0)[0]


def test_reworded_note_and_new_method_pass_but_changed_verdict_fails(finished, monkeypatch):
    monkeypatch.setitem(REASON_TEMPLATES._components, "h5.pending", "Ratings are outstanding.")
    assert "outstanding" in run_cli(finished, "results", "tiny", "--json").stdout
    assert not list_findings(finished, "listed", "--strict", expected_exit_code=0)
    monkeypatch.setitem(METHODS, 2, Method(2))
    assert is_as_registered(finished)
    monkeypatch.setattr(
        "probeshift.experiments.probe_stability.analysis.hypotheses.h5.H5.evaluate",
        lambda self, context: self.build_not_evaluable_outcome(context.plan, "Changed."),
    )
    assert any("verdict" in line for line in list_findings(finished, "violation", expected_exit_code=1))


def test_git_dir_variable_does_not_redirect_audit(finished, drafted, tmp_path, monkeypatch):
    head = run_git(drafted, "rev-parse", "HEAD")
    run_git(finished, "bundle", "create", "--quiet", "history.bundle", "HEAD")
    archive = shutil.make_archive(tmp_path / "study", "zip", finished)
    for options in ([], ["--archive", archive]):
        with monkeypatch.context() as patch:
            patch.setenv("GIT_DIR", str(drafted / ".git"))
            run_cli(finished, "audit", "--strict", *options)
    assert run_git(drafted, "rev-parse", "HEAD") == head
