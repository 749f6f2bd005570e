"""A run's progress, computed from its workers' event files."""

import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import psutil
from pydantic import ValidationError

from probeshift.storage.events import HEARTBEAT_INTERVAL_SECONDS, StageEstimate, WorkerEvent
from probeshift.storage.jsonl_tail import JsonlTail

RunState = Literal["waiting", "queued", "running", "cancelled", "crashed"]

_HEARTBEAT_TIMEOUT_SECONDS = 12 * HEARTBEAT_INTERVAL_SECONDS
_FINAL_EVENT_KINDS = ("error", "cancelled", "finished", "queued")


@dataclass(frozen=True)
class StageProgress:
    name: str
    completed_count: int
    total_count: int


@dataclass(frozen=True)
class RunProgress:
    state: RunState
    """`waiting` when no worker is running and none failed."""
    stages: list[StageProgress]
    completed_fraction: float
    remaining_seconds: float | None
    error_message: str
    """The cause, if the state is `crashed`."""
    log_entries: list[tuple[float, str]]
    """Every message so far with its time. Later polls only append to it."""
    local_pids: list[int]
    job_ids: list[str]
    """Slurm jobs of the latest submission."""


@dataclass
class _WorkerState:
    path: Path
    tail: JsonlTail = field(default_factory=JsonlTail)
    events: list[WorkerEvent] = field(default_factory=list)

    def read_new_events(self) -> list[WorkerEvent]:
        """Return the events on the complete lines appended since the last call."""
        with self.path.open("rb") as stream:
            lines = list(self.tail.read_lines(stream))
        new_events = []
        for line in lines:
            try:
                new_events.append(WorkerEvent.model_validate_json(line))
            except ValidationError:
                continue
        self.events += new_events
        return new_events

    @property
    def is_local(self) -> bool:
        return self.events[0].host == socket.gethostname()

    def is_alive(self) -> bool:
        if self.events[-1].kind in _FINAL_EVENT_KINDS:
            return False
        if not self.is_local:
            return time.time() - self.path.stat().st_mtime < _HEARTBEAT_TIMEOUT_SECONDS
        try:
            process = psutil.Process(self.events[0].pid)
            return bool(
                abs(process.create_time() - self.events[0].born) < 2
                and process.status() != psutil.STATUS_ZOMBIE
            )
        except psutil.NoSuchProcess:
            return False


class ProgressReader:
    """Reads the event files in `events_directory` incrementally."""

    def __init__(self, events_directory: Path) -> None:
        self._events_directory = events_directory
        self._workers: dict[Path, _WorkerState] = {}
        self._stage_estimates: list[StageEstimate] = []
        self._completed_units: dict[str, set[str]] = {}
        self._log_entries: list[tuple[float, str]] = []
        self._job_ids: list[str] = []

    def poll(self) -> RunProgress:
        """Read new events and return the current progress."""
        for path in sorted(self._events_directory.glob("*.jsonl")):
            self._workers.setdefault(path, _WorkerState(path))
        self._read_events()
        live_workers = [worker for worker in self._workers.values() if worker.events and worker.is_alive()]
        self._read_events()  # Read again, so that a worker that just exited is not reported as killed.
        stages = [
            StageProgress(estimate.name, len(self._completed_units.get(estimate.name, ())), estimate.units)
            for estimate in self._stage_estimates
        ]
        total_seconds = sum(estimate.seconds for estimate in self._stage_estimates)
        completed_seconds = sum(
            estimate.seconds * stage.completed_count / stage.total_count
            for estimate, stage in zip(self._stage_estimates, stages, strict=True)
        )
        state: RunState
        state, error_message = ("running", "") if live_workers else self._get_final_state()
        return RunProgress(
            state=state,
            stages=stages,
            completed_fraction=completed_seconds / total_seconds if total_seconds else 0.0,
            remaining_seconds=self._estimate_remaining_seconds(
                live_workers, total_seconds - completed_seconds
            ),
            error_message=error_message,
            log_entries=self._log_entries,
            local_pids=[worker.events[0].pid for worker in live_workers if worker.is_local],
            job_ids=self._job_ids,
        )

    def _read_events(self) -> None:
        new_events = [event for worker in self._workers.values() for event in worker.read_new_events()]
        for event in sorted(new_events, key=lambda event: event.time):
            self._stage_estimates = event.stages or self._stage_estimates
            self._job_ids = event.jobs or self._job_ids
            if event.kind == "done":
                self._completed_units.setdefault(event.stage, set()).add(event.unit)
            if event.message:
                self._log_entries.append((event.time, event.message))

    def _get_final_state(self) -> tuple[RunState, str]:
        workers = (worker for worker in self._workers.values() if worker.events)
        last_worker = max(workers, key=lambda worker: worker.events[-1].time, default=None)
        if last_worker is None:
            return "waiting", ""
        first_event, last_event = last_worker.events[0], last_worker.events[-1]
        match last_event.kind:
            case "finished":
                return "waiting", ""
            case "queued" | "cancelled":
                return last_event.kind, ""
            case "error":
                return "crashed", last_event.message
        return "crashed", (
            f"Worker {first_event.pid} on {first_event.host} exited without a final event "
            "(killed, out of memory or host failure)."
        )

    def _estimate_remaining_seconds(
        self, live_workers: list[_WorkerState], estimated_remaining_seconds: float
    ) -> float | None:
        """Rescale the estimated remaining duration by the measured speed of the live workers."""
        unit_seconds = {
            estimate.name: estimate.seconds / estimate.units for estimate in self._stage_estimates
        }
        total_speed = 0.0
        for worker in live_workers:
            computed_events = [event for event in worker.events if event.kind == "done" and event.computed]
            if computed_events:
                estimated_seconds = sum(unit_seconds.get(event.stage, 0.0) for event in computed_events)
                total_speed += estimated_seconds / max(computed_events[-1].time - worker.events[0].time, 1e-3)
        return estimated_remaining_seconds / total_speed if total_speed else None
