"""Changing any one stored value fails the audit, with or without recomputed digests."""

import json
import random
import tomllib

import pytest
import tomli_w

from tests.audit.tampering import (
    LEDGER_PATH,
    PLAN_PATH,
    RUN_DIRECTORY,
    TABLE_PATH,
    recompute_plan_digest,
    recompute_run_digests,
)
from tests.studies import commit_all, run_cli, run_git

STORED_FILES = [
    PLAN_PATH,
    TABLE_PATH,
    f"{RUN_DIRECTORY}/cells/pool-pool.jsonl",
    f"{RUN_DIRECTORY}/cells/entailment.jsonl",
    f"{RUN_DIRECTORY}/results.json",
    LEDGER_PATH,
]


def iterate_leaves(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        if isinstance(value[key], dict | list):
            yield from iterate_leaves(value[key])
        else:
            yield value, key


def perturb_value(value, rng):
    if isinstance(value, bool):
        return not value
    if isinstance(value, float):
        return value + rng.choice([1e-5, -0.01, 0.5])
    return 0.5 if value is None else value + (1 if isinstance(value, int) else "x")


def change_one_value(path, rng):
    is_plan = path.suffix == ".toml"
    text = path.read_text()
    content = tomllib.loads(text) if is_plan else [json.loads(line) for line in text.splitlines()]
    container, key = rng.choice([leaf for leaf in iterate_leaves(content) if leaf != (content, "digest")])
    container[key] = perturb_value(container[key], rng)
    path.write_text(tomli_w.dumps(content) if is_plan else "".join(json.dumps(row) + "\n" for row in content))


@pytest.mark.parametrize("trial_count", [4, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", STORED_FILES)
def test_any_changed_value_is_a_violation(finished, name, trial_count):
    rng, head = random.Random(name), run_git(finished, "rev-parse", "HEAD")
    for trial in range(trial_count):
        change_one_value(finished / name, rng)
        if trial % 2:
            recompute_plan_digest(finished)
            recompute_run_digests(finished)
        if trial % 4 > 1:
            commit_all(finished)
        run_cli(finished, "audit", "--json", expected_exit_code=1)
        run_git(finished, "reset", "--quiet", "--hard", head)


@pytest.mark.parametrize("name", [*STORED_FILES, f"{RUN_DIRECTORY}/manifest.json"])
def test_malformed_file_is_a_violation(finished, name):
    original = (finished / name).read_bytes()
    for content in (original[: len(original) // 2], b"", b"\xff\xfe\x00", b"[1]\n", b"[" * 5000):
        (finished / name).write_bytes(content)
        assert run_cli(finished, "audit", "--json", expected_exit_code=1).json["status"] == "violation"
