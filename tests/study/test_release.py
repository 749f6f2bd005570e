import json
import re
import shutil
import subprocess
import tomllib

import pytest
import tomli_w
from transformers import AutoModelForCausalLM

import probeshift
from probeshift.errors import InputError
from probeshift.plan.serialization import serialize_with_digest
from probeshift.privacy.replay import replay
from probeshift.serving.heads import load_private_head
from probeshift.serving.state import PrivateState
from probeshift.study.release import get_release_ledger_path, read_release_plan
from tests.models.tiny_models import save_tiny_model
from tests.serving.test_heads import build_preferences
from tests.studies import run_cli, run_git, write_jsonl

CANDIDATES = ["bbccbcbcbb", "aaaaaaaaaa", "ccbbcbccbc"]


class Service:
    """A repository whose study `live` releases from a private head."""

    def __init__(self, home):
        self.home, self.root, self.state = home, home / "repository", home / "state"
        self.plan_file = self.root / "prereg" / "live" / "v1.toml"

    def train_head(self, *options, expected_exit_code=0):
        files = [self.home / "pairs.jsonl", "--model", self.home / "model", "--dtype", "float32"]
        return run_cli(self.root, "reward", "train", *files, *options, expected_exit_code=expected_exit_code)

    def write_draft(self, name, tables, **privacy):
        file = self.root / "prereg" / name / "draft.toml"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(tomli_w.dumps(tables | {"privacy": tables["privacy"] | privacy}))

    def read_tables(self, mechanism="privbon"):
        tables = tomllib.loads((self.home / "tables.toml").read_text())
        return tables | {"release": tables["release"] | {"mechanism": mechanism}}

    @property
    def dataset(self):
        return PrivateState(self.state).open_release_dataset(read_release_plan(str(self.plan_file)).release)

    def answer_requests(self, requests, *options, name="live", directory=None, expected_exit_code=0):
        write_jsonl(self.home / "requests.jsonl", requests)
        arguments = ["answer", name, "--input", self.home / "requests.jsonl", *options]
        outcome = run_cli(directory or self.root, *arguments, expected_exit_code=expected_exit_code)
        return [json.loads(line) for line in outcome.stdout.splitlines()], outcome.stderr


