"""Tests of the draft wizard."""

from textual.widgets import Select

from probeshift.privacy import PrivBoN
from probeshift.study.draft_file import parse_setting_value, read_draft
from probeshift.study.draft_settings import format_setting_value, iter_setting_keys
from probeshift.study.project import Study
from probeshift_tui.widgets.draft.state import DraftState
from tests.studies import build_concept_rows, run_git
from tests.tui.driver import open_app


def read_tiny_draft(directory):
    return read_draft(Study(directory, "tiny"))


async def test_limits_table_updates_with_epsilon_sensitivity_and_sigma(drafted):
    async with open_app(drafted, "tiny") as driver:
        await driver.open_step("Privacy", "PrivBoN ✓ 0.8 0.2 25 25")
        await driver.type_text("40")
        await driver.wait_for_text("PrivBoN ✓ 0.8 0.2 50 50")
        await driver.press_keys("down")
        await driver.type_text("0.3")
        await driver.wait_for_text("PrivBoN ✗ 2.4", "to at least 0.6")
        await driver.navigate_to("ctrl+l", "PrivBoN ✓ 1 0.6 40 40", "PrivITP ✓")
        await driver.navigate_to("f1", "Sensitivity: Maximum change in a scaled reward")
    privacy = read_tiny_draft(drafted).privacy
    assert PrivBoN(sensitivity=privacy.sensitivity, sigma=privacy.privbon.sigma).epsilon <= 1


async def test_column_mapping_dialog_adds_table(drafted):
    sites = {"none": "imdb", "paraphrase": "twitter"}
    rows = [
        f"{row['text']},{row['label']},{sites[row['shift']]}"
        for row in build_concept_rows(20)
        if row["shift"] in sites
    ]
    (drafted / "reviews.csv").write_text("\n".join(["body,stars[1],site", *rows]))
    async with open_app(drafted, "tiny") as driver:
        await driver.wait_for_text("▸Data")
        await driver.navigate_to("a", "reviews.csv")
        await driver.press_keys("r", "e", "down", "enter")
        await driver.wait_for_text("body stars[1] site", "imdb", "Choose a column for label")
        await driver.press_keys("enter", "down", "down", "enter")
        await driver.wait_until(lambda: driver.app.focused.id == "accept", "focus on the accept button")
        assert "Choose a column" not in driver.screen
        await driver.press_keys(*["shift+tab"] * 6, "enter", "down", "down", "down", "enter")
        assert [select.selection for select in driver.app.screen.query(Select)][:3] == [
            "body",
            "stars[1]",
            "site",
        ]
        await driver.press_keys(*["tab"] * 4)
        await driver.type_text("imdb=none, twiter=domain:tweets")
        await driver.navigate_to("enter", "the shift value 'twiter'")
        assert len(read_tiny_draft(drafted).benchmark.data) == 10
        await driver.type_text("imdb=none, twitter=domain:tweets")
        await driver.navigate_to("enter", "11 concept files")
        await driver.navigate_to("pagedown", "concept reviews.csv", "label: stars[1]", "shift: site")
        added = read_tiny_draft(drafted).benchmark.data[-1]
        assert (added.path, added.columns) == ("reviews.csv", {"label": "stars[1]", "shift": "site"})
        assert added.shifts == {"imdb": "none", "twitter": "domain:tweets"}
        await driver.press_keys("x")
        await driver.wait_for_text("10 concept files")


async def test_missing_git_identity_is_set_in_repository_config(drafted, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "empty"))
    async with open_app(drafted, "tiny") as driver:
        await driver.wait_for_text("▸Data")
        await driver.navigate_to("ctrl+r", "▸Review")
        await driver.navigate_to("enter", "Freeze tiny?")
        await driver.navigate_to("enter", "No git identity is configured", "this repository only")
        await driver.type_text("Test")
        await driver.press_keys("enter")
        await driver.type_text("local@example.invalid")
        await driver.navigate_to("enter", "frozen as version 1")
    assert run_git(drafted, "log", "-1", "--format=%ae") == "local@example.invalid"
    assert not (tmp_path / "empty").exists()


async def test_external_draft_edit_is_reloaded_and_validated(drafted):
    draft_file = Study(drafted, "tiny").draft_file
    text = draft_file.read_text()
    async with open_app(drafted, "tiny") as driver:
        await driver.open_step("Models")
        draft_file.write_text(text.replace("max_rho = 0.5", "max_roh = 0.5"))
        await driver.navigate_to("enter", "did you mean max_rho?")
        draft_file.write_text(text.replace("max_rho = 0.5", "max_rho = 0.25"))
        await driver.navigate_to("enter", "wholly below 0.25")


def test_setting_values_round_trip_through_display_text(drafted):
    state = DraftState(Study(drafted, "tiny"))
    for title in ["", "12", "true", '"quoted"', " padded ", "two\nlines", "\x1b[31m 😀 中文", "[dev]"]:
        state.apply_edits({"title": title})
        for key in iter_setting_keys(state.draft):
            assert parse_setting_value(
                key, format_setting_value(state.get_value(key)).strip()
            ) == state.get_value(key)
