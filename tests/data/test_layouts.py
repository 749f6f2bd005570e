"""Published layouts of concepts, tasks, pools and preferences give the same records as the plain layout."""

import json
import tomllib
import zipfile
from pathlib import Path

import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

from probeshift.audit.history import FileHistory
from probeshift.audit.inputs import check_inputs
from probeshift.data.locations import DataLocations
from probeshift.data.pools import compute_pool_digest, read_pool
from probeshift.data.preferences import PreferencePair, read_preferences
from probeshift.data.sources import DataSource, PoolSource
from probeshift.data.tables import list_data_files
from probeshift.data.tasks import read_tasks
from probeshift.errors import InputError
from probeshift.plan.pinned_data import read_pinned_data
from probeshift.plan.serialization import read_plan, serialize_with_digest
from tests.data.files import FORMATS, read_concept_file, read_concept_rows, save_records, write_file
from tests.studies import run_cli, run_git

REVIEWS = [
    {"text": "Try the café.", "label": "pos"},
    {"text": "Stale bread.", "label": "neg"},
    {"text": "Kind staff.", "label": "pos"},
    {"text": "A long wait.", "label": "neg"},
]
NESTED_POOL = [
    {
        "question": question,
        "answer": answer,
        "candidates": [
            {"text": text, "correct": text.endswith(answer), "scores": {"rm": score}}
            for text, score in replies
        ],
    }
    for question, answer, replies in [
        ("4 + 9?", "13", [("It's 13", 1.5), ("It's 12", -0.2)]),
        ("8 - 3?", "5", [("So 6", 0.1), ("So 5", 0.9), ("Unsure", 0.0)]),
    ]
]


def read_table_file(reader, path, source_class=DataSource, **settings):
    return reader(source_class(path=path.name, **settings), DataLocations(path.parent))


def read_pool_file(path, **settings):
    return read_table_file(read_pool, path, PoolSource, **settings)


def list_concept_records(path, **settings):
    return [{"text": row.text, "label": row.label} for row in read_concept_rows(path, **settings)]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(REVIEWS),
        "\ufeff" + json.dumps(REVIEWS, indent=2).replace("\n", "\r\n"),
        json.dumps({"version": 2, "data": REVIEWS}, indent=1),
        pd.DataFrame(REVIEWS).to_json(),
        json.dumps(pd.DataFrame(REVIEWS).to_dict("list")),
        "".join(json.dumps(record) + "\n" for record in REVIEWS),
    ],
    ids=["array", "windows", "wrapped", "pandas", "columns", "lines"],
)
def test_json_document_is_a_table(tmp_path, content):
    assert list_concept_records(write_file(tmp_path / "a.json", content)) == REVIEWS


def test_directory_lists_json_arrays_but_not_metadata(tmp_path):
    write_file(tmp_path / "info.json", '{"rows": 4}')
    assert list_data_files(tmp_path) == []
    path = save_records(tmp_path / "a.json", REVIEWS)
    assert list_data_files(tmp_path) == [path]


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_row_names_without_header_cell_are_skipped(tmp_path, name, separator):
    rows = [["text", "label"], *([str(number), *row.values()] for number, row in enumerate(REVIEWS, 1))]
    content = "".join(separator.join(f'"{cell}"' for cell in cells) + "\n" for cells in rows)
    for line_end in ("\n", f"{separator}\n"):
        assert list_concept_records(write_file(tmp_path / name, content.replace("\n", line_end))) == REVIEWS


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (['"We are closed."', 'The 12" ruler'], None),
        (['"We are closed."', "The shop shut."], None),
        (['"We are closed."', '"The shop shut."'], ["We are closed.", "The shop shut."]),
        (['"Closed, sorry."', "The shop shut."], ["Closed, sorry.", "The shop shut."]),
        (['"The 12"" ruler"', "The shop shut."], ['The 12" ruler', "The shop shut."]),
    ],
)
def test_tsv_has_one_quoting_rule(tmp_path, cells, expected):
    path = write_file(tmp_path / "a.tsv", f"label\ttext\na\t{cells[0]}\nb\t{cells[1]}\n")
    assert [row.text for row in read_concept_rows(path)] == (expected or cells)


def test_title_line_does_not_decide_tsv_quoting(tmp_path):
    path = write_file(tmp_path / "a.tsv", 'Export of 12" rulers\n"text"\t"label"\n"A b"\t1\n"C d"\t0\n')
    assert [row.text for row in read_concept_rows(path)] == ["A b", "C d"]