def build_requests(count, start=0):
    return [{"id": n, "prompt": "which?", "candidates": CANDIDATES} for n in range(start, start + count)]


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    new_service = Service(tmp_path_factory.mktemp("service"))
    new_service.root.mkdir()
    run_git(new_service.root, "init", "--quiet")
    save_tiny_model(new_service.home / "model", "gpt_neox", auto_class=AutoModelForCausalLM)
    write_jsonl(
        new_service.home / "pairs.jsonl", [pair._asdict() for pair in build_preferences(200, people=200)]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROBESHIFT_STATE", str(new_service.state))
        patch.setenv("PROBESHIFT_CACHE", str(new_service.home / "cache"))
        trained = new_service.train_head()
        (new_service.home / "tables.toml").write_text(trained.stdout)
        (new_service.home / "train.log").write_text(trained.stderr)
        new_service.write_draft("live", new_service.read_tables(), rule="fsrc", epsilon=4.0)
        run_cli(new_service.root, "freeze", "live")
    return new_service


@pytest.fixture
def service(frozen, tmp_path, monkeypatch):
    copy = Service(shutil.copytree(frozen.home, tmp_path / "copy"))
    monkeypatch.setenv("PROBESHIFT_STATE", str(copy.state))
    monkeypatch.setenv("PROBESHIFT_CACHE", str(copy.home / "cache"))
    copy.dataset.bind_location()
    return copy


def test_from_preferences_to_an_exhausted_budget(service):
    assert "--init" in service.answer_requests(build_requests(1), expected_exit_code=2)[1]
    assert "--init" in run_cli(service.root, "budget", "live", expected_exit_code=2).stderr
    opened = run_cli(service.root, "budget", "live", "--init", "--json").json
    assert (opened["left"], opened["proven"], opened["simulated"], opened["unit"]) == (
        4,
        True,
        False,
        "person",
    )
    assert opened["output_perturbation_tau"] == pytest.approx(0.25 / (2 * 0.311059) ** 0.5, rel=1e-3)

    answers, error = service.answer_requests(build_requests(20), expected_exit_code=4)
    assert [answer["id"] for answer in answers] == list(range(8))
    assert all(answer["text"] == CANDIDATES[answer["index"]] for answer in answers)
    assert "exhausted" in error
    replayed_answers, _ = service.answer_requests(build_requests(8))
    assert [(a["text"], a["charge"], a["replayed"]) for a in replayed_answers] == [
        (a["text"], 0, True) for a in answers
    ]
    output = run_cli(service.root, "budget", "live").stdout
    assert "epsilon 4, delta 0, for replacing one person" in output
    assert "8 answered" in output
    ledger = get_release_ledger_path(read_release_plan(str(service.plan_file)))
    assert replay(ledger.read_bytes().splitlines())[0].issues == []


def test_budget_cannot_be_reset(service):
    run_cli(service.root, "budget", "live", "--init")
    service.answer_requests(build_requests(9), expected_exit_code=4)

    run_cli(service.root, "budget", "live", "--init")
    run_git(service.home, "clone", "--quiet", service.root, "clone")
    assert (
        service.answer_requests(
            build_requests(1, 50), directory=service.home / "clone", expected_exit_code=4
        )[0]
        == []
    )

    write_jsonl(service.home / "pairs.jsonl", [pair._asdict() for pair in build_preferences(20, people=20)])
    retrained = tomllib.loads(
        service.train_head("--ridge", "0.1", "--data-id", service.dataset.id, "--mechanism", "privbon").stdout
    )
    service.write_draft("second", retrained, rule="fsrc", epsilon=4.0)
    run_cli(service.root, "freeze", "second")
    run_cli(service.root, "budget", "second", "--init")
    assert service.answer_requests(build_requests(1, 50), name="second", expected_exit_code=4)[0] == []

    service.write_draft("live", service.read_tables(), rule="fsrc", epsilon=40.0)
    run_cli(service.root, "amend", "live", "--reason", "More queries")
    assert "immutable" in service.answer_requests(build_requests(1, 50), expected_exit_code=2)[1]
    assert "immutable" in run_cli(service.root, "budget", "live", "--init", expected_exit_code=2).stderr

    next(service.state.rglob("ledger.jsonl")).unlink()
    assert "is missing" in run_cli(service.root, "budget", "live", "--init", expected_exit_code=2).stderr
    assert (
        "protected"
        in service.train_head("--public", "--out", "head.safetensors", expected_exit_code=2).stderr
    )


@pytest.mark.parametrize(
    ("privacy", "message"),
    [
        ({"sensitivity": 0.001}, "does not prove it"),
        ({"reward_max": 2.0}, "does not prove it"),
        ({"unit": "pair"}, "privacy.unit"),
        ({"relation": "add_remove"}, "privacy.relation"),
        ({"privbon": {"sigma": 0.001}}, "privacy.privbon.sigma"),
    ],
)
def test_freeze_rejects_unproven_guarantees(service, privacy, message):
    service.write_draft("bold", service.read_tables(), **privacy)
    assert message in run_cli(service.root, "freeze", "bold", expected_exit_code=2).stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("units = 200", "units = 200000", "no head that matches"),
        ("ridge = 0.01", "ridge = 1.0", "no head that matches"),
        ("n = 16", "n = 16\nbound = 0.5", "does not prove it"),
        ("sensitivity = 0.0", "sensitivity = 0.00", "does not prove it"),
    ],
)
def test_edited_plan_cannot_lower_the_charge_even_with_a_new_digest(service, old, new, message):
    run_cli(service.root, "budget", "live", "--init")
    text = service.plan_file.read_text()
    assert f"\n{old}" in text
    service.plan_file.write_text(text.replace(f"\n{old}", f"\n{new}"))
    with pytest.raises(InputError, match="modified after it was frozen"):
        probeshift.Selector.open(service.plan_file)
    service.plan_file.write_text(serialize_with_digest(tomllib.loads(service.plan_file.read_text())))
    with pytest.raises(InputError, match=message):
        probeshift.Selector.open(service.plan_file)


def test_service_needs_only_the_plan_file_and_its_answers_follow_the_preferences(service, monkeypatch):
    service.write_draft(
        "sharp", service.read_tables(), epsilon=9000.0, privbon={"sigma": 0.002, "max_query_epsilon": 30.0}
    )
    run_cli(service.root, "freeze", "sharp")
    plan_file = shutil.copy(service.root / "prereg" / "sharp" / "v1.toml", service.home)
    shutil.rmtree(service.root)
    run_cli(service.home, "budget", "v1.toml", "--init")
    monkeypatch.delenv("PROBESHIFT_STATE")
    selector = probeshift.Selector.open(plan_file, service.state)
    assert [selector.answer("which?", CANDIDATES).index for _ in range(10)] == [1] * 10
    assert selector.budget().answered == 10


