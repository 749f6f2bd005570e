"""The app's first frame, key latency and budget meter latency, measured on a pseudo-terminal."""

import fcntl
import os
import pty
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.timing import SpeedComparison
from probeshift.files import write_atomically
from probeshift.plan.results import summarize_rows
from probeshift.plan.schema import Plan
from probeshift.plan.serialization import read_plan, serialize_with_digest, to_document
from probeshift.privacy import PrivBoN
from probeshift.privacy.budget import Budget
from probeshift.privacy.config import PrivacySettings
from probeshift.privacy.ledger import OpenEvent
from probeshift.runner.duration_estimate import estimate_stages
from probeshift.storage.events import EventLog
from probeshift.storage.manifest import Manifest, compute_file_digest, get_utc_timestamp
from probeshift.storage.paths import RunPaths, StudyPaths
from tests.experiments.probe_stability.analysis.synthetic import build_synthetic_plan, build_synthetic_rows

CELL_COUNT, LEDGER_ENTRY_COUNT = 10_000, 100_000

_EMPTY_APP = """
from textual.app import App
from textual.widgets import Static
class Empty(App):
    def compose(self): yield Static("ProbeShift")
Empty().run()
"""
_DOWN, _F1 = "\x1b[B", "\x1bOP"


class PseudoTerminal:
    def __init__(self, descriptor: int, start_time: float) -> None:
        self._descriptor, self.start_time = descriptor, start_time

    def wait_for_text(self, text: str = "") -> float:
        """Return the time at which `text`, or any output if it is empty, is next written."""
        output = b""
        while not output or text.encode() not in output:
            if not select.select([self._descriptor], [], [], 60)[0]:
                raise TimeoutError(f"{text!r} did not appear within 60 s.")
            output += os.read(self._descriptor, 1 << 16)
        return time.perf_counter()

    def drain_output(self) -> None:
        """Discard terminal output until none arrives for 0.15 seconds."""
        while select.select([self._descriptor], [], [], 0.15)[0]:
            os.read(self._descriptor, 1 << 16)

    def press_key(self, key: str) -> None:
        """Write `key` to the terminal."""
        os.write(self._descriptor, key.encode())

    def measure_key_latency(self, key: str, text: str = "") -> float:
        """Return the seconds from pressing `key` until `text` is displayed."""
        self.drain_output()
        press_time = time.perf_counter()
        self.press_key(key)
        return self.wait_for_text(text) - press_time


@contextmanager
def _spawn_in_terminal(directory: Path, *arguments: str) -> Iterator[PseudoTerminal]:
    controller, terminal_device = pty.openpty()
    fcntl.ioctl(terminal_device, termios.TIOCSWINSZ, struct.pack("4H", 48, 160, 0, 0))
    start_time = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments],
        cwd=directory,
        stdin=terminal_device,
        stdout=terminal_device,
        stderr=terminal_device,
    )
    try:
        yield PseudoTerminal(controller, start_time)
    finally:
        process.kill()
        process.wait()
        os.close(controller)
        os.close(terminal_device)


def _write_study(root: Path, **overrides: object) -> tuple[Plan, RunPaths, Manifest]:
    study = StudyPaths(root, "synthetic")
    write_atomically(
        study.get_plan_file(1),
        serialize_with_digest(to_document(build_synthetic_plan(draws=100)) | overrides),
    )
    plan, run = read_plan(study.get_plan_file(1)), RunPaths(1, 1, study.runs_directory)
    manifest = Manifest(
        study=study.name,
        run=run.id,
        plan_digest=plan.digest,
        method_version=1,
        started=get_utc_timestamp(),
        packages={},
    )
    write_atomically(run.manifest_file, manifest.to_json_text())
    return plan, run, manifest