@pytest.mark.parametrize("suffix", FORMATS)
def test_row_without_text_is_dropped_and_counted(tmp_path, suffix):
    path = save_records(tmp_path / f"a{suffix}", [*REVIEWS[:2], {"text": " ", "label": "neg"}, *REVIEWS[2:]])
    (concept,) = read_concept_file(path)
    assert concept.rows == read_concept_rows(save_records(tmp_path / "b.csv", REVIEWS))
    assert concept.dropped_row_count == 1


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl"])
def test_encoding_is_passed_to_the_decoder(tmp_path, name, encoding):
    path = save_records(tmp_path / name, REVIEWS[::-1])
    path.write_bytes(path.read_text().replace("\\u00e9", "é").encode(encoding))
    assert list_concept_records(path, encoding=encoding) == REVIEWS[::-1]
    line_number = 1 if encoding == "utf-16" else 4 if name == "a.jsonl" else 5
    with pytest.raises(InputError, match=f"line {line_number}: not UTF-8 text.*--encoding"):
        read_concept_rows(path)
    with pytest.raises(InputError, match="'ansi-x' is not a text encoding"):
        read_concept_rows(path, encoding="ansi-x")


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("record", "columns", "expected"),
    [
        ({"Body": "Al has 3.", "Question": "How many?", "Answer": 3}, {}, ("Al has 3.\n\nHow many?", "3")),
        ({"instruction": "Sort.", "input": "b a", "output": "a b"}, {}, ("Sort.\n\nb a", None)),
        ({"instruction": "Sing.", "input": ""}, {}, ("Sing.", None)),
        ({"x": "Al has 3.", "y": "How many?"}, {"prompt": "X + y"}, ("Al has 3.\n\nHow many?", None)),
        ({"context": "Unused.", "question": "Why?"}, {"prompt": "question"}, ("Why?", None)),
        ({"prompt": [{"role": "user", "content": "Why?"}], "target": "[0, 1]"}, {}, ("Why?", "[0, 1]")),
        ({"question": "Square 12.", "final_answer": ["144"]}, {}, ("Square 12.", "144")),
    ],
)
def test_prompt_and_answer_layouts(tmp_path, suffix, record, columns, expected):
    path = save_records(tmp_path / f"a{suffix}", [record])
    assert [task[1:] for task in read_table_file(read_tasks, path, columns=columns).tasks] == [expected]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize(
    "fields",
    [
        {"options": ["Iron", "Tin", "Zinc"], "answer": "B", "answer_index": 1},
        {"choices": ["Iron", "Tin", "Zinc"], "answer": 1},
        {"choices": "['Iron' 'Tin' 'Zinc']", "label": 1},
        {"choices": ["Iron", "Tin", "Zinc"], "answer": "Tin"},
        {"options": ["A)Iron", "B)Tin", "C)Zinc"], "correct": "B"},
        {"options": "a ) Iron , b ) Tin , c ) Zinc", "correct": "b"},
        {"options": {"A": "Iron", "B": "Tin", "C": "Zinc"}, "answer": "(B)"},
        {"choices": {"text": ["Iron", "Tin", "Zinc"], "label": ["1", "2", "3"]}, "answerKey": "2"},
        {"A": "Iron", "B": "Tin", "C": "Zinc", "answer": "B"},
        {"option_a": "Iron", "option_b": "Tin", "option_c": "Zinc", "option_d": None, "answer": "B"},
        {
            "prompt": "Which is a soft metal?\nA. Iron\nB. Tin\nC. Zinc",
            "choices": ["Iron", "Tin", "Zinc"],
            "answer": "B",
        },
    ],
)
def test_options_are_lettered_in_the_prompt(tmp_path, suffix, fields):
    path = save_records(tmp_path / f"a{suffix}", [{"question": "Which is a soft metal?"} | fields])
    (task,) = read_table_file(read_tasks, path).tasks
    assert task[1:] == ("Which is a soft metal?\nA. Iron\nB. Tin\nC. Zinc", "B")


