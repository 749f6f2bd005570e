"""Start-up time of quick commands, against importing typer and pydantic."""

import subprocess
import sys
from pathlib import Path

from benchmarks.timing import SpeedComparison, measure_time

REPOSITORY_ROOT = Path(__file__).parent.parent


def measure_python_command(
    *arguments: str, repeats: int = 7, working_directory: Path = REPOSITORY_ROOT
) -> float:
    """Return the duration in seconds of running Python with `arguments`."""
    command = [sys.executable, *arguments]
    return measure_time(
        lambda: subprocess.run(command, cwd=working_directory, check=True, capture_output=True), repeats
    )[0]


def run_benchmark(large: bool) -> list[SpeedComparison]:
    """Time `--help` and `status`; `large` has no effect."""
    import_seconds = measure_python_command("-c", "import typer, pydantic")
    return [
        SpeedComparison(
            f"`{command}` against importing typer and pydantic",
            import_seconds,
            measure_python_command("-m", "probeshift", command),
        )
        for command in ("--help", "status")
    ]
