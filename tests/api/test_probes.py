"""Saved probes, from Python and from the command line."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import probeshift
from probeshift.errors import InputError
from tests.studies import build_concept_rows, run_cli, write_jsonl

ROWS = [row for row in build_concept_rows(0) if row["shift"] == "none"]
TEXTS, LABELS = [row["text"] for row in ROWS], [row["label"] for row in ROWS]
NEW_TEXTS = ["aaaa caa", "bbbb cbb", "cdef"]


@pytest.fixture
def model(study_stages):
    return study_stages / "drafted/model"


@pytest.mark.parametrize("labels", [LABELS, [10, 2, 33] * 20])
def test_probabilities_equal_scikit_learn(model, labels):
    probe = probeshift.fit_probe(TEXTS, labels, model=model, layer=3, pooling="last")
    features, new_features = (
        probeshift.activations(model, texts, layers=3, pooling="last").astype(float)
        for texts in (TEXTS, NEW_TEXTS)
    )
    scaler = StandardScaler().fit(features)
    expected = LogisticRegression(alpha=len(TEXTS), tol=1e-9).fit(scaler.transform(features), labels)
    assert probe.classes == expected.classes_.tolist()
    assert probe.predict_proba(NEW_TEXTS) == pytest.approx(
        expected.predict_proba(scaler.transform(new_features)), abs=2e-3
    )


def test_saved_probe_predicts_identically_in_a_new_process(model, tmp_path, monkeypatch):
    expected = []
    for estimator in ("logistic", "mlp"):
        probe = probeshift.fit_probe(TEXTS, LABELS, model=model, estimator=estimator)
        probe.save(tmp_path / estimator)
        expected.append(probe.predict_proba(NEW_TEXTS).tolist())
    monkeypatch.setenv("PROBESHIFT_CACHE", str(tmp_path / "empty-cache"))
    script = (
        "import probeshift\n"
        f"print([probeshift.load_probe(name).predict_proba({NEW_TEXTS}).tolist() for name in ('logistic', 'mlp')])"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)) == expected


def test_probe_follows_a_moved_model_and_rejects_a_changed_one(model, tmp_path):
    original = shutil.copytree(model, tmp_path / "original")
    probe = probeshift.fit_probe(TEXTS, LABELS, model=original)
    probe.save(tmp_path / "probe")
    expected, moved = probe.predict_proba(NEW_TEXTS), original.rename(tmp_path / "moved")
    assert np.array_equal(
        probeshift.load_probe(tmp_path / "probe", model=moved).predict_proba(NEW_TEXTS), expected
    )
    with (moved / "config.json").open("a") as stream:
        stream.write("\n")
    with pytest.raises(InputError, match="revision"):
        probeshift.load_probe(tmp_path / "probe", model=moved).predict(NEW_TEXTS)
    with pytest.raises(InputError, match="not a saved probe"):
        probeshift.load_probe(moved / "model.safetensors")


def test_commands_fit_in_distribution_rows_and_keep_row_order(model, tmp_path):
    write_jsonl(tmp_path / "letters.jsonl", build_concept_rows(0))
    (tmp_path / "new.csv").write_text("id,sentence\n1,aaaa caa\n2,\n3,bbbb cbb\n")
    fit_arguments = [
        "probe",
        "fit",
        "letters.jsonl",
        "--model",
        model,
        "--out",
        "probe.safetensors",
        "--json",
    ]
    assert run_cli(tmp_path, *fit_arguments).json["row_count"] == len(ROWS)
    assert "exists" in run_cli(tmp_path, *fit_arguments, expected_exit_code=2).stderr
    output = run_cli(tmp_path, "probe", "apply", "probe.safetensors", "new.csv").stdout
    records = [json.loads(line) for line in output.splitlines()]
    assert [(record["row"], record["prediction"]) for record in records] == [
        (2, "left"),
        (3, None),
        (4, "right"),
    ]
    expected = probeshift.fit_probe(TEXTS, LABELS, model=model).predict_proba(NEW_TEXTS)[0]
    assert records[0]["probabilities"] == pytest.approx(dict(zip(["left", "right"], expected, strict=True)))
