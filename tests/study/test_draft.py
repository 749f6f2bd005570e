import tomllib

import pytest

from probeshift.plan.serialization import InvalidPlanError
from probeshift.study.draft import select_dev_concepts
from probeshift.study.draft_file import edit_draft, parse_setting_value, read_draft
from probeshift.study.project import Project
from tests.studies import run_cli, run_git


@pytest.fixture
def empty_repository(tmp_path):
    run_git(tmp_path, "init", "--quiet")
    return tmp_path


@pytest.mark.parametrize(
    ("preset", "concepts", "dev", "models"), [("demo", 16, 3, 2), ("starter", 24, 5, 3), ("paper", 24, 5, 9)]
)
def test_each_preset_writes_a_commented_draft(empty_repository, preset, concepts, dev, models):
    run_cli(empty_repository, "new", "a", "--preset", preset)
    text = (empty_repository / "prereg/a/draft.toml").read_text()
    benchmark = tomllib.loads(text)["benchmark"]
    assert [len(benchmark[key]) for key in ("data", "dev_concepts", "models")] == [concepts, dev, models]
    assert "# The partial rho that an existing predictor must exceed.\nmin_rho = 0.4" in text


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["a", "--concepts", "missing.csv"], "no file missing.csv"),
        (["a", "--concepts", "~nobody-here/x.csv"], "no file ~nobody-here/x.csv"),
        (["a", "--pool", "missing.jsonl"], "no file missing.jsonl"),
        (["a", "--model", "./missing"], "no model directory"),
        (["a", "--set", "privacy.epsilom=3"], "did you mean epsilon?"),
        (["a", "--set", "privacy.epsilon=lots"], "privacy.epsilon: should be a valid number"),
        (["a", "--set", "benchmark.data.99.path=x"], "not a setting"),
        (["a", "--preset", "huge"], "starter, demo, paper"),
        (["a", "--only", "alignment", "--model", "x"], "omits the experiment"),
        (["../a"], "cannot name a study"),
    ],
)
def test_invalid_options_write_no_file(empty_repository, arguments, expected_message):
    assert expected_message in run_cli(empty_repository, "new", *arguments, expected_exit_code=2).stderr
    assert [path.name for path in empty_repository.iterdir()] == [".git"]


def test_existing_draft_is_never_overwritten(drafted):
    assert "already exists" in run_cli(drafted, "new", "Tiny", expected_exit_code=2).stderr


def test_edit_preserves_comments_and_invalid_edit_is_not_saved(drafted):
    study = Project(drafted).get_study("tiny")
    study.draft_file.write_text(
        study.draft_file.read_text().replace("min_rho = 0.4", "min_rho = 0.4  # agreed in May")
    )
    edit_draft(study, {"hypotheses.h2.min_rho": 0.5})
    with pytest.raises(InvalidPlanError) as error_info:
        edit_draft(study, {"seed": 3, "hypotheses.h2.min_rho": 7.0})
    assert list(error_info.value.field_errors) == ["hypotheses.h2.min_rho"]
    assert "min_rho = 0.5  # agreed in May" in study.draft_file.read_text() and read_draft(study).seed == 0


@pytest.mark.parametrize(
    ("key", "user_input", "value"),
    [
        ("title", "2027", "2027"),
        ("privacy.rule", "zcdp", "zcdp"),
        ("privacy.epsilon", ".5", 0.5),
        ("alignment.n", "[1, 2]", [1, 2]),
    ],
)
def test_user_input_is_parsed_as_the_setting_type(key, user_input, value):
    assert parse_setting_value(key, user_input) == value


def test_dev_concepts_are_20_percent_and_include_piloted_concepts():
    names = {f"c{index}": f"c{index}" for index in range(20)}
    subsets = [dict(list(names.items())[:count]) for count in (1, 2, 5, 10, 20)]
    assert [len(select_dev_concepts(subset, 0)) for subset in subsets] == [0, 0, 0, 2, 4]
    reversed_names = dict(reversed(names.items()))
    assert (
        select_dev_concepts(names, 0)
        == select_dev_concepts(reversed_names, 0)
        != select_dev_concepts(names, 1)
    )
    assert {"c0", "c1"} <= set(select_dev_concepts(names, 0, piloted=["c0", "c1"]))
