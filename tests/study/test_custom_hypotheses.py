"""Layers, poolings and custom hypotheses through freeze, run, audit and amend."""

import json
import shutil

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from probeshift.document.blocks import FigureBlock
from probeshift.experiments.probe_stability.report.sections import build_benchmark_sections
from probeshift.experiments.probe_stability.report.transfer_figures import build_layer_mean_figures
from probeshift.plan.results import read_results
from probeshift.plan.serialization import read_plan
from probeshift.study.project import Study
from probeshift.text import format_number
from tests.models.tiny_models import save_tiny_model
from tests.studies import commit_all, run_cli, run_git
from tests.study.domain_study import CUSTOM_HYPOTHESES, create_domain_study, write_domain_files
from tests.tui.driver import open_app


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    repository = tmp_path_factory.mktemp("domains") / "finished"
    save_tiny_model(repository / "model", "gpt_neox")
    write_domain_files(repository)
    run_git(repository, "init", "--quiet", "--initial-branch=main")
    create_domain_study(repository)
    shutil.copytree(repository, repository.with_name("drafted"))
    run_cli(repository, "freeze", "paper")
    run_cli(repository, "run", "paper")
    return repository.parent


@pytest.fixture
def draft_file(stages, tmp_path):
    return shutil.copytree(stages / "drafted", tmp_path / "study") / "prereg/paper/draft.toml"


@pytest.fixture
def repository(stages, tmp_path):
    return shutil.copytree(stages / "finished", tmp_path / "study")


@pytest.fixture(scope="module")
def results(stages):
    return run_cli(stages / "finished", "results", "paper", "--json").json


def read_rows(repository):
    [path] = repository.glob("runs/paper/v1*/**/cells/*.jsonl")
    return path, [json.loads(line) for line in path.read_text().splitlines()]


def test_small_study_registers_only_its_own_hypotheses(stages, results):
    plan = read_plan(stages / "finished/prereg/paper/v1.toml")
    assert plan.benchmark.dev_concepts == [] and plan.hypotheses.enabled == []
    assert plan.pins.layers == {"model": [1, 2]} and plan.pins.judge is None
    assert plan.holm_families == {"custom": ["T1", "T2", "S1"]}
    verdicts = {outcome["id"]: outcome["verdict"] for outcome in results["hypotheses"]}
    assert verdicts == {"T1": "supported", "T2": "contradicted", "S1": "not evaluable"}
    assert "failed the accuracy gate" in results["hypotheses"][2]["note"]
    assert "The truth probe transfers" in " ".join(
        run_cli(stages / "finished", "results", "paper").stdout.split()
    )


def test_paired_difference_equals_a_recomputation_from_the_stored_rows(stages, results):
    _, rows = read_rows(stages / "finished")
    accuracies = {
        row["pooling"]: np.mean(
            [
                [sample["shifts"][shift]["ood_accuracy"] for shift in ("domain:drugs", "domain:companies")]
                for sample in row["samples"]
            ],
            axis=(1, 2),
        )
        for row in rows
        if (row["kind"], row["concept"], row["layer"]) == ("replicates", "truth", 2)
    }
    estimate, *replicates = accuracies["last"] - accuracies["mean"]
    pseudovalues = 10 * estimate - 9 * np.array(replicates)
    half_width = stats.t.ppf(1 - 0.05 / 3, 9) * np.sqrt(9 / 7) * stats.sem(pseudovalues)
    outcome = results["hypotheses"][1]
    assert outcome["estimate"] == pytest.approx(estimate, abs=1e-3)
    assert outcome["interval"] == pytest.approx([estimate - half_width, estimate + half_width], abs=1e-3)
    first = results["hypotheses"][0]
    assert first["p_holm"] == pytest.approx(3 * first["p"], rel=1e-3)


def test_interval_estimates_equal_the_cells(results):
    def get_key(record):
        return tuple(record[key] for key in ("concept", "shift", "layer", "pooling"))

    estimates = {get_key(record): record for record in results["benchmark"]["transfer"]}
    assert len(results["cells"]) == 3 * 2 * 2
    for cell in results["cells"]:
        for metric in ("id_accuracy", "ood_accuracy", "ood_auroc", "accuracy_drop", "rotation"):
            if estimate := estimates[get_key(cell)][metric]:
                assert estimate["estimate"] == pytest.approx(cell[metric], abs=1e-4)
            else:
                assert metric == "rotation"
        assert estimates[get_key(cell)]["passes_accuracy_gate"] == (cell["retention"] is not None)


