"""The cheapest complete study, for tests of git histories: one small pool, one reward model and no model."""

import json
import re

from tests.audit.tampering import list_findings
from tests.studies import build_pool_rows, run_cli, run_git, write_jsonl

RUN_DIRECTORY = "runs/s/v1-1"
_SETTINGS = {
    "hypotheses.bootstrap_draws": 200,
    "alignment.n": [1, 4],
    "alignment.deploy_n": 4,
    "alignment.deploy_seeds": 2,
    "alignment.sigma_sweep": [0.25],
    "alignment.beta_sweep": [0.05],
    "privacy.epsilon": 20.0,
}


def build_minimal_rows():
    return [
        row
        | {"candidates": [item | {"scores": {"good": item["scores"]["good"]}} for item in row["candidates"]]}
        for row in build_pool_rows(candidate_count=4)
    ]


def write_pool(path, rows=None):
    write_jsonl(path, rows or build_minimal_rows())


def create_study(directory, name, pool="pool.jsonl", **settings):
    options = [f"--set={key}={json.dumps(value)}" for key, value in (_SETTINGS | settings).items()]
    run_cli(directory, "new", name, "--only=alignment", f"--pool={pool}", *options)


def complete_study(directory, name, **options):
    """Create, freeze and run a study, and return the warnings of the freeze."""
    create_study(directory, name, **options)
    warnings = run_cli(directory, "freeze", name).stderr
    run_cli(directory, "run", name)
    return warnings


def set_draft_value(directory, name, key, value):
    path = directory / "prereg" / name / "draft.toml"
    text, count = re.subn(rf"(?m)^{key} = .*$", f"{key} = {json.dumps(value)}", path.read_text(), count=1)
    assert count == 1
    path.write_text(text)


def clone_repository(source, name="clone"):
    """Clone only the current branch, so that the clone has no other ref and no earlier reflog."""
    run_git(source.parent, "clone", "--quiet", "--template=", "--single-branch", "--no-tags", source, name)
    return source.parent / name


def expire_reflog(directory):
    run_git(directory, "reflog", "expire", "--expire=now", "--all")


def reformat_json_files(directory):
    """Indent every JSON file under `directory`, as `prettier --write .` does."""
    for path in directory.rglob("*.json"):
        if not {".git", "work"} & set(path.parts):
            path.write_text(json.dumps(json.loads(path.read_text()), indent="\t") + "\n")


def get_deviations(directory, *arguments):
    """Return the disclosed deviations of a complete study, after asserting that they alone fail `--strict`."""
    audit = run_cli(directory, "audit", "--strict", "--json", *arguments, expected_exit_code=1).json
    assert audit["status"] == "disclosed deviation", audit["findings"]
    return "\n".join(
        "{check} :: {found}".format(**finding)
        for finding in audit["findings"]
        if finding["status"] == "disclosed deviation"
    )


def get_listed_findings(directory, *arguments):
    """Return the listed findings, after asserting that `--strict` passes."""
    return "\n".join(list_findings(directory, "listed", "--strict", *arguments, expected_exit_code=0))
