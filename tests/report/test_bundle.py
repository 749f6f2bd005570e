"""The anonymous bundle: anonymization, history and reproduction."""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.audit.tampering import (
    PLAN_PATH,
    RUN_DIRECTORY,
    TABLE_PATH,
    recompute_plan_digest,
    recompute_run_digests,
    replace_in_file,
)
from tests.studies import NEW_STUDY_ARGUMENTS, commit_all, run_cli, run_git

pytestmark = pytest.mark.usefixtures("no_figures")

DRAFT = "prereg/tiny/draft.toml"
NAME, EMAIL, LOGIN, HOST = "Author Fullname", "author@institute.example", "authorlogin", "labhost17"


@pytest.fixture(autouse=True)
def author(monkeypatch):
    monkeypatch.setenv("LOGNAME", LOGIN)
    monkeypatch.setattr("socket.gethostname", lambda: f"{HOST}.institute.example")
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", NAME)
        monkeypatch.setenv(f"GIT_{role}_EMAIL", EMAIL)
        monkeypatch.setenv(f"GIT_{role}_DATE", "2021-03-04T05:06:07+0545")


def create_bundle(directory, *options, name="tiny"):
    outcome = run_cli(directory, "report", name, "--bundle", "--json", *options, expected_exit_code=None)
    assert outcome.exit_code in (0, 1), outcome.stderr
    return Path(outcome.json["bundle"])


def extract_bundle(archive, directory):
    shutil.unpack_archive(archive, directory)
    return directory / archive.stem


def test_bundle_and_history_contain_no_identifiers(frozen, tmp_path):
    with (frozen / DRAFT).open("a") as draft:
        draft.write(f"# Ask {NAME} on {HOST}, in {frozen}\n")
    (frozen / "prereg/tiny/notes.txt").write_text(EMAIL)
    commit_all(frozen, f"Notes by {LOGIN}")
    run_cli(frozen, "run", "tiny")
    archive = create_bundle(frozen, "--with-history", "--with-activations")
    bundle_directory = extract_bundle(archive, tmp_path / "unpacked")
    run_git(tmp_path, "clone", "--quiet", bundle_directory / "history.bundle", "clone")
    command = ["git", "cat-file", "--batch-all-objects", "--batch"]
    objects = subprocess.run(command, cwd=tmp_path / "clone", capture_output=True, check=True).stdout
    files = [path.read_bytes() for path in bundle_directory.rglob("*") if path.is_file()]
    contents = b"".join([archive.read_bytes(), objects, *files])
    commits = [commit[:10] for commit in run_git(frozen, "rev-list", "HEAD").split()]
    for secret in (NAME, EMAIL, LOGIN, HOST, "test@example", str(tmp_path), "+0545", "notes.txt", *commits):
        assert secret.encode() not in contents, secret
    assert run_git(tmp_path / "clone", "log", "--format=%an", "--", PLAN_PATH) == "Anonymous"
    with zipfile.ZipFile(archive) as zip_file:
        assert {(entry.date_time, entry.extra) for entry in zip_file.infolist()} == {
            ((1980, 1, 1, 0, 0, 0), b"")
        }
    assert (
        run_cli(tmp_path, "audit", "--archive", archive, "--strict", "--json").json["status"]
        == "as registered"
    )


@pytest.mark.parametrize(
    "identifier",
    [NAME.upper(), "x@y.org", LOGIN, HOST, "/data/team/x.csv", "C:\\Users\\x", "`/a/b`", "see\n/a/b"],
)
def test_identifying_record_is_rejected(frozen, identifier):
    run_cli(frozen, "amend", "tiny", "--reason", f"As agreed: {identifier} .")
    stderr = run_cli(frozen, "report", "tiny", "--bundle", expected_exit_code=2).stderr
    assert "could identify you" in stderr and "v2.toml" in stderr
    assert not [*frozen.rglob("*.zip"), *frozen.glob("reports/**/*.toml")]


def test_allow_option_accepts_identifier(frozen):
    run_cli(
        frozen,
        "amend",
        "tiny",
        "--reason",
        f"{HOST} is a word; and/or see https://a.example/b/c, ./d/e and m@abc123",
    )
    assert create_bundle(frozen, "--allow", HOST).exists()


def test_identifier_in_history_is_rejected(frozen):
    replace_in_file(frozen / PLAN_PATH, "# A frozen", f"# {NAME}: a frozen")
    commit_all(frozen)
    run_git(frozen, "revert", "--no-edit", "HEAD")
    create_bundle(frozen)
    assert (
        "A committed version of"
        in run_cli(frozen, "report", "tiny", "--with-history", expected_exit_code=2).stderr
    )


def test_bundle_without_history_leaves_only_order_unchecked(finished, tmp_path):
    findings = run_cli(
        tmp_path, "audit", "--archive", create_bundle(finished), "--json", expected_exit_code=3
    ).json["findings"]
    assert [
        finding["check"] for finding in findings if finding["status"] not in ("as registered", "listed")
    ] == ["run v1-1 order"]


