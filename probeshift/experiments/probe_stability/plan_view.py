"""The plan fields that the benchmark reads. `Draft` and `Plan` satisfy these protocols."""

from typing import Protocol, runtime_checkable

from probeshift.experiments.plan_view import DraftFields, FrozenFields
from probeshift.experiments.probe_stability.config import BenchmarkSettings


class BenchmarkDraft(DraftFields, Protocol):
    @property
    def benchmark(self) -> BenchmarkSettings | None: ...


@runtime_checkable
class BenchmarkPlan(BenchmarkDraft, FrozenFields, Protocol):
    """A frozen plan."""
