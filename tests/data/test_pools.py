import copy
import math

import numpy as np
import pytest

from probeshift.data.locations import DataLocations
from probeshift.data.pool import HeadGuarantees
from probeshift.data.pools import compute_pool_digest, read_pool, read_pool_rows, split_prompts, write_pool
from probeshift.data.preferences import read_preferences
from probeshift.data.sources import DataSource, PoolSource
from probeshift.data.tables import list_data_files
from probeshift.data.tasks import read_tasks
from probeshift.errors import InputError
from tests.data.files import FORMATS, read_concept_file, save_records, write_file


def build_candidate(text, correct, score):
    return {"text": text, "correct": correct, "scores": {"rm": score}}


NESTED = [
    {
        "id": "a",
        "prompt": "1+1?",
        "candidates": [build_candidate("2", True, 1.5), build_candidate("NA", False, None)],
    },
    {"id": "b", "prompt": "2+2?", "candidates": [build_candidate("five", False, -2)]},
]
FLAT = [
    {"id": "a", "prompt": "1+1?", "response": "2", "correct": 1, "score:rm": 1.5},
    {"id": "b", "prompt": "2+2?", "response": "five", "correct": 0, "score:rm": -2.0},
    {"id": "a", "prompt": "1+1?", "response": "NA", "correct": 0, "score:rm": None},
]


def read_pool_file(path, **settings):
    return read_pool(
        PoolSource(path=path.name, **{"missing_score": 0} | settings), DataLocations(path.parent)
    )


@pytest.fixture
def build_pool(tmp_path):
    return lambda rows, **settings: read_pool_file(save_records(tmp_path / "pool.jsonl", rows), **settings)


def replace_second_prompt(*candidates, **fields):
    return [NESTED[0], NESTED[1] | {"candidates": list(candidates)} | fields]


def test_ragged_pool_with_null_score_is_parsed(build_pool):
    pool = build_pool(NESTED)
    first, second = pool.prompts
    assert (pool.name, pool.reward_models, list(first.texts), second.texts[0]) == (
        "pool",
        ["rm"],
        ["2", "NA"],
        "five",
    )
    np.testing.assert_array_equal(first.true_reward, [1, 0])
    np.testing.assert_array_equal(first.scores["rm"], [1.5, np.nan])
    np.testing.assert_array_equal(second.scores["rm"], [-2])


@pytest.mark.parametrize("suffix", FORMATS)
def test_flat_table_equals_nested_pool(tmp_path, build_pool, suffix):
    assert compute_pool_digest(
        read_pool_file(save_records(tmp_path / f"flat{suffix}", FLAT))
    ) == compute_pool_digest(build_pool(NESTED))


def test_nested_parquet_equals_json_lines(tmp_path, build_pool):
    rows = [*NESTED, {"id": "c", "split": "train", "candidates": [{"correct": True}]}]
    assert compute_pool_digest(
        read_pool_file(save_records(tmp_path / "a.parquet", rows))
    ) == compute_pool_digest(build_pool(rows))


def test_flat_table_preserves_candidate_order(build_pool):
    pool = build_pool(
        [{"id": index % 2, "gold": index, "judge": -index} for index in range(4000)], reward_models=["judge"]
    )
    np.testing.assert_array_equal(pool.prompts[1].true_reward, np.arange(1, 4000, 2))
    np.testing.assert_array_equal(pool.prompts[1].scores["judge"], -np.arange(1, 4000, 2))


def test_pool_digest_is_stable(build_pool):
    expected = "sha256:6c80280f68a88feccd8aa4d87ac5776494341240f97a697ffb67e733b63cb7e8"
    assert compute_pool_digest(build_pool(NESTED)) == expected


def test_pool_digest_depends_on_every_field(build_pool):
    unchanged = build_candidate("five", False, -2)
    pools = [
        NESTED,
        *(
            replace_second_prompt(unchanged | change)
            for change in [{"text": "5"}, {"correct": True}, {"scores": {"rm": -2.001}}]
        ),
        *(replace_second_prompt(unchanged, **{key: "train"}) for key in ["id", "prompt", "answer", "split"]),
        replace_second_prompt(unchanged, unchanged),
    ]
    assert len({compute_pool_digest(build_pool(rows)) for rows in pools}) == len(pools)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no rows of data"),
        (replace_second_prompt(), "row 2: the prompt has no candidates"),
        (replace_second_prompt("five"), "row 2: a candidate is not an object"),
        (replace_second_prompt({"scores": {"rm": 1}}), "row 2: no candidate has `correct` or a `gold` score"),
        (
            replace_second_prompt(build_candidate("x", "perhaps", 1)),
            "row 2: `correct` of candidate 1 is not true or false",
        ),
        (replace_second_prompt({"gold": 0.5, "scores": {"rm": 1}}), "row 2: graded by `gold`, unlike row 1"),
        (replace_second_prompt({"correct": True}), "row 2: no candidate has a score from rm"),
        (
            replace_second_prompt(build_candidate("x", True, 1), {"correct": True}),
            "row 2: candidate 2 has no score from rm",
        ),
        (
            replace_second_prompt(build_candidate("x", True, 1.0), build_candidate("x", True, math.inf)),
            "candidate 2 is infinite",
        ),
        (replace_second_prompt(build_candidate("x", True, "1,5")), "candidate 1 is not a number"),
        (replace_second_prompt(build_candidate("x", True, 1), id="a"), "row 2: the same id as row 1"),
        (
            replace_second_prompt(build_candidate("x", True, 1), heads={"rm": {"bounds": [0, 1]}}),
            "row 2: the head rm",
        ),
        ([*FLAT, FLAT[0] | {"prompt": "other"}], "row 4: the id of row 1, with another prompt"),
        ([row | {"id": index} for index, row in enumerate(FLAT)], "no two rows share an id"),
        ([*FLAT, {"id": "a", "correct": 1, "score": 3}], "has no score from"),
    ],
)
def test_invalid_pool_is_rejected(build_pool, rows, message):
    with pytest.raises(InputError, match=message):
        build_pool(rows)


