import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import tomllib

import pytest

from probeshift.plan.schema import Plan
from tests.audit.tampering import PLAN_PATH, replace_in_file
from tests.studies import build_concept_rows, commit_all, run_cli, run_git, write_jsonl

DRAFT = "prereg/tiny/draft.toml"


def install_hook(directory, script):
    path = directory / ".git/hooks/pre-commit"
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def get_git_state(directory):
    return run_git(directory, "rev-parse", "HEAD"), run_git(
        directory, "status", "--porcelain", "--untracked-files=all"
    )


def get_freeze_error(directory):
    """Return the error of a failed freeze, after asserting that the repository is unchanged."""
    before = get_git_state(directory)
    message = run_cli(directory, "freeze", "tiny", expected_exit_code=2).stderr
    assert get_git_state(directory) == before and not (directory / PLAN_PATH).exists()
    return message


def test_frozen_plan_contains_every_setting_and_a_verifiable_digest(frozen):
    document = tomllib.loads((frozen / PLAN_PATH).read_text())
    assert Plan.model_validate(document).model_dump(mode="json", exclude_none=True) == document

    def parse_integral_float(text):
        return int(float(text)) if float(text).is_integer() else float(text)

    digest = document.pop("digest")
    plain = json.loads(json.dumps(document), parse_float=parse_integral_float)
    canonical = json.dumps(plain, sort_keys=True, separators=(",", ":")).replace("1e-06", "0.000001")
    assert digest == "sha256:" + hashlib.sha256(canonical.encode()).hexdigest()


def test_windows_draft_freezes_to_the_same_digest(drafted, frozen):
    text = (drafted / DRAFT).read_text().replace('"concepts/concept1.jsonl"', "'concepts\\concept1.jsonl'")
    (drafted / DRAFT).write_bytes(
        ("\ufeff" + text.replace("epsilon = 20.0", "epsilon = 20").replace("\n", "\r\n")).encode()
    )
    assert (
        run_cli(drafted, "freeze", "tiny", "--json").json["digest"]
        == tomllib.loads((frozen / PLAN_PATH).read_text())["digest"]
    )


def test_staged_work_is_untouched(drafted):
    (drafted / "mine.txt").write_text("staged")
    run_git(drafted, "add", "mine.txt")
    (drafted / "mine.txt").write_text("edited since")
    run_cli(drafted, "freeze", "tiny")
    committed_names = run_git(drafted, "show", "--name-only", "--format=").split()
    assert [name for name in committed_names if "/_exposure/" not in name] == [DRAFT, PLAN_PATH]
    assert run_git(drafted, "show", ":mine.txt") == "staged"
    assert run_git(drafted, "status", "--porcelain") == "AM mine.txt"


def test_ignored_runs_directory_is_committed(frozen):
    (frozen / ".gitignore").write_text("runs/\n*.jsonl\n")
    commit_all(frozen)
    run_cli(frozen, "--no-tui")
    tracked = run_git(frozen, "ls-files", "runs").split()
    assert "runs/tiny/v1-1/ledger.jsonl" in tracked and not any("/work/" in name for name in tracked)


def test_failing_hook_rolls_back_freeze(drafted):
    install_hook(drafted, "echo lint failed >&2; exit 1")
    assert "lint failed" in get_freeze_error(drafted)


def test_hook_that_reformats_the_plan_is_accepted(drafted):
    install_hook(drafted, f"echo '# formatted' >> {PLAN_PATH}; git add {PLAN_PATH}")
    run_cli(drafted, "freeze", "tiny")
    assert run_git(drafted, "show", f"HEAD:{PLAN_PATH}").endswith("# formatted")
    assert run_git(drafted, "status", "--porcelain") == ""


@pytest.mark.parametrize(
    "script", [f"echo 'extra = 1' >> {PLAN_PATH}; git add {PLAN_PATH}", "git add --force .git/../secret"]
)
def test_hook_that_changes_the_commit_is_undone(drafted, script):
    (drafted / "secret").write_text("not ours")
    install_hook(drafted, script.replace(".git/../", ""))
    assert "hook" in get_freeze_error(drafted)


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs ssh-keygen")
def test_commit_signing_setting_is_applied(drafted, tmp_path):
    for key, value in {
        "commit.gpgsign": "true",
        "gpg.format": "ssh",
        "user.signingkey": tmp_path / "key",
    }.items():
        run_git(drafted, "config", key, value)
    get_freeze_error(drafted)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    run_cli(drafted, "freeze", "tiny")
    assert "SSH SIGNATURE" in run_git(drafted, "cat-file", "commit", "HEAD")


