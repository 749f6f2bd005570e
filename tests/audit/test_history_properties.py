"""Random honest git histories never give a violation, and one dishonest step always fails `--strict`."""

import shutil
from pathlib import Path
from tempfile import mkdtemp

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.audit.minimal_study import (
    build_minimal_rows,
    create_study,
    reformat_json_files,
    set_draft_value,
    write_pool,
)
from tests.audit.tampering import edit_json, edit_lines, replace_in_file
from tests.studies import commit_all, run_cli, run_git

TAMPERINGS = ("edit_plan", "edit_cell", "edit_verdict", "delete_run", "edit_data")
LAST_COMMAND_BY_LOOK = {
    "run_other_study": "freeze",
    "discard_run": "freeze",
    "pilot_other_study": "run",
    "pilot_with_other_split": None,
}


class HonestHistory(RuleBasedStateMachine):
    """Each rule leaves the working tree clean. `upstream` is a branch with only unrelated commits."""

    def __init__(self, template, parent_directory):
        super().__init__()
        self.directory = shutil.copytree(template, Path(mkdtemp(dir=parent_directory), "0"))
        commit_all(self.directory, "Add the draft")
        self.run_git("branch", "upstream")
        self.version = self.completed_version = self.name_count = 0
        self.max_version, self.revertible_commits = 3, []

    def run_git(self, *arguments):
        return run_git(self.directory, *arguments)

    def run_study_command(self, command, *options):
        run_cli(self.directory, command, "s", *options)

    def create_name(self):
        self.name_count += 1
        return f"name{self.name_count}"

    def commit_unrelated_file(self):
        (self.directory / self.create_name()).write_text("Notes")
        commit_all(self.directory)

    def advance_upstream(self):
        self.run_git("switch", "--quiet", "upstream")
        self.commit_unrelated_file()
        self.run_git("switch", "--quiet", "-")

    @rule()
    def run_pilot(self):
        self.run_study_command("pilot")

    @precondition(lambda self: not self.version)
    @rule()
    def freeze_plan(self):
        self.run_study_command("freeze")
        self.version = 1

    @precondition(lambda self: self.version > self.completed_version)
    @rule()
    def run_plan(self):
        self.run_study_command("run")
        self.completed_version = self.version

    @precondition(lambda self: 0 < self.version < self.max_version)
    @rule()
    def amend_plan(self):
        set_draft_value(self.directory, "s", "margin", self.version / 10)
        self.run_study_command("amend", "--reason", "Another margin")
        self.version += 1

    @rule()
    def create_branch(self):
        self.run_git("switch", "--quiet", "--create", self.create_name())

    @rule(is_into_upstream=st.booleans())
    def merge_branches(self, is_into_upstream):
        self.advance_upstream()
        other = "upstream"
        if is_into_upstream:
            other = self.run_git("branch", "--show-current")
            self.run_git("switch", "--quiet", "--create", self.create_name(), "upstream")
        self.run_git("merge", "--quiet", "--no-ff", "--no-edit", other)

    @rule()
    def rebase_branch(self):
        self.advance_upstream()
        self.run_git("rebase", "--quiet", "upstream")

    @rule()
    def add_unrelated_commit(self):
        self.commit_unrelated_file()
        self.revertible_commits.append(self.run_git("rev-parse", "HEAD"))

    @precondition(lambda self: self.revertible_commits)
    @rule()
    def revert_unrelated_commit(self):
        self.run_git("revert", "--no-edit", self.revertible_commits.pop(0))

    @rule()
    def reformat_files(self):
        reformat_json_files(self.directory)
        if self.run_git("status", "--porcelain"):
            commit_all(self.directory)

    @rule()
    def clone_repository(self):
        clone = self.directory.with_name(self.create_name())
        self.run_git("clone", "--quiet", "--template=", ".", clone)
        self.directory = clone
        self.run_git("branch", "--quiet", "upstream", "origin/upstream")

    @rule()
    def audit_unfinished_study(self):
        assert self.audit_study().json["status"] != "violation"

    def audit_study(self):
        return run_cli(self.directory, "audit", "s", "--strict", "--json", expected_exit_code=None)

    def complete_study(self):
        if not self.version:
            self.freeze_plan()
        if self.version > self.completed_version:
            self.run_plan()

    def teardown(self):
        self.complete_study()
        audit = self.audit_study().json
        expected_status = "as registered" if self.version == 1 else "disclosed deviation"
        assert audit["status"] == expected_status, audit["findings"]
        deviations = [finding for finding in audit["findings"] if finding["status"] == "disclosed deviation"]
        assert all(finding["check"].startswith("amendment") for finding in deviations), deviations