def _write_large_results(root: Path) -> None:
    """Write a small study's results with its cells duplicated under new concept names."""
    plan, run, manifest = _write_study(root)
    results = summarize_rows(plan, build_synthetic_rows(plan))
    assert results.benchmark is not None
    original_cells = results.benchmark.cells
    cells = [
        cell.model_copy(update={"concept": f"{cell.concept}_{copy_index}"})
        for copy_index in range(CELL_COUNT // len(original_cells) + 1)
        for cell in original_cells
    ]
    benchmark = results.benchmark.model_copy(update={"cells": cells})
    results_json = results.model_copy(update={"benchmark": benchmark}).model_dump_json().encode()
    write_atomically(run.results_file, results_json)
    complete = manifest.model_copy(
        update={"status": "complete", "files": {"results.json": compute_file_digest(results_json)}}
    )
    write_atomically(run.manifest_file, complete.to_json_text())


def _summarize_latencies(label: str, seconds: list[float]) -> SpeedComparison:
    note = f"slowest of {len(seconds)}; median {statistics.median(seconds):.3f} s"
    return SpeedComparison(label, None, max(seconds), note)


def _measure_first_frame(root: Path, repeats: int) -> SpeedComparison:
    baseline_seconds, first_frame_seconds, study_list_seconds = [], [], []
    for _ in range(repeats):
        with _spawn_in_terminal(root, "-c", _EMPTY_APP) as terminal:
            baseline_seconds.append(terminal.wait_for_text("ProbeShift") - terminal.start_time)
        with _spawn_in_terminal(root, "-m", "probeshift") as terminal:
            first_frame_seconds.append(terminal.wait_for_text("ProbeShift") - terminal.start_time)
            study_list_seconds.append(terminal.wait_for_text("Read the results") - terminal.start_time)
    note = f"the studies are listed after {min(study_list_seconds):.2f} s"
    return SpeedComparison(
        "App: first frame, against an empty Textual app",
        min(baseline_seconds),
        min(first_frame_seconds),
        note,
    )


def _measure_results_keys(root: Path, repeats: int) -> SpeedComparison:
    with _spawn_in_terminal(root, "-m", "probeshift") as terminal:
        terminal.wait_for_text("Read the results")
        terminal.measure_key_latency("\r", "what was studied")
        terminal.measure_key_latency(" ", "Holm p")
        seconds = [
            terminal.measure_key_latency(_DOWN),
            terminal.measure_key_latency(" ", "Predictor"),
            terminal.measure_key_latency("s"),
        ]
        seconds.append(terminal.measure_key_latency(" ", "less stable"))
        seconds += [terminal.measure_key_latency(key) for key in [_DOWN, "m", "t"] * repeats]
    return _summarize_latencies(f"App: key latency with {CELL_COUNT:,} cells", seconds)


def _measure_during_run(root: Path, repeats: int) -> list[SpeedComparison]:
    """Measure with a busy loop as the worker, while this process writes the events and the ledger."""
    plan, run, _ = _write_study(root, alignment={"pools": [{"path": "pool.jsonl"}]})
    run.get_unit_ledger_directory("unit").mkdir(parents=True)
    events = EventLog(run.events_directory, estimate_stages(plan))
    open_event = OpenEvent.from_settings(PrivacySettings(epsilon=10_000.0), "a long ledger")
    with (run.get_unit_ledger_directory("unit") / "privbon.jsonl").open("wb") as stream:
        budget = Budget.open_ledger(open_event, PrivBoN(sensitivity=0.01, sigma=0.25), 1.0, stream)
        for _ in range(LEDGER_ENTRY_COUNT // 2):
            budget.settle_query(budget.reserve_query())
        with (
            _spawn_in_terminal(root, "-c", "while True: pass"),
            _spawn_in_terminal(root, "-m", "probeshift") as terminal,
        ):
            terminal.wait_for_text("Watch the run")
            open_time = time.perf_counter()
            terminal.measure_key_latency("\r", "the run continues")
            key_latencies, meter_latencies = [terminal.measure_key_latency(_F1, "Close")], []
            terminal.press_key(_F1)
            first_read_seconds = terminal.wait_for_text(f"{budget.totals.answered_count:,}") - open_time
            for _ in range(3 * repeats):
                events.write_event("note", "Working.")
                write_time = time.perf_counter()
                budget.settle_query(budget.reserve_query())
                meter_latencies.append(
                    terminal.wait_for_text(f"{budget.totals.answered_count:,}") - write_time
                )
                key_latencies += [
                    terminal.measure_key_latency(_F1, "Close"),
                    terminal.measure_key_latency(_F1),
                ]
    events.close()
    ledger = f"a ledger of {LEDGER_ENTRY_COUNT:,} entries"
    return [
        _summarize_latencies(f"App: key latency during a run with {ledger}", key_latencies),
        _summarize_latencies(
            f"App: budget meter latency with {ledger} (first read in {first_read_seconds:.1f} s)",
            meter_latencies,
        ),
    ]


def run_benchmark(large: bool) -> list[SpeedComparison]:
    """Measure the first frame and the key latencies; `large` adds repeats."""
    repeats = 10 if large else 3
    with tempfile.TemporaryDirectory() as directory:
        finished, running = Path(directory, "finished"), Path(directory, "running")
        _write_large_results(finished)
        return [
            _measure_first_frame(finished, 2 * repeats),
            _measure_results_keys(finished, repeats),
            *_measure_during_run(running, repeats),
        ]
