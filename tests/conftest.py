import os
import shutil
from pathlib import Path

import pytest

lazy from tests.studies import NEW_STUDY_ARGUMENTS, commit_all, run_cli, run_git, write_inputs

os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def isolated_home(tmp_path_factory):
    """Isolate tests from the user's git configuration, activation cache and privacy ledgers."""
    home = tmp_path_factory.mktemp("home")
    (home / "gitconfig").write_text("[user]\nname = Test\nemail = test@example.invalid\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GIT_CONFIG_GLOBAL", str(home / "gitconfig"))
        patch.setenv("GIT_CONFIG_NOSYSTEM", "1")
        patch.setenv("PROBESHIFT_CACHE", str(home / "cache"))
        patch.setenv("PROBESHIFT_STATE", str(home / "state"))
        yield home


@pytest.fixture(scope="session")
def public_data():
    """The directory of third-party data sets, which the project does not ship."""
    directory = os.environ.get("PROBESHIFT_PUBLIC_DATA")
    if not directory:
        pytest.skip("PROBESHIFT_PUBLIC_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def study_stages(tmp_path_factory):
    """The study `tiny` as `drafted`, `frozen` and `finished`, each in a repository that tests must not change."""
    stages_directory = tmp_path_factory.mktemp("stages")
    repository = stages_directory / "finished"
    write_inputs(repository)
    run_git(repository, "init", "--quiet", "--initial-branch=main")
    commit_all(repository, "Add the inputs")
    run_cli(repository, *NEW_STUDY_ARGUMENTS)
    shutil.copytree(repository, stages_directory / "drafted")
    run_cli(repository, "freeze", "tiny")
    shutil.copytree(repository, stages_directory / "frozen")
    run_cli(repository, "run", "tiny")
    return stages_directory


@pytest.fixture
def drafted(study_stages, tmp_path):
    return shutil.copytree(study_stages / "drafted", tmp_path / "drafted")


@pytest.fixture
def frozen(study_stages, tmp_path):
    return shutil.copytree(study_stages / "frozen", tmp_path / "frozen")


@pytest.fixture
def finished(study_stages, tmp_path):
    return shutil.copytree(study_stages / "finished", tmp_path / "finished")
