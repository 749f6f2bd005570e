"""Predictors and estimators are added by one source file, and a frozen plan decides which ones run."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager
from importlib import invalidate_caches
from pathlib import Path

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from probeshift.errors import InputError
from probeshift.experiments.probe_stability import estimators, predictors
from probeshift.experiments.probe_stability.config import BenchmarkSettings, ProbeSettings
from probeshift.experiments.probe_stability.estimators.registry import ESTIMATORS
from probeshift.experiments.probe_stability.fitting import ProbeFitter
from probeshift.experiments.probe_stability.predictors.registry import PREDICTORS
from probeshift.experiments.probe_stability.records import ProbeRow
from probeshift.plan.serialization import read_plan
from tests.experiments.probe_stability.synthetic import SyntheticConcept, build_draft
from tests.studies import run_cli

MANUAL = (Path(__file__).parents[3] / "docs" / "benchmark-method.md").read_text(encoding="utf-8")
PREDICTOR_SOURCE, ESTIMATOR_SOURCE = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
RANDOMIZED_SOURCE = """
from probeshift.experiments.probe_stability.predictors.registry import register_predictor

@register_predictor("resampled", display_name="Resampled", description="A test.", kind="{kind}", order=0)
def compute_resampled(probe):
    samples = probe.training_set.draw_split_positions(2, "resampled") < 0.8
    return float(probe.fit_samples(samples, "resampled").weights.norm())
"""


@pytest.fixture
def add_module(tmp_path):
    """Return a context manager that adds one source file to a registry's package and rediscovers it."""

    @contextmanager
    def add_source_file(package, name, source):
        registry = {predictors: PREDICTORS, estimators: ESTIMATORS}[package]
        directory = tmp_path / f"extension_{name}"
        directory.mkdir()
        (directory / f"{name}.py").write_text(source)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(package, "__path__", [*package.__path__, str(directory)])
            invalidate_caches()
            registry._pending_packages = (package.__name__,)
            assert name in registry
            try:
                yield
            finally:
                registry.unregister(name)
                del sys.modules[f"{package.__name__}.{name}"]

    return add_source_file


def read_probe_rows(project):
    lines = [
        line for path in project.glob("runs/tiny/*/cells/*.jsonl") for line in path.read_text().splitlines()
    ]
    return [ProbeRow.model_validate_json(line) for line in lines if re.search(r'"kind": ?"probe"', line)]


