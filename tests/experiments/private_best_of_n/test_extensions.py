"""Registering a mechanism or an accounting rule extends new studies and leaves frozen ones unchanged."""

import math
import random
import tomllib
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from probeshift.experiments.methods import METHODS, Method
from probeshift.experiments.private_best_of_n.selection_probabilities.argmax import compute_best_of_n_means
from probeshift.experiments.private_best_of_n.selection_probabilities.prompts import ExpectedOutcome
from probeshift.experiments.private_best_of_n.simulator import (
    SIMULATORS,
    PrivateSimulator,
    SimulatedQuery,
    draw_candidate_batch,
)
from probeshift.plan.schema import Draft
from probeshift.plan.serialization import InvalidPlanError, validate_document
from probeshift.privacy import PrivITP
from probeshift.privacy.accounting import ACCOUNTANTS, Accountant, PrivacyCost
from probeshift.privacy.config import PrivacySettings
from probeshift.privacy.mechanism import MECHANISMS, Mechanism, MechanismSettings, Selection
from probeshift.privacy.replay import replay
from tests.serving.selectors import CANDIDATES, open_selector
from tests.studies import build_pool_rows, commit_all, run_cli, run_git, write_jsonl

SETTINGS = [
    "hypotheses.bootstrap_draws=200",
    "alignment.n=[1,4,16]",
    "alignment.deploy_seeds=2",
    "alignment.sigma_sweep=[0.25]",
    "alignment.beta_sweep=[0.05]",
    "privacy.epsilon=20.0",
]
FORMAT_1_BUNDLE = Path(__file__).parents[2] / "fixtures" / "format_1" / "study.bundle"


class RandomizedResponseSettings(MechanismSettings):
    sigma: float = 64.0
    max_query_epsilon: float = 1.0


@dataclass(frozen=True, kw_only=True)
class RandomizedResponse(Mechanism):
    """The argmax with odds 1 : sigma, otherwise a uniformly random candidate."""

    name = "randomized"
    display_name = "Randomized response"
    settings_class = RandomizedResponseSettings
    sigma_fields = ("sigma",)

    n: int
    sigma: float

    @property
    def worst_case_cost(self):
        epsilon = math.log1p(self.n / self.sigma)
        return PrivacyCost(epsilon, epsilon**2 / 2)

    def select_candidate(self, candidates, initial_indices):
        if random.random() < 1 / (1 + self.sigma):
            return Selection(initial_indices[np.argmax(candidates.compute_rewards(initial_indices))])
        return Selection(random.choice(initial_indices))


class RandomizedResponseSimulator(PrivateSimulator):
    name = "randomized"

    def compute_outcome(self, inputs):
        sigma = inputs.privacy.get_mechanism_settings(self.name).sigma
        argmax_means = compute_best_of_n_means(inputs.prompt_set.prompts, inputs.n)
        base_means = inputs.prompt_set.compute_base_policy_means()[:, None]
        return ExpectedOutcome.from_means((argmax_means + sigma * base_means) / (1 + sigma))

    def simulate_query_batch(self, prompts, mechanism, n, rng):
        rewards, true_rewards = draw_candidate_batch(prompts, n, rng)
        selected = np.where(rng.random(len(rewards)) < 1 / (1 + mechanism.sigma), rewards.argmax(axis=1), 0)
        return [
            SimulatedQuery(float(row[index]), mechanism.worst_case_cost)
            for row, index in zip(true_rewards, selected, strict=True)
        ]


class HalfBudgetAccountant(Accountant):
    rule = "half"

    def select_charged_cost(self, worst_case_cost, realized_cost):
        return worst_case_cost

    def compute_total_amount(self):
        return self.epsilon / 2


class ConservativePrivITP(PrivITP):
    def compute_epsilons(self, thresholds, accepted_at):
        return super().compute_epsilons(thresholds, accepted_at) + 0.01


@contextmanager
def register_extensions():
    MECHANISMS.register("randomized", RandomizedResponse)
    SIMULATORS.register("randomized", RandomizedResponseSimulator())
    ACCOUNTANTS.register("half", HalfBudgetAccountant)
    try:
        yield
    finally:
        MECHANISMS.unregister("randomized")
        SIMULATORS.unregister("randomized")
        ACCOUNTANTS.unregister("half")


