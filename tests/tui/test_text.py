"""Tests that every screen displays user input literally."""

import json
import shutil

import pytest

from tests.studies import DRAFT_SETTINGS, build_concept_rows, build_pool_rows, run_cli, run_git, write_jsonl
from tests.tui.driver import open_app

MARKUP = "[/INST]a[b]"
WIDE_CHARACTERS = "😀中"
ESCAPE_SEQUENCE = "\x1b[2J"


@pytest.fixture(scope="module")
def special_character_project(study_stages, tmp_path_factory):
    directory = tmp_path_factory.mktemp("special[b]")
    for model in ("model", "judge"):
        shutil.copytree(study_stages / "drafted" / model, directory / f"{model}[b]")
    rows = [
        row
        | {
            "concept": MARKUP + WIDE_CHARACTERS,
            "label": row["label"] + MARKUP + ESCAPE_SEQUENCE,
            "text": row["text"] + MARKUP + ESCAPE_SEQUENCE,
        }
        | ({"shift": f"length:a[b]{WIDE_CHARACTERS}"} if row["shift"] == "length" else {})
        for row in build_concept_rows(0)
    ]
    write_jsonl(directory / "acc[dev].jsonl", rows)
    prompts = list(build_pool_rows())
    for candidate in (candidate for prompt in prompts for candidate in prompt["candidates"]):
        candidate["scores"] = {MARKUP + WIDE_CHARACTERS: candidate["scores"]["good"]}
    write_jsonl(directory / "p[b].jsonl", prompts)
    run_git(directory, "init", "--quiet")
    settings = DRAFT_SETTINGS | {"title": MARKUP + ESCAPE_SEQUENCE, "hypotheses.h5.judge": "judge[b]"}
    inputs = ["--concepts", "acc[dev].jsonl", "--model", "model[b]", "--pool", "p[b].jsonl"]
    run_cli(
        directory,
        "new",
        "odd",
        *inputs,
        *(f"--set={key}={json.dumps(value)}" for key, value in settings.items()),
    )
    run_cli(directory, "freeze", "odd")
    run_cli(directory, "amend", "odd", "--reason", MARKUP + WIDE_CHARACTERS + ESCAPE_SEQUENCE)
    run_cli(directory, "run", "odd")
    return directory


@pytest.mark.parametrize("size", [(80, 24), pytest.param((160, 48), marks=pytest.mark.slow)])
async def test_markup_escape_sequences_and_wide_characters_are_displayed_literally(
    special_character_project, size
):
    async with open_app(special_character_project, size=size) as driver:

        async def navigate_and_check(key, *texts):
            await driver.navigate_to(key, *texts)
            assert "\x1b" not in driver.screen

        await driver.wait_for_text("special[b]", "Read the results")
        await navigate_and_check("enter", "what was studied")
        await navigate_and_check("space", "threshold")
        await driver.press_keys(*["down"] * 7, "tab")
        await navigate_and_check("end", MARKUP)
        await navigate_and_check("space", "Predictor")
        await navigate_and_check("space", MARKUP + WIDE_CHARACTERS, f"a[b]{WIDE_CHARACTERS}", "model[b]")
        await navigate_and_check("enter", f"{MARKUP}{WIDE_CHARACTERS} under length:a[b]{WIDE_CHARACTERS}")
        await driver.press_keys("escape")
        await navigate_and_check("space", f"p[b]: {MARKUP}{WIDE_CHARACTERS}")
        await navigate_and_check("space", MARKUP + WIDE_CHARACTERS)
        await navigate_and_check("r", f"Concept: {MARKUP}{WIDE_CHARACTERS}", rf"left{MARKUP}\x1b[2J")
        await navigate_and_check("2", "Selection: p[b]", "Probes: model[b]", MARKUP + WIDE_CHARACTERS)
        await navigate_and_check("4", "disclosed deviation")
        await navigate_and_check("d", MARKUP + WIDE_CHARACTERS)
        await navigate_and_check("1", "acc[dev].jsonl", "p[b].jsonl")
        await navigate_and_check("a", "Type a path", "acc[dev].jsonl", "model[b]/")
        await driver.type_text("acc[dev].jsonl")
        await navigate_and_check("enter", "tab moves", f"left{MARKUP}")
        await driver.press_keys("escape")
        await navigate_and_check("a", "Type a path")
        await driver.type_text(MARKUP)
        await navigate_and_check("enter", f"There is no file {MARKUP}")
        await driver.press_keys("escape")
        await navigate_and_check("enter", "model[b]")
        await navigate_and_check("enter", "▸H1")
        await driver.type_text(MARKUP)
        await driver.wait_for_text(f"'{MARKUP}'")
        await driver.type_text("0.5")
        await navigate_and_check("ctrl+r", "passes its check")
        await navigate_and_check("end", "Pool p[b]", MARKUP + WIDE_CHARACTERS)
