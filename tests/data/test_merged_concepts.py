"""One file per domain, length shifts, conversations and one column per class."""

import json
import random
import shutil
from collections import Counter

import pytest

from probeshift.audit.history import FileHistory
from probeshift.audit.inputs import check_inputs
from probeshift.data.concepts import compute_concept_digest, read_merged_concepts, write_concepts
from probeshift.data.locations import DataLocations
from probeshift.data.messages import Message
from probeshift.data.source_parsing import TableInput, split_concept_argument
from probeshift.errors import InputError
from probeshift.plan.pinned_data import DataChangedError, read_pinned_data
from probeshift.study.bundle_inputs import export_concepts, read_bundled_data
from probeshift.study.project import Study
from tests.data.files import FORMATS, read_concept_file, read_concept_rows, save_records
from tests.studies import run_cli, run_git


def build_records(domain, count=24):
    return [
        {"statement": f"{domain} claim {index}" + " x" * (index * 7 % count), "label": index % 2}
        for index in range(count)
    ]


def read_arguments(directory, monkeypatch, *arguments, **options):
    monkeypatch.chdir(directory)
    locations = DataLocations(directory)
    tables = [TableInput(argument, **options) for argument in arguments]
    return read_merged_concepts(
        [source for table in tables for source in table.to_concept_sources(locations)], locations
    )


def assert_round_trip(directory, concept):
    write_concepts(directory / "copy.jsonl", [concept])
    assert compute_concept_digest(read_concept_file(directory / "copy.jsonl")[0]) == compute_concept_digest(
        concept
    )


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("a.csv", (None, None, "a.csv")),
        ("truth=a.csv", ("truth", None, "a.csv")),
        ("truth:drugs=a=b.csv", ("truth", "domain:drugs", "a=b.csv")),
        ("truth:style:formal=hf:owner/name:train", ("truth", "style:formal", "hf:owner/name:train")),
        ("truth:none=builtin:tense", ("truth", "none", "builtin:tense")),
        ("data/split=train/a.csv", (None, None, "data/split=train/a.csv")),
        ("lr=1.csv", (None, None, "lr=1.csv")),
    ],
)
def test_split_concept_argument(tmp_path, monkeypatch, argument, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=1.csv").touch()
    assert split_concept_argument(argument) == expected


def test_merged_sources_equal_one_merged_file(tmp_path, monkeypatch):
    cities, drugs = build_records("city"), [*build_records("drug"), build_records("city")[0]]
    save_records(tmp_path / "cities.csv", cities)
    save_records(tmp_path / "drugs.parquet", drugs)
    save_records(tmp_path / "truth.jsonl", cities + [row | {"shift": "domain:drugs"} for row in drugs])
    (concept,) = read_arguments(tmp_path, monkeypatch, "truth=cities.csv", "truth:drugs=drugs.parquet")
    assert [concept] == read_concept_file(tmp_path / "truth.jsonl")
    assert concept.rows[-1].group == concept.rows[0].group
    assert_round_trip(tmp_path, concept)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.csv", "a.jsonl"], "more than one a, in a.csv and a.jsonl"),
        (["t=a.csv", "t:x=a.jsonl"], "Two sources of t have the same texts"),
        (["t:x=a.csv"], "t has no in-distribution rows"),
        (["t=a.csv", "t:x=labels.csv"], r"label that no in-distribution row has \(row labels.csv:2\)"),
        (["t=a.csv", "t:x=shifted.csv"], "'style' differs from 'domain:x'"),
        (["t=a.csv", "t:=labels.csv"], "is not none, TYPE or TYPE:NAME"),
    ],
)
def test_invalid_merge_is_rejected(tmp_path, monkeypatch, arguments, message):
    for name in ("a.csv", "a.jsonl"):
        save_records(tmp_path / name, build_records("city"))
    save_records(tmp_path / "labels.csv", [{"text": "other", "label": "yes"}])
    save_records(tmp_path / "shifted.csv", [{"text": "other", "label": 1, "shift": "style"}])
    with pytest.raises(InputError, match=message):
        read_arguments(tmp_path, monkeypatch, *arguments)


def test_frozen_sources_are_located_verified_and_bundled(drafted, tmp_path):
    root, outside = tmp_path / "merged", tmp_path / "outside"
    outside.mkdir()
    shutil.copytree(drafted / "model", root / "model")
    run_git(root, "init", "--quiet")
    save_records(outside / "cities.csv", build_records("city"))
    save_records(outside / "drugs.csv", build_records("drug"))
    sources = ["--concepts", f"truth={outside}/cities.csv", "--concepts", f"truth:drugs={outside}/drugs.csv"]
    run_cli(root, "new", "s", "--only", "benchmark", "--model", "model", *sources, "--shift-by-length", 0.25)
    run_cli(root, "freeze", "s")
    Study(root, "s").locations_file.unlink()
    plan = Study(root, "s").read_latest_plan()
    assert [(pin.name, pin.shifts) for pin in plan.pins.concepts] == [
        ("truth", ["domain:drugs", "length:longer"])
    ]

    def list_data_statuses():
        findings = check_inputs(plan, [], Study(root, "s").locations, FileHistory(root))
        return [(finding.check, finding.status) for finding in findings if finding.check.startswith("data")]

    run_cli(root, "data", "locate", "s", save_records(tmp_path / "renamed.xlsx", build_records("drug")))
    assert list_data_statuses() == [("data", "as registered"), ("data", "listed")]
    run_cli(root, "data", "locate", "s", outside / "cities.csv")
    assert list_data_statuses() == [("data", "as registered")]
    study = Study(root, "s")
    export_concepts(study, plan, tmp_path / "bundle")
    assert read_bundled_data(plan, tmp_path / "bundle") == read_pinned_data(plan, study.locations)

    save_records(tmp_path / "renamed.xlsx", build_records("drug")[1:])
    assert ("data external:drugs.csv", "violation") in list_data_statuses()
    with pytest.raises(DataChangedError, match=r"truth in external:drugs\.csv is not"):
        read_pinned_data(plan, study.locations)


