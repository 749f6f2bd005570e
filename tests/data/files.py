"""Helpers that write and read small tables in every format."""

import csv
import gzip
import io
import json

import openpyxl
import pyarrow
import pyarrow.parquet

from probeshift.data.concepts import read_concepts
from probeshift.data.locations import DataLocations
from probeshift.data.sources import ConceptSource

FORMATS = [".jsonl", ".jsonl.gz", ".json", ".csv", ".csv.gz", ".tsv", ".xlsx", ".parquet"]


def encode_delimited(grid, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **{"lineterminator": "\n"} | dialect).writerows(grid)
    return stream.getvalue()


def encode_workbook(grid):
    workbook = openpyxl.Workbook()
    for cells in grid:
        workbook.active.append(cells)
    return workbook


def save_records(path, records):
    columns = list(dict.fromkeys(key for record in records for key in record))
    grid = [columns, *([record.get(column) for column in columns] for record in records)]
    if path.suffix == ".xlsx":
        encode_workbook(
            [[str(cell) if isinstance(cell, list | dict) else cell for cell in cells] for cells in grid]
        ).save(path)
    elif path.suffix == ".parquet":
        rows = [dict(zip(columns, cells, strict=True)) for cells in grid[1:]]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        if path.suffix == ".json":
            text = json.dumps(records, indent=2)
        elif ".jsonl" in path.suffixes:
            text = "".join(json.dumps(record) + "\n" for record in records)
        else:
            text = encode_delimited(grid, delimiter="\t" if path.suffix == ".tsv" else ",")
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


def write_file(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_concept_file(path, **settings):
    return read_concepts(ConceptSource(path=path.name, **settings), DataLocations(path.parent))


def read_concept_rows(path, **settings):
    (concept,) = read_concept_file(path, **settings)
    return concept.rows
