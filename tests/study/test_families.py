"""Concept families in drafts, the dev split, frozen plans and `check`; and method 1 thresholds in drafts."""

from probeshift.plan.serialization import read_plan
from probeshift.study.draft import select_dev_concepts
from tests.studies import run_cli

DRAFT_PATH = "prereg/tiny/draft.toml"


def set_families(directory, family_by_concept):
    draft = (directory / DRAFT_PATH).read_text()
    for concept, family in family_by_concept.items():
        draft = draft.replace(f'{concept}.jsonl"', f'{concept}.jsonl"\nfamily = "{family}"')
    (directory / DRAFT_PATH).write_text(draft)


def list_concepts_by_role(directory):
    run_cli(directory, "freeze", "tiny")
    pins = read_plan(directory / "prereg/tiny/v1.toml").pins.concepts
    return ([pin.name for pin in pins if pin.role == role] for role in ("dev", "held_out"))


def test_dev_split_keeps_families_whole():
    family_by_name = {f"c{index}": f"corpus{index // 3}" for index in range(30)}
    for seed in range(10):
        dev_names = select_dev_concepts(family_by_name, seed, piloted=["c4"])
        assert len(dev_names) == 6 and {"c3", "c4", "c5"} <= set(dev_names)
        assert len({family_by_name[name] for name in dev_names}) == 2


def test_family_is_checked_frozen_and_counted(drafted):
    dev, held_out = list_concepts_by_role(drafted)
    set_families(drafted, dict.fromkeys(held_out[:2], "reviews"))
    warnings = " ".join(run_cli(drafted, "check", "tiny", "--json").json["warnings"])
    assert "The family reviews has 2 of the 8 held-out concepts" in warnings
    assert "H2 is frozen as not evaluable. No shift type is shared by 8 held-out concept families" in warnings

    run_cli(drafted, "amend", "tiny", "--reason", "Two concepts share a corpus")
    pins = read_plan(drafted / "prereg/tiny/v2.toml").pins.concepts
    assert [pin.name for pin in pins if pin.get_family() == "reviews"] == held_out[:2]

    set_families(drafted, {dev[0]: "reviews"})
    assert "splits the family reviews" in run_cli(drafted, "check", "tiny", expected_exit_code=2).stderr


def test_draft_with_method_1_threshold_opens_with_a_warning(drafted):
    draft_path = drafted / DRAFT_PATH
    assert "min_tau" not in draft_path.read_text()
    draft_path.write_text(draft_path.read_text().replace("max_regret = 0.1", "min_tau = 0.8"))
    warnings = run_cli(drafted, "check", "tiny", "--json").json["warnings"]
    run_cli(drafted, "freeze", "tiny")

    assert any("min_tau has no effect" in warning for warning in warnings)
    assert "min_tau" not in (drafted / "prereg/tiny/v1.toml").read_text()