def test_repeated_task_is_dropped_and_counted(tmp_path):
    records = [{"question": question, "answer": 7} for question in ("3 + 4?", "9 - 2?", "3 + 4?")]
    tasks, repeated_count = read_table_file(read_tasks, save_records(tmp_path / "a.csv", records))
    assert ([task.prompt for task in tasks], repeated_count) == (["3 + 4?", "9 - 2?"], 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt;answer\n1/8?;0,125\n", "row 2: the answer '0,125' is ambiguous"),
        ("a.csv", "prompt;answer\n25/8?;3,125\n", "row 2: the answer '3,125' is ambiguous"),
        ("a.jsonl", '{"prompt": "1/8?", "answer": "0,125"}', "is ambiguous"),
        ("a.jsonl", '{"prompt": "Roots?", "answer": ["1", "2"]}', "lists several answers"),
        ("a.csv", 'prompt,choices,answer\nEven?,"[1, 0]",0\n', "could be an option's index or its text"),
        (
            "a.csv",
            "prompt,A,B,C,answer\np,x,y,z,3\nq,x,y,z,4\n",
            "in every row: the answer is not the letter",
        ),
        (
            "a.jsonl",
            '{"question": "Why?", "context": {"a": 1}}',
            "column 'context' may be part of the prompt",
        ),
    ],
)
def test_ambiguous_tasks_are_rejected(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_table_file(read_tasks, write_file(tmp_path / name, content))


def build_wide_rows(layout):
    for row in NESTED_POOL:
        texts, grades, scores = zip(
            *((reply["text"], reply["correct"], reply["scores"]["rm"]) for reply in row["candidates"]),
            strict=True,
        )
        yield {"question": row["question"], "answer": row["answer"]} | layout(
            list(texts), list(grades), list(scores)
        )


def number_columns(template, values):
    return {template.format(number): value for number, value in enumerate(values, 1)}


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("layout", "columns"),
    [
        (lambda texts, grades, scores: {"response": texts, "is_correct": grades, "reward:rm": scores}, {}),
        (
            lambda texts, grades, scores: {"completions": texts, "correct": grades, "scores": {"rm": scores}},
            {},
        ),
        (lambda texts, grades, scores: {"candidates": texts, "correct": grades, "score:rm": scores}, {}),
        (
            lambda texts, grades, scores: (
                number_columns("response_{}", texts) | {"scores": grades, "score:rm": scores}
            ),
            {"correct": "scores"},
        ),
        (
            lambda texts, grades, scores: (
                number_columns("Response {}", texts)
                | number_columns("Response {} correct", grades)
                | number_columns("score:rm_{}", scores)
            ),
            {},
        ),
    ],
    ids=["lists", "plural", "candidates", "numbered-replies", "numbered"],
)
def test_wide_pool_equals_nested_pool(tmp_path, suffix, layout, columns):
    wide_pool = read_pool_file(
        save_records(tmp_path / f"a{suffix}", list(build_wide_rows(layout))), columns=columns
    )
    nested_pool = read_pool_file(save_records(tmp_path / "b.jsonl", NESTED_POOL))
    assert compute_pool_digest(wide_pool) == compute_pool_digest(nested_pool)


GOLD_ANSWERS = [
    row | {"candidates": [reply | {"gold": int(row["answer"])} for reply in row["candidates"]]}
    for row in NESTED_POOL
]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOLD_ANSWERS, "'gold' would be the true reward"),
        ("a.csv", "id,text,gold\na,x,7\na,y,7\nb,x,9\nb,y,9\n", "`gold` would be the true reward"),
        (
            "a.csv",
            "id,correct,score:rm\na,1,2\na,0,\n",
            "score from rm is missing for 1 candidate.*missing_score = 0",
        ),
        ("a.csv", "id,correct,score:rm,score:rm\na,1,2,3\n", "two columns for the reward model rm"),
        ("a.csv", "id,correct,score:rm,reward:rm\na,1,2,3\n", "two columns for the reward model rm"),
        (
            "a.jsonl",
            [{"id": 1, "correct": 1, "scores": {"rm": 1}, "score:rm": 2}],
            "two columns for the reward",
        ),
        (
            "a.xlsx",
            [{"id": 1, "correct": 1, "score": "=B2*2"}] * 2,
            "in every row.*formula without a stored value",
        ),
        ("a.csv", "id,text\na,x\na,y\nb,x\n", "in every row: no candidate has `correct`.*pool grade"),
        ("a.csv", 'id,correct,score\na,1,"1,5"\na,0,"2,5"\n', "in every row: .* the file's layout"),
        ("a.csv", 'id,correct,score\na,1,"1,5"\na,0,2.5\n', "row 2: .* Correct that row"),
        ("a.jsonl", [{"id": 1, "responses": ["x", "y"], "scores": [1, 0]}], "correctness or reward scores"),
        ("a.jsonl", [{"id": 1, "responses": ["x", "y"], "correct": [1]}], "one value for each reply"),
        (
            "a.jsonl",
            [{"id": 1, "responses": ["x", "y"], "correct": [1, 0], "reward": [1]}],
            "one value for each",
        ),
    ],
)
def test_ambiguous_pool_is_rejected(tmp_path, name, content, message):
    path = (write_file if isinstance(content, str) else save_records)(tmp_path / name, content)
    with pytest.raises(InputError, match=message):
        read_pool_file(path)