def run_study(directory, *settings):
    """Freeze and run an alignment study, and return its plan document."""
    write_jsonl(directory / "pool.jsonl", build_pool_rows())
    run_git(directory, "init", "--quiet", "--initial-branch=main")
    commit_all(directory)
    run_cli(
        directory,
        "new",
        "study",
        "--only",
        "alignment",
        "--pool",
        "pool.jsonl",
        *(f"--set={setting}" for setting in (*SETTINGS, *settings)),
    )
    run_cli(directory, "freeze", "study")
    run_cli(directory, "run", "study")
    return tomllib.loads((directory / "prereg" / "study" / "v1.toml").read_text())


def list_audit_statuses(directory):
    findings = run_cli(directory, "audit", "--json", expected_exit_code=None).json["findings"]
    return {finding["status"] for finding in findings} - {"listed"}


def test_new_mechanism_and_rule_enter_a_new_study(tmp_path):
    with register_extensions():
        plan = run_study(tmp_path, 'privacy.rule="half"')
        results = run_cli(tmp_path, "results", "study", "--json").json
        tables = run_cli(tmp_path, "results", "study").stdout
        assert list_audit_statuses(tmp_path) == {"as registered"}
    assert plan["components"]["mechanisms"] == ["bon", "privbon", "itp", "privitp", "randomized"]
    assert plan["components"]["accounting_rules"] == ["basic", "fsrc", "zcdp", "half"]
    assert plan["privacy"]["randomized"] == {"sigma": 64.0, "max_query_epsilon": 1.0}
    assert {row["mechanism"] for row in results["curves"]} == set(plan["components"]["mechanisms"])
    queries = {(row["mechanism"], row["rule"]): row["queries"] for row in results["budget"]["spending"]}
    assert queries["randomized", "basic"] == 20 // math.log(1.25)
    assert (queries["randomized", "half"], queries["privbon", "half"]) == (10 // math.log(1.25), 12)
    assert "Randomized" in tables and "half" in tables
    # Without the extensions the plan still opens, and the audit reports no violation.
    assert list_audit_statuses(tmp_path) == {"as registered", "could not check"}


def test_frozen_study_ignores_later_extensions(tmp_path):
    run_study(tmp_path)
    expected = run_cli(tmp_path, "results", "study", "--json").json
    with register_extensions():
        assert list_audit_statuses(tmp_path) == {"as registered"}
        assert run_cli(tmp_path, "results", "study", "--json").json == expected
        run_cli(tmp_path, "reproduce", "study", "--sample", 100)


def test_format_1_study_ignores_later_extensions(tmp_path):
    run_git(tmp_path, "clone", "--quiet", FORMAT_1_BUNDLE, "study")
    expected = run_cli(tmp_path / "study", "audit", "--json").json
    with register_extensions():
        assert run_cli(tmp_path / "study", "audit", "--json").json == expected


def test_later_cost_function_does_not_apply_to_earlier_method_version(tmp_path, monkeypatch):
    version = run_study(tmp_path)["method_version"]
    monkeypatch.setitem(MECHANISMS._components, "privitp", ConservativePrivITP)
    assert "violation" in list_audit_statuses(tmp_path)
    monkeypatch.setitem(METHODS, version, Method(version, mechanism_overrides={"privitp": PrivITP}))
    assert list_audit_statuses(tmp_path) == {"as registered"}
    run_cli(tmp_path, "reproduce", "study", "--sample", 100)


def test_new_mechanism_and_rule_serve_answers(tmp_path):
    ledger_path = tmp_path / "ledger.jsonl"
    with register_extensions():
        answer = open_selector(ledger_path, PrivacySettings(rule="half"), "randomized").answer(
            "prompt", CANDIDATES
        )
        [state] = replay(ledger_path.read_bytes().splitlines())
    assert answer.text in CANDIDATES
    assert answer.charge == pytest.approx(math.log(1 + 4 / 64))
    assert (state.issues, state.mechanisms) == ([], [RandomizedResponse(sensitivity=0.1, n=4, sigma=64.0)])


@pytest.mark.parametrize(
    ("privacy", "message"),
    [
        ({"rule": "rdp"}, r"privacy.rule: Unknown accounting rule 'rdp'.*basic, fsrc, zcdp, half"),
        ({"laplace": {}}, r"privacy.laplace: Unknown mechanism 'laplace'.*privbon, privitp, randomized"),
        ({"randomized": {"sigma": "high"}}, r"privacy.randomized.sigma: .*valid number"),
        ({"epsilonn": 1.0}, r"privacy.epsilonn: unknown key; did you mean epsilon"),
    ],
)
def test_invalid_draft_error_names_the_key_and_the_fix(privacy, message):
    document = {"alignment": {"pools": [{"path": "pool.jsonl"}]}, "privacy": privacy}
    with register_extensions(), pytest.raises(InvalidPlanError, match=message):
        validate_document(Draft, document, "draft.toml")
