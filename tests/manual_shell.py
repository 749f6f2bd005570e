"""Runs a manual page in bash, with `probeshift` and `python -` delegated to this process to save their imports."""

import contextlib
import os
import subprocess

import pytest

from tests.studies import run_cli

_PRELUDE = """
delegate() {{
    cat > "$IPC_DIRECTORY/stdin"
    printf '%s\\0' "$PWD" "$@" > "$IPC_DIRECTORY/arguments"
    echo >&{request_descriptor}
    read -r <&{response_descriptor}
    cat "$IPC_DIRECTORY/stdout"
}}
probeshift() {{ delegate probeshift "$@"; }}
python() {{ delegate python "$@"; }}
"""


def _execute_request(ipc_directory):
    directory, program, *arguments = (ipc_directory / "arguments").read_text().split("\0")[:-1]
    with (ipc_directory / "stdin").open() as stdin, pytest.MonkeyPatch.context() as patch:
        if program == "probeshift":
            patch.setattr("sys.stdin", stdin)
            return run_cli(directory, *arguments).stdout
        assert arguments == ["-"]
        with contextlib.chdir(directory):
            exec(stdin.read(), {})
        return ""


def run_script_in_process(script, directory, ipc_directory, **variables):
    """Fails at the first nonzero exit code. Returns the number of delegated commands."""
    ipc_directory.mkdir()
    request_reader, request_writer = os.pipe()
    response_reader, response_writer = os.pipe()
    prelude = _PRELUDE.format(request_descriptor=request_writer, response_descriptor=response_reader)
    command_count = 0
    with (
        subprocess.Popen(
            ["bash", "-euo", "pipefail", "-c", prelude + script],
            cwd=directory,
            env=os.environ | variables | {"IPC_DIRECTORY": str(ipc_directory)},
            stdin=subprocess.DEVNULL,
            pass_fds=(request_writer, response_reader),
        ) as shell,
        os.fdopen(request_reader) as requests,
        os.fdopen(response_writer, "w", buffering=1) as responses,
    ):
        os.close(request_writer)
        os.close(response_reader)
        for _ in requests:
            (ipc_directory / "stdout").write_text(_execute_request(ipc_directory))
            responses.write("\n")
            command_count += 1
    assert shell.returncode == 0
    return command_count