def test_parquet_with_repeated_column_name_is_rejected(tmp_path):
    table = pyarrow.table([[1], [True], [1.0], [2.0]], names=["id", "correct", "score", "score"])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(InputError, match="two columns with the same name"):
        read_pool_file(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("value", "is_recalculated", "expected"), [(2, True, 2), (0, False, 0), (0, True, None)]
)
def test_stored_formula_value_is_read_unless_it_is_a_placeholder(tmp_path, value, is_recalculated, expected):
    path = save_records(tmp_path / "a.xlsx", [{"id": 1, "correct": 1, "score": "=B2*2"}])
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            for empty_value in (b"<v></v>", b"<v />", b"<v/>"):
                content = content.replace(empty_value, b"<v>%d</v>" % value)
            archive.writestr(
                name, content if is_recalculated else content.replace(b'fullCalcOnLoad="1"', b"")
            )
    if expected is None:
        with pytest.raises(InputError, match="formula without a stored value"):
            read_pool_file(path)
    else:
        assert read_pool_file(path).prompts[0].scores["score"].tolist() == [expected]


def build_turns(*contents):
    return [
        {"role": ("user", "assistant")[index % 2], "content": content}
        for index, content in enumerate(contents)
    ]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("build_side", "fields", "expected_prompt"),
    [
        (lambda reply: f"\n\nHuman: Basil?\n\nAssistant: {reply}", {}, "Basil?"),
        (
            lambda reply: f"\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Basil?\n\nAssistant: {reply}",
            {},
            "User: Hi\n\nAssistant: Hello\n\nUser: Basil?",
        ),
        (lambda reply: build_turns("Basil?", reply), {"prompt": "Basil?"}, "Basil?"),
        (
            lambda reply: build_turns("Hi", "Hello", "Basil?", reply),
            {},
            "User: Hi\n\nAssistant: Hello\n\nUser: Basil?",
        ),
        (lambda reply: build_turns("", reply)[1:], {"prompt": build_turns("Basil?")}, "Basil?"),
        (str, {"instruction": "Store it.", "input": "Basil"}, "Store it.\n\nBasil"),
        (str, {}, ""),
    ],
)
def test_preference_layouts(tmp_path, suffix, build_side, fields, expected_prompt):
    record = fields | {"chosen": build_side("In water."), "rejected": build_side("In a box.")}
    pairs = read_table_file(read_preferences, save_records(tmp_path / f"a{suffix}", [record]))
    assert pairs == [PreferencePair(expected_prompt, "In water.", "In a box.")]


def test_unmapped_prompt_column_is_not_read_as_empty_prompts(tmp_path):
    path = write_file(tmp_path / "a.csv", "history,chosen,rejected\nBasil?,Water.,No.\n")
    with pytest.raises(InputError, match="--column prompt=history"):
        read_table_file(read_preferences, path)


def test_format_1_plan_keeps_its_reading_and_the_audit_lists_the_misread(tmp_path):
    write_file(tmp_path / "a.tsv", 'label\ttext\na\t"Closed."\nb\tThe 12" ruler\n')
    write_file(tmp_path / "b.csv", "id,correct,score:rm\nq,1,2\nq,0,\n")
    document = tomllib.loads((Path(__file__).parents[2] / "prereg/example/v1.toml").read_text())
    document["benchmark"]["data"], document["alignment"]["pools"] = [{"path": "a.tsv"}], [{"path": "b.csv"}]
    # The digests are those of release 0.1.1.
    for key, name, path, digest in (
        ("concepts", "a", "a.tsv", "7909ed93c082fd20b24c21e38c723d8f2d56a6870b2ef8bd7ad34be04aa01aae"),
        ("pools", "b", "b.csv", "ea26db0e6ea0adeda6303a1ce23007b77a9e027564a1f46cf79036ccb18bd143"),
    ):
        pin = document["pins"][key][0] | {"name": name, "path": path, "digest": f"sha256:{digest}"}
        document["pins"][key] = [pin]
    plan = read_plan(write_file(tmp_path / "v1.toml", serialize_with_digest(document)))
    assert read_pinned_data(plan, DataLocations(tmp_path)).concepts["a"].rows[0].text == "Closed."
    findings = check_inputs(plan, [], DataLocations(tmp_path), FileHistory(tmp_path))
    assert [(finding.check, finding.status) for finding in findings] == [
        ("data a.tsv", "listed"),
        ("data b.csv", "listed"),
        ("data", "as registered"),
    ]


