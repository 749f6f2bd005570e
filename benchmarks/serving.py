"""The CPU time and memory of `serve` under load, and the slot utilization of `pool sample --endpoint`."""

import asyncio
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from unittest.mock import patch

import aiohttp
import numpy as np
import psutil
import torch

from benchmarks.timing import SpeedComparison, measure_time
from probeshift.cli.app import main
from probeshift.endpoint.client import EndpointClient
from probeshift.serving.heads import HeadScorer, normalize_features
from tests.server.deployment import create_repository, freeze_release
from tests.studies import run_cli

CLIENT_COUNT = 32
SLOT_COUNT = 256
_WARMUP_REQUEST_COUNT = 320
_TIMEOUT_SECONDS = 1800


def run_benchmark(large: bool) -> list[SpeedComparison]:
    """With `large`, send 100,000 requests to a released head, and sample 10,000 replies per prompt."""
    with (
        tempfile.TemporaryDirectory() as directory,
        patch.dict(os.environ, PROBESHIFT_STATE=f"{directory}/state", PROBESHIFT_CACHE=f"{directory}/cache"),
    ):
        repository = create_repository(Path(directory))
        head_arguments = prepare_arguments(repository, "output_perturbation")
        return [
            measure_slot_utilization(repository, 10_000 if large else 5_000),
            measure_server(
                "released head, byte histograms",
                head_arguments,
                100_000 if large else 5_000,
                uses_transformer=False,
            ),
            measure_server("released head", head_arguments, 800),
            *(
                measure_server(name, prepare_arguments(repository, name), 400)
                for name in ("privbon", "privitp")
            ),
        ]


@contextmanager
def start_upstream(mean_reply_seconds: float) -> Iterator[str]:
    command = [sys.executable, "-m", "benchmarks.mock_upstream", str(SLOT_COUNT), str(mean_reply_seconds)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def measure_slot_utilization(repository: Path, sample_count: int) -> SpeedComparison:
    async def read_utilization() -> float:
        async with EndpointClient(url, 60) as client:
            return await client.send_request("utilization")

    run_cli(repository, "pool", "problems", "--count", 2, "--out", "../tasks.jsonl")
    with start_upstream(2) as url:
        options = (
            f"--model mock --endpoint {url} --grader number --samples {sample_count} --out ../pool.jsonl"
        )
        seconds, _ = measure_time(
            lambda: run_cli(repository, "pool", "sample", "../tasks.jsonl", *options.split())
        )
        utilization = asyncio.run(read_utilization())
    description = f"`pool sample --endpoint`, 2 prompts by {sample_count:,} replies of 1 to 3 s"
    return SpeedComparison(description, None, seconds, f"{SLOT_COUNT} slots are {utilization:.1%} busy")


def compute_byte_features(scorer: HeadScorer, exchanges: list[tuple[str, str]]) -> np.ndarray:
    """Encode each reply as a normalized byte histogram, since even a tiny transformer costs milliseconds."""
    width = len(scorer.head.center)
    counts = [
        np.bincount(np.frombuffer(reply.encode(), np.uint8) % width, minlength=width)
        for _, reply in exchanges
    ]
    return normalize_features(np.array(counts), 0, 1)


def run_measured_server(arguments: list[str], uses_transformer: bool, scoring_seconds: Synchronized) -> None:
    """Run `serve` on one torch thread, and add its encoder's CPU time to `scoring_seconds`."""
    torch.set_num_threads(1)
    compute_features = HeadScorer.compute_features if uses_transformer else compute_byte_features

    def compute_features_timed(*positional: object) -> object:
        start = time.thread_time()
        features = compute_features(*positional)
        scoring_seconds.value += time.thread_time() - start
        return features

    sys.stdout = sys.stderr
    with patch.object(HeadScorer, "compute_features", compute_features_timed):
        main(["serve", *arguments])


async def send_requests(url: str, indices: range) -> Counter[int]:
    """Send one request with its own idempotency key per index, half of them streamed, and count the statuses."""
    statuses, index_iterator = Counter[int](), iter(indices)

    async def run_client() -> None:
        for index in index_iterator:
            body = {"messages": [{"role": "user", "content": f"Is {index} safe?"}], "stream": index % 2 == 0}
            headers = {"Idempotency-Key": str(index)}
            async with session.post(f"{url}/v1/chat/completions", json=body, headers=headers) as response:
                await response.read()
                statuses[response.status] += 1

    async with aiohttp.ClientSession() as session, asyncio.timeout(_TIMEOUT_SECONDS):
        while True:
            with suppress(aiohttp.ClientConnectionError):
                async with session.get(f"{url}/health"):
                    break
            await asyncio.sleep(0.2)
        await asyncio.gather(*(run_client() for _ in range(CLIENT_COUNT)))
    return statuses


def prepare_arguments(repository: Path, mechanism: str) -> list[str]:
    """Freeze a release, and return the arguments of `serve` that select it."""
    plan_path = freeze_release(repository, mechanism, 10_000)
    if mechanism != "output_perturbation":
        return [str(plan_path)]
    head_path = repository.parent / "head.safetensors"
    run_cli(repository, "reward", "release", mechanism, "--out", head_path)
    return ["--head", str(head_path), "--n", "4"]


def measure_server(
    description: str, arguments: list[str], request_count: int, *, uses_transformer: bool = True
) -> SpeedComparison:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    context, url = multiprocessing.get_context("spawn"), f"http://127.0.0.1:{port}"
    scoring_seconds = context.Value("d", 0.0)
    with start_upstream(0) as upstream_url:
        arguments = [*arguments, "--upstream", upstream_url, "--port", str(port), "--device", "cpu"]
        server = context.Process(
            target=run_measured_server, args=(arguments, uses_transformer, scoring_seconds), daemon=True
        )
        server.start()
        try:
            process = psutil.Process(server.pid)
            statuses = asyncio.run(send_requests(url, range(-_WARMUP_REQUEST_COUNT, 0)))
            initial_seconds, scoring_seconds.value, memory_sizes = sum(process.cpu_times()[:2]), 0.0, []
            for quarter in range(4):
                statuses += asyncio.run(send_requests(url, range(quarter, request_count, 4)))
                memory_sizes.append(f"{process.memory_info().rss / 2**20:.0f}")
            overhead_seconds = sum(process.cpu_times()[:2]) - initial_seconds - scoring_seconds.value
        finally:
            server.kill()
    return SpeedComparison(
        f"`serve`, {description}: CPU time per request beyond scoring",
        None,
        overhead_seconds / request_count,
        f"{request_count:,} requests from {CLIENT_COUNT} clients, {statuses.total() - statuses[200]} errors; "
        f"scoring {scoring_seconds.value / request_count * 1000:.1f} ms; "
        f"MiB after each quarter: {', '.join(memory_sizes)}",
    )
