"""Wall time and peak memory of complete studies, over all their processes."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.curves import generate_candidates
from benchmarks.timing import SpeedComparison
from probeshift.storage.repository import Repository


def measure_command(directory: Path, *arguments: str) -> tuple[float, float]:
    """Return a command's seconds and peak gigabytes, with its activation cache in `directory`."""
    environment = os.environ | {"PROBESHIFT_CACHE": str(directory / "cache")}
    start, peak_bytes = time.perf_counter(), 0
    with tempfile.TemporaryFile() as log:
        child = psutil.Popen(
            [sys.executable, "-m", "probeshift", *arguments],
            cwd=directory,
            env=environment,
            stdout=log,
            stderr=log,
        )
        while child.poll() is None:
            with suppress(psutil.Error):
                peak_bytes = max(
                    peak_bytes,
                    sum(process.memory_info().rss for process in [child, *child.children(recursive=True)]),
                )
            time.sleep(0.2)
        if child.returncode:
            log.seek(0)
            raise AssertionError(log.read().decode())
    return time.perf_counter() - start, peak_bytes / 1e9


def benchmark_command(
    description: str, directory: Path, *arguments: str, baseline_seconds: float | None = None
) -> SpeedComparison:
    """Return the duration and peak memory of `probeshift` with `arguments` in `directory`."""
    seconds, gigabytes = measure_command(directory, *arguments)
    return SpeedComparison(description, baseline_seconds, seconds, f"peak memory {gigabytes:.1f} GB")


def create_repository(directory: Path) -> None:
    """Create `directory` as a git repository with a commit identity."""
    directory.mkdir()
    Repository.create(directory).set_identity("Benchmark", "benchmark@example.invalid")


def create_frozen_study(directory: Path, name: str, *options: str) -> None:
    """Create the study `name` with the `options` of `probeshift new`, and freeze it."""
    measure_command(directory, "new", name, *options)
    measure_command(directory, "freeze", name)


def benchmark_large_pool(directory: Path) -> SpeedComparison:
    """Time a paper-sized pool, from its file to committed verdicts."""
    rng = np.random.default_rng(0)
    with (directory / "pool.jsonl").open("w") as stream:
        for prompt in range(1000):
            pairs = zip(*(column.round(6).tolist() for column in generate_candidates(rng)), strict=True)
            candidates = [
                {"correct": bool(is_correct), "scores": {"rm": reward}} for reward, is_correct in pairs
            ]
            print(json.dumps({"id": prompt, "candidates": candidates}), file=stream)
    study = directory / "pool-study"
    create_repository(study)
    create_frozen_study(study, "pool", "--only=alignment", f"--pool={directory / 'pool.jsonl'}")
    return benchmark_command("A pool of 1,000 prompts x 10,000 candidates", study, "run", "pool")


def run_benchmark(large: bool) -> Iterator[SpeedComparison]:
    """Time the demo or, if `large`, the starter preset and a large pool. A first run downloads models."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory).resolve()
        if large:
            study = directory / "starter-study"
            create_repository(study)
            create_frozen_study(study, "starter")
            yield benchmark_command("The starter preset", study, "run", "starter")
            yield benchmark_large_pool(directory)
        else:
            cold = benchmark_command("The demo", directory, "demo", "cold", "--no-tui")
            yield cold
            yield benchmark_command(
                "The demo, warm cache against cold",
                directory,
                "demo",
                "warm",
                "--no-tui",
                baseline_seconds=cold.seconds,
            )
