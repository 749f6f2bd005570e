"""Files that release 0.1.1 stored must open and verify. Never regenerate them to make these tests pass."""

import json
import shutil
import tomllib
from pathlib import Path

import huggingface_hub.constants
import pytest
import tomli_w

import probeshift
from probeshift.privacy.accountants.zcdp import compute_zcdp_rho
from probeshift.privacy.replay import replay
from probeshift.serving.heads import HeadScorer, load_private_head
from probeshift.serving.state import PrivateState
from probeshift.study.release import get_release_ledger_path, read_release_plan
from tests.studies import run_cli, run_git, write_jsonl

FIXTURES = Path(__file__).parent / "fixtures" / "format_1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_bytes())
PROMPT, CANDIDATES = "which?", ["bbccbcbcbb", "aaaaaaaaaa", "ccbbcbccbc"]
HEAD_KINDS = ["linear", "sharded"]


@pytest.fixture
def study_directory(tmp_path):
    run_git(tmp_path, "clone", "--quiet", FIXTURES / "study.bundle", "study")
    return tmp_path / "study"


@pytest.fixture
def service_directory(tmp_path, monkeypatch):
    run_git(tmp_path, "clone", "--quiet", FIXTURES / "service.bundle", "service")
    shutil.unpack_archive(FIXTURES / "state.zip", tmp_path)
    monkeypatch.setenv("PROBESHIFT_STATE", str(tmp_path / "state"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "service"


def assert_same_findings(audit, expected):
    """Allow additional `listed` findings, such as other library versions, and no other difference."""
    actual = [[finding["check"], finding["status"]] for finding in audit["findings"]]
    # The fixture's amendment changes no verdict, which release 0.1.1 showed as a difference.
    expected = [
        [check, "listed" if check == "amendment v2 verdicts" else status] for check, status in expected
    ]
    assert [finding for finding in actual if finding in expected or finding[1] != "listed"] == expected


def request_answers(directory, name, request_ids):
    input_path = directory.parent / "requests.jsonl"
    write_jsonl(input_path, [{"id": key, "prompt": PROMPT, "candidates": CANDIDATES} for key in request_ids])
    output = run_cli(directory, "answer", name, "--input", input_path).stdout
    return [json.loads(line) for line in output.splitlines()]


def test_study_audits_as_in_its_release(study_directory):
    assert_same_findings(run_cli(study_directory, "audit", "--json").json, EXPECTED["audit"])


@pytest.mark.parametrize("version", ["1", "2"])
def test_study_results_are_unchanged(study_directory, version):
    actual = run_cli(study_directory, "results", "tiny", "--version", version, "--json").json
    expected = EXPECTED["results"][version]
    assert actual["digest"] == expected["digest"]
    for hypothesis, stored in zip(actual["hypotheses"], expected["hypotheses"], strict=True):
        for key in ("id", "verdict", "estimate", "interval", "threshold", "p", "p_holm"):
            assert hypothesis[key] == stored[key], (stored["id"], key)


def test_study_reproduces_every_unit(study_directory):
    run_cli(study_directory, "reproduce", "tiny", "--sample", 100)


def test_study_continues_through_an_amendment(study_directory):
    run_cli(study_directory, "check", "tiny")
    run_cli(study_directory, "amend", "tiny", "--reason", "Rerun under this release")
    run_cli(study_directory, "run", "tiny")
    assert run_cli(study_directory, "audit", "--json").json["status"] == "disclosed deviation"


def test_review_bundle_audits_as_in_its_release(tmp_path):
    audit = run_cli(tmp_path, "audit", "--archive", FIXTURES / "review.zip", "--json").json
    assert_same_findings(audit, EXPECTED["review_audit"])


def test_review_bundle_reproduces_from_its_activations(tmp_path):
    shutil.unpack_archive(FIXTURES / "review.zip", tmp_path)
    run_cli(tmp_path / "tiny-v2-anonymous", "reproduce", "tiny", "--sample", 3)


@pytest.mark.parametrize("name", HEAD_KINDS)
def test_private_head_gives_the_stored_rewards(service_directory, name):
    release = read_release_plan(str(service_directory / "prereg" / name / "v2.toml")).release
    head = load_private_head(release, PrivateState())
    features = HeadScorer(head, None).compute_features([(PROMPT, reply) for reply in CANDIDATES])
    rewards = head.compute_rewards(features, 1.0, release.bound)
    assert rewards == pytest.approx(EXPECTED["releases"][name]["rewards"], abs=1e-5)


@pytest.mark.parametrize("name", HEAD_KINDS)
def test_ledger_keeps_its_spending_and_replays_its_answers(service_directory, name):
    expected = EXPECTED["releases"][name]
    budget = run_cli(service_directory, "budget", name, "--json").json
    assert {key: budget[key] for key in expected["budget"]} == pytest.approx(expected["budget"])
    answers = request_answers(service_directory, name, [answer["id"] for answer in expected["answers"]])
    for answer, stored in zip(answers, expected["answers"], strict=True):
        assert (answer["replayed"], answer["charge"]) == (True, 0)
        assert (answer["text"], answer["index"]) == (stored["text"], stored["index"])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", HEAD_KINDS)
def test_ledger_charges_a_new_answer_and_still_verifies(service_directory, name, version):
    plan_path = service_directory / "prereg" / name / f"v{version}.toml"
    stored = EXPECTED["releases"][name]["budget"]
    selector = probeshift.Selector.open(plan_path)
    answer = selector.answer(PROMPT, CANDIDATES, request_id="new")
    assert answer.text in CANDIDATES and answer.charge > 0 and answer.left < stored["left"]
    assert selector.budget().answered == stored["answered"] + 1
    ledger_path = get_release_ledger_path(read_release_plan(str(plan_path)))
    assert replay(ledger_path.read_bytes().splitlines())[0].issues == []


def test_state_binds_to_its_location_when_first_opened(service_directory, tmp_path, monkeypatch):
    run_cli(service_directory, "budget", "linear")
    monkeypatch.setenv("PROBESHIFT_STATE", str(shutil.copytree(tmp_path / "state", tmp_path / "copy")))
    for name in HEAD_KINDS:
        with pytest.raises(probeshift.ProbeShiftError, match="--adopt"):
            probeshift.Selector.open(service_directory / "prereg" / name / "v2.toml")


def test_linear_head_is_released_with_what_its_ledger_has_left(service_directory, tmp_path):
    draft_path = service_directory / "prereg/linear/draft.toml"
    draft = tomllib.loads(draft_path.read_text())
    draft["release"]["mechanism"] = "output_perturbation"
    draft["release"].pop("bound", None)
    draft_path.write_text(tomli_w.dumps(draft))
    run_cli(service_directory, "amend", "linear", "--reason", "Release the head")
    released = run_cli(
        service_directory, "reward", "release", "linear", "--out", tmp_path / "h.safetensors", "--json"
    )
    spent_rho = sum(answer["rho"] for answer in EXPECTED["releases"]["linear"]["answers"])
    assert released.json["charged_rho"] == pytest.approx(compute_zcdp_rho(8, 1e-6) - spent_rho)
    assert run_cli(service_directory, "budget", "linear", "--verify", "--json").json["answered"] == 4
