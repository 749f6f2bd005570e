import dataclasses
import gzip
import subprocess
import sys
import zipfile

import pytest

from probeshift.data import table_schemas
from probeshift.data.locations import DataLocations
from probeshift.data.preferences import PreferencePair, read_preferences
from probeshift.data.sources import ConceptSource, DataSource
from probeshift.data.tables import list_data_files, pin_source, read_table, read_table_preview
from probeshift.data.tasks import read_tasks
from probeshift.errors import InputError
from tests.data.files import FORMATS, read_concept_rows, save_records, write_file

RECORDS = [{"text": "one", "label": "a"}, {"text": "two", "label": "b"}]


def read_with(reader, path, **settings):
    return reader(DataSource(path=path.name, **settings), DataLocations(path.parent))


def test_explicit_column_overrides_alias(tmp_path):
    path = write_file(tmp_path / "a.csv", "text,body,stars\nx,good,5\ny,bad,1\n")
    rows = read_concept_rows(path, columns={"text": "Body", "label": "stars"})
    assert [row[:2] for row in rows] == [("good", "5"), ("bad", "1")]


@pytest.mark.parametrize(
    ("columns", "message"), [({"txet": "text"}, "not a role"), ({"group": "author"}, "no column 'author'")]
)
def test_invalid_column_mapping_is_rejected(tmp_path, columns, message):
    with pytest.raises(InputError, match=message):
        read_concept_rows(save_records(tmp_path / "a.jsonl", RECORDS), columns=columns)


def test_key_may_first_appear_in_any_row(tmp_path):
    records = [{"text": f"text {index}", "label": index % 2} for index in range(200)]
    assert (
        read_concept_rows(
            save_records(tmp_path / "a.jsonl", [*records, records[0] | {"text": "last", "group": "late"}])
        )[-1].group
        == "late"
    )


def test_preview_works_before_columns_are_mapped(tmp_path):
    preview = read_with(
        read_table_preview, write_file(tmp_path / "a.csv", "Survey\nSentence;Stars\ngood, very;5\nbad;1\n")
    )
    assert preview.columns == ["Sentence", "Stars"]
    assert preview.rows == [["good, very", "5"], ["bad", "1"]]
    assert (preview.mapping, preview.missing) == ({"text": "Sentence"}, ["label"])


def test_list_data_files_returns_only_tables(tmp_path):
    for name in ["b.CSV", "a.jsonl.gz", "README.txt", "SOURCES.toml", "~$b.xlsx", "._a.csv"]:
        write_file(tmp_path / name, "")
    assert [path.name for path in list_data_files(tmp_path)] == ["a.jsonl.gz", "b.CSV"]


def test_dataset_repository_is_read_by_split(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    directory = tmp_path / "reviews"
    directory.mkdir()
    train_path = save_records(directory / "train.parquet", RECORDS)
    save_records(directory / "test.parquet", RECORDS[::-1])
    assert read_concept_rows(directory, split="train") == read_concept_rows(train_path)
    with pytest.raises(InputError, match="splits: train, test"):
        read_concept_rows(directory)


def test_pinning_preserves_commits_and_local_sources():
    for source in (ConceptSource(path="a.csv"), ConceptSource(path="hf:a/b", revision="0" * 40)):
        assert pin_source(source) == source


def test_reading_json_lines_imports_no_data_frames(tmp_path):
    script = (
        "import sys, probeshift.data.pools; from probeshift.data.concepts import *;"
        "read_concepts(ConceptSource(path='builtin:tense'), DataLocations(Path()));"
        "print({'pandas', 'pyarrow', 'openpyxl', 'datasets', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_derived_task_ids_are_independent_of_row_order(tmp_path):
    records = [{"question": "1+1?", "answer": 2.0}, {"question": "A poem?"}]
    tasks = read_with(read_tasks, save_records(tmp_path / "a.jsonl", records)).tasks
    assert [task[1:] for task in tasks] == [("1+1?", "2"), ("A poem?", None)]
    assert read_with(read_tasks, save_records(tmp_path / "b.xlsx", records[::-1])).tasks == tasks[::-1]
    with pytest.raises(InputError, match="row 3: the same prompt as row 1, with another answer"):
        read_with(read_tasks, save_records(tmp_path / "a.jsonl", [*records, records[0] | {"answer": 3}]))


def test_preferences_are_parsed_with_aliases(tmp_path):
    path = write_file(tmp_path / "a.csv", "prompt,chosen,rejected,Worker ID\nq,yes,no,7.0\n")
    assert read_with(read_preferences, path) == [PreferencePair("q", "yes", "no", "7")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "SECRET,SECRET a,SECRET b\nSECRET,x,y\n"),
        ("a.csv", "prompt,chosen,rejected\nSECRET,SECRET,\n"),
        ("a.csv", "prompt,chosen,rejected\nSECRET,SECRET,SECRET,SECRET\n"),
        ("a.csv", "prompt,chosen,rejected,annotator\nq,a,b,SECRET\nSECRET,a,b,\n"),
        ("a.csv", b"prompt,chosen,rejected\nSECRET,SECRET\xe9,b\n"),
        ("a.jsonl", '{"prompt": "q", "chosen": ["SECRET"], "rejected": "b"}'),
        ("a.jsonl", '{"prompt": SECRET}'),
        ("a.jsonl", '{"SECRET": 1}'),
    ],
)
def test_preference_errors_quote_no_values(tmp_path, name, content):
    with pytest.raises(InputError) as raised:
        read_with(read_preferences, write_file(tmp_path / name, content))
    assert "SECRET" not in str(raised.value)
    assert raised.value.__context__ is None or raised.value.__suppress_context__


