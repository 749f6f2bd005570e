"""Peak memory use at the largest supported input sizes."""

import gzip
import json
import random
import subprocess
import sys

import pytest

from probeshift.data.locations import list_builtin_files

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

GIGABYTE = 2**30
PRELUDE = """
from pathlib import Path
from probeshift.data.concepts import compute_concept_digest, read_concepts
from probeshift.data.locations import DataLocations
from probeshift.data.pools import compute_pool_digest, read_pool
from probeshift.data.sources import ConceptSource, PoolSource
"""
PRINT_PEAK_MEMORY = "print(Path('/proc/self/status').read_text().partition('VmHWM:')[2].split()[0])"


def measure_peak_bytes(directory, code):
    peak = 1024 * int(
        subprocess.check_output(
            [sys.executable, "-c", f"{PRELUDE}{code}\n{PRINT_PEAK_MEMORY}"], cwd=directory
        )
    )
    print(f"peak memory: {peak / GIGABYTE:.2f} GB")
    return peak


def test_pool_of_ten_million_candidates_fits_in_one_gigabyte(tmp_path):
    rng = random.Random(0)
    words = list_builtin_files()["topic"].read_text(encoding="utf-8").replace('"', "").split()
    candidates = [
        {
            "text": " ".join(rng.choices(words, k=12)),
            "correct": index % 3 == 0,
            "scores": {"rm": rng.random()},
        }
        for index in range(10_000)
    ]
    compressed_suffix = gzip.compress(f"{json.dumps(candidates)}}}\n".encode())
    with (tmp_path / "pool.jsonl.gz").open("wb") as stream:
        for index in range(1000):
            stream.write(gzip.compress(f'{{"id": {index}, "candidates": '.encode()) + compressed_suffix)
    code = (
        "pool = read_pool(PoolSource(path='pool.jsonl.gz'), DataLocations(Path())); compute_pool_digest(pool)\n"
        "assert sum(len(prompt.scores['rm']) for prompt in pool.prompts) == 10_000_000"
    )
    assert measure_peak_bytes(tmp_path, code) < GIGABYTE


def test_concept_of_400_thousand_rows_fits_in_one_gigabyte(tmp_path):
    rows = (f"{'some words ' * 10}{index},{index % 7}\n" for index in range(400_000))
    (tmp_path / "big.csv").write_text("text,label\n" + "".join(rows))
    code = (
        "(concept,) = read_concepts(ConceptSource(path='big.csv'), DataLocations(Path()))\n"
        "assert compute_concept_digest(concept) and len(concept.rows) == 400_000"
    )
    assert measure_peak_bytes(tmp_path, code) < GIGABYTE
