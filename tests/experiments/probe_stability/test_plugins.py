"""Predictors and estimators from outside the package, in a frozen study."""

import shutil
import sys
import tomllib

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from probeshift import load_results
from probeshift.errors import InputError
from probeshift.experiments.probe_stability.config import ProbeSettings
from probeshift.experiments.probe_stability.estimators.registry import ESTIMATORS
from probeshift.experiments.probe_stability.fit_problem import FitProblem
from probeshift.experiments.probe_stability.plugins.adapters import build_estimator
from probeshift.experiments.probe_stability.plugins.pinning import pin_plugin
from tests.studies import build_concept_rows, commit_all, run_cli, run_git, write_jsonl

PREDICTOR, ESTIMATOR = "lab_scores:count_rows", "lab_probes:ridge"
RECORD_IMPORT = "import pathlib\npathlib.Path(__file__).with_suffix('.imported').touch()\n"
SOURCES = {
    "lab_scores.py": "from lab_constants import SCALE\ndef count_rows(probe):\n    return SCALE * len(probe.labels)\n",
    "lab_constants.py": "SCALE = 2\n",
    "lab_probes.py": "from sklearn.linear_model import RidgeClassifier\nridge = RidgeClassifier(alpha=30)\n",
}


def list_imported_modules(directory):
    return sorted(path.stem for path in directory.glob("*.imported"))


@pytest.fixture(autouse=True)
def restore_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="module")
def frozen_template(study_stages, tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugins")
    shutil.copytree(study_stages / "drafted/model", directory / "model")
    rows = (row for row in build_concept_rows(0) if row["shift"] != "length")
    write_jsonl(directory / "letters.jsonl", ({**row, "item": None} for row in rows))
    for name, source in SOURCES.items():
        (directory / name).write_text(RECORD_IMPORT + source)
    run_git(directory, "init", "--quiet")
    commit_all(directory)
    settings = [
        f'benchmark.estimators=["mass_mean", "{ESTIMATOR}"]',
        f'benchmark.predictors.plugins=["{PREDICTOR}"]',
        "benchmark.dev_concepts=[]",
        "benchmark.seeds=1",
        "benchmark.protocol.rotation_splits=2",
        "benchmark.predictors.raptor_fits=2",
    ]
    inputs = ["--only", "benchmark", "--concepts", "letters.jsonl", "--model", "model"]
    run_cli(directory, "new", "mine", *inputs, *(f"--set={setting}" for setting in settings))
    run_cli(directory, "check", "mine")
    run_cli(directory, "freeze", "mine")
    return directory


@pytest.fixture
def directory(frozen_template, tmp_path):
    return shutil.copytree(frozen_template, tmp_path / "study")


def test_plugins_enter_a_study_and_execute_only_when_trusted(directory):
    assert "--trust-plugins" in run_cli(directory, "run", "mine", expected_exit_code=2).stderr
    assert list_imported_modules(directory) == [] and not (directory / "runs/mine/v1-1").exists()

    run_cli(directory, "run", "mine", "--trust-plugins")
    assert list_imported_modules(directory) == ["lab_constants", "lab_probes", "lab_scores"]
    results = run_cli(directory, "results", "mine", "--json").json
    assert {cell["estimator"] for cell in results["cells"]} == {"mass_mean", ESTIMATOR}
    assert load_results("mine", root=directory).predictors[PREDICTOR].tolist() == [2 * 24] * 2
    assert ESTIMATOR not in ESTIMATORS.list_names()

    clone = directory.with_name("clone")
    run_git(directory, "clone", "--quiet", directory, clone)
    assert run_cli(clone, "audit", "--strict", "--json").json["status"] == "as registered"
    assert "--trust-plugins" in run_cli(clone, "reproduce", "mine", expected_exit_code=2).stderr
    assert list_imported_modules(clone) == []
    run_cli(clone, "reproduce", "mine", "--trust-plugins")


@pytest.mark.parametrize("file_name", SOURCES)
def test_edited_plugin_stops_the_run_before_any_import(directory, file_name):
    with (directory / file_name).open("a") as stream:
        stream.write("SCALE = 3\n")
    error = run_cli(directory, "run", "mine", "--trust-plugins", expected_exit_code=2).stderr
    assert "has changed since the plan was frozen" in error
    assert list_imported_modules(directory) == []


def test_line_endings_do_not_change_the_pin(directory):
    pins = tomllib.loads((directory / "prereg/mine/v1.toml").read_text())["pins"]["plugins"]
    for name in SOURCES:
        (directory / name).write_bytes((directory / name).read_bytes().replace(b"\n", b"\r\n"))
    assert [pin_plugin(pin["kind"], pin["name"], directory).digest for pin in pins] == [
        pin["digest"] for pin in pins
    ]


def test_entry_point_is_pinned_with_its_package_version(tmp_path, monkeypatch):
    site_directory = tmp_path / "site"
    metadata_directory = site_directory / "lab_kit-1.2.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: lab-kit\nVersion: 1.2\n")
    (metadata_directory / "top_level.txt").write_text("lab_kit\n")
    (metadata_directory / "entry_points.txt").write_text("[probeshift.predictors]\nmargin = lab_kit:score\n")
    (site_directory / "lab_kit.py").write_text(RECORD_IMPORT)
    monkeypatch.syspath_prepend(site_directory)
    pin = pin_plugin("predictor", "margin", tmp_path)
    assert (pin.reference, pin.packages) == ("lab_kit:score", {"lab-kit": "1.2"})
    assert list_imported_modules(site_directory) == []


@pytest.mark.parametrize(
    ("name", "message"), [("margin", "entry point"), ("absent_module:f", "not installed")]
)
def test_missing_plugin_error_names_the_cause(name, message, tmp_path):
    with pytest.raises(InputError, match=message):
        pin_plugin("predictor", name, tmp_path)


def build_problem(class_sizes):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    features = np.random.default_rng(0).normal(size=(len(labels), 5)) + np.eye(5)[labels]
    weights = 1 / (len(class_sizes) * np.array(class_sizes)[labels])
    tensors = torch.tensor(features).float(), torch.tensor(labels), torch.tensor(weights).float()[None]
    return FitProblem(*tensors, len(class_sizes), ProbeSettings(), 0)


@pytest.mark.parametrize("class_sizes", [(90, 30), (60, 30, 30)])
def test_scikit_learn_logistic_regression_equals_the_builtin_estimator(class_sizes):
    problem = build_problem(class_sizes)
    actual = build_estimator("peer", LogisticRegression(alpha=120, tol=1e-8)).fit(problem)
    expected = ESTIMATORS.get("logistic").fit(problem)
    assert torch.allclose(actual.weights, expected.weights, atol=2e-3)


def test_classifier_without_sample_weights_is_fitted_on_balanced_classes():
    problem = build_problem((90, 30))
    rows = np.r_[np.arange(90), np.repeat(np.arange(90, 120), 3)]
    expected = LinearDiscriminantAnalysis().fit(problem.features[rows].double(), problem.labels[rows])
    actual = build_estimator("lda", LinearDiscriminantAnalysis).fit(problem)
    assert actual.biases[0].numpy() == pytest.approx(expected.intercept_, abs=1e-5)


@pytest.mark.parametrize("classifier", [DecisionTreeClassifier(), SVC(kernel="linear")])
def test_classifier_without_one_direction_per_class_is_rejected(classifier):
    with pytest.raises(InputError, match="one vector per class"):
        build_estimator("other", classifier).fit(build_problem((20, 20, 20)))
