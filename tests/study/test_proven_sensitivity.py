"""A new draft takes its sensitivity, and so its sigmas, from the proofs in its pools."""

import pytest

from probeshift.data.sources import PoolSource
from probeshift.privacy.config import PrivacySettings
from probeshift.study.check import check_draft
from probeshift.study.draft import DraftOptions, set_pools, write_new_draft
from probeshift.study.draft_file import edit_draft
from probeshift.study.project import Project
from tests.studies import build_pool_rows, write_jsonl

PROVEN_POOL, UNPROVEN_POOL = PoolSource(path="proven.jsonl"), PoolSource(path="unproven.jsonl")
# The scores span 10, so the larger raw sensitivity scales to 2 * 0.0612 / 10.
HEADS = {
    name: {"raw_sensitivity": value, "weight_sensitivity": value, "bounds": [-9, 9]}
    for name, value in (("good", 0.03), ("bad", 0.0612))
}


@pytest.fixture
def study(tmp_path):
    rows = list(build_pool_rows())
    for row in rows:
        for candidate, score in zip(row["candidates"], [-5, 5, *[0] * 6], strict=True):
            candidate["scores"] = {"good": score, "bad": -score}
    write_jsonl(tmp_path / UNPROVEN_POOL.path, rows)
    write_jsonl(tmp_path / PROVEN_POOL.path, [row | {"heads": HEADS} for row in rows])
    write_jsonl(tmp_path / "small.jsonl", rows[:20])
    return Project.create(tmp_path).create_study("study")


def create_draft(study, pools, settings=None):
    return write_new_draft(
        study, DraftOptions(only_experiment="alignment", pools=pools, settings=settings or {})
    )


def test_new_draft_uses_the_largest_proof_at_the_default_cost_per_query(study):
    privacy = create_draft(study, [PROVEN_POOL]).privacy
    assert privacy.sensitivity == 0.013
    for name in ("privbon", "privitp"):
        default = PrivacySettings().build_mechanism(name, 16).worst_case_cost.epsilon
        assert 0.98 * default < privacy.build_mechanism(name, 16).worst_case_cost.epsilon <= default
    assert "sensitivity" not in " ".join(check_draft(study).warnings)


@pytest.mark.parametrize(
    ("pools", "settings"),
    [
        ([UNPROVEN_POOL], {}),
        ([PROVEN_POOL, UNPROVEN_POOL], {}),
        ([PROVEN_POOL], {"privacy.sensitivity": 0.1}),
        ([PROVEN_POOL], {"privacy.unit": "person"}),
    ],
)
def test_defaults_remain_without_a_complete_proof_or_with_an_explicit_sensitivity(study, pools, settings):
    privacy = create_draft(study, pools, settings).privacy
    assert privacy.model_copy(update={"unit": "pair"}) == PrivacySettings()


def test_explicit_sigma_is_kept(study):
    privacy = create_draft(study, [PROVEN_POOL], {"privacy.privbon.sigma": 0.5}).privacy
    assert (privacy.sensitivity, privacy.privbon.sigma) == (0.013, 0.5)


def test_changing_pools_derives_unedited_settings_again(study):
    proven = create_draft(study, [PROVEN_POOL]).privacy
    assert set_pools(study, [UNPROVEN_POOL]).privacy == PrivacySettings()
    assert set_pools(study, [PROVEN_POOL]).privacy == proven
    edited = edit_draft(study, {"privacy.sensitivity": 0.012}).privacy
    assert set_pools(study, [UNPROVEN_POOL]).privacy == edited


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ({"privacy.sensitivity": 0.01}, "privacy.sensitivity = 0.01 is below the 0.013 that the pools prove"),
        ({"alignment.pools": [{"path": UNPROVEN_POOL.path}]}, "privacy.sensitivity = 0.013 is assumed"),
        (
            {"alignment.pools": [{"path": PROVEN_POOL.path}, {"path": "small.jsonl"}]},
            "A2 to A5 cannot be supported",
        ),
    ],
)
def test_check_warns_after_a_manual_edit(study, edits, expected):
    create_draft(study, [PROVEN_POOL])
    edit_draft(study, edits)
    assert expected in " ".join(check_draft(study).warnings)


def test_check_warns_about_a_loose_sensitivity(study):
    create_draft(study, [PROVEN_POOL], {"privacy.sensitivity": 0.1})
    assert "prove a sensitivity of 0.013" in " ".join(check_draft(study).warnings)