def draw_figures(summary):
    figures = {}
    for section in build_benchmark_sections(summary):
        for block in section.blocks:
            if isinstance(block, FigureBlock):
                block.draw_figure(figures.setdefault(block.name, Figure()))
    return figures


@pytest.fixture(scope="module")
def summary(stages):
    summary = read_results(Study(stages / "finished", "paper")).benchmark
    masked = [(cell.concept, cell.layer, cell.pooling) for cell in summary.cells if cell.is_at_chance]
    assert masked == [("sentiment", 1, "last")]
    return summary


def test_figures_plot_the_stored_values_and_mask_probes_at_chance(summary):
    def fail_selected_layer(records):
        return [
            record.model_copy(update={"passes_accuracy_gate": False})
            if (record.concept, record.pooling, record.layer) == ("sentiment", "last", "selected")
            else record
            for record in records
        ]

    tables = {name: fail_selected_layer(getattr(summary, name)) for name in ("transfer", "domain_matrix")}
    figures = draw_figures(summary.model_copy(update=tables))
    estimates = {(row.concept, row.pooling, row.layer, row.shift): row for row in summary.transfer}

    sentiment_axes = figures["domain-accuracy"].axes[0]
    assert [text.get_text() for text in sentiment_axes.texts] == ["masked: at chance"] * 2
    expected = estimates["sentiment", "mean", "selected", "domain:tweets"].ood_accuracy
    assert {expected.interval, (expected.estimate,)} <= {
        tuple(line.get_xdata()) for line in sentiment_axes.lines
    }

    masked_row, *_, truth_row = figures["layers"].subfigs
    assert [np.isnan(line.get_ydata()).tolist() for line in masked_row.axes[0].lines[:2]] == [
        [True, False]
    ] * 2
    assert list(truth_row.axes[0].lines[2].get_ydata()) == [
        estimates["truth", "mean", layer, "domain:drugs"].ood_accuracy.estimate for layer in (1, 2)
    ]

    masked_matrix, *_, truth_matrix = (
        axes.collections[0].get_array() for axes in figures["domain-matrix"].axes
    )
    assert masked_matrix.mask.all()
    assert truth_matrix[0, 2] == estimates["truth", "mean", "selected", "domain:drugs"].ood_accuracy.estimate

    drops = {
        axes.get_title(): axes.collections[0].get_array()[0, 0]
        for axes in figures["heat-map-accuracy-drop"].axes[:4]
    }
    for cell in summary.cells:
        if cell.concept == "sentiment":
            drop = drops[f"model\nlayer {cell.layer}, {cell.pooling}"]
            assert drop is np.ma.masked if cell.is_at_chance else drop == cell.accuracy_drop


def test_layer_means_average_only_cells_that_are_usable_at_every_layer(summary):
    truth_cells = [cell for cell in summary.cells if (cell.concept, cell.pooling) == ("truth", "mean")]
    cells = [truth_cells[0].model_copy(update={"retention": None}), *truth_cells[1:]]
    [block] = build_layer_mean_figures(cells)
    block.draw_figure(figure := Figure())
    assert list(figure.axes[0].lines[1].get_ydata()) == [cell.ood_accuracy for cell in truth_cells[2:]]


async def test_heat_map_view_shows_one_site_and_masks_probes_at_chance(stages, summary):
    [cell] = [
        cell for cell in summary.cells if (cell.concept, cell.layer, cell.pooling) == ("sentiment", 1, "mean")
    ]
    async with open_app(stages / "finished", "paper") as driver:
        await driver.wait_for_text("Heat map")
        await driver.navigate_to("space", "T1")
        await driver.navigate_to("space", "layer 1, last 1/4")
        await driver.navigate_to("t", "Accuracy drop", "sentiment · · n/m")
        await driver.navigate_to(
            "l", "layer 1, mean 2/4", f"sentiment · · {format_number(cell.accuracy_drop, 2)}"
        )


