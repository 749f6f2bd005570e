"""An operator error that changed no result is at most listed."""

import json
import shutil
import subprocess

import pytest

from tests.audit.minimal_study import (
    RUN_DIRECTORY,
    clone_repository,
    get_listed_findings,
    reformat_json_files,
    set_draft_value,
)
from tests.audit.tampering import edit_json, edit_lines, list_findings, list_violations
from tests.audit.test_exposure import write_format_1_pilot
from tests.studies import commit_all, run_cli, run_git

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


def test_two_clones_pilots_merge_without_conflict(minimal_drafted):
    commit_all(minimal_drafted)
    clone = clone_repository(minimal_drafted)
    set_draft_value(clone, "s", "dev_fraction", 0.1)
    for directory in (minimal_drafted, clone):
        run_cli(directory, "pilot", "s")
    run_git(minimal_drafted, "pull", "--quiet", "--no-rebase", "--no-edit", clone, "main")
    run_cli(minimal_drafted, "freeze", "s")
    run_cli(minimal_drafted, "run", "s")
    assert get_listed_findings(minimal_drafted).count("pilot at") == 2


def test_conflict_markers_in_a_format_1_pilot_log_are_listed(minimal_drafted):
    directory, path = minimal_drafted, minimal_drafted / "prereg/s/pilots.jsonl"
    commit_all(directory)
    run_git(directory, "branch", "other")
    for branch, time in (("other", "2020"), ("main", "2021")):
        run_git(directory, "switch", "--quiet", branch)
        write_format_1_pilot(directory, "s", time)
    with pytest.raises(subprocess.CalledProcessError):
        run_git(directory, "merge", "other")
    commit_all(directory)
    run_cli(directory, "check", "s")
    path.write_text("".join(line for line in path.read_text().splitlines(True) if line.startswith("{")))
    commit_all(directory)
    run_cli(directory, "freeze", "s")
    run_cli(directory, "run", "s")
    listed = get_listed_findings(directory)
    assert "conflict markers" in listed and listed.count("pilot at") == 2
    edit_lines(path, lambda rows: rows[1:])
    assert "pilots" in list_violations(directory)


@pytest.mark.parametrize(
    ("operation", "targets"),
    [
        (shutil.move, {"prereg/s": "prereg/t", "runs/s": "runs/t"}),
        (shutil.copytree, {"prereg/s": "prereg/s backup", "runs/s": "runs/s backup"}),
        (shutil.copytree, {RUN_DIRECTORY: "runs/s/v1-2"}),
        (shutil.copytree, {RUN_DIRECTORY: "runs/s/v1-1 [copy]"}),
    ],
)
def test_undone_copy_or_rename_is_listed(minimal_finished, operation, targets):
    for source, target in targets.items():
        operation(minimal_finished / source, minimal_finished / target)
    commit_all(minimal_finished)
    assert list_violations(minimal_finished)
    run_git(minimal_finished, "revert", "--no-edit", "HEAD")
    assert get_listed_findings(minimal_finished).count("since undone") == len(targets)


def test_removed_copy_with_other_results_is_a_violation(minimal_finished):
    copy = shutil.copytree(minimal_finished / RUN_DIRECTORY, minimal_finished / "runs/s/v1-2")
    edit_json(copy / "results.json", lambda results: results.update(alignment=None))
    commit_all(minimal_finished)
    run_git(minimal_finished, "revert", "--no-edit", "HEAD")
    assert "run v1-2" in list_violations(minimal_finished)


def test_lfs_pointers_are_unavailable_data(finished):
    for name in ("pool.jsonl", "model/model.safetensors"):
        (finished / name).write_text(LFS_POINTER)
    assert "data :: pool.jsonl :: not available" in get_listed_findings(finished)
    assert (
        "git lfs pull"
        in run_cli(
            finished, "new", "other", "--only=alignment", "--pool=pool.jsonl", expected_exit_code=2
        ).stderr
    )


def test_stray_files_are_not_reported(minimal_finished):
    cells = minimal_finished / RUN_DIRECTORY / "cells"
    (minimal_finished / ".gitignore").write_text("scratch*\n")
    shutil.copy(cells / "pool-pool.jsonl", cells / "pool-pool (copy).jsonl")
    for name in (".ipynb_checkpoints/x.jsonl", "._x.jsonl", "scratch.jsonl", "../../figures/results.json"):
        (cells / name).parent.mkdir(exist_ok=True)
        (cells / name).write_bytes(b"\0\5\x16\7")
    assert get_listed_findings(minimal_finished) == ""


@pytest.mark.parametrize("option", ["--no-rebase", "--rebase"])
def test_identical_results_of_two_collaborators_are_listed(
    minimal_finished, minimal_frozen, monkeypatch, option
):
    for module in ("attempts", "finalize"):
        monkeypatch.setattr(
            f"probeshift.runner.{module}.get_utc_timestamp", lambda: "2999-01-01T00:00:00+00:00"
        )
    run_cli(minimal_frozen, "run", "s")
    side = "theirs" if option == "--rebase" else "ours"
    run_git(minimal_frozen, "pull", "--quiet", option, f"--strategy-option={side}", minimal_finished, "main")
    assert "2999" in json.loads((minimal_frozen / RUN_DIRECTORY / "manifest.json").read_text())["ended"]
    assert "the same plan and results" in get_listed_findings(minimal_frozen)


def test_reformatted_json_files_are_listed_and_readable(finished):
    expected = run_cli(finished, "results", "tiny", "--json").json
    reformat_json_files(finished)
    commit_all(finished)
    listed = get_listed_findings(finished)
    assert "reformatted, with the same values" in listed and "model model" in listed
    assert run_cli(finished, "results", "tiny", "--json").json == expected


def test_formatting_hook_does_not_block_a_run(minimal_frozen):
    hook = minimal_frozen / ".git/hooks/pre-commit"
    hook.parent.mkdir()
    hook.write_text(
        "#!/bin/sh\nfor name in $(git diff --cached --name-only -- '*.json'); do\n"
        "echo >> $name; git add --force $name; done\n"
    )
    hook.chmod(0o755)
    run_cli(minimal_frozen, "run", "s")
    assert "reformatted" in get_listed_findings(minimal_frozen)
    shutil.rmtree(minimal_frozen / ".git")
    run_cli(minimal_frozen, "results", "s")


def test_freeze_and_run_squashed_separately_are_as_registered(minimal_finished):
    run_git(minimal_finished, "switch", "--quiet", "--create", "trunk", "HEAD~3")
    run_git(minimal_finished, "merge", "--quiet", "--squash", "main~2")
    commit_all(minimal_finished, "Register")
    run_git(minimal_finished, "merge", "--quiet", "--squash", "main")
    commit_all(minimal_finished, "Run")
    for directory in (minimal_finished, clone_repository(minimal_finished)):
        assert get_listed_findings(directory) == ""


def test_equal_verdicts_are_not_a_difference(minimal_finished):
    run_cli(minimal_finished, "amend", "s", "--reason", "No change")
    listed = list_findings(minimal_finished, "listed", expected_exit_code=3)
    assert any(line.startswith("amendment v2 verdicts") and line.endswith("unchanged") for line in listed)
