"""A later release may add components, stored fields and methods without changing the audit of an older study."""

import dataclasses
import json
import shutil
from functools import cached_property
from pathlib import Path

import pytest

from probeshift.errors import UnknownComponentError
from probeshift.experiments.hypothesis import HYPOTHESIS_DEFINITIONS
from probeshift.experiments.methods import METHODS, Method, get_current_method_version, get_method
from probeshift.experiments.private_best_of_n.analysis.hypotheses.a3 import A3
from probeshift.experiments.private_best_of_n.simulator import SIMULATORS
from probeshift.experiments.private_best_of_n.simulators.privbon import PrivBoNSimulator
from probeshift.experiments.probe_stability.analysis.hypotheses.h1 import H1
from probeshift.experiments.probe_stability.analysis.summary import BenchmarkSummary
from probeshift.experiments.probe_stability.estimators.registry import ESTIMATORS
from probeshift.experiments.probe_stability.predictors.registry import PREDICTORS
from probeshift.experiments.probe_stability.records import ProbeRow
from probeshift.plan.results import StoredResults
from probeshift.plan.serialization import read_plan
from probeshift.privacy import PrivBoN, PrivITP
from probeshift.privacy.accountants.basic import BasicAccountant
from probeshift.privacy.accounting import ACCOUNTANTS, PrivacyCost
from probeshift.privacy.mechanism import MECHANISMS
from probeshift.runner.executor import UnitExecutor
from tests.audit.tampering import (
    RUN_DIRECTORY,
    TABLE_PATH,
    edit_lines,
    list_findings,
    list_violations,
    remove_history,
)
from tests.studies import run_cli, run_git

FORMAT_1_BUNDLE = Path(__file__).parent / "fixtures/format_1/study.bundle"
POOL_TABLE_PATH = f"{RUN_DIRECTORY}/cells/pool-pool.jsonl"


@dataclasses.dataclass(frozen=True, kw_only=True)
class NewMechanism(PrivBoN):
    name = "new_mechanism"


class NewSimulator(PrivBoNSimulator):
    name = NewMechanism.name


class NewAccountant(BasicAccountant):
    rule = "new_rule"


class NewBenchmarkHypothesis(H1):
    id = "H9"
    thresholds_schema = None

    def get_threshold(self, draft):
        return 0.1


class NewAlignmentHypothesis(A3):
    id = "A9"


class ExtendedSummary(BenchmarkSummary):
    cell_count: int | None = None


class ExtendedResults(StoredResults):
    benchmark: ExtendedSummary | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConservativePrivITP(PrivITP):
    """Charges 5% more than `PrivITP`."""

    def compute_epsilons(self, thresholds, accepted_at):
        return 1.05 * super().compute_epsilons(thresholds, accepted_at)

    @cached_property
    def worst_case_cost(self):
        cost = PrivITP(**dataclasses.asdict(self)).worst_case_cost
        return PrivacyCost(1.05 * cost.epsilon, cost.rho)


class ContradictingMethod(Method):
    """Gives every alignment hypothesis the verdict `contradicted`."""

    def summarize_alignment(self, plan, rows):
        summary = super().summarize_alignment(plan, rows)
        outcomes = [outcome.model_copy(update={"verdict": "contradicted"}) for outcome in summary.hypotheses]
        return summary.model_copy(update={"hypotheses": outcomes})


@pytest.fixture(params=["format 1", "format 2"])
def old_study(request, tmp_path):
    """A repository with the complete study `tiny`, stored before any extension is registered."""
    if request.param == "format 2":
        return request.getfixturevalue("finished")
    run_git(tmp_path, "clone", "--quiet", FORMAT_1_BUNDLE, "study")
    return tmp_path / "study"


@pytest.fixture
def register(request):
    """Return a function that registers a component until the test ends."""

    def register_component(registry, name, component):
        registry.register(name, component)
        request.addfinalizer(lambda: registry.unregister(name))

    return register_component


