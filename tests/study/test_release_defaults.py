"""The default path from preferences to answers, through the commands: one release, and no leak or loss."""

import json
import shutil
import tomllib

import numpy as np
import pytest
from safetensors import safe_open

import probeshift
from probeshift.errors import InputError
from probeshift.experiments.methods import get_current_method_version
from probeshift.privacy.checkpoint import get_checkpoint_path
from probeshift.privacy.mechanisms.privitp import PrivITP
from probeshift.serving.heads import HeadScorer, load_private_head, load_public_head
from probeshift.serving.state import PrivateState
from probeshift.study.release import read_release_plan
from probeshift.study.reward_evaluation import compute_privitp_accuracy
from tests.serving.test_heads import build_preferences
from tests.studies import run_cli, write_jsonl
from tests.study import test_release
from tests.study.test_release import CANDIDATES, build_requests

frozen, service = test_release.frozen, test_release.service


def open_default_study(service, **release):
    tables = service.read_tables("output_perturbation")
    service.write_draft("default", tables | {"release": tables["release"] | release})
    run_cli(service.root, "freeze", "default")
    run_cli(service.root, "budget", "default", "--init")
    return service.root / "prereg" / "default" / "v1.toml"


def export_head(service, name="head.safetensors", expected_exit_code=0):
    arguments = ["reward", "release", "default", "--out", service.home / name, "--json"]
    return run_cli(service.root, *arguments, expected_exit_code=expected_exit_code)


def write_pairs(service, pairs):
    write_jsonl(service.home / "pairs.jsonl", [pair._asdict() for pair in pairs])


def test_first_answer_releases_the_head_and_later_use_is_free(service):
    assert (
        tomllib.loads((service.home / "tables.toml").read_text())["release"]["mechanism"]
        == "output_perturbation"
    )
    plan_file = open_default_study(service)
    assert "buys unlimited queries" in run_cli(service.root, "check", "default").stdout
    with pytest.raises(InputError, match="has not been released"):
        probeshift.Selector.open(plan_file, allow_release=False)
    assert run_cli(service.root, "budget", "default", "--json").json["spent"] == 0

    answers, _ = service.answer_requests(build_requests(3), name="default")
    ledger = service.dataset.ledger_path.read_bytes()
    assert {(answer["index"], answer["charge"]) for answer in answers} == {(1, 0)}
    assert json.loads(ledger.splitlines()[1])["method_version"] == get_current_method_version()
    assert export_head(service).json["charged_rho"] == export_head(service).json["charged_rho"] == 0
    assert probeshift.Selector.open(plan_file, allow_release=False).budget().queries_left is None
    output = run_cli(service.root, "budget", "default", "--verify").stdout
    assert "unlimited from the released head" in output and "Rho          1.05" in output
    assert service.dataset.ledger_path.read_bytes() == ledger


def test_released_file_needs_no_state_and_holds_only_noised_weights_and_public_values(service, monkeypatch):
    plan_file, path = open_default_study(service, rho=0.5), service.home / "head.safetensors"
    (service.home / "taken.safetensors").write_text("kept")
    assert "already exists" in export_head(service, "taken.safetensors", 2).stderr
    assert export_head(service).json["charged_rho"] == 0.5
    release = read_release_plan(str(plan_file)).release
    private_head, head = load_private_head(release, PrivateState()), load_public_head(path)
    assert (head.weights != private_head.weights).all() and not head.offsets.any()
    with safe_open(path, framework="numpy") as stored:
        metadata = json.loads(stored.metadata()["probeshift_head"])
        assert set(stored.keys()) == {"centre", "scale", "weights", "offsets"}
    assert {key for key, value in metadata.items() if value} == {
        "format",
        "parameters",
        "pin",
        "encoder_folder",
        "release",
    }
    assert head.parameters == release.head
    assert metadata["release"] == {
        "head_id": release.head_id,
        "epsilon": 8,
        "delta": 1e-6,
        "rho": 0.5,
        "tau": pytest.approx(0.25, rel=1e-5),
    }

    shutil.rmtree(service.state)
    selector = probeshift.Selector.from_head(path)
    assert (selector.answer("which?", CANDIDATES).index, selector.budget()) == (1, None)
    assert not list(service.home.glob("cache/**/*.*"))
    candidates = [{"text": text, "correct": True} for text in CANDIDATES]
    write_jsonl(service.home / "pool.jsonl", [{"id": 1, "prompt": "which?", "candidates": candidates}])
    run_cli(service.home, "pool", "score", "pool.jsonl", "--head", path, "--out", "scored.jsonl")
    scores = [
        row["scores"]["head"] for row in json.loads((service.home / "scored.jsonl").read_text())["candidates"]
    ]
    features = HeadScorer(head).compute_features([("which?", text) for text in CANDIDATES])
    assert scores == pytest.approx(features @ head.weights[0], abs=1e-4)
    assert not service.state.exists()


