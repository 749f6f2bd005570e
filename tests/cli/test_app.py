import os
import re
import subprocess
import sys

import pytest

from probeshift.cli.results_text import print_results
from probeshift.experiments.verdict_table import format_verdict_interval
from probeshift.plan.results import read_results
from probeshift.study.project import Project
from tests.studies import run_cli

REPORT_IMPORTS = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
from probeshift.cli.app import main
main()
"""


@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [
        (["--help"], {"numpy", "pydantic", "textual", "git"}),
        (["status"], {"numpy", "textual", "git"}),
        (["results", "tiny"], {"torch", "scipy", "pandas", "textual"}),
        (["audit"], {"torch", "transformers", "textual", "matplotlib"}),
    ],
)
def test_quick_commands_import_no_heavy_modules(finished, arguments, forbidden_modules):
    process = subprocess.run(
        [sys.executable, "-c", REPORT_IMPORTS, *arguments], cwd=finished, capture_output=True, text=True
    )
    assert process.returncode == 0 and "probeshift.cli.app" in process.stderr
    assert not forbidden_modules & set(process.stderr.split())


@pytest.mark.parametrize("arguments", [[], ["demo"]])
def test_error_without_terminal_suggests_no_tui(tmp_path, arguments):
    assert "--no-tui" in run_cli(tmp_path, *arguments, expected_exit_code=2).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "command", ["new", "check", "freeze", "run", "results", "audit", "status", "--no-tui"]
)
def test_error_outside_repository_suggests_git_init(tmp_path, command):
    assert "git init" in run_cli(tmp_path, command, "a", expected_exit_code=2).stderr
    assert not list(tmp_path.iterdir())


def test_unknown_study_error_lists_known_studies(drafted):
    assert "Specify one of: tiny" in run_cli(drafted, "freeze", "tinny", expected_exit_code=2).stderr


def test_status_prints_next_step(drafted, frozen, finished):
    lines = [run_cli(directory, "status").stdout.strip() for directory in (drafted, frozen, finished)]
    assert [line.partition("Next: probeshift ")[2] for line in lines] == [
        "freeze tiny",
        "run tiny",
        "results tiny",
    ]


def test_demo_rejects_nonempty_directory(drafted):
    assert "is not empty" in run_cli(drafted, "demo", ".", "--no-tui", expected_exit_code=2).stderr


def test_control_characters_in_reason_are_escaped(frozen):
    run_cli(frozen, "amend", "tiny", "--reason", "[/INST] acc[dev] \x1b[2J 模型")
    output = run_cli(frozen, "audit", expected_exit_code=3).stdout
    assert "[/INST] acc[dev] \\x1b[2J 模型" in output and "\x1b" not in output


def test_no_tui_flag_is_accepted_in_any_position(finished):
    assert run_cli(finished, "tiny", "--json", "--no-tui").json["audit"]["status"] == "as registered"


def test_shards_without_slurm_is_rejected(frozen):
    assert "--slurm" in run_cli(frozen, "run", "tiny", "--shards", "8", expected_exit_code=2).stderr
    assert not (frozen / "runs").exists()


def test_non_utf8_argument_is_rejected(frozen):
    assert "UTF-8" in run_cli(frozen, "amend", "tiny", "--reason", "caf\udce9", expected_exit_code=2).stderr


def test_closed_pipe_does_not_change_exit_code(finished):
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run(
        [sys.executable, "-m", "probeshift", "results", "tiny"],
        cwd=finished,
        stdout=writer,
        stderr=subprocess.PIPE,
    )
    os.close(writer)
    assert (process.returncode, process.stderr) == (0, b"")


def test_verdicts_and_intervals_are_not_wrapped_at_80_columns(finished, monkeypatch, capsys):
    results = read_results(Project(finished).get_study("tiny"))
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    print_results(results)
    lines = re.sub(r"\x1b\[\d+m", "", capsys.readouterr().out).splitlines()
    assert max(map(len, lines)) <= 80
    assert any(line.startswith("sip_unlabelled ") for line in lines), "the leaderboard's names must not wrap"
    for outcome in results.hypotheses:
        assert any(line.startswith(outcome.id) and line.endswith(f": {outcome.verdict}") for line in lines)
        for test in outcome.tests:
            assert any(
                test.verdict in line and format_verdict_interval(test.interval) in line for line in lines
            )


def test_prepare_does_not_report_a_complete_run_as_prepared(finished):
    assert "prepared" not in run_cli(finished, "run", "tiny", "--prepare").stderr
