import shutil

import pytest

from tests.audit.minimal_study import create_study, write_pool
from tests.studies import commit_all, run_cli, run_git


@pytest.fixture(scope="session")
def minimal_stages(tmp_path_factory):
    """The alignment-only study `s` as `drafted`, `frozen` and `finished`. Tests must not change them."""
    stages_directory = tmp_path_factory.mktemp("minimal")
    repository = stages_directory / "finished"
    write_pool(repository / "pool.jsonl")
    run_git(repository, "init", "--quiet", "--template=", "--initial-branch=main")
    commit_all(repository, "Add the pool")
    create_study(repository, "s")
    shutil.copytree(repository, stages_directory / "drafted")
    run_cli(repository, "freeze", "s")
    shutil.copytree(repository, stages_directory / "frozen")
    run_cli(repository, "run", "s")
    return stages_directory


@pytest.fixture
def minimal_drafted(minimal_stages, tmp_path):
    return shutil.copytree(minimal_stages / "drafted", tmp_path / "minimal-drafted")


@pytest.fixture
def minimal_frozen(minimal_stages, tmp_path):
    return shutil.copytree(minimal_stages / "frozen", tmp_path / "minimal-frozen")


@pytest.fixture
def minimal_finished(minimal_stages, tmp_path):
    return shutil.copytree(minimal_stages / "finished", tmp_path / "minimal-finished")