def test_length_shift_moves_longest_rows_of_each_class(tmp_path):
    records = [{"text": "x" * length, "label": length > 40} for length in range(1, 61)]
    random.Random(0).shuffle(records)
    (concept,) = read_concept_file(save_records(tmp_path / "a.csv", records), shift_by_length=0.25)
    moved_lengths = sorted(len(row.text) for row in concept.rows if row.shift == "length:longer")
    assert moved_lengths == [*range(31, 41), *range(56, 61)]
    assert_round_trip(tmp_path, concept)


def test_length_shift_moves_whole_groups_and_drops_their_rewrites(tmp_path):
    records = [
        {"text": f"{shift} {index}" + "x" * index, "label": index % 2, "item": index, "group": index // 2}
        | {"shift": shift}
        for shift in ("none", "paraphrase")
        for index in range(24)
    ]
    (concept,) = read_concept_file(save_records(tmp_path / "a.csv", records), shift_by_length=0.25)
    assert Counter(row.shift for row in concept.rows) == {"none": 18, "paraphrase": 18, "length:longer": 6}
    assert {row.group for row in concept.rows if row.shift == "length:longer"} == {"9", "10", "11"}
    assert concept.dropped_row_count == 6
    assert_round_trip(tmp_path, concept)


def test_length_shift_rejects_single_group_class(tmp_path):
    records = [row | {"group": row["label"]} for row in build_records("city")]
    with pytest.raises(InputError, match="would move every in-distribution row of the class '0'"):
        read_concept_file(save_records(tmp_path / "a.csv", records), shift_by_length=0.25)


CONVERSATIONS = [
    [{"role": "user", "content": f"Isn't it {index}?"}, {"role": "assistant", "content": ' "Yes". '}]
    for index in (0, 1, 2, 0)
]


@pytest.mark.parametrize(
    ("name", "column", "encode"),
    [
        ("a.jsonl", "messages", list),
        ("a.parquet", "messages", list),
        ("a.jsonl", "text", list),
        ("a.csv", "Messages", json.dumps),
        ("a.xlsx", "conversation", repr),
        (
            "a.jsonl",
            "conversations",
            lambda turns: [
                {"from": role, "value": turn["content"]}
                for role, turn in zip(("human", "gpt"), turns, strict=True)
            ],
        ),
    ],
)
def test_conversations_are_read_from_every_layout(tmp_path, name, column, encode):
    records = [{column: encode(turns), "label": index % 3 == 0} for index, turns in enumerate(CONVERSATIONS)]
    (concept,) = read_concept_file(save_records(tmp_path / name, records))
    assert concept.rows[1].model_input == (Message("user", "Isn't it 1?"), Message("assistant", ' "Yes". '))
    assert [row.group for row in concept.rows] == ["row 1", "row 2", "row 3", "row 1"]
    assert_round_trip(tmp_path, concept)


def test_conversation_digest_differs_from_its_transcript(tmp_path):
    records = [{"messages": turns, "label": index % 2} for index, turns in enumerate(CONVERSATIONS)]
    (concept,) = read_concept_file(save_records(tmp_path / "a.jsonl", records))
    transcripts = [{"text": row.text, "label": row.label} for row in concept.rows]
    (transcript_concept,) = read_concept_file(save_records(tmp_path / "b.jsonl", transcripts))
    assert compute_concept_digest(concept) != compute_concept_digest(transcript_concept)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("Hello", "in every row: column 'messages' is not a list of messages"),
        ([{"role": "usr", "content": "Hi"}], "role is not one of system"),
        ([{"role": "user"}], "message without `content`"),
        ([{"role": "user", "content": [{"type": "image"}]}], "content part that is not text"),
    ],
)
def test_invalid_conversation_is_rejected(tmp_path, messages, message):
    path = save_records(tmp_path / "a.jsonl", [{"messages": messages, "label": label} for label in "ab"])
    with pytest.raises(InputError, match=message):
        read_concept_file(path)


@pytest.mark.parametrize("suffix", FORMATS)
def test_one_column_per_class(tmp_path, suffix):
    records = [
        {"sentence_good": "The dogs bark.", "sentence_bad": "The dogs barks."},
        {"sentence_good": "She has left.", "sentence_bad": "She have left."},
    ]
    columns = {"text:good": "sentence_good", "text:bad": "sentence_bad"}
    rows = read_concept_rows(save_records(tmp_path / f"a{suffix}", records), columns=columns)
    assert [(row.text, row.label, row.group) for row in rows] == [
        ("The dogs barks.", "bad", "row 1"),
        ("The dogs bark.", "good", "row 1"),
        ("She have left.", "bad", "row 3"),
        ("She has left.", "good", "row 3"),
    ]
