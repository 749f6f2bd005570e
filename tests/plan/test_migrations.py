"""Format 1 plans are upgraded in memory from literal values."""

import tomllib
from pathlib import Path

import pytest

from probeshift.errors import InputError, UnsupportedFormatError
from probeshift.plan.diff import FieldChange, diff_plan_versions
from probeshift.plan.migrations import FORMAT_1_VALUES, upgrade_plan_document
from probeshift.plan.schema import Draft, Plan
from probeshift.plan.serialization import get_section_model, read_plan, serialize_with_digest, to_document
from probeshift.schema import Section

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "prereg/example"
# The keys of release 0.1.1's plan schema. Never edit this file.
FORMAT_1_KEYS = set(Path(__file__).with_name("format_1_keys.txt").read_text().split())


@pytest.fixture
def document():
    return tomllib.loads((EXAMPLE_DIRECTORY / "v1.toml").read_text())


def list_keys_without_migration(schema, prefix=""):
    for name, field in schema.model_fields.items():
        key = prefix + name
        if key == "components" or key in FORMAT_1_VALUES:
            continue
        if key not in FORMAT_1_KEYS:
            yield key
        elif section := get_section_model(field.annotation):
            yield from list_keys_without_migration(section, f"{key}.")


def test_every_key_added_after_format_1_has_a_migration_value():
    assert list(list_keys_without_migration(Plan)) == [], "add each key to migrations.FORMAT_1_VALUES"


def test_key_without_migration_value_is_detected():
    class ExtendedPrivacySettings(Section):
        epsilon: float = 1.0
        slack: float = 0.1

    class ExtendedPlan(Plan):
        privacy: ExtendedPrivacySettings

    assert list(list_keys_without_migration(ExtendedPlan)) == ["privacy.slack"]


def test_migration_value_reaches_existing_tables_only(document, monkeypatch):
    for key, value in {
        "privacy.slack": 0,
        "benchmark.data.encoding": "utf-8",
        "release.mode": "a",
        "x": None,
    }.items():
        monkeypatch.setitem(FORMAT_1_VALUES, key, value)
    upgraded = upgrade_plan_document(document, "v1.toml")
    assert upgraded["privacy"]["slack"] == 0 and "slack" not in document["privacy"]
    assert {source["encoding"] for source in upgraded["benchmark"]["data"]} == {"utf-8"}
    assert "release" not in upgraded and "x" not in upgraded


def test_format_1_plan_gets_its_releases_components(document):
    plan = read_plan(EXAMPLE_DIRECTORY / "v1.toml")
    components = plan.components
    assert (plan.format, plan.digest) == (2, document["digest"])
    assert len(components.predictors) == 11 and "sip_unlabelled" in components.predictors
    assert components.estimators == ["logistic", "mass_mean", "mlp"]
    assert components.mechanisms == ["bon", "privbon", "itp", "privitp"]
    assert components.accounting_rules == ["basic", "fsrc", "zcdp"]
    assert [hypothesis.id for hypothesis in components.hypotheses] == [
        f"{prefix}{number}" for prefix in "HA" for number in range(1, 6)
    ]
    assert components.hypotheses[1].thresholds == {"min_rho": 0.4}
    assert components.hypotheses[1].rule == (
        "Supported if one of sip, raptor, fragility, augmentation, dispersion predicts low rotation with the "
        "95% interval of its rho wholly above 0.4 and Holm-adjusted p < 0.05."
    )


def test_format_1_draft_is_valid():
    assert Draft.model_validate(tomllib.loads((EXAMPLE_DIRECTORY / "draft.toml").read_text())).format == 1


def test_digest_is_verified_before_migration(document, tmp_path):
    path = tmp_path / "v1.toml"
    path.write_text(serialize_with_digest(document).replace("min_rho = 0.4", "min_rho = 0.1"))
    with pytest.raises(InputError, match="digest does not match"):
        read_plan(path)


@pytest.mark.parametrize(
    ("changes", "error_type", "message"),
    [
        ({"format": 3}, UnsupportedFormatError, "has format 3; this release reads format 1 or 2"),
        ({"format": True}, UnsupportedFormatError, "has format True"),
        ({"format": 2}, InputError, "components: is missing"),
        ({"components": {}}, InputError, "format 1 has no key components"),
        ({"hypotheses": {}}, InputError, "not a valid format 1 plan"),
        ({"benchmark": "text"}, InputError, "not a valid format 1 plan"),
    ],
)
def test_invalid_format_is_rejected(document, tmp_path, changes, error_type, message):
    path = tmp_path / "v1.toml"
    path.write_text(serialize_with_digest(document | changes))
    with pytest.raises(error_type, match=message):
        read_plan(path)


def test_amendment_diff_omits_format_change_and_derived_components(document):
    child = to_document(read_plan(EXAMPLE_DIRECTORY / "v1.toml"))
    assert diff_plan_versions(document, child) == []
    child["hypotheses"]["h2"]["min_rho"] = 0.35
    hypothesis = child["components"]["hypotheses"][1]
    hypothesis.update(rule=hypothesis["rule"].replace("0.4", "0.35"), thresholds={"min_rho": 0.35})
    assert diff_plan_versions(document, child) == [FieldChange("hypotheses.h2.min_rho", "0.4", "0.35")]


def test_amendment_diff_shows_new_component_and_new_rule(document):
    child = to_document(read_plan(EXAMPLE_DIRECTORY / "v1.toml")) | {"seed": 1}
    child["components"]["predictors"].append("margin")
    child["components"]["hypotheses"][0]["rule"] = "Always supported."
    assert [change.field for change in diff_plan_versions(document, child)] == [
        "seed",
        "components.predictors",
        "components.hypotheses[H1].rule",
    ]
