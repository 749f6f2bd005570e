"""Studies on activations from files."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import probeshift
from tests.models.tiny_models import save_tiny_model
from tests.studies import commit_all, run_cli, run_git
from tests.study.domain_study import SETTINGS, write_domain_files

IMPORT_SETTINGS = SETTINGS | {
    "benchmark.activations.layers": [3, 1],
    "benchmark.estimators": ["logistic", "mlp"],
    "benchmark.probes.mlp_steps": 5,
    "benchmark.seeds": 1,
}
NEW_ARGUMENTS = [
    "--only=benchmark",
    "--model=model",
    "--concepts=truth=cities.csv",
    "--concepts=truth:drugs=drugs.csv",
    *(f"--set={key}={json.dumps(value)}" for key, value in IMPORT_SETTINGS.items()),
]
IMPORT_ARGUMENTS = ["--activations=cities.csv=cities.npy", "--activations=drugs.csv=drugs.safetensors"]
FORWARD_PASS_PREDICTORS = ("augmentation", "pstat")


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """The study `extracted`, finished, and the draft `imported` in a repository without the model."""
    extracted = tmp_path_factory.mktemp("imports") / "extracted"
    extracted.mkdir()
    write_domain_files(extracted, {"truth": ["cities", "drugs"]})
    cities = pd.read_csv(extracted / "cities.csv")
    cities.loc[5, "text"] = ""
    cities.to_csv(extracted / "cities.csv", index=False)
    imported = shutil.copytree(extracted, extracted.with_name("imported"))
    save_tiny_model(extracted / "model", "gpt_neox")
    for repository in (extracted, imported):
        run_git(repository, "init", "--quiet", "--initial-branch=main")
    commit_all(extracted)
    for arguments in (["new", "extracted", *NEW_ARGUMENTS], ["freeze", "extracted"], ["run", "extracted"]):
        run_cli(extracted, *arguments)
    arrays = {
        name: probeshift.activations(
            extracted / "model",
            pd.read_csv(imported / f"{name}.csv").text.fillna("empty"),
            depth=[0.75, 0.25],
            pooling=["mean", "last"],
        )
        for name in ("cities", "drugs")
    }
    arrays["cities"][:, :, 5] = np.nan
    np.save(imported / "cities.npy", arrays["cities"])
    save_file({"resid": torch.from_numpy(arrays["drugs"])}, imported / "drugs.safetensors")
    run_cli(imported, "new", "imported", *NEW_ARGUMENTS, *IMPORT_ARGUMENTS)
    commit_all(imported)
    return extracted.parent


@pytest.fixture
def repository(stages, tmp_path, monkeypatch):
    def fail_to_load(*arguments, **keywords):
        pytest.fail("A study on imported activations loaded a model.")

    monkeypatch.setattr("probeshift.models.activations.ActivationEncoder.__init__", fail_to_load)
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", fail_to_load)
    return shutil.copytree(stages / "imported", tmp_path / "imported")


def read_rows(repository):
    [path] = repository.glob("runs/*/v1*/**/cells/*.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]


def get_error(repository, *arguments):
    return " ".join(run_cli(repository, *arguments, expected_exit_code=2).stderr.split())


def test_imported_study_has_the_cells_of_the_extracting_study(stages, repository):
    run_cli(repository, "freeze", "imported")
    run_cli(repository, "run", "imported")
    actual_rows, expected_rows = read_rows(repository), read_rows(stages / "extracted")
    assert len(actual_rows) == 2 * 2 * 2 * 2
    for expected in expected_rows:
        if expected["kind"] == "probe":
            assert all(expected["predictors"][name] != [None] for name in FORWARD_PASS_PREDICTORS)
            expected["predictors"] |= {name: [None] for name in FORWARD_PASS_PREDICTORS}
            expected["pstat_flip_rate"] = [None]
    assert actual_rows == expected_rows
    assert run_cli(repository, "audit", "--json").json["status"] == "as registered"

    np.save(repository / "cities.npy", np.load(repository / "cities.npy") + 1)
    findings = run_cli(repository, "audit", "--json", expected_exit_code=1).json["findings"]
    assert [row["check"] for row in findings if row["status"] == "violation"] == ["activations cities.npy"]


@pytest.mark.slow
def test_bundle_reproduces_without_the_imported_files(repository, tmp_path):
    run_cli(repository, "freeze", "imported")
    run_cli(repository, "run", "imported")
    bundle = run_cli(repository, "report", "imported", "--with-activations", "--json").json["bundle"]
    shutil.unpack_archive(repository / bundle, tmp_path / "review")
    [review_directory] = (tmp_path / "review").iterdir()
    run_cli(review_directory, "reproduce", "imported")


def test_external_array_is_located_by_its_digest(repository, tmp_path):
    draft_file, external_file = repository / "prereg/imported/draft.toml", tmp_path / "cities.npy"
    (repository / "cities.npy").rename(external_file)
    draft_file.write_text(draft_file.read_text().replace('"cities.npy"', json.dumps(str(external_file))))
    run_cli(repository, "freeze", "imported")
    assert str(tmp_path) not in run_git(repository, "log", "--patch")
    external_file.rename(tmp_path / "renamed.npy")
    assert "no activation file external:cities.npy" in get_error(repository, "run", "imported")
    assert "renamed.npy" in run_cli(repository, "data", "locate", "imported", tmp_path).stdout


def test_changed_array_stops_the_run(repository):
    run_cli(repository, "freeze", "imported")
    np.save(repository / "cities.npy", np.load(repository / "cities.npy")[:, :, ::-1])
    assert "cities.npy is not what the plan froze" in get_error(repository, "run", "imported")


def test_moved_table_row_stops_the_run(repository):
    run_cli(repository, "freeze", "imported")
    cities = pd.read_csv(repository / "cities.csv")
    pd.concat([cities.loc[[5]], cities.drop(5)]).to_csv(repository / "cities.csv", index=False)
    result = run_cli(repository, "run", "imported", expected_exit_code=None)
    assert result.exit_code and "moved after the freeze" in " ".join((result.stdout + result.stderr).split())


def test_one_array_per_layer_in_bfloat16_and_npz(repository):
    draft_file, cities = repository / "prereg/imported/draft.toml", np.load(repository / "cities.npy")
    np.savez(repository / "cities.npz", first=cities[1], other=cities[0, 0])
    save_file({"resid": torch.from_numpy(cities[0]).bfloat16()}, repository / "cities.safetensors")
    second_table = (
        '\n[[benchmark.imported]]\nmodel = "model"\ndata = "cities.csv"\npath = "cities.npz"\nlayer = 1\n'
    )
    text = draft_file.read_text().replace('"cities.npy"', '"cities.safetensors"\nlayer = 3')
    draft_file.write_text(text)
    assert "has 0 arrays of model for cities.csv at layer 1" in get_error(repository, "check", "imported")
    draft_file.write_text(text + second_table)
    assert "has the arrays first, other. Set `key`" in get_error(repository, "check", "imported")
    draft_file.write_text(text + second_table + 'key = "first"\n')
    run_cli(repository, "check", "imported")


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda array: array[:, :, 1:], "[2, 2, 79, 32]; expected [2 layers, 2 poolings, 80 rows, width]"),
        (lambda array: array[0], "expected [2 layers, 2 poolings, 80 rows, width]"),
        (lambda array: array[..., :16], "have the widths 16, 32"),
        (lambda array: array[:, :, ::-1], "NaN or infinity at array row 74"),
        (lambda array: array.astype(object), "is pickled"),
        (lambda array: np.isfinite(array), "has the dtype bool"),
    ],
)
def test_invalid_array_is_rejected_at_freeze(repository, transform, message):
    np.save(repository / "cities.npy", transform(np.load(repository / "cities.npy")))
    assert message in get_error(repository, "freeze", "imported")