def test_freeze_waits_for_index_lock(drafted):
    lock = drafted / ".git/index.lock"
    lock.touch()
    threading.Timer(1, lock.unlink).start()
    run_cli(drafted, "freeze", "tiny")
    assert run_git(drafted, "status", "--porcelain") == ""


def test_shift_whose_every_rewrite_was_filtered_out_is_not_measurable(drafted):
    verdicts = (
        row | {"entailed": False} if row["shift"] == "length" else row for row in build_concept_rows(0)
    )
    write_jsonl(drafted / "concepts/concept0.jsonl", verdicts)
    run_cli(drafted, "freeze", "tiny")
    cells = run_cli(drafted, "--no-tui", "--json").json["cells"]
    assert {c["accuracy_drop"] for c in cells if (c["concept"], c["shift"]) == ("concept0", "length")} == {
        None
    }


def test_model_that_cannot_be_probed_is_rejected_before_it_is_frozen(drafted):
    replace_in_file(drafted / "model/config.json", "{", '{"is_encoder_decoder": true,')
    assert "encoder-decoder" in get_freeze_error(drafted)


def test_concept_without_shifts_warns_with_hint(drafted):
    write_jsonl(
        drafted / "concepts/concept0.jsonl", (row for row in build_concept_rows(0) if row["shift"] == "none")
    )
    assert "concept0 has no shifted rows" in run_cli(drafted, "check", "tiny").stderr


def test_detached_head_is_rejected(drafted):
    run_git(drafted, "switch", "--quiet", "--detach")
    assert "git switch" in get_freeze_error(drafted)


def test_missing_identity_is_explained(drafted, monkeypatch, tmp_path):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "none"))
    assert "user.email" in get_freeze_error(drafted)


def test_concurrent_freezes_create_one_commit(drafted):
    command = [sys.executable, "-m", "probeshift", "freeze", "tiny"]
    processes = [
        subprocess.Popen(command, cwd=drafted, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        for _ in "ab"
    ]
    assert sorted(process.wait() for process in processes) == [0, 2]
    assert run_git(drafted, "rev-list", "--count", "HEAD") == "2"


def test_freeze_killed_before_its_commit_can_be_repeated(drafted, frozen):
    shutil.copy(frozen / PLAN_PATH, drafted / PLAN_PATH)
    assert "never committed" in run_cli(drafted, "run", "tiny", expected_exit_code=2).stderr
    run_cli(drafted, "freeze", "tiny")
    assert run_git(drafted, "status", "--porcelain") == ""


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("min_rho =", "min_rh =", "hypotheses.h2.min_rh: unknown key; did you mean min_rho?"),
        ("min_rho = 0.4", 'min_rho = "0.4"', "hypotheses.h2.min_rho: should be a valid number"),
        ("min_rho = 0.4", "min_rho = nan", "hypotheses.h2.min_rho"),
        ("min_rho = 0.4", "min_rho = 0,4", "not valid TOML"),
        ("\nseed = 0", "\nseed = 9007199254740992", "seed"),
        ("\nsigma = 0.25", "\nsigma = 0.01", "privacy.privbon.sigma to at least 0.2"),
        ("epsilon = 20.0", "epsilon = 2.0", "admits no privitp query"),
        ('"concept2"', '"concept22"', "benchmark.dev_concepts lists concept22"),
        ("concepts/concept1.jsonl", "concepts/gone.jsonl", "concepts/gone.jsonl"),
        ("concepts/concept1.jsonl", "concepts/concept0.jsonl", "more than one concept0"),
        ('models = ["model"]', 'models = ["./nowhere"]', "no model directory"),
    ],
)
def test_invalid_draft_error_names_the_field(drafted, old, new, expected_message):
    replace_in_file(drafted / DRAFT, old, new)
    assert expected_message in get_freeze_error(drafted)
    assert expected_message in run_cli(drafted, "check", "tiny", expected_exit_code=2).stderr


