"""Irregular files yield the same records as the clean file, or an error that names the cause and the row."""

import contextlib
import csv
import datetime
import gzip
import json
import random

import pytest

from probeshift.data.concept import ConceptRow
from probeshift.errors import InputError
from tests.data.files import (
    FORMATS,
    encode_delimited,
    encode_workbook,
    read_concept_rows,
    save_records,
    write_file,
)

HEADER = ["text", "label", "shift", "item"]
BODY = [
    ['She said "yes", twice; really', 1, "none", 1],
    ["Café\non two lines", 1, "paraphrase", 1],
    ["NA", 0, "none", 2],
    ["null", 0, "paraphrase", 2],
    ["007", 0, "none", 3],
]
GRID = [HEADER, *BODY]
RECORDS = [dict(zip(HEADER, cells, strict=True)) for cells in BODY]
EXPECTED = tuple(
    ConceptRow(text, str(label), shift, str(item), str(item)) for text, label, shift, item in BODY
)
CLEAN_CSV = encode_delimited(GRID)
CLEAN_JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)

GRIDS = {
    "header case and spaces": [[" Text", "LABEL ", " Shift ", "Item"], *BODY],
    "aliases": [["sentence", "category", "shift", "item"], *BODY],
    "spaces around values": [HEADER, *([f" {cell} " for cell in cells] for cells in BODY)],
    "empty rows": [[], HEADER, [], BODY[0], ["", "", "", ""], *BODY[1:], [" "]],
    "title": [["Reviews, by site"], ["Exported", "today"], [], *GRID],
    "padded title": [["Reviews", "", "", ""], *GRID],
    "1.0 among 1": [HEADER, [BODY[0][0], "1.0", "None", 1.0], *BODY[1:]],
    "index column": [["", *HEADER], *([index, *cells] for index, cells in enumerate(BODY))],
    "trailing separator": [[*cells, ""] for cells in GRID],
    "columns in another order": [cells[::-1] for cells in GRID],
    "concatenated files": [HEADER, *BODY[:2], HEADER, *BODY[2:]],
}
TEXTS = {
    "bom.csv": "\ufeff" + CLEAN_CSV,
    "crlf.csv": CLEAN_CSV.replace("\n", "\r\n"),
    "cr.csv": CLEAN_CSV.replace("\n", "\r"),
    "no final newline.csv": CLEAN_CSV.rstrip(),
    "semicolons.csv": encode_delimited(GRID, delimiter=";"),
    "sep line.csv": "sep=;\n" + encode_delimited(GRID, delimiter=";"),
    "tabs.csv": encode_delimited(GRID, delimiter="\t"),
    "all quoted.CSV": encode_delimited(GRID, quoting=csv.QUOTE_ALL),
    "windows.jsonl": "\ufeff" + CLEAN_JSON_LINES.replace("\n", "\r\n\r\n"),
    "keys.jsonl": CLEAN_JSON_LINES.replace('"text"', '" Text"').replace('"label": 1', '"label": 1.0', 1),
}


@pytest.mark.parametrize("suffix", FORMATS)
def test_records_are_independent_of_format(tmp_path, suffix):
    assert read_concept_rows(save_records(tmp_path / f"a{suffix}", RECORDS)) == EXPECTED


@pytest.mark.parametrize("variant", GRIDS)
def test_irregular_grids_are_normalized(tmp_path, variant):
    encode_workbook(GRIDS[variant]).save(tmp_path / "a.xlsx")
    assert read_concept_rows(tmp_path / "a.xlsx") == EXPECTED
    for delimiter in ",;\t":
        assert (
            read_concept_rows(
                write_file(tmp_path / "a.csv", encode_delimited(GRIDS[variant], delimiter=delimiter))
            )
            == EXPECTED
        )


@pytest.mark.parametrize("name", TEXTS)
def test_irregular_text_files_are_normalized(tmp_path, name):
    assert read_concept_rows(write_file(tmp_path / name, TEXTS[name])) == EXPECTED


def test_headerless_columns_are_mapped_by_position(tmp_path):
    settings = {"header": False, "columns": {role: str(position) for position, role in enumerate(HEADER, 1)}}
    encode_workbook(BODY).save(tmp_path / "a.xlsx")
    assert read_concept_rows(tmp_path / "a.xlsx", **settings) == EXPECTED
    assert (
        read_concept_rows(write_file(tmp_path / "a.csv", encode_delimited(BODY, delimiter=";")), **settings)
        == EXPECTED
    )


@pytest.mark.parametrize(
    "texts", [['"Hi" he said', "plain"], ['"Opened', 'closed"'], ['"Never closed', "plain"]]
)
def test_corpus_tsv_preserves_literal_quotes(tmp_path, texts):
    rows = read_concept_rows(write_file(tmp_path / "a.tsv", f"text\tlabel\n{texts[0]}\ta\n{texts[1]}\tb\n"))
    assert [row.text for row in rows] == texts


def test_merged_cells_apply_to_every_spanned_row(tmp_path):
    workbook = encode_workbook(GRID)
    for cells in ("B2:B3", "D2:D3", "D4:D5"):
        workbook.active.merge_cells(cells)
    workbook.save(tmp_path / "a.xlsx")
    assert read_concept_rows(tmp_path / "a.xlsx") == EXPECTED


