"""The ratings here are made by the test, in a throwaway repository, on generated text."""

import csv

import pytest

from tests.audit.tampering import RUN_DIRECTORY, edit_lines, list_findings, list_violations
from tests.studies import CONCEPT_COUNT, build_concept_rows, commit_all, run_cli, run_git

LABELS = {row["text"]: row["label"] for index in range(CONCEPT_COUNT) for row in build_concept_rows(index)}


def fill(folder, answer):
    run_cli(folder, "rate", "tiny", "--export", "../sheet.csv")
    with (folder.parent / "sheet.csv").open(encoding="utf-8-sig") as stream:
        rows = list(csv.DictReader(stream))
    with (folder.parent / "filled.csv").open("w", newline="") as stream:
        sheet = csv.DictWriter(stream, rows[0].keys(), delimiter=";")
        sheet.writeheader()
        sheet.writerows(row | {"your_label": answer(row)} for row in rows)
    return rows


def h5(folder):
    return run_cli(folder, "results", "tiny", "--json").json["hypotheses"][4]


def test_the_sheet_is_blind_and_agreement_completes_h5(finished):
    assert h5(finished)["verdict"] == "inconclusive" and "pending" in h5(finished)["note"]
    rows = fill(finished, lambda row: LABELS[row["text"]].upper())
    assert len(rows) == 8 and list(rows[0]) == ["id", "concept", "text", "choices", "your_label"]
    assert {row["choices"] for row in rows} == {"left / right / (none fits)"}
    assert run_cli(finished, "rate", "tiny", "--import", "../filled.csv", "--json").json == {
        "rated": 8,
        "needed": 8,
    }
    assert h5(finished)["verdict"] == "supported"
    assert run_git(finished, "status", "--porcelain") == ""
    run_cli(finished, "audit", "--strict")


def test_disagreement_contradicts_h5_and_cannot_be_taken_back(finished):
    fill(finished, lambda row: "(none fits)")
    run_cli(finished, "rate", "tiny", "--import", "../filled.csv")
    assert h5(finished)["verdict"] == "contradicted"
    filled = finished.parent / "filled.csv"
    filled.write_text(filled.read_text().replace(";(none fits)", ";left"))
    assert (
        "cannot change" in run_cli(finished, "rate", "tiny", "--import", filled, expected_exit_code=2).stderr
    )
    edit_lines(
        finished / RUN_DIRECTORY / "ratings.jsonl",
        lambda rows: [row | {"chosen": row["label"]} for row in rows],
    )
    commit_all(finished)
    assert "ratings" in list_violations(finished)


def test_a_wrong_label_imports_nothing(finished):
    fill(finished, lambda row: "lefty")
    assert (
        "row 2" in run_cli(finished, "rate", "tiny", "--import", "../filled.csv", expected_exit_code=2).stderr
    )
    assert not (finished / RUN_DIRECTORY / "ratings.jsonl").exists()


def test_rating_never_prompts_without_a_terminal(finished):
    assert "--export" in run_cli(finished, "rate", "tiny", expected_exit_code=2).stderr


def rate_all(folder, answer):
    fill(folder, answer)
    run_cli(folder, "rate", "tiny", "--import", "../filled.csv")


def test_the_audit_gives_h5_as_rated_even_where_git_hides_new_files(finished):
    run_git(finished, "config", "status.showUntrackedFiles", "no")
    rate_all(finished, lambda row: "(none fits)")
    (line,) = (
        line for line in list_findings(finished, "as registered", expected_exit_code=0) if " H5 :: " in line
    )
    assert line.endswith("contradicted, as recomputed")


@pytest.mark.parametrize(
    ("forgery", "said"),
    [({"chosen": "up", "label": "up"}, "the data's label"), ({"item": "another"}, "not in the sample")],
)
def test_ratings_forged_before_their_commit_are_found(finished, forgery, said):
    rate_all(finished, lambda row: "left")
    run_git(finished, "reset", "--quiet", "HEAD~1")
    assert "8 lines are not" in list_findings(finished, "could not check", expected_exit_code=3)[0]
    edit_lines(finished / RUN_DIRECTORY / "ratings.jsonl", lambda rows: [rows[0] | forgery, *rows[1:]])
    commit_all(finished)
    assert said in list_violations(finished)


def test_amending_keeps_the_ratings_and_gives_no_second_try(finished):
    rate_all(finished, lambda row: "(none fits)")
    run_cli(finished, "amend", "tiny", "--reason", "Once more")
    run_cli(finished, "run", "tiny")
    assert h5(finished)["verdict"] == "contradicted"
    assert (
        list_findings(finished, "disclosed deviation", expected_exit_code=0)[-1].count("H5 contradicted") == 2
    )
    ratings = finished / "runs/tiny/v2-1/ratings.jsonl"
    edit_lines(ratings, lambda rows: [row | {"chosen": row["label"]} for row in rows])
    run_git(finished, "commit", "--quiet", "--all", "--amend", "--no-edit")
    assert "rated again" in list_violations(finished)
