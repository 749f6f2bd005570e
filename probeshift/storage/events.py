"""A worker's append-only event file, the only input of progress displays."""

import os
import socket
import threading
import time
from pathlib import Path
from typing import Any, Literal

import psutil

from probeshift.schema import Record

HEARTBEAT_INTERVAL_SECONDS = 5.0


class StageEstimate(Record):
    name: str
    units: int
    seconds: float
    """An estimated duration, used only to weight the stages."""


class WorkerEvent(Record):
    """One line of an event file. It has no statistic, so held-out results stay hidden until the run completes."""

    format: Literal[1] = 1
    time: float
    kind: Literal["started", "queued", "note", "done", "failed", "error", "cancelled", "finished"]
    message: str = ""
    unit: str = ""
    stage: str = ""
    computed: bool = True
    """False if the unit's result already existed."""
    stages: list[StageEstimate] = []
    host: str = ""
    pid: int = 0
    born: float = 0.0
    """The process creation time, which distinguishes it from a later process with the same pid."""
    jobs: list[str] = []


class EventLog:
    """Writes one worker's events, and updates the file's modification time as a heartbeat for other hosts."""

    def __init__(self, events_directory: Path, stages: list[StageEstimate]) -> None:
        events_directory.mkdir(parents=True, exist_ok=True)
        self._path = events_directory / f"{time.time_ns()}-{os.getpid()}.jsonl"
        self._stream = self._path.open("ab", buffering=0)
        self._closed = threading.Event()
        create_time = psutil.Process().create_time()
        self.write_event(
            "started", stages=stages, host=socket.gethostname(), pid=os.getpid(), born=create_time
        )
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeats, daemon=True)
        self._heartbeat_thread.start()

    def _send_heartbeats(self) -> None:
        while not self._closed.wait(HEARTBEAT_INTERVAL_SECONDS):
            self._path.touch()

    def write_event(self, kind: str, message: str = "", **fields: Any) -> None:
        """Append an event. `fields` are further fields of `WorkerEvent`."""
        event = WorkerEvent.model_validate(
            {"format": 1, "time": time.time(), "kind": kind, "message": message, **fields}
        )
        self._stream.write(event.model_dump_json(exclude_unset=True).encode() + b"\n")

    def close(self) -> None:
        """Stop the heartbeat and close the file."""
        self._closed.set()
        self._heartbeat_thread.join()
        self._stream.close()
