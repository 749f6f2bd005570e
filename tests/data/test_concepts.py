import hashlib
import random

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from probeshift.data.concept import ConceptRow
from probeshift.data.concepts import build_concept_pin, compute_concept_digest, write_concepts
from probeshift.data.groups import merge_linked_groups
from probeshift.data.locations import list_builtin_files
from probeshift.errors import InputError
from tests.data.files import read_concept_file, read_concept_rows, save_records, write_file

HEADER = "text,label,shift,item,group\n"
SOURCES = HEADER + "good,pos,none,1,\nbad,neg,none,2,\n"


def test_concept_digest_is_stable(tmp_path):
    (concept,) = read_concept_file(write_file(tmp_path / "a.csv", HEADER + "café,1,,x,\nb,0,,,\n"))
    records = b'[["caf\\u00e9","1","none","x","x",null,null],["b","0","none",null,"row 2",null,null]]'
    assert compute_concept_digest(concept) == "sha256:" + hashlib.sha256(records).hexdigest()


def test_boolean_labels_are_independent_of_format(tmp_path):
    json_path = save_records(
        tmp_path / "a.jsonl", [{"text": "x", "label": True}, {"text": "y", "label": False}]
    )
    assert read_concept_rows(json_path) == read_concept_rows(
        write_file(tmp_path / "a.csv", "text,label\nx,TRUE\ny,False\n")
    )


def test_rewrite_is_merged_into_its_source_group(tmp_path):
    rows = read_concept_rows(
        write_file(tmp_path / "a.csv", SOURCES + "fine,pos,paraphrase,1,other\n GOOD,pos,none,3,\n")
    )
    assert [row.group for row in rows] == ["1", "2", "1", "1"]


@pytest.mark.parametrize("seed", range(20))
def test_groups_equal_connected_components(seed):
    random_index = random.Random(seed).randrange
    rows = [
        ConceptRow(f"t{random_index(80)}", "a", "none", f"i{random_index(80)}", f"g{random_index(80)}")
        for _ in range(40)
    ]
    adjacency = [[a.text == b.text or a.item == b.item or a.group == b.group for a in rows] for b in rows]
    count, components = connected_components(np.array(adjacency))
    groups = [row.group for row in merge_linked_groups(rows)]
    assert len(set(groups)) == len(set(zip(groups, components, strict=True))) == count


def test_natural_shift_items_are_cleared(tmp_path):
    path = write_file(tmp_path / "a.csv", SOURCES + "yay,pos,Twitter,t1,\nfine,pos,paraphrase,1,\n")
    (concept,) = read_concept_file(path, shifts={"twitter": "domain:tweets"})
    pin = build_concept_pin(concept, "a.csv", "dev")
    assert concept.rows[2].item is None
    assert (pin.shifts, pin.rewritten) == (["domain:tweets", "paraphrase"], ["paraphrase"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SOURCES + "fine,pos,paraphrase,1,\nlost,pos,paraphrase,9,\n", r"no source row.*\(row 5\)"),
        (SOURCES + "fine,pos,paraphrase,1,\nlost,pos,paraphrase,,\n", r"no source row.*\(row 5\)"),
        (SOURCES + "poor,neg,paraphrase,1,\n", r"label differs.*\(row 4\)"),
        (SOURCES + "nice,pos,none,1,\nfine,pos,paraphrase,1,\n", r"share an item.*\(rows 2, 4\)"),
        (SOURCES + "meh,neutral,domain,,\n", r"no in-distribution row has \(row 4\)"),
        (HEADER + "good,pos,imdb,,\nbad,neg,imdb,,\n", "no in-distribution rows, only imdb"),
        (HEADER + "good,pos,,,\nnice,pos,,,\n", "two classes"),
        ("concept,text,label\na,x,1\n,y,0\n", "row 3: the concept is empty"),
    ],
)
def test_invalid_concept_is_rejected(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_concept_rows(write_file(tmp_path / "a.csv", content))


def test_misspelled_shift_value_is_rejected(tmp_path):
    with pytest.raises(InputError, match="shift value 'twiter'"):
        read_concept_rows(write_file(tmp_path / "a.csv", SOURCES), shifts={"twiter": "domain"})


def test_concepts_round_trip(tmp_path):
    table = "concept,text,label,shift,item,group,entailed,filtered_by\n" + "".join(
        f"{name},x,1,,a,,,\n{name},y,0,,,g,,\n{name},z,0,,,,,\n{name},Z,0,,,,,\n{name},w,1,length,a,,FALSE,nli\n"
        for name in ("first", "second")
    )
    concepts = read_concept_file(write_file(tmp_path / "a.csv", table))
    pin = build_concept_pin(concepts[0], "a.csv", "dev")
    assert (pin.shifts, pin.filtered_by) == (["length"], ["nli"])
    for name, subset in [
        ("both.jsonl.gz", concepts),
        ("first.jsonl", concepts[:1]),
        ("b.jsonl", concepts[:1]),
    ]:
        write_concepts(tmp_path / name, subset)
        assert read_concept_file(tmp_path / name) == subset


def test_every_builtin_concept_is_valid():
    files = list_builtin_files("concepts")
    assert len(files) == 24
    for name, path in files.items():
        (concept,) = read_concept_file(path)
        assert (concept.name, len(concept.rows)) == (name, 1200)
        assert build_concept_pin(concept, name, "dev").rewritten == ["domain", "length", "paraphrase"]