def test_ensemble_answers_with_privitp_from_a_policy(service):
    tables = tomllib.loads(service.train_head("--shards", "8", "--data-id", service.dataset.id).stdout)
    assert (tables["privacy"]["sensitivity"], "units" in tables["release"]["head"]) == (0.125, False)
    tables["release"] |= {"mechanism": "privitp", "n": 3}
    service.write_draft("lazy", tables)
    run_cli(service.root, "freeze", "lazy")
    assert run_cli(service.root, "budget", "lazy", "--init", "--json").json["output_perturbation_tau"] is None
    options = ["--policy", service.home / "model", "--max-new-tokens", "6"]
    (first, second), _ = service.answer_requests([{"id": "a", "prompt": "say"}] * 2, *options, name="lazy")
    assert (first["index"], second["text"], second["replayed"]) == (None, first["text"], True)
    assert -0.05 <= first["threshold"] <= 0.95
    assert 0 < first["rho"] < first["charge"] <= 2


@pytest.mark.parametrize(
    "bad",
    [[1], {"prompt": "x"}, {"prompt": "x", "candidates": []}, build_requests(1)[0] | {"request_id": "r"}],
)
def test_invalid_request_reports_line_number_and_keeps_earlier_answers(service, bad):
    run_cli(service.root, "budget", "live", "--init")
    answers, error = service.answer_requests([*build_requests(1), bad], expected_exit_code=2)
    assert (len(answers), error[:14]) == (1, "Error: Line 2:")
    assert run_cli(service.root, "budget", "live", "--json").json["left"] == answers[0]["left"]


def test_nothing_private_is_in_git_the_cache_the_ledger_or_any_output(service):
    run_cli(service.root, "budget", "live", "--init")
    answers, error = service.answer_requests(build_requests(9), expected_exit_code=4)
    release = read_release_plan(str(service.plan_file)).release
    data, head = service.dataset, load_private_head(release, PrivateState())
    scorer = probeshift.Selector.open(service.plan_file)._selector._scorer

    write_jsonl(
        service.home / "pool.jsonl",
        [{"id": 1, "prompt": "a", "candidates": [{"text": "a", "correct": True}]}],
    )
    scoring = [
        "pool",
        "score",
        "pool.jsonl",
        "--head",
        data.get_head_path(release.head_id),
        "--out",
        "scored.jsonl",
    ]
    rejection = run_cli(service.home, *scoring, expected_exit_code=2).stderr
    assert "private head" in rejection

    history = subprocess.run(
        ["git", "log", "--all", "--patch"], cwd=service.root, capture_output=True, text=True
    )
    logs = [(service.home / name).read_text() for name in ("tables.toml", "train.log")]
    visible = "\n".join(
        [history.stdout, data.ledger_path.read_text(), json.dumps(answers), error, rejection, *logs]
    )
    assert release.head_id in history.stdout and data.id not in history.stdout
    numbers = [float(number_text) for number_text in re.findall(r"\d+\.\d+", visible)]
    private_numbers = [*scorer("which?", CANDIDATES), *abs(head.weights[0])]
    assert not [value for value in private_numbers for number in numbers if abs(value - number) < 1e-6]
    private_words = [pair.chosen for pair in build_preferences(200) if len(pair.chosen) > 12]
    private_words += [fingerprint.hex()[:12] for fingerprint in data.read_fingerprints()]
    assert not [word for word in private_words if word in visible]
    assert run_git(service.root, "status", "--porcelain") == ""
    assert not list(service.home.glob("cache/**/*.*"))
    assert PrivateState().directory.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "head.safetensors"], "require each other"),
        (["--public"], "require each other"),
        (["--public", "--out", "pairs.jsonl"], ".safetensors"),
        (["--ridge", "0"], "--ridge cannot be"),
        (["--shards", "1"], "--shards cannot be"),
        (["--shards", "4", "--mechanism", "output_perturbation"], "needs a linear head"),
        (["--epsilon", "nan"], "--epsilon must be"),
        (["--epsilon", "0.1", "--queries", "1000000000"], "cannot cover"),
        (["--new-data", "--data-id", "x"], "exclude each other"),
        (["--public", "--out", "head.safetensors", "--epsilon", "1"], "has no budget"),
    ],
)
def test_invalid_training_options_are_rejected(service, options, message):
    assert message in service.train_head(*options, expected_exit_code=2).stderr