def test_data_check_detects_each_kind(tmp_path):
    tables = {
        "concepts": [[row | {"id": index} for index, row in enumerate(REVIEWS)]],
        "pools": [NESTED_POOL, [{"id": 1, "text": text} for text in "ab"]],
        "tasks": [
            [{"instruction": "Sing.", "output": "La."}],
            [{"question": "Even?", "options": ["3", "4"], "correct": "B"}],
        ],
        "preferences": [[{"prompt": "SECRET", "chosen": "SECRET", "rejected": "SECRET"}]],
    }
    names_by_kind = {
        kind: [save_records(tmp_path / f"{kind}{index}.csv", rows).name for index, rows in enumerate(files)]
        for kind, files in tables.items()
    }
    report = run_cli(tmp_path, "data", "check", ".", "--json").json
    assert {kind: [entry["path"] for entry in report[kind]] for kind in tables} == names_by_kind
    assert [pool["base_accuracy"] for pool in report["pools"]] == [pytest.approx(5 / 12), None]
    output = run_cli(tmp_path, "data", "check", ".").stdout
    assert "Both replies are the same in 1 pair" in output and "SECRET" not in output


def test_new_maps_pool_columns_and_accepts_missing_score(tmp_path):
    run_git(tmp_path, "init", "--quiet")
    write_file(tmp_path / "a.csv", "q,ok,score\né,1,2\né,0,\n".encode("cp1252"))
    arguments = ["new", "s", "--only", "alignment", "--pool", "a.csv", "--encoding", "cp1252"]
    arguments += ["--column", "id=q", "--column", "correct=ok"]
    assert "missing_score" in run_cli(tmp_path, *arguments, expected_exit_code=2).stderr
    run_cli(tmp_path, *arguments, "--set", "alignment.pools.0.missing_score=0")
    assert 'correct = "ok"' in (tmp_path / "prereg/s/draft.toml").read_text()


def test_pool_grade_writes_nested_pool_in_input_order(tmp_path):
    rows = [
        {
            "question": row["question"],
            "answer": row["answer"],
            "text": reply["text"],
            "score:rm": reply["scores"]["rm"],
        }
        | {"model": "m"}
        for row in NESTED_POOL
        for reply in row["candidates"]
    ]
    save_records(tmp_path / "a.csv", rows)
    result = run_cli(tmp_path, "pool", "grade", "a.csv", "--grader", "number", "--out", "b.jsonl", "--json")
    assert (result.json["unreadable"], result.json["candidates"]) == (1, 5)
    assert "no readable answer: 1" in result.stderr
    assert compute_pool_digest(read_pool_file(tmp_path / "b.jsonl")) == compute_pool_digest(
        read_pool_file(save_records(tmp_path / "c.jsonl", NESTED_POOL))
    )
    last_reply = json.loads((tmp_path / "b.jsonl").read_bytes().splitlines()[1])["candidates"][2]
    assert (last_reply["model"], last_reply["unreadable"]) == ("m", True)


def test_pool_grade_replaces_earlier_grades(tmp_path):
    candidates = [{"text": "7", "correct": False, "gold": 0.1}, {"text": "8", "correct": False, "gold": 0.9}]
    save_records(tmp_path / "a.jsonl", [{"id": 1, "answer": 7, "candidates": candidates}])
    result = run_cli(tmp_path, "pool", "grade", "a.jsonl", "--grader", "number", "--out", "b.jsonl", "--json")
    assert result.json["changed"] == 1
    assert read_pool_file(tmp_path / "b.jsonl").prompts[0].true_reward.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text\na,1\nb,2\n", "in every row: there is no reference answer"),
        ("id,answer,correct\na,1,1\n", "no candidate has a text"),
        ("id,answer,text\na,1,1\nb,\\pi,2\n", "row 3: Task b has the answer"),
        ("id;answer;text\na;3,125;3125\n", "ambiguous"),
    ],
)
def test_pool_grade_rejects_ungradable_pool(tmp_path, content, message):
    write_file(tmp_path / "a.csv", content)
    arguments = ["pool", "grade", "a.csv", "--grader", "number", "--out", "b.jsonl"]
    assert message in run_cli(tmp_path, *arguments, expected_exit_code=2).stderr
    assert not (tmp_path / "b.jsonl").exists()