def test_retraining_overwrites_no_head_and_prints_nothing_that_links_it(service):
    release = read_release_plan(str(service.plan_file)).release
    weights = load_private_head(release, PrivateState()).weights
    pairs = build_preferences(200, people=200)
    write_pairs(service, [pair._replace(chosen=pair.rejected, rejected=pair.chosen) for pair in pairs])
    retrained = service.train_head("--data-id", service.dataset.id)
    table, original_table = (
        tomllib.loads(retrained.stdout)["release"],
        service.read_tables("output_perturbation")["release"],
    )
    assert [key for key in table if table[key] != original_table[key]] == ["head_id"]
    assert service.dataset.id in retrained.stderr and service.dataset.id not in retrained.stdout
    assert (load_private_head(release, PrivateState()).weights == weights).all()


def test_private_training_without_annotators_needs_unit_pair(service):
    rows = [pair._asdict() | {"annotator": None, "crowd_code": "a"} for pair in build_preferences(4, seed=5)]
    write_jsonl(
        service.home / "pairs.jsonl", [{key: value for key, value in row.items() if value} for row in rows]
    )
    assert "--unit pair" in service.train_head("--new-data", expected_exit_code=2).stderr
    assert 'unit = "pair"' in service.train_head("--new-data", "--unit", "pair").stdout


@pytest.mark.parametrize(
    ("privacy", "release", "message"),
    [
        (None, {"mechanism": "privbon"}, "no default budget"),
        (
            {"rule": "fsrc", "epsilon": 50.0, "sensitivity": 0.1},
            {"mechanism": "privbon"},
            "no default budget",
        ),
        ({"delta": 0.5}, {}, "at most 1e-05"),
        ({"delta": 2e-5}, {}, "at most 1e-05"),
        ({"delta": 1e-5}, {"head": {"units": 100_000}}, "below 1/100000"),
        ({"rule": "fsrc"}, {}, 'privacy.rule = "zcdp"'),
        ({}, {"rho": 2.0}, "lower release.rho"),
        ({}, {"mechanism": "privbon", "gumbel_scale": 0.1}, "output_perturbation only"),
        ({}, {"data_id": "ab" * 16}, "no data_id beside it"),
    ],
)
def test_freeze_rejects_a_missing_or_unsafe_budget(service, privacy, release, message):
    tables = service.read_tables("output_perturbation")
    tables["release"] |= release | {"head": tables["release"]["head"] | release.get("head", {})}
    service.write_draft("unsafe", tables | ({"privacy": {}} if privacy is None else {}), **privacy or {})
    assert message in run_cli(service.root, "freeze", "unsafe", expected_exit_code=2).stderr


@pytest.mark.parametrize("action", ["copy", "move", "restore"])
def test_relocated_state_refuses_every_charge_until_adopted(service, monkeypatch, action):
    plan_file = open_default_study(service)
    service.write_draft("queries", service.read_tables())
    run_cli(service.root, "freeze", "queries")
    other_directory = service.home / "other"
    (shutil.move if action == "move" else shutil.copytree)(service.state, other_directory)
    if action == "restore":
        shutil.copytree(other_directory, service.state, dirs_exist_ok=True)
    else:
        monkeypatch.setenv("PROBESHIFT_STATE", str(other_directory))
    assert "--adopt" in export_head(service, expected_exit_code=2).stderr
    assert "--adopt" in service.answer_requests(build_requests(1), name="queries", expected_exit_code=2)[1]
    status = run_cli(service.root, "budget", plan_file, "--json").json
    assert (status["spent"], status["reserved"], status["needs_adoption"]) == (0, 0, True)
    run_cli(service.root, "budget", "default", "--adopt")
    assert export_head(service).json["charged_rho"] > 1