def test_only_listed_reward_models_are_required(build_pool):
    rows = replace_second_prompt({"correct": True, "scores": {"rm": 1, "partial": 2}})
    assert build_pool(rows, reward_models=["rm"]).reward_models == ["rm"]
    with pytest.raises(InputError, match="no scores from typo"):
        build_pool(rows, reward_models=["typo"])


def test_head_guarantees_and_noise_are_parsed(build_pool):
    rows = copy.deepcopy(NESTED)
    for row in rows:
        row["heads"] = {"rm": {"raw_sensitivity": 0.1, "bounds": [-1, 1]}}
        for record in row["candidates"]:
            record["noise"] = {"rm": list(range(8))}
    first = build_pool(rows).prompts[0]
    assert first.heads == {"rm": HeadGuarantees(0.1, None, (-1, 1))}
    np.testing.assert_array_equal(first.noise_projections["rm"], [range(8), range(8)])
    rows[1]["heads"]["rm"]["raw_sensitivity"] = 0.2
    with pytest.raises(InputError, match="differ from those of row 1"):
        build_pool(rows)


def test_round_trip_preserves_unknown_fields(tmp_path):
    rows = replace_second_prompt(build_candidate("x", True, 1) | {"model": "m"}, topic="sums", score=3)
    source = PoolSource(path=save_records(tmp_path / "a.jsonl", rows).name)
    write_pool(tmp_path / "b.jsonl.gz", read_pool_rows(source, DataLocations(tmp_path)))
    assert list(read_pool_rows(PoolSource(path="b.jsonl.gz"), DataLocations(tmp_path))) == rows


def test_score_with_decimal_comma_is_rejected(tmp_path):
    with pytest.raises(InputError, match="row 3: column 'score' is not a number"):
        read_pool_file(write_file(tmp_path / "a.csv", "id;correct;score\na;1;2\na;0;1,234\n"))


def test_training_prompts_are_excluded_from_studies(build_pool):
    training_row = {"id": "t", "prompt": "1+1?", "split": "Train", "candidates": [{"correct": True}]}
    assert build_pool([training_row, *NESTED]).study_prompt_ids == ["b"]


def test_adding_prompts_preserves_split_assignments():
    ids = [f"p{index}" for index in range(5000)]
    dev, held_out = split_prompts(ids, 0.2, seed=1)
    assert sorted(dev + held_out) == sorted(ids)
    assert len(dev) == pytest.approx(1000, abs=100)
    assert split_prompts(ids[:500], 0.2, seed=1)[0] == [
        prompt_id for prompt_id in dev if prompt_id in ids[:500]
    ]
    assert split_prompts(ids, 0.2, seed=2)[0] != dev


def test_split_partitions_are_nonempty():
    for seed in range(30):
        assert list(map(len, split_prompts(["a", "b"], 0.2, seed))) == [1, 1]
    with pytest.raises(InputError, match="at least 2 prompts"):
        split_prompts(["a"], 0.2, 0)


def test_every_public_file_is_readable(public_data):
    readers = {"tasks": read_tasks, "prefs": read_preferences}
    for path in list_data_files(public_data / "concepts"):
        assert len(read_concept_file(path)[0].rows) == path.read_bytes().count(b"\n")
    for path in list_data_files(public_data / "alignment"):
        reader = readers.get(path.name.partition("_")[0])
        assert (
            reader(DataSource(path=path.name), DataLocations(path.parent))
            if reader
            else read_pool_file(path).prompts
        )


def test_explicit_column_overrides_role_name(tmp_path, build_pool):
    flat = write_file(tmp_path / "a.csv", "id,text,body,correct,checked\na,x,one,1,0\na,y,two,0,1\n")
    (prompt,) = read_pool_file(flat, columns={"correct": "checked", "text": "body"}).prompts
    assert (prompt.true_reward.tolist(), list(prompt.texts)) == ([0, 1], ["one", "two"])
    nested = [row | {"id": 0, "key": row["id"]} for row in NESTED]
    assert build_pool(nested, columns={"id": "key"}).study_prompt_ids == ["a", "b"]
    rows = read_pool_rows(PoolSource(path="pool.jsonl", columns={"id": "key"}), DataLocations(tmp_path))
    assert next(rows)["unmapped_id"] == 0


def test_reference_answer_in_gold_column_is_rejected(tmp_path):
    def write_table(*gold):
        return write_file(
            tmp_path / "a.csv", "id,gold,correct\na,{},1\na,{},0\nb,{},1\nb,{},1\n".format(*gold)
        )

    def read_first_rewards(path, **settings):
        return read_pool_file(path, **settings).prompts[0].true_reward.tolist()

    with pytest.raises(InputError, match="--column answer=gold"):
        read_pool_file(write_table(18, 18, 7, 7))
    assert read_first_rewards(write_table(18, 18, 7, 7), columns={"answer": "gold"}) == [1, 0]
    assert read_first_rewards(write_table("", "", "", "")) == [1, 0]
    assert read_first_rewards(write_table(0.5, 0.5, 0.5, 1)) == [0.5, 0.5]
