"""The selection of rewrites for H5's human ratings, and their inheritance across plan versions."""

from collections.abc import Iterable, Mapping

from probeshift.experiments.cell_tables import CellRow
from probeshift.experiments.methods import get_method
from probeshift.experiments.probe_stability.plan_view import BenchmarkPlan
from probeshift.experiments.probe_stability.records import (
    EntailmentJudgment,
    EntailmentRow,
    Rating,
    select_entailment_rows,
)
from probeshift.storage.json_records import read_records
from probeshift.storage.manifest import read_manifest
from probeshift.storage.paths import StudyPaths

RewriteKey = tuple[str, str, str]
"""A rewrite's concept, item and shift."""


def get_rewrite_key(record: EntailmentJudgment | Rating) -> RewriteKey:
    """Return the key of the rewrite that `record` refers to."""
    return record.concept, record.item, record.shift


def select_rewrites_to_rate(plan: BenchmarkPlan, rows: Iterable[CellRow]) -> list[RewriteKey]:
    """Select the rewrites that a person rates.

    Args:
        plan: Its `hypotheses.h5.ratings` is the size of each shift type's random sample.
        rows: A run's rows. Only entailment rows are read; their judgments are stored in random order.

    Returns:
        The keys of each shift type's first judgments and, except under method 1, of the judge's rejections.
    """
    includes_rejections = get_method(plan.method_version).rates_judge_rejections
    return [
        get_rewrite_key(judgment)
        for row in select_entailment_rows(rows)
        for index, judgment in enumerate(row.judgements)
        if index < plan.hypotheses.h5.ratings or (includes_rejections and not judgment.entailed)
    ]


def read_inherited_ratings(
    study: StudyPaths, plan: BenchmarkPlan, version: int, reused: Mapping[str, str], rows: Iterable[CellRow]
) -> list[Rating]:
    """Read earlier versions' ratings of reused samples, so that an amendment cannot replace a rating.

    Args:
        study: The study's paths.
        plan: The plan that inherits.
        version: Its version.
        reused: The source run's id by reused cell.
        rows: That version's rows.

    Returns:
        The earliest rating of each selected rewrite.
    """
    entailment_rows = [row for row in rows if isinstance(row, EntailmentRow) and row.cell in reused]
    ratings_by_key: dict[RewriteKey, Rating] = {}
    for run in study.list_runs():
        if entailment_rows and run.version < version and run.ratings_file.is_file():
            source_run_by_cell = read_manifest(run).reused
            rows_with_same_source = (
                row for row in entailment_rows if source_run_by_cell.get(row.cell, run.id) == reused[row.cell]
            )
            selected_keys = set(select_rewrites_to_rate(plan, rows_with_same_source))
            for rating in read_records(Rating, run.ratings_file):
                if get_rewrite_key(rating) in selected_keys:
                    ratings_by_key.setdefault(get_rewrite_key(rating), rating)
    return list(ratings_by_key.values())
