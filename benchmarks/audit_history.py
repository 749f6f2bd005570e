"""The audit's run time in a repository with a long history and many branches."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.audit import create_synthetic_study
from benchmarks.startup import measure_python_command
from benchmarks.timing import SpeedComparison

COMMIT_COUNT, BRANCH_COUNT = 20_000, 200
_COMMITS_PER_BRANCH = 10
_MERGE_INTERVAL = 10


def _generate_import_stream(head: str, branch: str) -> Iterator[str]:
    """Yield commits to unrelated files: a trunk with frequent merges, then branches from points along it."""

    def format_commit(ref: str, mark: int, *parents: str) -> str:
        parent_lines = "".join(
            f"{'merge' if index else 'from'} {parent}\n" for index, parent in enumerate(parents)
        )
        return (
            f"commit {ref}\nmark :{mark}\ncommitter Benchmark <> {2_000_000_000 + mark} +0000\ndata 0\n{parent_lines}"
            f"M 100644 inline source/{mark % 50}/{mark % 997}.txt\ndata <<END\n{mark}\nEND\n\n"
        )

    trunk_count = COMMIT_COUNT - BRANCH_COUNT * _COMMITS_PER_BRANCH
    for mark in range(1, trunk_count + 1):
        merged = [f":{mark - _MERGE_INTERVAL + 1}"] if mark % _MERGE_INTERVAL == 0 else []
        yield format_commit(branch, mark, f":{mark - 1}" if mark > 1 else head, *merged)
    for offset in range(BRANCH_COUNT * _COMMITS_PER_BRANCH):
        index, step = divmod(offset, _COMMITS_PER_BRANCH)
        mark = trunk_count + offset + 1
        parent = mark - 1 if step else 1 + index * trunk_count // BRANCH_COUNT
        yield format_commit(f"refs/heads/topic-{index}", mark, f":{parent}")


def add_long_history(root: Path) -> None:
    """Add `COMMIT_COUNT` commits and `BRANCH_COUNT` branches to the repository at `root`."""
    head, branch = subprocess.check_output(
        ["git", "rev-parse", "HEAD", "--symbolic-full-name", "HEAD"], cwd=root, text=True
    ).split()
    stream = "".join(_generate_import_stream(head, branch))
    subprocess.run(["git", "fast-import", "--quiet"], cwd=root, input=stream, text=True, check=True)
    subprocess.run(["git", "reset", "--quiet", "--hard"], cwd=root, check=True)


def run_benchmark(large: bool) -> list[SpeedComparison]:
    """Compare the audit of a demo-sized study in its own repository and in a large one."""
    with tempfile.TemporaryDirectory() as directory:
        small_root = Path(directory, "small").resolve()
        create_synthetic_study(small_root)
        large_root = shutil.copytree(small_root, Path(directory, "large"))
        add_long_history(large_root)
        small_seconds, large_seconds = (
            measure_python_command("-m", "probeshift", "audit", repeats=3, working_directory=root)
            for root in (small_root, large_root)
        )
    description = f"audit with 3 commits against {COMMIT_COUNT:,} commits and {BRANCH_COUNT} branches"
    return [SpeedComparison(description, small_seconds, large_seconds)]