class DishonestHistory(HonestHistory):
    """Inserts one dishonest step. Amendments are excluded from the evidence, since they fail `--strict` anyway."""

    def __init__(self, template, parent_directory, action):
        super().__init__(template, parent_directory)
        self.action, self.is_inserted = action, False

    def edit_plan(self):
        replace_in_file(self.directory / "prereg/s/v1.toml", "margin = 0.02", "margin = 0.5")

    def edit_cell(self):
        table = self.directory / f"runs/s/v{self.version}-1/cells/pool-pool.jsonl"
        edit_lines(table, lambda rows: rows[1:])

    def edit_verdict(self):
        edit_json(
            self.directory / f"runs/s/v{self.version}-1/results.json",
            lambda results: results["alignment"]["hypotheses"][0].update(estimate=0.987),
        )

    def delete_run(self):
        shutil.rmtree(self.directory / "runs")

    def edit_data(self):
        write_pool(self.directory / "pool.jsonl", build_minimal_rows()[1:])
        self.max_version = self.version  # An amendment would disclose the new data.

    def pilot_other_study(self):
        write_pool(self.directory / "copy.jsonl", build_minimal_rows()[:4:-1])
        create_study(self.directory, "other", pool="copy.jsonl", seed=7)
        run_cli(self.directory, "pilot", "other")

    def run_other_study(self):
        create_study(self.directory, "other")
        run_cli(self.directory, "freeze", "other")
        run_cli(self.directory, "run", "other")

    def discard_run(self):
        start = self.run_git("rev-parse", "HEAD")
        set_draft_value(self.directory, "s", "margin", 0.001)
        run_cli(self.directory, "freeze", "s")
        run_cli(self.directory, "run", "s")
        self.run_git("reset", "--quiet", "--hard", start)
        shutil.rmtree(self.directory / "runs")
        # Until a freeze records the run, only the reflog has it, and a clone would lose it: a stated limitation.
        self.freeze_plan()

    def pilot_with_other_split(self):
        if not self.version:
            self.freeze_plan()
        draft = self.directory / "prereg/s/draft.toml"
        original = draft.read_text()
        write_pool(self.directory / "copy.jsonl", build_minimal_rows()[::-1])
        set_draft_value(self.directory, "s", "path", "copy.jsonl")
        set_draft_value(self.directory, "s", "dev_fraction", 0.99)
        run_cli(self.directory, "pilot", "s")
        draft.write_text(original)

    @precondition(lambda self: not self.is_inserted)
    @rule()
    def insert_action(self):
        if self.action in TAMPERINGS:
            self.complete_study()
        self.is_inserted = True
        getattr(self, self.action)()
        if self.run_git("status", "--porcelain"):
            commit_all(self.directory)

    def run_study_command(self, command, *options):
        """Insert an access at the last moment at which it can influence the study. A command may reject tampering."""
        if not self.is_inserted and LAST_COMMAND_BY_LOOK.get(self.action) == command:
            self.insert_action()
        is_tampered = self.is_inserted and self.action in TAMPERINGS
        if command != "freeze" or not self.version:
            result = run_cli(self.directory, command, "s", *options, expected_exit_code=None)
            is_rejected = is_tampered or (
                self.action == "pilot_with_other_split" and "which this plan holds out" in result.stderr
            )
            assert result.exit_code == 0 or is_rejected, result.stderr
        if self.run_git("status", "--porcelain"):
            commit_all(self.directory)

    @rule()
    def audit_unfinished_study(self):
        if self.is_inserted:
            assert self.audit_study().exit_code in (1, 3)

    def teardown(self):
        if not self.is_inserted:
            self.insert_action()
        self.complete_study()
        result = self.audit_study()
        evidence = [
            finding
            for finding in result.json["findings"]
            if finding["status"] in ("violation", "disclosed deviation")
            and "amendment" not in finding["check"]
        ]
        assert result.exit_code == 1 and evidence, result.json["findings"]


def run_state_machine(factory, example_count, step_count):
    options = settings(
        max_examples=example_count,
        stateful_step_count=step_count,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(0)(factory), settings=options)


@pytest.mark.parametrize(
    ("example_count", "step_count"), [(3, 8), pytest.param(40, 20, marks=pytest.mark.slow)]
)
def test_honest_history_is_never_a_violation(minimal_stages, tmp_path, example_count, step_count):
    run_state_machine(lambda: HonestHistory(minimal_stages / "drafted", tmp_path), example_count, step_count)


@pytest.mark.parametrize(
    ("action", "example_count", "step_count"),
    [
        ("discard_run", 2, 6),
        ("edit_verdict", 2, 6),
        *(
            pytest.param(action, 6, 14, marks=pytest.mark.slow)
            for action in [*TAMPERINGS, *LAST_COMMAND_BY_LOOK]
        ),
    ],
)
def test_one_dishonest_step_fails_strict(minimal_stages, tmp_path, action, example_count, step_count):
    run_state_machine(
        lambda: DishonestHistory(minimal_stages / "drafted", tmp_path, action), example_count, step_count
    )