def test_ambiguous_sheet_must_be_specified(tmp_path):
    workbook = encode_workbook(GRID)
    workbook.create_sheet("Read me", 0).append(["About this survey"])
    workbook.save(tmp_path / "a.xlsx")
    assert read_concept_rows(tmp_path / "a.xlsx") == EXPECTED
    workbook.create_sheet("Notes", 0).append(["text", "label"])
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match=r"several sheets.*Notes, Read me, Sheet"):
        read_concept_rows(tmp_path / "a.xlsx")
    assert read_concept_rows(tmp_path / "a.xlsx", sheet="Sheet") == EXPECTED


@pytest.mark.parametrize("cell", [datetime.date(2024, 3, 1), "#NAME?", "=A2"])
def test_text_converted_by_excel_is_rejected(tmp_path, cell):
    encode_workbook([*GRID, [cell, 1, "none", 4]]).save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="row 7: column 'text'"):
        read_concept_rows(tmp_path / "a.xlsx")


INVALID_FILES = [
    ("a.csv", "text,label\nfine,a\nwell, then,b\n", "row 3: found 3 columns"),
    ("a.csv", "text,label,shift\nfine,a,\nwell, then,b,\nnext,b,\n", "row 3: found 4 columns"),
    ("a.csv", "text,label,shift\nfine,a,none\ncut,b", "row 3: found 2 columns"),
    ("a.csv", 'text,label\nfine,a\n"open,b\nnext,a\n', "row 3: a quoted cell"),
    ("a.csv", "text,label\nfine,a\n\nno label,\n", "row 4: column 'label' is empty"),
    ("a.csv", "text,label\nfine,a\nother,NA\n", "row 3: column 'label' contains a missing-value marker"),
    (
        "a.csv",
        "text,label,group\nfine,a,NA\nother,b,NA\n",
        "in every row: column 'group' contains a missing-value marker",
    ),
    ("a.csv", "text,label,shift\nfine,a,NA\n", "row 2: the shift 'na'"),
    ("a.csv", "text,label\nx,Pos\ny,neg\nz,pos\n", r"'Pos' and 'pos' look like one class \(rows 2, 4\)"),
    ("a.csv", "text;label\nx;1\ny;0\nz;1,0\n", "look like one class"),
    ("a.csv", "text,label\nx,n\u00e9gatif\ny,positif\nz,ne\u0301gatif\n", "look like one class"),
    ("a.csv", CLEAN_CSV + "Total,2,,9\n", r"only one in-distribution row.*\(row 7\)"),
    (
        "a.csv",
        "text,label\n" + "x,a\ny,b\n" * 10 + "z,#VALUE!\n",
        r"only one in-distribution row.*\(row 22\)",
    ),
    ("a.csv", "text,label,shift\nx,a,none.\n", "row 2: the shift 'none.'"),
    ("a.csv", "text,label,text\nx,a,y\n", "two columns named 'text'"),
    ("a.csv", "sentence,statement,label\nx,y,a\n", "'sentence' or 'statement' could be the text"),
    ("a.csv", "fine,a\nother,b\n", "no column for text.*--no-header"),
    ("a.csv", "sorted above the header,a\ntext,label\nx,a\ny,b\n", "no column for text"),
    ("a.csv", "text,label\n", "no rows of data"),
    ("a.csv", "", "no rows of data"),
    ("a.csv", CLEAN_CSV.encode("cp1252"), "not UTF-8"),
    ("a.csv", CLEAN_CSV.encode("utf-16"), "not UTF-8"),
    ("a.jsonl", CLEAN_JSON_LINES + '{"text": "cut', "row 6: not valid JSON"),
    ("a.jsonl", CLEAN_JSON_LINES + "[" * 100_000, "row 6: not valid JSON"),
    ("a.jsonl", CLEAN_JSON_LINES + '{"text": "\\ud800", "label": 1}', "row 6: not valid JSON"),
    ("a.jsonl", CLEAN_JSON_LINES + '{"text": "x", "label": [1]}', "row 6: column 'label' contains a list"),
    ("a.jsonl", CLEAN_JSON_LINES + '{"text": "x", "label": NaN}', "row 6: column 'label' is empty"),
    ("a.json", json.dumps([*RECORDS, "x"]), "row 6: not a JSON object"),
    ("a.json", json.dumps(RECORDS)[:-1], "a.json is not valid JSON"),
    (
        "a.csv",
        "text,label\nYes, sir,a\nNo, sir,b\n",
        "the header has 2 columns, but the rows after it have 3",
    ),
    ("a.jsonl.gz", gzip.compress(CLEAN_JSON_LINES.encode())[:-20], "not a valid gzip file"),
    ("a.xlsx", CLEAN_CSV, "not a valid Excel workbook"),
    ("a.parquet", CLEAN_CSV, "not a valid Parquet file"),
    ("a.xls", CLEAN_CSV, "Save it as"),
]


@pytest.mark.parametrize(("name", "content", "message"), INVALID_FILES, ids=range(len(INVALID_FILES)))
def test_malformed_or_ambiguous_file_is_rejected(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_concept_rows(write_file(tmp_path / name, content))


@pytest.mark.parametrize("suffix", FORMATS)
def test_corrupt_file_raises_only_input_error(tmp_path, suffix):
    original = save_records(tmp_path / f"a{suffix}", RECORDS).read_bytes()
    rng = random.Random(0)
    for _ in range(100):
        corrupted = bytearray(original)
        corrupted[rng.randrange(len(original))] = rng.randrange(256)
        with contextlib.suppress(InputError):
            assert read_concept_rows(write_file(tmp_path / f"a{suffix}", bytes(corrupted)))
