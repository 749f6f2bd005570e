"""Timing utilities and the result type of every benchmark."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any


@dataclass(frozen=True)
class SpeedComparison:
    """The run times of ProbeShift and of a baseline, measured in the same run."""

    description: str
    baseline_seconds: float | None
    """None for an absolute measurement."""
    seconds: float
    notes: str = ""
    """Details such as how closely the two results agree."""

    @property
    def speedup(self) -> float | None:
        return None if self.baseline_seconds is None else self.baseline_seconds / self.seconds


def measure_time[Result](function: Callable[[], Result], repeats: int = 1) -> tuple[float, Result]:
    """Return the shortest wall time of `repeats` calls, and the last result."""
    gc.collect()  # with transformers loaded, a full collection takes longer than the smallest jobs
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def measure_interleaved(*functions: Callable[[], Any], rounds: int = 3) -> list[tuple[float, Any]]:
    """Time `functions` in alternation, so that load affects all equally. Return each one's fastest call."""
    timings = [[measure_time(function) for function in functions] for _ in range(rounds)]
    return [min(column, key=itemgetter(0)) for column in zip(*timings, strict=True)]
