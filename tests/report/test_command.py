"""`probeshift report` and its output directory."""

import json
from pathlib import Path

import pytest

from probeshift.errors import InputError
from probeshift.report.output_directory import write_report
from tests.audit.tampering import PLAN_PATH, RUN_DIRECTORY, TABLE_PATH, recompute_plan_digest, replace_in_file
from tests.studies import run_cli, run_git

pytestmark = pytest.mark.usefixtures("no_figures")


def test_report_is_git_ignored_and_contains_no_paths_or_commits(finished):
    output = run_cli(finished, "report", "tiny", "--json").json
    assert (output["audit"], output["no_results"], output["bundle"]) == ("as registered", None, None)
    output_directory = Path(output["folder"])
    assert output_directory == finished / "reports" / "tiny-v1"
    contents = b"".join((output_directory / name).read_bytes() for name in output["files"]).decode()
    assert str(finished) not in contents
    assert not [commit for commit in run_git(finished, "rev-list", "HEAD").split() if commit[:10] in contents]
    assert run_git(finished, "status", "--porcelain") == ""


def test_frozen_plan_has_plan_page_before_run(frozen, drafted):
    assert "no results" in run_cli(frozen, "report", "tiny", "--out", "paper").stdout
    page = (frozen / "paper" / "plan.txt").read_text()
    for expected in ("sha256:", "wholly above 0.4", "8 held-out concepts", "Budget (assumed sensitivity)"):
        assert expected in page
    assert not (frozen / "paper" / ".gitignore").exists()
    assert "not frozen" in run_cli(drafted, "report", "tiny", expected_exit_code=2).stderr
    assert "no version 2" in run_cli(frozen, "report", "tiny", "--version", 2, expected_exit_code=2).stderr


def test_amendment_appears_in_deviations_table(finished):
    replace_in_file(finished / "prereg/tiny/draft.toml", "min_rho = 0.4", "min_rho = 0.1")
    run_cli(finished, "amend", "tiny", "--reason", "Too strict")
    run_cli(finished, "report", "tiny", "--version", 1)
    deviations = (finished / "reports/tiny-v1/csv/deviations.csv").read_text()
    for expected in ("Too strict", "after results were seen", "hypotheses.h2.min_rho,0.4,0.1"):
        assert expected in deviations


def test_report_of_tampered_cells_warns_and_exits_1(finished):
    run_cli(finished, "report", "tiny")
    replace_in_file(finished / TABLE_PATH, '"ood_accuracy":[', '"ood_accuracy":[0.5,')
    assert "fails its audit" in run_cli(finished, "report", "tiny", expected_exit_code=1).stderr
    for name in ("report.html", "report.md", "macros.tex", "tables/verdicts.tex", "csv/cells.csv"):
        assert "FAILS ITS AUDIT" in (finished / "reports/tiny-v1" / name).read_text()


@pytest.mark.parametrize("altered", ["results", "plan"])
def test_tampered_results_are_omitted_and_stale_tables_deleted(finished, altered):
    run_cli(finished, "report", "tiny")
    if altered == "plan":
        replace_in_file(finished / PLAN_PATH, "min_rho = 0.4", "min_rho = 0.1")
        recompute_plan_digest(finished)
    else:
        replace_in_file(finished / RUN_DIRECTORY / "results.json", '"inconclusive"', '"supported"')
    assert run_cli(finished, "report", "tiny", "--json", expected_exit_code=1).json["no_results"]
    assert not (finished / "reports/tiny-v1/tables/verdicts.tex").exists()


def test_user_files_are_never_overwritten_or_deleted(tmp_path):
    (tmp_path / "report.md").write_text("user content")
    with pytest.raises(InputError, match="not written by"):
        write_report(tmp_path, {"a.tex": b"1", "report.md": b"1"})
    assert [path.name for path in tmp_path.iterdir()] == ["report.md"]

    write_report(tmp_path, {"a.tex": b"1", "b.tex": b"1", "c.tex": b"1"})
    (tmp_path / "b.tex").write_text("edited")
    with pytest.raises(InputError, match="edited since"):
        write_report(tmp_path, {"a.tex": b"2", "b.tex": b"2"})
    assert (tmp_path / "a.tex").read_text() == "1"

    write_report(tmp_path, {"a.tex": b"2"})
    assert {path.name: path.read_text() for path in tmp_path.glob("[!.]*")} == {
        "report.md": "user content",
        "a.tex": "2",
        "b.tex": "edited",
    }


def test_inventory_cannot_delete_outside_output_directory(tmp_path):
    write_report(tmp_path / "out", {"a": b"1"})
    inventory = tmp_path / "out" / ".probeshift-report.json"
    digest = json.loads(inventory.read_text())["files"][0][1]
    (tmp_path / "kept").write_text("1")
    inventory.write_text(json.dumps({"format": 1, "files": [["../kept", digest]]}))
    write_report(tmp_path / "out", {"b": b"1"})
    assert (tmp_path / "kept").exists()
