"""`scripts/setup` explains its failures. Stub interpreters and a stub pip keep these tests offline."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in (".python-version", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def write_executable(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def run_setup(checkout, **environment):
    return subprocess.run(
        [checkout / "scripts/setup"], env=os.environ | environment, capture_output=True, text=True
    )


def test_older_python_error_states_both_versions(checkout):
    python = write_executable(checkout / "python", '[ "$1" = --version ] && echo Python 3.11.2')
    result = run_setup(checkout, PYTHON=str(python))
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "3.15" in line and "3.11.2" in line
    assert not (checkout / ".venv").exists()


def test_failed_installation_prints_the_installers_reason_and_is_retried(checkout):
    write_executable(checkout / ".venv/bin/python", f'exec "{sys.executable}" "$@"')
    pip = write_executable(checkout / ".venv/bin/pip", "echo conflict; echo No matching torch >&2; exit 1")
    result = run_setup(checkout)
    assert result.returncode == 2 and "No matching torch" in result.stderr and "conflict" in result.stderr
    write_executable(pip, "touch pip-was-called")
    assert run_setup(checkout).returncode == 0 and (checkout / "pip-was-called").exists()
