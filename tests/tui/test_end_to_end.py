"""End-to-end keyboard tests with real commands, models and repositories."""

import json
import shutil

import pytest
from textual.widgets import Select

from probeshift.experiments.probe_stability.estimators.registry import get_estimator_display_name
from probeshift.study.project import Study
from tests.studies import DRAFT_SETTINGS, NEW_STUDY_ARGUMENTS, run_cli, run_git
from tests.tui.driver import open_app


async def add_table(driver, key, path, table_kind):
    await driver.navigate_to(key, "Type a path")
    await driver.type_text(path)
    await driver.navigate_to("enter", f"Keep the built-in {table_kind}")
    await driver.wait_until_idle()
    await driver.press_keys("enter")
    await driver.wait_for_text("Press enter to continue", path)
    await driver.wait_until_idle()


async def change_settings(driver, settings):
    """Apply `settings` through the Advanced step, in table order."""
    keys = [str(cell) for cell in driver.app.focused.get_column_at(0)]
    row, page_size = 0, driver.app.focused.size.height - 1
    for key in sorted(settings, key=keys.index):
        page_count, line_count = divmod(keys.index(key) - row, page_size)
        await driver.press_keys(*["pagedown"] * page_count, *["down"] * line_count)
        row, value = keys.index(key), settings[key]
        await driver.navigate_to("enter", f"─ {key} ─")
        if isinstance(driver.app.focused, Select):
            await driver.press_keys("enter", *value, "enter", "escape")
        else:
            await driver.type_text(value if isinstance(value, str) else json.dumps(value))
            await driver.press_keys("enter")
        await driver.wait_for_text("All settings")


async def test_create_freeze_run_audit_and_amend_study(study_stages, drafted, tmp_path):
    directory = shutil.copytree(
        study_stages / "drafted", tmp_path / "project", ignore=shutil.ignore_patterns(".git", "prereg")
    )
    async with open_app(directory) as driver:
        await driver.wait_for_text("Start a study")
        await driver.navigate_to("enter", "Create repository and study")
        await driver.type_text("no good")
        await driver.navigate_to("enter", "cannot name a study")
        assert not (directory / ".git").exists()
        await driver.type_text("tiny")
        await driver.navigate_to("enter", "24 concept files and 1 pool")

        await add_table(driver, "a", "concepts/", "concepts")
        await add_table(driver, "p", "pool.jsonl", "pools")
        await driver.wait_for_text("10 concept files and 1 pool")
        await driver.navigate_to("enter", "▸Models")
        await driver.navigate_to("a", "Add a model")
        await driver.type_text("./model")
        await driver.press_keys("enter")
        await driver.wait_until_idle()
        await driver.press_keys("x", "x", "x", "x")
        await driver.wait_for_text("The study needs at least one model")

        await driver.open_step("H2", "wholly above 0.4")
        await driver.press_keys("7")
        await driver.wait_for_text("✗ should be less than", "keeps 0.4")
        for key in ("enter", "ctrl+r"):
            await driver.navigate_to(key, "▸H2", "Fix this value to continue")
        await driver.press_keys("backspace", "0", ".", "4", "5")
        await driver.navigate_to("enter", "▸H3")

        await driver.press_keys("shift+tab", "end")
        await driver.navigate_to("enter", "▸Advanced", "Setting")
        await change_settings(driver, DRAFT_SETTINGS)

        run_git(directory, "add", "concepts", "pool.jsonl", "model", "judge")
        run_git(directory, "commit", "--quiet", "--message", "Add the inputs")
        await driver.navigate_to("ctrl+r", "passes its check", "wholly above 0.45")
        await driver.navigate_to("enter", "Freeze tiny?")
        await driver.navigate_to("enter", "frozen as version 1")
        shutil.rmtree(drafted / "prereg")
        run_cli(drafted, *NEW_STUDY_ARGUMENTS, "--set=hypotheses.h2.min_rho=0.45")
        digest = run_cli(drafted, "freeze", "tiny", "--json").json["digest"]
        assert Study(directory, "tiny").read_latest_plan().digest == digest
        await driver.wait_for_text(digest.removeprefix("sha256:"), run_git(directory, "rev-parse", "HEAD"))

        await driver.navigate_to("enter", "Press enter to read them", "simulated, so not private")
        await driver.navigate_to("enter", "what was studied")
        await driver.navigate_to("space", "threshold")
        for outcome in run_cli(directory, "results", "tiny", "--json").json["hypotheses"]:
            assert any(
                outcome["id"] in line and outcome["verdict"] in line for line in driver.screen.splitlines()
            )
            await driver.press_keys("down")
        await driver.navigate_to("a", "✓ as registered", "Planned", "Found")

        await driver.press_keys("1")
        await driver.open_step("H1")
        await driver.type_text("0.3")
        await driver.navigate_to("ctrl+r", "Changes since version 1", "- 0.5", "+ 0.3")
        await driver.navigate_to("enter", "Amend tiny to version 2?", "hypotheses.h1.max_rho")
        await driver.navigate_to("enter", "needs a reason")
        await driver.type_text("--a stricter bar [/INST]")
        await driver.navigate_to("enter", "frozen as version 2")
        await driver.navigate_to("escape", "Press enter to run it")
        await driver.navigate_to("3", "has no complete run")
        await driver.navigate_to("o", "Version 1 of 2", "what was studied")
        await driver.navigate_to("4", "disclosed deviation")
        await driver.navigate_to("d", "--a stricter bar [/INST]", "- 0.5", "+ 0.3")


@pytest.mark.slow
async def test_enter_key_freezes_plan_from_empty_directory_within_15_presses(tmp_path):
    """Reads the starter preset's model configurations from the Hub, or from its cache."""
    steps = ["Data", "Models", "H1", "H2", "H3", "H4", "H5", "H6", "A1 to A5", "Privacy", "Pilot"]
    async with open_app(tmp_path) as driver:
        await driver.wait_for_text("Start a study")
        for expected_text in [
            "Create repository",
            *(f"▸{step}" for step in steps),
            "passes its check",
            "Freeze study-1?",
            "is frozen",
        ]:
            await driver.navigate_to("enter", expected_text)
    assert driver.key_press_count <= 15
    assert run_cli(tmp_path, "status", "--json").json["studies"][0]["state"] == "frozen"


@pytest.mark.slow
async def test_pilot_is_labeled_exploratory_and_committed(drafted):
    async with open_app(drafted, "tiny") as driver:
        await driver.open_step("Pilot")
        await driver.navigate_to(
            "p",
            "Suggested noise (exploratory)",
            f"model, {get_estimator_display_name('logistic')} (exploratory)",
        )
        pilot_records = next(drafted.glob("prereg/_exposure/*.json")).read_text()
        assert all(
            f"concept{index} " not in driver.screen or f"concept{index}" in pilot_records
            for index in range(10)
        )
    assert "exploratory pilot" in run_git(drafted, "log", "-1", "--format=%s")
