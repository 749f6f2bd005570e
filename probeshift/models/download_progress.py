"""Model download progress as plain lines on stderr, which suit a terminal, a job log and the app."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

from probeshift.text import escape_control_characters

_REPORT_INTERVAL_SECONDS = 3.0


class _DownloadReporter:
    """Writes the first update, then at most one line per interval and per percentage point."""

    def __init__(self, repository: str) -> None:
        self._repository = escape_control_characters(repository)
        self._lock = threading.Lock()
        self._byte_count = 0.0
        self._last_report_time: float | None = None
        self._last_percent: int | None = None

    def report_progress(self, byte_count: float, total_bytes: float) -> None:
        with self._lock:
            # The client counts bytes received and bytes written separately; report the larger count.
            if byte_count <= self._byte_count:
                return
            self._byte_count = byte_count
            now = time.monotonic()
            percent = int(100 * byte_count / max(total_bytes, byte_count))
            if self._last_report_time is None:
                self._last_report_time = now
                _write_line(f"Downloading {self._repository}.")
            elif now - self._last_report_time >= _REPORT_INTERVAL_SECONDS and percent != self._last_percent:
                self._last_report_time, self._last_percent = now, percent
                _write_line(f"Downloading {self._repository}: {percent}% ({byte_count / 1e6:,.0f} MB).")

    def report_completion(self) -> None:
        if self._byte_count:
            _write_line(f"Downloaded {self._repository} ({self._byte_count / 1e6:,.0f} MB).")


def _write_line(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


@contextmanager
def report_download(repository: str) -> Iterator[type[tqdm]]:
    """Report one model's download on stderr. Nothing is written if every file is cached.

    Args:
        repository: The Hub id to show.

    Yields:
        The `tqdm_class` to pass to `snapshot_download`.
    """
    reporter = _DownloadReporter(repository)

    class ReportingBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._counts_bytes = kwargs.get("unit") == "B"
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self._counts_bytes:
                reporter.report_progress(self.n, self.total or 0)

    yield ReportingBar
    reporter.report_completion()