def test_shallow_clone_is_rejected_with_history(finished, tmp_path):
    run_git(tmp_path, "clone", "--quiet", "--depth=3", finished.as_uri(), "shallow")
    assert (
        "unshallow"
        in run_cli(tmp_path / "shallow", "report", "tiny", "--with-history", expected_exit_code=2).stderr
    )


def test_unrelated_archive_is_not_overwritten(frozen):
    archive = create_bundle(frozen)
    assert create_bundle(frozen) == archive
    archive.write_text("user content")
    run_cli(frozen, "report", "tiny", "--bundle", expected_exit_code=2)
    assert archive.read_text() == "user content"


def edit_and_rehash_plan(directory):
    replace_in_file(directory / PLAN_PATH, "min_rho = 0.4", "min_rho = 0.1")
    recompute_plan_digest(directory)
    recompute_run_digests(directory)
    commit_all(directory)


def edit_and_rehash_cell(directory):
    replace_in_file(directory / TABLE_PATH, '"dropped_items":0', '"dropped_items":1')
    recompute_run_digests(directory)
    commit_all(directory)


def drop_run_in_merge(directory):
    run_git(directory, "switch", "--quiet", "--create", "clean", "HEAD~2")
    run_git(directory, "commit", "--allow-empty", "--message", "Elsewhere")
    run_git(directory, "merge", "--strategy=ours", "--no-edit", "main")


def commit_run_before_plan(directory):
    run_git(directory, "reset", "--quiet", "HEAD~3")
    run_git(directory, "add", RUN_DIRECTORY)
    run_git(directory, "commit", "--message", "Run")
    commit_all(directory)


def squash_history(directory):
    run_git(directory, "reset", "--quiet", "HEAD~3")
    commit_all(directory)


def amend_on_parallel_branch(directory):
    """Amend on a branch that predates the run, then merge into a history with a second root."""
    run_git(directory, "switch", "--quiet", "--create", "side", "HEAD~2")
    run_cli(directory, "amend", "tiny", "--reason", "Again")
    run_git(directory, "switch", "--quiet", "--orphan", "other")
    run_git(directory, "commit", "--allow-empty", "--message", "Another root")
    for branch in ("side", "main"):
        run_git(directory, "merge", "--no-ff", "--no-edit", "--allow-unrelated-histories", branch)


@pytest.mark.parametrize(
    "modify_history",
    [
        edit_and_rehash_plan,
        edit_and_rehash_cell,
        drop_run_in_merge,
        commit_run_before_plan,
        squash_history,
        amend_on_parallel_branch,
    ],
)
def test_anonymous_history_preserves_deviations(finished, modify_history):
    def list_deviations(*options):
        findings = run_cli(finished, "audit", "--json", *options, expected_exit_code=None).json["findings"]
        return [finding for finding in findings if finding["status"] not in ("as registered", "listed")]

    modify_history(finished)
    assert list_deviations("--archive", create_bundle(finished, "--with-history")) == list_deviations() != []


def test_cells_reproduce_from_bundle_without_model(drafted, tmp_path, monkeypatch):
    """Use a SHA-256 repository with external concepts and an external model."""
    repository_root = tmp_path / "repository"
    run_git(tmp_path, "init", "--quiet", "--object-format=sha256", repository_root)
    settings = [
        option
        for option in NEW_STUDY_ARGUMENTS
        if option.startswith("--set=benchmark") or "bootstrap" in option
    ]
    inputs = ["--concepts", drafted / "concepts", "--model", drafted / "model"]
    run_cli(
        repository_root,
        "new",
        "tiny",
        "--only",
        "benchmark",
        *inputs,
        *settings,
        f"--set=hypotheses.h5.judge={json.dumps(str(drafted / 'judge'))}",
    )
    run_cli(repository_root, "freeze", "tiny")
    run_cli(repository_root, "run", "tiny")
    archive = create_bundle(repository_root, "--with-activations", "--with-history")
    run_cli(tmp_path, "audit", "--archive", archive)
    bundle_directory = extract_bundle(archive, tmp_path / "unpacked")
    assert not [
        path
        for path in bundle_directory.rglob("*")
        if path.is_file() and str(tmp_path).encode() in path.read_bytes()
    ]

    shutil.rmtree(drafted)
    monkeypatch.setenv("PROBESHIFT_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr("probeshift.models.activations.resolve_model_directory", None)
    reproduction = run_cli(bundle_directory, "reproduce", "tiny", "--sample", 100, "--json").json
    assert reproduction["agrees"] and len(reproduction["differences"]) == 10

    fits = load_file(bundle_directory / "bundled-activations/tiny/probes/model0-concept0.safetensors")
    assert not np.intersect1d(fits["seed0/training_rows"], fits["seed0/evaluation_rows"]).size
    assert np.abs(fits["seed1/logistic/weights"]).sum() > 0

    replace_in_file(bundle_directory / "bundled-activations/tiny/concepts/3.jsonl", '"text":"', '"text":"z')
    assert (
        "not what the plan froze"
        in run_cli(bundle_directory, "reproduce", "tiny", expected_exit_code=2).stderr
    )