def register_components(register):
    register(PREDICTORS, "new_predictor", PREDICTORS.get("dispersion"))
    register(ESTIMATORS, "new_estimator", ESTIMATORS.get("mass_mean"))
    register(MECHANISMS, NewMechanism.name, NewMechanism)
    register(SIMULATORS, NewSimulator.name, NewSimulator())
    register(ACCOUNTANTS, NewAccountant.rule, NewAccountant)
    register(HYPOTHESIS_DEFINITIONS, "H9@1", NewBenchmarkHypothesis())
    register(HYPOTHESIS_DEFINITIONS, "A9@2", NewAlignmentHypothesis())


def add_stored_fields(monkeypatch):
    """Make every method compute a new field of results.json, and the executor a new field of probe rows."""
    summarize_benchmark, compute_unit = Method.summarize_benchmark, UnitExecutor.compute_unit

    def summarize_with_new_field(self, plan, rows):
        summary = summarize_benchmark(self, plan, rows)
        return ExtendedSummary(**dict(summary), cell_count=len(summary.cells))

    def compute_with_new_field(self, *arguments):
        result = compute_unit(self, *arguments)
        for row in result.rows:
            if isinstance(row, ProbeRow):
                vars(row)["fit_count"] = 7
        return result

    monkeypatch.setattr(Method, "summarize_benchmark", summarize_with_new_field)
    monkeypatch.setattr(UnitExecutor, "compute_unit", compute_with_new_field)
    for module in ("probeshift.plan.results", "probeshift.audit.results"):
        monkeypatch.setattr(f"{module}.StoredResults", ExtendedResults)


def release_next_method(monkeypatch):
    """Change PrivITP's cost and the analysis as a release would, and return the new method version."""
    for version, method in METHODS.items():
        overrides = {"privitp": MECHANISMS.get("privitp"), **method.mechanism_overrides}
        monkeypatch.setitem(METHODS, version, dataclasses.replace(method, mechanism_overrides=overrides))
    monkeypatch.setitem(MECHANISMS._components, "privitp", ConservativePrivITP)
    next_version = get_current_method_version() + 1
    monkeypatch.setitem(METHODS, next_version, ContradictingMethod(next_version))
    return next_version


def read_outputs(directory):
    return [run_cli(directory, *command, "--json").json for command in (["audit"], ["results", "tiny"])]


def assert_reproduces(directory):
    result = run_cli(directory, "reproduce", "tiny", "--sample", 99, "--json").json
    assert result["agrees"] and any(unit_id.startswith("alignment") for unit_id in result["differences"])


def test_new_components_and_fields_leave_old_study_unchanged(old_study, register, monkeypatch):
    expected_audit, expected_results = read_outputs(old_study)
    # The format 1 study has one amendment.
    assert expected_audit["status"] in ("as registered", "disclosed deviation")
    register_components(register)
    assert read_outputs(old_study) == [expected_audit, expected_results]
    add_stored_fields(monkeypatch)
    assert run_cli(old_study, "audit", "--json").json == expected_audit
    assert_reproduces(old_study)


def test_new_plan_lists_new_components(drafted, register):
    register_components(register)
    run_cli(drafted, "freeze", "tiny")
    components = read_plan(drafted / "prereg/tiny/v1.toml").components
    assert "new_predictor" in components.predictors
    assert "new_mechanism" in components.mechanisms
    assert "new_rule" in components.accounting_rules
    assert {"H9", "A9"} <= {hypothesis.id for hypothesis in components.hypotheses}


def test_new_method_leaves_old_study_unchanged(old_study, monkeypatch):
    expected_outputs = read_outputs(old_study)
    release_next_method(monkeypatch)
    assert read_outputs(old_study) == expected_outputs
    assert_reproduces(old_study)


def test_bundle_of_old_method_audits_and_reproduces(finished, monkeypatch, tmp_path):
    release_next_method(monkeypatch)
    report = run_cli(finished, "report", "tiny", "--with-history", "--with-activations", "--json").json
    archive = finished / report["bundle"]
    run_cli(tmp_path, "audit", "--strict", "--archive", archive)
    shutil.unpack_archive(archive, tmp_path)
    run_cli(tmp_path / archive.stem, "reproduce", "tiny", "--sample", 2)