@pytest.mark.parametrize("suffix", FORMATS)
def test_row_limit_is_enforced(tmp_path, suffix):
    path = save_records(tmp_path / f"a{suffix}", RECORDS * 10)
    schema = dataclasses.replace(table_schemas.CONCEPT_SCHEMA, max_rows=10)
    with pytest.raises(InputError, match="limit of 10 rows"):
        list(read_table(DataSource(path=path.name), DataLocations(tmp_path), schema))


@pytest.mark.parametrize("suffix", [".jsonl.gz", ".csv.gz", ".parquet"])
def test_size_limit_applies_after_decompression(tmp_path, suffix):
    path = save_records(tmp_path / f"a{suffix}", [{"text": "a" * 10_000, "label": 1}] * 300)
    schema = dataclasses.replace(table_schemas.CONCEPT_SCHEMA, max_bytes=table_schemas.MEGABYTE)
    assert path.stat().st_size < schema.max_bytes
    with pytest.raises(InputError, match="limit of 1 MB"):
        list(read_table(DataSource(path=path.name), DataLocations(tmp_path), schema))


def test_oversized_file_is_rejected_before_reading(tmp_path):
    with (tmp_path / "a.csv").open("wb") as stream:
        stream.truncate(table_schemas.CONCEPT_SCHEMA.max_bytes + 1)
    with pytest.raises(InputError, match="limit of 512 MB"):
        read_concept_rows(tmp_path / "a.csv")


def test_oversized_line_is_rejected(tmp_path):
    megabyte = gzip.compress(b"a" * table_schemas.MEGABYTE)
    with pytest.raises(InputError, match=r"One line of a\.jsonl\.gz"):
        read_concept_rows(write_file(tmp_path / "a.jsonl.gz", megabyte * 70))


def test_workbook_size_is_checked_before_decompression(tmp_path, monkeypatch):
    monkeypatch.setattr("probeshift.data.workbooks.MAX_WORKBOOK_BYTES", table_schemas.MEGABYTE)
    with zipfile.ZipFile(save_records(tmp_path / "a.xlsx", RECORDS), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/padding.xml", " " * table_schemas.MEGABYTE)
    with pytest.raises(InputError, match="limit of 1 MB"):
        read_concept_rows(tmp_path / "a.xlsx")


def test_text_length_and_class_count_limits_are_enforced(tmp_path):
    oversized_record = {"text": "a" * (table_schemas.MAX_TEXT_CHARACTERS + 1), "label": "a"}
    with pytest.raises(InputError, match="row 4: column 'text' is longer than the limit"):
        read_concept_rows(save_records(tmp_path / "a.csv", [*RECORDS, oversized_record]))
    with pytest.raises(InputError, match="row 1001: more than the limit of 1,000"):
        read_concept_rows(
            save_records(tmp_path / "a.jsonl", [{"text": "x", "label": index} for index in range(2000)])
        )