def test_registries_load_without_torch():
    script = f"""
import sys
from {predictors.__name__}.registry import PREDICTORS
from {estimators.__name__}.registry import ESTIMATORS
assert "raptor" in PREDICTORS and "mlp" in ESTIMATORS
print(sorted({{"torch", "scipy", "numpy"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_single_file_components_enter_a_new_study_that_audits_without_them(drafted, add_module):
    draft_file = drafted / "prereg" / "tiny" / "draft.toml"
    draft_file.write_text(draft_file.read_text().replace('"logistic"', '"mean_sign"'))
    with (
        add_module(predictors, "weight_norm", PREDICTOR_SOURCE),
        add_module(predictors, "resampled", RANDOMIZED_SOURCE.format(kind="control")),
        add_module(estimators, "mean_sign", ESTIMATOR_SOURCE),
    ):
        run_cli(drafted, "freeze", "tiny")
        run_cli(drafted, "run", "tiny")

    (results_file,) = drafted.glob("runs/tiny/*/results.json")
    summary = json.loads(results_file.read_text())["benchmark"]
    kinds = {row["predictor"]: row["kind"] for row in summary["leaderboard"]}
    assert (kinds["weight_norm"], kinds["resampled"]) == ("other", "control")
    rows = [row for row in read_probe_rows(drafted) if row.estimator == "mean_sign"]
    # A sign vector's squared norm is the width, in every seed.
    (model,) = read_plan(drafted / "prereg" / "tiny" / "v1.toml").pins.models
    assert len(rows) == 10
    assert all(
        row.predictors["weight_norm"] == pytest.approx([model.width**0.5] * 2, abs=1e-3) for row in rows
    )
    assert {cell["estimator"] for cell in summary["cells"]} == {"mean_sign", "mass_mean"}

    assert "as registered" in run_cli(drafted, "audit", "tiny").stdout
    result = run_cli(drafted, "reproduce", "tiny", expected_exit_code=2)
    assert "Unknown predictor 'resampled'" in result.stderr


def test_run_rejects_an_unregistered_estimator_before_starting_an_attempt(drafted, add_module):
    draft_file = drafted / "prereg" / "tiny" / "draft.toml"
    draft_file.write_text(draft_file.read_text().replace('"logistic"', '"mean_sign"'))
    assert (
        "choose from logistic, logistic_weak_ridge, mass_mean, mlp"
        in run_cli(drafted, "freeze", "tiny", expected_exit_code=2).stderr
    )
    with add_module(estimators, "mean_sign", ESTIMATOR_SOURCE):
        run_cli(drafted, "freeze", "tiny")
    result = run_cli(drafted, "run", "tiny", expected_exit_code=2)
    assert "Unknown estimator 'mean_sign'" in result.stderr
    assert "logistic, logistic_weak_ridge, mass_mean, mlp" in result.stderr
    assert not list(drafted.glob("runs/tiny/*/manifest.json"))


def test_predictor_registered_after_the_freeze_is_not_computed(frozen, finished, add_module):
    with add_module(predictors, "resampled", RANDOMIZED_SOURCE.format(kind="existing")):
        concept = SyntheticConcept()
        plan = read_plan(frozen / "prereg" / "tiny" / "v1.toml")
        assert list(concept.measure_unit(plan)[0].predictors) == plan.components.predictors
        assert "resampled" not in plan.components.predictors
        assert "as registered" in run_cli(finished, "audit", "tiny").stdout
        run_cli(finished, "reproduce", "tiny")


def test_existing_kind_extends_the_h2_family_of_a_new_plan(drafted, add_module):
    with add_module(predictors, "resampled", RANDOMIZED_SOURCE.format(kind="existing")):
        run_cli(drafted, "freeze", "tiny")
    plan = read_plan(drafted / "prereg" / "tiny" / "v1.toml")
    assert plan.holm_families["H2"] == [
        "resampled",
        "sip",
        "raptor",
        "fragility",
        "augmentation",
        "dispersion",
    ]


def test_new_predictor_changes_no_other_value(add_module):
    concept, draft = SyntheticConcept(), build_draft(["mlp"], seeds=1, protocol={"rotation_splits": 2})
    expected = concept.measure_unit(draft)
    with add_module(predictors, "resampled", RANDOMIZED_SOURCE.format(kind="other")):
        actual = concept.measure_unit(draft)
    assert actual[0].predictors.pop("resampled")[0] > 0
    assert actual == expected


def test_new_estimator_is_not_a_default(add_module):
    with add_module(estimators, "mean_sign", ESTIMATOR_SOURCE):
        settings = BenchmarkSettings.model_validate({"models": ["m"], "data": [{"path": "c.jsonl"}]})
    assert settings.estimators == ["logistic", "mass_mean", "mlp"]


def test_unknown_estimator_in_a_draft_is_reported_at_its_key():
    with pytest.raises(
        ValidationError, match="'svm'; choose from logistic, logistic_weak_ridge, mass_mean, mlp"
    ) as raised:
        build_draft(["logistic", "svm"])
    assert raised.value.errors()[0]["loc"] == ("benchmark", "estimators")


def test_fitter_rejects_an_unknown_estimator():
    fitter = ProbeFitter("svm", 2, ProbeSettings(), ("test",))
    with pytest.raises(InputError, match="Unknown estimator 'svm'"):
        fitter.fit(torch.eye(2), np.arange(2), np.ones((1, 2), bool), "test")
