"""Measure speed ratios: `python -m benchmarks [--large] [TOPIC ...]`."""

import argparse
from importlib import import_module

TOPICS = (
    "startup",
    "app",  # runs before torch is imported, as in the app's process
    "extraction",
    "analysis",
    "intervals",
    "curves",
    "sampling",
    "entailment",
    "selection",
    "ledger",
    "serving",
    "audit",
    "audit_history",
    "commands",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("topics", nargs="*", metavar="TOPIC", help=f"any of {', '.join(TOPICS)}; default: all")
parser.add_argument("--large", action="store_true", help="use the large inputs")
arguments = parser.parse_args()
if unknown_topics := set(arguments.topics) - set(TOPICS):
    parser.error(f"unknown topic {unknown_topics.pop()!r}")

print("| Comparison | Baseline (s) | ProbeShift (s) | Ratio | Notes |\n|---|---|---|---|---|")
for topic in arguments.topics or TOPICS:
    for comparison in import_module(f"benchmarks.{topic}").run_benchmark(arguments.large):
        values = (comparison.baseline_seconds, comparison.seconds, comparison.speedup)
        cells = " | ".join("-" if value is None else f"{value:.3g}" for value in values)
        print(f"| {comparison.description} | {cells} | {comparison.notes} |", flush=True)