def test_study_audits_and_reproduces(repository):
    audit = run_cli(repository, "audit", "--json").json
    assert audit["status"] == "as registered"
    assert sum(finding["check"].endswith((" T1", " T2", " S1")) for finding in audit["findings"]) == 3
    run_cli(repository, "reproduce", "paper", "--sample", 1)


def test_audit_recomputes_intervals_from_the_replicates(repository):
    path, rows = read_rows(repository)
    for row in rows:
        if row["kind"] == "replicates":
            row["samples"][1:] = row["samples"][:1] * 10
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    commit_all(repository)
    findings = run_cli(repository, "audit", "--json", expected_exit_code=None).json["findings"]
    violations = [finding["check"] for finding in findings if finding["status"] == "violation"]
    assert any("recomputed against stored" in check and "interval" in check for check in violations)


def test_amended_threshold_reuses_every_unit(repository):
    draft_file = repository / "prereg/paper/draft.toml"
    draft_file.write_text(draft_file.read_text().replace("threshold = 0.6", "threshold = 0.999"))
    run_cli(repository, "amend", "paper", "--reason", "A stricter threshold")
    run_cli(repository, "run", "paper")
    [manifest_file] = repository.glob("runs/paper/v2*/**/manifest.json")
    assert len(json.loads(manifest_file.read_text())["reused"]) == 2
    assert run_cli(repository, "results", "paper", "--json").json["hypotheses"][0]["verdict"] != "supported"
    assert run_cli(repository, "audit", "--json").json["status"] == "disclosed deviation"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('shift = "domain:drugs", layer', 'shift = "drugs", layer', "Choose from: domain, domain:companies"),
        ("layer = 2,", "layer = 3,", "where.layer is 3"),
        ('layer = "selected"', 'layer = "best"', 'should be a block number or "selected"'),
        ('layer = 2, pooling = "last"', "layer = 2", "minus subtracts a cell from itself"),
        (
            'minus = { pooling = "mean" }',
            'minus = { concept = "sentiment" }',
            "minus.shift is 'domain:companies'",
        ),
        ('minus = { pooling = "mean" }', 'minus = { poolng = "mean" }', "did you mean pooling"),
        ("threshold = 0.6", "threshold = 60", "write a fraction"),
        ('id = "T2"', 'id = "T 2"', "letters and then up to 3 digits"),
        ('id = "T2"', 'id = "h1"', "another hypothesis has the id h1"),
        ("dev_concepts = []", 'dev_concepts = ["truth"]', "is the dev concept truth"),
        ("[hypotheses]\n", '[hypotheses]\nenabled = ["A1"]\n', "enabled lists A1; choose from H1"),
    ],
)
def test_invalid_hypothesis_is_rejected_at_freeze(draft_file, old, new, message):
    assert old in draft_file.read_text()
    draft_file.write_text(draft_file.read_text().replace(old, new))
    stderr = run_cli(draft_file.parents[2], "freeze", "paper", expected_exit_code=2).stderr
    assert message in " ".join(stderr.split())


def test_enabled_selects_built_in_hypotheses(draft_file):
    text = draft_file.read_text().replace(CUSTOM_HYPOTHESES, "")
    draft_file.write_text(text.replace("[hypotheses]\n", '[hypotheses]\nenabled = ["H2"]\n'))
    check = run_cli(draft_file.parents[2], "check", "paper", "--json").json
    assert [claim["id"] for claim in check["claims"]] == ["H2"]
    assert "model (layer 1, 2 of 4), with mean, last pooling" in check["facts"][0]
    assert check["cell_count"] == 2 * 2 * (2 + 3)


def test_explore_prints_every_layer_and_the_selected_one(draft_file):
    repository = draft_file.parents[2]
    settings = ["--set=benchmark.activations.layers=[1, 3]", '--set=benchmark.estimators=["mass_mean"]']
    arguments = ["truth=cities.csv", "truth:drugs=drugs.csv", "--model", "model", "--set=benchmark.seeds=1"]
    output = run_cli(repository, "explore", *arguments, *settings, "--allow-held-out", "--json").json
    assert [cell["layer"] for cell in output["cells"]] == [1, 3]
    assert {record["layer"] for record in output["transfer"]} == {1, 3, "selected"}
    [record] = [json.loads(path.read_text()) for path in repository.glob("prereg/_exposure/*.json")]
    assert (record["layers"], record["poolings"]) == ({"model": [1, 3]}, ["mean"])
