"""Subdirectories, moved or untracked data, and interrupted commands."""

import errno
import shutil
import subprocess
import sys

import pytest

from probeshift.storage.paths import create_ignored_directory
from tests.audit.minimal_study import (
    RUN_DIRECTORY,
    build_minimal_rows,
    clone_repository,
    complete_study,
    create_study,
    get_deviations,
    get_listed_findings,
    write_pool,
)
from tests.audit.tampering import edit_lines, list_findings, list_violations
from tests.audit.test_exposure import explore_rows
from tests.studies import NEW_STUDY_ARGUMENTS, commit_all, run_cli, run_git


def test_project_in_a_subdirectory(tmp_path):
    project = tmp_path / "monorepo/papers/probes"
    write_pool(project / "data/pool.jsonl")
    run_git(tmp_path, "init", "--quiet", "monorepo")
    commit_all(project)
    complete_study(project, "s", pool="data/pool.jsonl")
    assert sorted(path.name for path in (tmp_path / "monorepo").iterdir()) == [".git", "papers"]
    assert get_listed_findings(project / "data") == ""
    run_cli(project / "data", "amend", "s", "--reason", "Again")
    run_cli(project, "run", "s")
    assert "after results were seen" in get_deviations(
        clone_repository(tmp_path / "monorepo") / "papers/probes"
    )
    edit_lines(project / RUN_DIRECTORY / "cells/pool-pool.jsonl", lambda rows: rows[1:])
    assert "missing" in list_violations(project)


@pytest.mark.parametrize("is_same_data", [True, False])
def test_run_of_a_deleted_project_counts_only_on_the_same_rows(tmp_path, is_same_data):
    old, new = tmp_path / "old", tmp_path / "new"
    run_git(tmp_path, "init", "--quiet")
    write_pool(old / "pool.jsonl")
    complete_study(old, "s")
    shutil.rmtree(old)
    prefix = "" if is_same_data else "Another "
    write_pool(new / "pool.jsonl", [row | {"prompt": prefix + row["prompt"]} for row in build_minimal_rows()])
    commit_all(tmp_path)
    complete_study(new, "s", seed=3)
    if is_same_data:
        assert "run v1-1 of s in another project" in get_deviations(new)
    else:
        assert get_listed_findings(new) == ""


def test_exploration_recorded_at_the_root_reaches_a_subdirectory(drafted, tmp_path):
    shutil.rmtree(drafted / ".git")
    shutil.rmtree(drafted / "prereg")
    run_git(tmp_path, "init", "--quiet")
    explore_rows(drafted / "concepts", 0)
    run_cli(drafted, *NEW_STUDY_ARGUMENTS)
    run_cli(drafted, "freeze", "tiny")
    assert "concept0" in list_findings(drafted, "disclosed deviation", expected_exit_code=3)[0]


def test_freeze_reports_uncommitted_data(minimal_drafted):
    assert "does not commit" not in run_cli(minimal_drafted, "freeze", "s").stderr
    write_pool(minimal_drafted / "untracked.jsonl")
    create_study(minimal_drafted, "t", pool="untracked.jsonl")
    assert "Freezing does not commit untracked.jsonl" in run_cli(minimal_drafted, "freeze", "t").stderr


def test_data_moved_within_the_repository_can_be_located(minimal_finished):
    (minimal_finished / "data").mkdir()
    run_git(minimal_finished, "mv", "pool.jsonl", "data/renamed.jsonl")
    assert "data locate" in run_cli(minimal_finished, "reproduce", "s", expected_exit_code=2).stderr
    run_cli(minimal_finished, "data", "locate", "s", "data")
    run_cli(minimal_finished, "reproduce", "s")
    assert get_listed_findings(minimal_finished) == ""


def test_internal_error_has_its_own_exit_code(minimal_finished, monkeypatch):
    monkeypatch.setattr("probeshift.audit.study.check_plans", None)
    assert "TypeError" in run_cli(minimal_finished, "audit", expected_exit_code=5).stderr


def test_run_killed_before_its_final_commit_is_not_complete(minimal_finished):
    run_git(minimal_finished, "reset", "--quiet", "HEAD~1")
    (status,) = run_cli(minimal_finished, "status", "--json").json["studies"]
    assert (status["state"], status["next_step"]) == ("stopped", "probeshift run s")
    assert run_cli(minimal_finished, "run", "s", "--json").json["state"] == "complete"
    assert get_listed_findings(minimal_finished) == ""


def test_git_does_not_see_the_temporary_file_of_a_killed_write(minimal_finished):
    script = (
        "import os, pathlib, probeshift.files\n"
        "os.fsync = lambda descriptor: os.kill(os.getpid(), 9)\n"
        f"probeshift.files.write_atomically(pathlib.Path('{RUN_DIRECTORY}/results.json'), 'partial')"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=minimal_finished, check=False).returncode == -9
    assert list((minimal_finished / RUN_DIRECTORY).glob(".*.partial"))
    assert run_git(minimal_finished, "status", "--porcelain", "--untracked-files=all") == ""
    assert run_git(minimal_finished, "add", "--all", "--dry-run") == ""
    assert get_listed_findings(minimal_finished) == ""


def test_full_disk_does_not_leave_a_directory_unignored(minimal_frozen, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    directory = minimal_frozen / "prereg/s/local"
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr("os.fsync", raise_disk_full)
        create_ignored_directory(directory)
    assert list(directory.iterdir()) == []
    (directory / ".gitignore").touch()
    run_cli(minimal_frozen, "run", "s", "--prepare")
    assert run_git(minimal_frozen, "status", "--porcelain") == ""