@pytest.mark.parametrize(
    ("edit", "expected_message"),
    [
        (lambda row: row | {"shift": "typos"} if row["shift"] == "length" else row, "also the scored shift"),
        (
            lambda row: row | {"entailed": True, "filtered_by": "judge"} if row["shift"] != "none" else row,
            "h5.judge",
        ),
    ],
)
def test_data_that_would_make_a_test_circular_is_rejected(drafted, edit, expected_message):
    write_jsonl(drafted / "concepts/concept0.jsonl", map(edit, build_concept_rows(0)))
    assert expected_message in get_freeze_error(drafted)


def test_text_on_both_sides_of_the_dev_split_is_rejected(drafted):
    write_jsonl(drafted / "concepts/concept0.jsonl", build_concept_rows(2))
    assert "dev concept concept2 and the held-out concept concept0" in get_freeze_error(drafted)


def test_small_study_is_frozen_with_warnings_and_runs(drafted):
    run_cli(
        drafted,
        "new",
        "one",
        "--only",
        "benchmark",
        "--concepts",
        "concepts/concept0.jsonl",
        "--model",
        "model",
        "--set",
        "hypotheses.h5.judge=judge",
        "--set",
        "benchmark.seeds=1",
    )
    assert "H2 is frozen as not evaluable" in run_cli(drafted, "freeze", "one").stderr
    results = run_cli(drafted, "--no-tui", "one", "--json").json
    assert [row["verdict"] for row in results["hypotheses"][:4]] == ["not evaluable"] * 4
    assert len(results["cells"]) == 6 and results["budget"] is None


def test_external_data_is_pinned_and_located_by_digest(drafted, tmp_path):
    outside = shutil.move(drafted / "pool.jsonl", tmp_path / "private-place.jsonl")
    replace_in_file(drafted / DRAFT, '"pool.jsonl"', f'"{outside}"')
    run_cli(drafted, "freeze", "tiny")
    assert str(tmp_path) not in run_git(drafted, "log", "--patch", "--", "prereg")
    run_git(tmp_path, "clone", "--quiet", drafted, "clone")
    clone = tmp_path / "clone"
    assert "data locate" in run_cli(clone, "run", "tiny", "--prepare", expected_exit_code=2).stderr
    assert "digest" in run_cli(clone, "data", "locate", "tiny", "concepts", expected_exit_code=2).stderr
    run_cli(clone, "data", "locate", "tiny", outside.rename(tmp_path / "renamed.jsonl"))
    run_cli(clone, "run", "tiny", "--prepare")
    assert run_cli(clone, "amend", "tiny", "--dry-run", "--json").json["changes"] == []


def test_failed_commit_preserves_concurrent_user_commit(drafted):
    hook = drafted / ".git/hooks/pre-commit"
    hook.write_text("#!/bin/sh\ngit update-ref HEAD $(git commit-tree -p HEAD -m Mine HEAD^{tree})\nexit 1\n")
    hook.chmod(0o755)
    run_cli(drafted, "freeze", "tiny", expected_exit_code=2)
    assert run_git(drafted, "log", "-1", "--format=%s") == "Mine"


def test_interrupt_that_does_not_reach_git_leaves_complete_freeze(drafted, request):
    # A shell starts background jobs with interrupts ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    hook = drafted / ".git/hooks/pre-commit"
    hook.write_text(f"#!/bin/sh\nkill -INT {os.getpid()}\nsleep 0.2\n")
    hook.chmod(0o755)
    run_cli(drafted, "freeze", "tiny", expected_exit_code=130)
    assert run_git(drafted, "status", "--porcelain") == "" and (drafted / "prereg/tiny/v1.toml").is_file()


def test_unused_judge_path_is_not_committed(drafted, tmp_path):
    judge = f"--set=hypotheses.h5.judge={tmp_path / 'nli'}"
    run_cli(drafted, "new", "pools", "--only=alignment", "--pool=pool.jsonl", judge)
    run_cli(drafted, "freeze", "pools")
    committed = run_git(drafted, "show", "HEAD")
    assert '"external:nli"' in committed and str(tmp_path) not in committed
    assert (
        "it has none"
        in run_cli(drafted, "data", "locate", "pools", "pool.jsonl", expected_exit_code=2).stderr
    )


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [("[[alignment.pools]]", "[alignment.pools]", "[[alignment.pools]]"), ("[1, 4, 16]", "16", "brackets")],
)
def test_wrong_type_for_list_setting_gives_hint(drafted, old, new, expected_message):
    replace_in_file(drafted / "prereg/tiny/draft.toml", old, new)
    assert expected_message in run_cli(drafted, "check", "tiny", expected_exit_code=2).stderr
