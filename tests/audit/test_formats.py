"""Stored files are compared on the fields of their format, and an unknown format is never a violation."""

import zipfile

import pytest

from tests.audit.tampering import (
    CELL_ID,
    PLAN_PATH,
    RUN_DIRECTORY,
    TABLE_PATH,
    edit_json,
    edit_lines,
    list_findings,
    list_violations,
    recompute_plan_digest,
    remove_history,
    replace_in_file,
)
from tests.studies import run_cli


def list_unchecked(directory):
    return "\n".join(list_findings(directory, "could not check", expected_exit_code=3))


@pytest.mark.parametrize("field", ["supported_if", "p", "note"])
def test_deleted_result_field_is_a_violation_even_if_it_had_its_default(finished, field):
    edit_json(
        finished / RUN_DIRECTORY / "results.json",
        lambda results: results["benchmark"]["hypotheses"][3].pop(field),
    )
    remove_history(finished)
    (violation,) = list_violations(finished).splitlines()
    assert f"hypotheses[H4].{field}" in violation and violation.endswith("(absent)")


def test_deleted_row_field_is_a_violation(finished):
    def delete_field(rows):
        del next(row for row in rows if row["cell"] == CELL_ID)["status"]

    edit_lines(finished / TABLE_PATH, delete_field)
    remove_history(finished)
    assert f"{CELL_ID}.status :: a field of format 1 :: (absent)" in list_violations(finished)


@pytest.mark.parametrize("file_name", ["manifest.json", "results.json"])
def test_unknown_run_file_format_cannot_be_checked(finished, file_name):
    edit_json(finished / RUN_DIRECTORY / file_name, lambda record: record.update(format=99, new_field=1))
    remove_history(finished)
    assert f"{file_name} has format 99" in list_unchecked(finished)
    assert "upgrade ProbeShift" in run_cli(finished, "results", "tiny", expected_exit_code=2).stderr


def test_unknown_row_format_cannot_be_checked(finished):
    edit_lines(finished / TABLE_PATH, lambda rows: [row | {"format": 99} for row in rows])
    remove_history(finished)
    assert "has format 99" in list_unchecked(finished)


def test_changing_format_of_committed_manifest_is_a_violation(finished):
    edit_json(finished / RUN_DIRECTORY / "manifest.json", lambda manifest: manifest.update(format=99))
    assert "has format 99" in list_violations(finished)


def test_unknown_plan_format_cannot_be_checked(finished):
    replace_in_file(finished / PLAN_PATH, "format = 2", "format = 99")
    assert "plan v1" in list_violations(finished)
    recompute_plan_digest(finished)
    remove_history(finished)
    assert "has format 99" in list_unchecked(finished)
    assert "upgrade ProbeShift" in run_cli(finished, "results", "tiny", expected_exit_code=2).stderr


def test_unknown_method_version_cannot_be_checked(finished):
    replace_in_file(finished / PLAN_PATH, "method_version = ", "method_version = 9")
    recompute_plan_digest(finished)
    replace_in_file(finished / RUN_DIRECTORY / "manifest.json", '"method_version": ', '"method_version": 9')
    remove_history(finished)
    assert "Unknown method version 9" in list_unchecked(finished)


def test_unknown_bundle_format_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "study.zip", "w") as archive:
        archive.comment = b"ProbeShift bundle, format 99"
    stderr = run_cli(tmp_path, "audit", "--archive", "study.zip", expected_exit_code=2).stderr
    assert "study.zip has format 99" in stderr
