import shutil

from probeshift.data.pools import split_prompts
from tests.audit.tampering import list_findings, list_violations, replace_in_file
from tests.studies import build_concept_rows, build_pool_rows, commit_all, run_cli, write_jsonl

DRAFT = "prereg/tiny/draft.toml"
EXPLORE = ["explore", "concepts/concept0.jsonl", "--model", "model", "--set", "benchmark.seeds=1", "--json"]
EXPLORE += ["--set", 'benchmark.estimators=["logistic"]', "--allow-held-out"]


def test_pilot_is_independent_of_held_out_data(drafted, finished):
    first = run_cli(drafted, "pilot", "tiny", "--json").json
    assert first["exploratory"] and {cell["concept"] for cell in first["cells"]} == {"concept2", "concept9"}
    assert first["cells"] == [
        c for c in run_cli(finished, "results", "tiny", "--json").json["cells"] if c["role"] == "dev"
    ]
    for index in {*range(10)} - {2, 9}:
        write_jsonl(drafted / f"concepts/concept{index}.jsonl", build_concept_rows(-index - 20))
    dev, _ = split_prompts([row["id"] for row in build_pool_rows()], 0.2, 0)
    noise = [{"correct": True, "scores": {"good": 99.0, "bad": -99.0}}]
    write_jsonl(
        drafted / "pool.jsonl",
        [row if row["id"] in dev else row | {"candidates": noise} for row in build_pool_rows()],
    )
    assert run_cli(drafted, "pilot", "tiny", "--json").json == first


def test_piloted_data_cannot_be_held_out(drafted):
    assert "Suggested noise" in run_cli(drafted, "pilot", "tiny").stdout
    text = (drafted / DRAFT).read_text()
    replace_in_file(drafted / DRAFT, '"concept2", ', "")
    assert "concept concept2" in run_cli(drafted, "freeze", "tiny", expected_exit_code=2).stderr
    (drafted / DRAFT).write_text(text.replace("\nseed = 0", "\nseed = 5"))
    assert "prompts of pool pool" in run_cli(drafted, "freeze", "tiny", expected_exit_code=2).stderr
    (drafted / DRAFT).write_text(text)
    run_cli(drafted, "freeze", "tiny")
    assert "concept2, concept9" in list_findings(drafted, "listed", expected_exit_code=3)[0]
    shutil.rmtree(drafted / "prereg/_exposure")
    commit_all(drafted)
    assert "removed" in list_violations(drafted)


def test_explore_needs_no_repository(drafted):
    shutil.rmtree(drafted / ".git")
    cells = run_cli(drafted, *EXPLORE).json["cells"]
    assert [cell["shift"] for cell in cells] == ["length", "paraphrase"]
    span = cells[0]["intervals"]["accuracy_drop"]
    assert span["lower"] < cells[0]["accuracy_drop"] < span["upper"]


def test_exploring_a_held_out_concept_counts_even_under_another_name(drafted, finished):
    for directory in (drafted, finished):
        shutil.copy(directory / "concepts/concept0.jsonl", directory / "copy.jsonl")
        assert (
            "Recorded as a pilot of tiny" in run_cli(directory, EXPLORE[0], "copy.jsonl", *EXPLORE[2:]).stderr
        )
    assert "concept concept0" in run_cli(drafted, "freeze", "tiny", expected_exit_code=2).stderr
    assert (
        "held-out concept concept0" in list_findings(finished, "disclosed deviation", expected_exit_code=0)[0]
    )


def test_pilot_record_survives_deletion_and_study_rename(drafted):
    run_cli(drafted, *EXPLORE)
    shutil.rmtree(drafted / "prereg/_exposure")
    assert "concept concept0" in run_cli(drafted, "freeze", "tiny", expected_exit_code=2).stderr
    (drafted / "prereg/tiny").rename(drafted / "prereg/fresh")
    run_cli(drafted, "freeze", "fresh")
    assert "explore of tiny" in list_findings(drafted, "disclosed deviation", expected_exit_code=3)[0]
