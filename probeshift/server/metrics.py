"""Prometheus metrics. No label or value holds a prompt, a reply, a reward or a rank."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.metrics_core import GaugeMetricFamily
from prometheus_client.registry import Collector

from probeshift.study.selector import Selector

_DURATION_BUCKETS_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)


class _BudgetCollector(Collector):
    """Reads the ledger on each scrape, so that other processes' charges are included."""

    def __init__(self, selector: Selector) -> None:
        self._selector = selector

    def collect(self) -> Iterator[GaugeMetricFamily]:
        if (status := self._selector.budget()) is None:
            return
        for name, description, value in (
            ("epsilon_guarantee", "The largest total under which anything is admitted.", status.total),
            ("epsilon_limit", "The total now in force.", status.limit),
            ("epsilon_spent", "Epsilon charged so far.", status.spent),
            ("epsilon_reserved", "Epsilon reserved by unsettled queries.", status.reserved),
            ("epsilon_left", "Epsilon that is neither spent nor reserved.", status.left),
            ("budget_exhausted", "1 if the next query does not fit in the budget.", status.exhausted),
        ):
            yield GaugeMetricFamily(f"probeshift_{name}", description, value=float(value))


class ServerMetrics:
    """The metrics of one server."""

    def __init__(self, selector: Selector) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "probeshift_requests",
            "Chat requests by HTTP status and error code.",
            ["status", "code"],
            registry=registry,
        )
        self.duration = Histogram(
            "probeshift_request_duration_seconds",
            "The duration of chat requests.",
            buckets=_DURATION_BUCKETS_SECONDS,
            registry=registry,
        )
        self.in_flight = Gauge(
            "probeshift_requests_in_flight", "Chat requests in progress.", registry=registry
        )
        registry.register(_BudgetCollector(selector))
        ProcessCollector(registry=registry)
