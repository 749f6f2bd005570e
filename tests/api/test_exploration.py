"""`probeshift.explore`, and the notebook that uses it."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest

import probeshift
from probeshift.errors import InputError
from tests.studies import build_concept_rows, run_cli

NOTEBOOK = Path(__file__).parents[2] / "docs/layers.ipynb"
SETTINGS = {
    "benchmark.seeds": 1,
    "benchmark.protocol.rotation_splits": 2,
    "benchmark.predictors.raptor_fits": 2,
}


def test_data_frame_gives_the_cells_of_the_command_and_is_recorded(frozen, monkeypatch):
    monkeypatch.chdir(frozen)
    rows = pd.DataFrame(build_concept_rows(0)).rename(columns={"text": "words"}).assign(concept="concept0")
    options = {
        "model": "model",
        "columns": {"text": "words"},
        "settings": SETTINGS,
        "estimators": ["mass_mean"],
    }
    with pytest.raises(InputError, match="allow_held_out"):
        probeshift.explore(rows, **options)
    actual = probeshift.explore(rows, allow_held_out=True, **options)
    audit = run_cli(frozen, "audit", "--json", expected_exit_code=None).json
    assert "disclosed deviation" in {finding["status"] for finding in audit["findings"]}

    settings = [f"--set={key}={value}" for key, value in SETTINGS.items()]
    arguments = ["concepts/concept0.jsonl", "--model", "model", '--set=benchmark.estimators=["mass_mean"]']
    expected = run_cli(frozen, "explore", *arguments, *settings, "--allow-held-out", "--json").json["cells"]
    assert actual[["shift", "ood_accuracy", "ood_accuracy_lower"]].to_numpy().tolist() == [
        [cell["shift"], cell["ood_accuracy"], cell["intervals"]["ood_accuracy"]["lower"]] for cell in expected
    ]


@pytest.mark.parametrize("is_tiny", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_notebook_plots_each_layer_in_at_most_15_lines(is_tiny, study_stages, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    cells = json.loads(NOTEBOOK.read_bytes())["cells"]
    source = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert len(source.splitlines()) <= 15
    if is_tiny:
        tiny_arguments = f"{str(study_stages / 'drafted/model')!r}, settings={SETTINGS}"
        source = source.replace('"EleutherAI/pythia-70m"', tiny_arguments)
    namespace = {}
    exec(source, namespace)
    accuracy_line, _ = namespace["axes"].lines
    assert accuracy_line.get_xdata().tolist() == ([1, 2, 3, 4] if is_tiny else [2, 3, 4, 6])
    assert accuracy_line.get_ydata().tolist() == namespace["cells"].id_accuracy.tolist()
    plt.close("all")