def test_changed_privacy_cost_without_method_override_is_a_violation(finished, monkeypatch):
    monkeypatch.setitem(MECHANISMS._components, "privitp", ConservativePrivITP)
    assert "undercharged" in list_violations(finished)


def test_new_attempt_runs_only_under_current_method(frozen, monkeypatch):
    old_version = get_current_method_version()
    next_version = release_next_method(monkeypatch)
    assert f"method version {old_version}" in run_cli(frozen, "run", "tiny", expected_exit_code=2).stderr
    run_cli(frozen, "amend", "tiny", "--reason", "Use the new method")
    run_cli(frozen, "run", "tiny")
    outcomes = run_cli(frozen, "results", "tiny", "--json").json["hypotheses"]
    assert {outcome["verdict"] for outcome in outcomes if outcome["id"].startswith("A")} == {"contradicted"}
    deviations = list_findings(frozen, "disclosed deviation", expected_exit_code=0)
    assert f"amendment v2: method_version :: {old_version} :: {next_version}" in deviations
    # The ledger was charged at the new cost, which is 5% above the old worst case.
    entries = [json.loads(line) for line in (frozen / "runs/tiny/v2-1/ledger.jsonl").read_text().splitlines()]
    use = next(entry for entry in entries if entry.get("mechanism") == "privitp")
    assert use["worst_epsilon"] == pytest.approx(1.05 * PrivITP(**use["parameters"]).worst_epsilon)


def test_unknown_method_error_lists_known_versions():
    with pytest.raises(UnknownComponentError, match=r"Unknown method version 99; this release has 1\b"):
        get_method(99)


def test_amendment_from_format_1_has_no_format_changes(tmp_path):
    run_git(tmp_path, "clone", "--quiet", FORMAT_1_BUNDLE, "study")
    directory = tmp_path / "study"
    draft_path = directory / "prereg/tiny/draft.toml"
    draft_path.write_text(draft_path.read_text().replace("max_rho = 0.5", "max_rho = 0.45"))
    dry_run = run_cli(directory, "amend", "tiny", "--dry-run").stdout
    assert "hypotheses.h1.max_rho" in dry_run and "components.predictors" not in dry_run
    run_cli(directory, "amend", "tiny", "--reason", "Lower the threshold")
    assert "\nformat = 2\n" in (directory / "prereg/tiny/v3.toml").read_text()
    deviations = list_findings(directory, "disclosed deviation", expected_exit_code=3)
    changes = [
        line.removeprefix("amendment v3: ") for line in deviations if line.startswith("amendment v3: ")
    ]
    assert {"hypotheses.h1.max_rho :: 0.5 :: 0.45", "method_version :: 1 :: 2"} <= set(changes)
    # Method 2 changes the rules, and an amendment must disclose that.
    rule_fields = ("method_version", "hypotheses.", "components.hypotheses", "holm_families", "not_evaluable")
    assert [change.partition(" ::")[0] for change in changes if not change.startswith(rule_fields)] == [
        "benchmark.activations.special_tokens",
        "alignment.pools[pool.jsonl].missing_score",
        "pins.reader_version",
    ]


def add_predictor_value(rows):
    row = next(row for row in rows if row["kind"] == "probe")
    row["predictors"]["new_predictor"] = row["predictors"]["dispersion"]


def add_deployment(**changes):
    def append_record(rows):
        deployments = next(row for row in rows if row["kind"] == "deployment")["deployments"]
        deployments.append(deployments[0] | changes)

    return append_record


@pytest.mark.parametrize(
    ("path", "edit", "name"),
    [
        (TABLE_PATH, add_predictor_value, "new_predictor"),
        (POOL_TABLE_PATH, add_deployment(mechanism="new_mechanism"), "new_mechanism"),
        (POOL_TABLE_PATH, add_deployment(rule="new_rule"), "new_rule"),
    ],
)
def test_stored_value_that_plan_does_not_list_is_a_violation(finished, register, path, edit, name):
    register_components(register)
    edit_lines(finished / path, edit)
    remove_history(finished)
    assert any(" cells: " in line and name in line for line in list_violations(finished).splitlines())
