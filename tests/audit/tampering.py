"""Helpers that modify a finished study and read the audit's findings."""

import json
import shutil
import tomllib

from probeshift.plan.serialization import serialize_with_digest
from probeshift.storage.manifest import compute_file_digest
from tests.studies import run_cli

PLAN_PATH = "prereg/tiny/v1.toml"
RUN_DIRECTORY = "runs/tiny/v1-1"
TABLE_PATH = f"{RUN_DIRECTORY}/cells/model-model.jsonl"
LEDGER_PATH = f"{RUN_DIRECTORY}/ledger.jsonl"
CELL_ID = "benchmark | model | concept0 | logistic | length"


def list_findings(directory, status, *options, expected_exit_code):
    """Return each finding with `status` as `check :: planned :: found`."""
    findings = run_cli(directory, "audit", "--json", *options, expected_exit_code=expected_exit_code).json[
        "findings"
    ]
    return [
        "{check} :: {planned} :: {found}".format(**finding)
        for finding in findings
        if finding["status"] == status
    ]


def list_violations(directory):
    return "\n".join(list_findings(directory, "violation", expected_exit_code=1))


def replace_in_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def edit_lines(path, edit):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    path.write_text("".join(json.dumps(row) + "\n" for row in edit(rows) or rows))


def edit_json(path, edit):
    value = json.loads(path.read_text())
    edit(value)
    path.write_text(json.dumps(value) + "\n")


def recompute_plan_digest(directory):
    (directory / PLAN_PATH).write_text(
        serialize_with_digest(tomllib.loads((directory / PLAN_PATH).read_text()))
    )


def recompute_run_digests(directory):
    """Update the manifest's digests to match the modified files and plan."""

    def update_manifest(manifest):
        manifest["files"] = {
            name: compute_file_digest((directory / RUN_DIRECTORY / name).read_bytes())
            for name in manifest["files"]
        }
        manifest["plan_digest"] = tomllib.loads((directory / PLAN_PATH).read_text())["digest"]

    edit_json(directory / RUN_DIRECTORY / "manifest.json", update_manifest)


def remove_history(directory):
    """Make the manifest consistent and delete .git, so that only the content checks can detect an edit."""
    recompute_run_digests(directory)
    shutil.rmtree(directory / ".git")
