"""Opening a release ledger of many answers against one of a thousand."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.timing import SpeedComparison, measure_interleaved
from probeshift.privacy.budget import Budget
from probeshift.privacy.config import PrivacySettings
from probeshift.privacy.ledger import OpenEvent
from probeshift.serving.dataset_ledger import initialize_ledger, open_ledger, read_dataset_totals
from probeshift.serving.state import PopulationDeclaration, PrivateDataset, PrivateState

PRIVACY = PrivacySettings(rule="zcdp", epsilon=8.0, sensitivity=1e-4)


def write_ledger(state_directory: Path, answer_count: int) -> tuple[PrivateDataset, OpenEvent]:
    """Write real, chained entries without a sync per answer. Opening the result adds its checkpoint."""
    dataset = PrivateState(state_directory).register_dataset(set(), PopulationDeclaration())
    terms = OpenEvent.from_settings(PRIVACY, dataset.id, simulated=False, proven=True)
    with dataset.ledger_path.open("wb") as stream:
        budget = Budget.open_ledger(terms, PRIVACY.build_mechanism("privbon", 16), 1.0, stream)
        for _ in range(answer_count):
            budget.settle_query(budget.reserve_query())
    initialize_ledger(dataset, terms)
    return dataset, terms


def count_answers(dataset: PrivateDataset, terms: OpenEvent) -> int:
    """Open the ledger for charges, as a selector does, and read its totals, as `budget` does."""
    open_ledger(dataset, terms)
    return read_dataset_totals(dataset, terms).answered_count


def run_benchmark(large: bool) -> list[SpeedComparison]:
    """Use 50,000 answers, or a million if `large`."""
    answer_counts = (1000, 1_000_000 if large else 50_000)
    with tempfile.TemporaryDirectory() as directory:
        ledgers = [write_ledger(Path(directory, str(count)), count) for count in answer_counts]
        timings = measure_interleaved(*(partial(count_answers, *ledger) for ledger in ledgers), rounds=20)
    (short_seconds, long_seconds), actual_counts = zip(*timings, strict=True)
    assert actual_counts == answer_counts
    description = f"Opening a ledger of {answer_counts[1]:,} answers against one of 1,000"
    return [SpeedComparison(description, short_seconds, long_seconds, "every answer is counted")]