def test_copy_made_before_the_budget_cannot_open_one(service, monkeypatch):
    monkeypatch.setenv("PROBESHIFT_STATE", str(shutil.copytree(service.state, service.home / "other")))
    assert "--adopt" in run_cli(service.root, "budget", "live", "--init", expected_exit_code=2).stderr


def test_deleted_checkpoint_needs_adoption_and_verify_finds_an_old_edit(service):
    run_cli(service.root, "budget", "live", "--init")
    service.answer_requests(build_requests(3))
    assert "3 stored answers" in run_cli(service.root, "budget", "live", "--prune-days", "0").stderr
    ledger_path = service.dataset.ledger_path
    get_checkpoint_path(ledger_path).unlink()
    assert "--adopt" in service.answer_requests(build_requests(1), expected_exit_code=2)[1]
    status = run_cli(service.root, "budget", "live", "--adopt", "--verify", "--json").json
    assert (status["answered"], status["queries_left"]) == (3, 5)
    ledger_path.write_bytes(ledger_path.read_bytes().replace(b'"charge":0.', b'"charge":1.', 1))
    assert run_cli(service.root, "budget", "live", "--json").json == status
    assert "line 4" in run_cli(service.root, "budget", "live", "--verify", expected_exit_code=2).stderr


def test_epsilon_and_queries_size_the_draft(service):
    write_pairs(service, build_preferences(12, seed=5))
    options = [
        "--new-data",
        "--unit",
        "pair",
        "--mechanism",
        "privbon",
        "--epsilon",
        "2",
        "--queries",
        "5000",
    ]
    tables = tomllib.loads(service.train_head(*options).stdout)
    assert tables["privacy"]["epsilon"] == 2
    for name in ("privbon", "privitp"):
        service.write_draft(name, tables | {"release": tables["release"] | {"mechanism": name}})
        run_cli(service.root, "freeze", name)
        query_count = run_cli(service.root, "budget", name, "--init", "--json").json["queries_left"]
        assert 5000 <= query_count < 5110
        assert f"at least {query_count:,} {name} queries" in run_cli(service.root, "check", name).stdout


def test_evaluate_compares_mechanisms_on_public_pairs_only(service):
    arguments = ["reward", "evaluate", "pairs.jsonl", "--model", "model", "--dtype", "float32"]
    write_pairs(service, build_preferences(200, seed=1, people=200))
    evaluation = run_cli(service.home, *arguments, "--epsilon", "0.01", "--epsilon", "1000", "--json").json
    accuracy = {
        tuple(row[key] for key in ("mechanism", "epsilon", "queries")): row["accuracy"]
        for row in evaluation["mechanisms"]
    }
    assert (evaluation["training_pairs"], evaluation["held_out_pairs"], len(accuracy)) == (150, 50, 10)
    assert accuracy["output_perturbation", 1000, None] == pytest.approx(evaluation["no_privacy"], abs=0.01)
    assert (
        0.5 < accuracy["privbon", 0.01, 1000] < accuracy["privbon", 0.01, 10] < accuracy["privbon", 1000, 10]
    )
    assert accuracy["output_perturbation", 0.01, None] == pytest.approx(0.5, abs=0.02)
    assert evaluation["no_privacy"] > 0.8 > evaluation["longer_reply"]
    assert "longer reply" in run_cli(service.home, *arguments, "--held-out", "pairs.jsonl").stdout
    write_pairs(service, build_preferences(200))
    run_cli(service.root, "budget", "live", "--init")
    assert "trained on privately" in run_cli(service.home, *arguments, expected_exit_code=2).stderr


def test_simulated_privitp_accuracy_matches_the_mechanism():
    mechanism = PrivITP(sensitivity=0.1, n=4, beta=0.05, sigma_threshold=0.3, sigma_reward=0.3)
    rewards, rng, correct = np.array([0.7, 0.3]), np.random.RandomState(0), []
    for _ in range(1000):
        indices = rng.randint(2, size=9)
        step = mechanism.select(rewards[indices[:4]], rewards[indices[4:8]]).accepted_at
        correct.append(indices[3 + (step or 5)] == 0)
    assert compute_privitp_accuracy(mechanism, np.tile(rewards, (200, 1))) == pytest.approx(
        np.mean(correct), abs=0.07
    )
