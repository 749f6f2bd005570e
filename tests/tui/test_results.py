"""Tests of the results, audit and rating screens, and of the command palette."""

import json
import random
import subprocess
import sys

import pytest

from probeshift.experiments.probe_stability.predictors.registry import get_predictor_display_name
from probeshift.plan.results import read_results
from probeshift.study.project import Study
from probeshift.study.rating import RatingSheet
from probeshift.text import format_number, format_p_value
from probeshift_tui.widgets.results.interval import Axis
from tests.studies import run_git
from tests.tui.driver import open_app


def test_interval_plot_preserves_side_of_threshold():
    rng = random.Random(0)
    for _ in range(500):
        threshold = rng.uniform(-1, 1)
        low, estimate, high = sorted(threshold + rng.gauss(0, 1) * 10 ** rng.randint(-5, 0) for _ in range(3))
        axis = Axis.from_values(threshold, [low, high], rng.randint(9, 41))
        plot = axis.draw_interval(estimate, (low, high), "green").plain
        assert len(plot) == axis.width
        assert ("┿" in plot) == (low < threshold < high)
        assert (plot.index("●") > axis.threshold_index) == (estimate > threshold)


async def test_tabs_display_stored_values_under_no_color(finished, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    results = read_results(Study(finished, "tiny"))
    async with open_app(finished, "tiny") as driver:
        h2 = results.hypotheses[1]
        await driver.wait_for_text("what was studied")
        await driver.navigate_to("space", "Holm p")
        await driver.navigate_to(
            "down", f"must be > 0.4 p {format_p_value(h2.p)} Holm p {format_p_value(h2.p_holm)}"
        )

        def get_predictor_column():
            return [str(cell) for cell in driver.app.focused.get_column_at(0)]

        await driver.navigate_to("space", "rho▾")
        ranked = [row for row in results.benchmark.get_overall_ranking() if row.kind != "oracle"]
        labels = [get_predictor_display_name(row.predictor) for row in ranked]
        assert get_predictor_column() == [*labels, "Mahalanobis"]
        await driver.press_keys("s", "s", "s")
        await driver.wait_for_text("Predictor▾")
        assert get_predictor_column() == [*sorted(labels, key=str.casefold), "Mahalanobis"]
        await driver.navigate_to("t", "described, not tested")

        await driver.navigate_to("space", "less stable")
        await driver.press_keys("p", "down", "right", "enter")
        held_out = sorted({cell.concept for cell in results.benchmark.cells if cell.role == "held_out"})
        expected_key = (held_out[1], "paraphrase", "mass_mean")
        (cell,) = (
            cell
            for cell in results.benchmark.cells
            if (cell.concept, cell.shift, cell.estimator) == expected_key
        )
        await driver.wait_for_text(
            f"{held_out[1]} under paraphrase", f"Accuracy drop {format_number(cell.accuracy_drop)}"
        )
        await driver.press_keys("escape")
        await driver.pilot.click("HeatGrid", offset=(20, 5), times=2)
        await driver.wait_for_text(f"{held_out[3]} under length")
        await driver.press_keys("escape")

        await driver.navigate_to("space", "Accuracy against n", "Proxy reward against n", "1/2")
        await driver.navigate_to("m", "2/2")
        await driver.navigate_to("space", "not private", "assumed")


async def test_audit_displays_edited_threshold_as_diff(finished):
    plan = Study(finished, "tiny").get_plan_file(1)
    plan.write_text(plan.read_text().replace("min_rho = 0.4", "min_rho = 0.1"))
    async with open_app(finished, "tiny") as driver:
        await driver.wait_for_text("was modified after it was frozen")
        await driver.navigate_to("4", "✗ violation", "- 0.4", "+ 0.1")


async def test_rating_is_blind_and_committed_on_exit(finished):
    study = Study(finished, "tiny")
    first, second, *_ = RatingSheet(study).list_pending_questions()
    async with open_app(finished, "tiny") as driver:
        await driver.wait_for_text("Rate H5")
        await driver.navigate_to("r", "0 of 8 rated", " ".join(first.text.split()))
        assert "paraphrase" not in driver.screen and "length" not in driver.screen
        await driver.press_keys("enter")
        await driver.press_keys("down", "enter")
        await driver.wait_for_text("1 of 8 rated", " ".join(second.text.split()))
        await driver.press_keys("up", "enter")
        await driver.navigate_to("escape", "what was studied")
    ratings = read_results(study).run.ratings_file.read_text().splitlines()
    assert [json.loads(line).get("chosen") for line in ratings] == [first.labels[0], None]
    assert run_git(finished, "status", "--porcelain") == ""


async def test_palette_lists_key_bindings(finished):
    async with open_app(finished, "tiny") as driver:
        await driver.wait_for_text("what was studied")
        await driver.press_keys("ctrl+p", *"theme")
        await driver.wait_for_text("Switch between light and dark")
        await driver.press_keys("enter")
        await driver.wait_for_text("what was studied")
        assert not driver.app.current_theme.dark
        await driver.pilot.click("NavigationItem:first-of-type")
        await driver.wait_for_text("Read the results")


async def test_palette_tolerates_repeated_and_early_dismissal(finished):
    async with open_app(finished, "tiny") as driver:
        await driver.wait_for_text("what was studied")
        await driver.navigate_to("escape", "Read the results")
        for _ in range(2):
            driver.app.action_command_palette()
            palette = driver.app.screen
            palette.dismiss()
            palette.dismiss()
        await driver.navigate_to("ctrl+p", "Start a draft from a preset")
        await driver.navigate_to("escape", "Read the results")


def test_first_frame_imports_only_textual_and_no_screen_imports_torch():
    program = """
import importlib, pkgutil, sys
import probeshift_tui.app
assert not {"pydantic", "numpy", "git"} & sys.modules.keys()
for module in pkgutil.walk_packages(probeshift_tui.__path__, "probeshift_tui."):
    importlib.import_module(module.name)
assert not {"torch", "transformers", "datasets"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
async def test_export_writes_report(finished):
    async with open_app(finished, "tiny") as driver:
        await driver.wait_for_text("what was studied")
        await driver.navigate_to("e", "The report is written", "report.html")
    assert (finished / "reports/tiny-v1/report.html").is_file()
