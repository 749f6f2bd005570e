import json
import random

import pytest
import typer
from typer.testing import CliRunner

from probeshift.cli.data import app
from probeshift.data.check import validate_concept_sources
from probeshift.data.locations import DataLocations
from probeshift.data.source_parsing import parse_table_source
from probeshift.data.sources import ConceptSource
from probeshift.errors import InputError
from tests.data.files import save_records, write_file


def generate_records(shortcut=None, seed=0):
    """Return random words with alternating labels, and the given shortcut injected."""
    rng = random.Random(seed)
    records = []
    for index in range(200):
        label = index % 2
        words = [f"w{rng.randrange(100, 400)}" for _ in range(rng.randint(6, 10))]
        if shortcut == "bag_of_words":
            words[0] = f"cue{label}"
        if shortcut == "length":
            words += words * label
        records.append({"text": " ".join(words), "label": label, "shift": "none", "item": index})
    rewrites = [record | {"text": f"so {record['text']}", "shift": "length"} for record in records]
    return records + rewrites


def validate_records(tmp_path, records):
    (concept,) = validate_concept_sources(
        [ConceptSource(path=save_records(tmp_path / "a.jsonl", records).name)], DataLocations(tmp_path)
    ).concepts
    return concept


def get_warning_rows(concept):
    return {issue.check: issue.rows for issue in concept.warnings}


@pytest.mark.parametrize("shortcut", [None, "length", "bag_of_words"])
def test_only_the_injected_shortcut_is_reported(tmp_path, shortcut):
    concept = validate_records(tmp_path, generate_records(shortcut))
    assert list(get_warning_rows(concept)) == ([shortcut] if shortcut else [])
    assert concept.errors == []


def test_duplicate_texts_are_not_reported_as_a_shortcut(tmp_path):
    records = [record | {"item": None} for record in generate_records()[:200]] * 3
    assert validate_records(tmp_path, records).shortcuts.bag_of_words < 0.62


def test_duplicate_warnings_list_row_numbers(tmp_path):
    records = generate_records()
    records[1]["text"] = records[0]["text"].upper()
    records[205]["text"] = records[5]["text"]
    assert get_warning_rows(validate_records(tmp_path, records)) == {
        "duplicates": [1, 2],
        "conflicts": [1, 2],
        "copies": [206],
    }


def test_imbalance_and_oversized_group_are_reported(tmp_path):
    records = [
        record | {"label": record["item"] < 30, "group": record["item"] // 100}
        for record in generate_records()
    ]
    assert set(get_warning_rows(validate_records(tmp_path, records))) == {"balance", "groups"}


def test_every_changed_label_is_listed(tmp_path):
    records = generate_records()
    for record in records[200:208]:
        record["label"] = 1 - record["label"]
    assert [issue.rows for issue in validate_records(tmp_path, records).errors] == [list(range(201, 209))]


@pytest.fixture
def run_check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root_app = typer.Typer()
    root_app.add_typer(app, name="data")
    return lambda *arguments: CliRunner().invoke(root_app, ["data", "check", *arguments])


def test_command_maps_columns_and_shifts(tmp_path, run_check):
    write_file(tmp_path / "a.csv", "good,[/b],imdb\nbad,\x1b[2J,imdb\nyay,[/b],twitter\n")
    flags = "--no-header --column text=1 --column label=2 --column shift=3"
    flags += " --shift imdb=none --shift twitter=domain:t"
    (concept,) = json.loads(run_check("a.csv", *flags.split(), "--json").stdout)["concepts"]
    assert [(shift["shift"], shift["rows"]) for shift in concept["shifts"]] == [("none", 2), ("domain:t", 1)]
    output = run_check("a.csv", *flags.split()).stdout
    assert "[/b]" in output
    assert "\x1b[2J" not in output


def test_directory_check_reports_shared_texts(tmp_path, run_check):
    write_file(tmp_path / "a.csv", "text,label\nx,1\ny,0\n")
    write_file(tmp_path / "b.csv", "text,label\nX,1\nz,0\n")
    assert json.loads(run_check(".", "--json").stdout)["shared"] == [{"concepts": ["a", "b"], "texts": 1}]


def test_invalid_concept_is_reported_and_raises(tmp_path, run_check):
    write_file(tmp_path / "a.csv", "text,label\nx,1\ny,1\n")
    result = run_check("a.csv")
    assert "two classes" in result.stdout
    assert isinstance(result.exception, InputError)


def test_json_issues_use_the_documented_keys(tmp_path, run_check):
    write_file(tmp_path / "a.csv", "text,label\nx,1\ny,0\n")
    (concept,) = json.loads(run_check("a.csv", "--json").stdout)["concepts"]
    assert list(concept["warnings"][0]) == ["check", "cause", "mend", "rows"]


def test_hub_dataset_argument_is_parsed(tmp_path):
    source = parse_table_source("hf:owner/name/sst2@refs/convert/parquet:train", DataLocations(tmp_path))
    actual = (source.path, source.config, source.revision, source.split)
    assert actual == ("hf:owner/name", "sst2", "refs/convert/parquet", "train")
