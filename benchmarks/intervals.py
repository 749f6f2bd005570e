"""The time from stored rows to the leaderboard and the verdicts: its growth with the concepts, and against method 1."""

import time

from benchmarks.timing import SpeedComparison
from probeshift.experiments.methods import get_method
from tests.experiments.probe_stability.analysis.studies import convert_to_method_1
from tests.experiments.probe_stability.analysis.synthetic import build_synthetic_plan, build_synthetic_rows

MODEL_COUNT = 9


def _measure_cpu_seconds(plan):
    rows = build_synthetic_rows(plan)
    start = time.process_time()
    get_method(plan.method_version).summarize_benchmark(plan, rows)
    return time.process_time() - start


def run_benchmark(large: bool) -> list[SpeedComparison]:
    """Measure CPU time with three shift types, three estimators and 10,000 bootstrap draws."""
    _measure_cpu_seconds(build_synthetic_plan())  # Imports the lazy modules.
    concept_counts = (10, 25, 100, 250) if large else (10, 100)
    plans = {count: build_synthetic_plan(count, models=MODEL_COUNT) for count in concept_counts}
    seconds = {count: _measure_cpu_seconds(plan) for count, plan in plans.items()}
    comparisons = []
    for count, plan in plans.items():
        has_baseline = count in ((25, 100) if large else (10,))
        comparisons.append(
            SpeedComparison(
                f"Verdicts, {count:,} concepts x {MODEL_COUNT} models"
                + (", against method 1" if has_baseline else ""),
                _measure_cpu_seconds(convert_to_method_1(plan)) if has_baseline else None,
                seconds[count],
                f"{seconds[count] / seconds[count // 10]:.1f} times the time of a tenth of the concepts"
                if count // 10 in seconds
                else "",
            )
        )
    return comparisons
