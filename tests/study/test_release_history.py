"""Commands on a population that was already trained on, charged or released."""

import shutil
import tomllib

import pytest

import probeshift
from probeshift.errors import InputError
from probeshift.plan.serialization import serialize_with_digest
from probeshift.serving.dataset_ledger import initialize_ledger, was_charged
from probeshift.study.release import ReleaseContext, read_release_plan
from tests.serving.test_heads import build_preferences
from tests.studies import run_cli
from tests.study import test_release
from tests.study.test_release import build_requests
from tests.study.test_release_defaults import export_head, open_default_study, write_pairs

frozen, service = test_release.frozen, test_release.service


def open_query_study(service):
    service.write_draft("queries", service.read_tables())
    run_cli(service.root, "freeze", "queries")
    run_cli(service.root, "budget", "queries", "--init")


@pytest.mark.parametrize(("privacy", "release"), [({"epsilon": 1.0}, {}), ({}, {"rho": 0.01})])
def test_plan_cannot_state_more_privacy_than_its_released_head_has(service, privacy, release):
    first_plan_path = open_default_study(service)
    export_head(service)
    tables = service.read_tables("output_perturbation")
    service.write_draft("default", tables | {"release": tables["release"] | release}, **privacy)
    run_cli(service.root, "amend", "default", "--reason", "A smaller budget")
    run_cli(service.root, "budget", "default", "--init")
    answers, error = service.answer_requests(build_requests(1), name="default", expected_exit_code=2)
    assert answers == [] and "was released with rho 1.05" in error
    for name in ("head.safetensors", "new.safetensors"):
        assert "was released with rho 1.05" in export_head(service, name, 2).stderr
    assert len(service.answer_requests(build_requests(1), name=first_plan_path)[0]) == 1


def test_answer_never_releases_with_the_remainder_of_a_used_budget(service):
    open_default_study(service)
    open_query_study(service)
    service.answer_requests(build_requests(30), name="queries")
    status = run_cli(service.root, "budget", "queries", "--json").json
    error = service.answer_requests(build_requests(1), name="default", expected_exit_code=2)[1]
    assert "reward release" in error
    assert run_cli(service.root, "budget", "queries", "--json").json == status

    check_output = " ".join(run_cli(service.root, "check", "default").stdout.split())
    released = export_head(service).json
    assert released["charged_rho"] == status["rho_left"] < 0.2
    assert f"rho {released['rho']:.4g} once, adds N(0, {released['tau']:.3g}^2)" in check_output
    assert f"N(0, {released['tau']:.3g}^2)" in " ".join(
        run_cli(service.root, "check", "default").stdout.split()
    )
    assert len(service.answer_requests(build_requests(1), name="default")[0]) == 1


@pytest.mark.parametrize(
    ("mechanism", "expected"), [("output_perturbation", "too little"), ("privbon", "at least 0 privbon")]
)
def test_retraining_reports_that_the_budget_is_spent(service, mechanism, expected):
    open_default_study(service)
    export_head(service)
    write_pairs(service, build_preferences(4, people=4))
    error = service.train_head("--data-id", service.dataset.id, "--mechanism", mechanism).stderr
    assert expected in " ".join(error.split()) and "unlimited" not in error


def test_backup_restored_over_a_release_cannot_be_adopted(service):
    open_default_study(service)
    open_query_study(service)
    backup_directory = shutil.copytree(service.state, service.home / "backup")
    export_head(service)
    shutil.copytree(backup_directory, service.state, dirs_exist_ok=True)
    assert (
        "has no charge" in run_cli(service.root, "budget", "queries", "--adopt", expected_exit_code=2).stderr
    )
    service.dataset.bind_location()
    answers, error = service.answer_requests(build_requests(1), name="queries", expected_exit_code=2)
    assert answers == [] and "has no charge" in error

    for path in [*service.dataset.directory.glob("ledger.*"), service.dataset.budget_marker_path]:
        path.unlink()
    assert "is missing" in run_cli(service.root, "budget", "queries", "--init", expected_exit_code=2).stderr


@pytest.mark.parametrize("mechanism", ["privbon", "output_perturbation"])
def test_unsafe_budget_that_an_earlier_release_opened_takes_no_first_charge(service, mechanism):
    document = tomllib.loads(service.plan_file.read_text())
    document["privacy"] |= {"rule": "zcdp", "delta": 0.5}
    document["release"]["mechanism"] = mechanism
    service.plan_file.write_text(serialize_with_digest(document))
    context = ReleaseContext.from_plan(read_release_plan(str(service.plan_file)))
    initialize_ledger(context.dataset, context.terms)
    with pytest.raises(InputError, match="at most 1e-05"):
        probeshift.Selector.open(service.plan_file)
    assert not was_charged(context.dataset)


def test_evaluate_rejects_privately_trained_pairs_before_they_have_a_budget(service):
    arguments = ["reward", "evaluate", "pairs.jsonl", "--model", "model", "--dtype", "float32"]
    assert "trained on privately" in run_cli(service.home, *arguments, expected_exit_code=2).stderr
    assert not list(service.home.glob("cache/**/*.*"))


def test_head_without_noise_is_not_reported_as_output_perturbation(service):
    write_pairs(service, build_preferences(4, seed=7))
    service.train_head("--public", "--out", service.home / "public.safetensors")
    open_default_study(service)
    export_head(service)
    assert [
        probeshift.Selector.from_head(service.home / f"{name}.safetensors").mechanism
        for name in ("public", "head")
    ] == ["bon", "output_perturbation"]


def test_head_file_without_its_local_encoder_names_the_expected_directory(service):
    open_default_study(service)
    export_head(service)
    (directory := service.home / "a" / "b" / "c" / "d").mkdir(parents=True)
    with pytest.raises(InputError, match=r"local encoder is expected at .*model"):
        probeshift.Selector.from_head(shutil.copy(service.home / "head.safetensors", directory))
