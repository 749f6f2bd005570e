"""The schema of results.json, and the results of a complete run as the CLI, the app and the report read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from probeshift.errors import IncompleteError
from probeshift.experiments.methods import get_method
from probeshift.experiments.notes import AS_REASON_CODES
from probeshift.experiments.outcome import HypothesisOutcome
from probeshift.experiments.private_best_of_n.analysis.summary import AlignmentSummary
from probeshift.experiments.probe_stability.analysis.summary import BenchmarkSummary
from probeshift.experiments.probe_stability.records import EntailmentRow, Rating
from probeshift.plan.schema import Plan
from probeshift.plan.serialization import read_plan
from probeshift.schema import Record
from probeshift.storage.json_records import parse_record, parse_record_lines, read_records
from probeshift.storage.manifest import Manifest, get_effective_run, read_manifest
from probeshift.storage.paths import RunPaths, StudyPaths
from probeshift.storage.run_files import read_verified_file
lazy from probeshift.experiments.cell_tables import CellRow
lazy from probeshift.experiments.protocol import list_experiments


class StoredResults(Record):
    """The content of results.json. stored_fields.toml lists the fields of each format."""

    format: Literal[1, 2] = 2
    """Format 1 stores notes as text, and format 2 as reason codes."""
    digest: str
    benchmark: BenchmarkSummary | None = None
    alignment: AlignmentSummary | None = None

    def serialize(self) -> str:
        """Return the text of results.json."""
        return self.model_dump_json(context=AS_REASON_CODES) + "\n"

    def list_outcomes(self) -> list[HypothesisOutcome]:
        """Return the hypothesis outcomes of both experiments."""
        summaries = (self.benchmark, self.alignment)
        return [outcome for summary in summaries if summary for outcome in summary.hypotheses]


def summarize_rows(plan: Plan, rows: Sequence[CellRow]) -> StoredResults:
    """Compute every verdict and table from the stored `rows`, under the plan's method version.

    Raises:
        UnknownComponentError: This release lacks the plan's method version or one of its components.
    """
    summaries = {
        experiment.name: experiment.analyze(experiment.select_rows(rows))
        for experiment in list_experiments(plan)
    }
    return StoredResults(digest=plan.digest, **summaries)


@dataclass(frozen=True)
class StudyResults:
    plan: Plan
    run: RunPaths
    manifest: Manifest
    benchmark: BenchmarkSummary | None
    alignment: AlignmentSummary | None
    hypotheses: list[HypothesisOutcome]
    """The stored outcomes, with H5 updated from the human ratings."""
    amended_after_results: bool

    def to_json(self) -> dict[str, Any]:
        """Return the output of `results --json`: the main tables at the top level, the rest by experiment."""
        benchmark = self.benchmark.model_dump(mode="json", exclude={"hypotheses"}) if self.benchmark else {}
        alignment = self.alignment.model_dump(mode="json", exclude={"hypotheses"}) if self.alignment else {}
        return {
            "study": self.plan.name,
            "version": self.plan.version,
            "digest": self.plan.digest,
            "run": self.run.id,
            "amended_after_results": self.amended_after_results,
            "hypotheses": [outcome.model_dump(mode="json") for outcome in self.hypotheses],
            "leaderboard": benchmark.pop("leaderboard", []),
            "cells": benchmark.pop("cells", []),
            "curves": alignment.pop("curves", []),
            "budget": alignment.pop("budget", None),
            "benchmark": benchmark or None,
            "alignment": alignment or None,
        }


def read_entailment_rows(run: RunPaths, manifest: Manifest) -> list[EntailmentRow]:
    """Read the judge's rows of a complete run, or return an empty list if it judged nothing."""
    if "cells/entailment.jsonl" not in manifest.files:
        return []
    path = run.cells_directory / "entailment.jsonl"
    return parse_record_lines(
        EntailmentRow.model_validate_json, read_verified_file(run, manifest, path), str(path)
    )


def read_results(study: StudyPaths, version: int | None = None) -> StudyResults:
    """Read the results of a complete run.

    Args:
        study: The study.
        version: The plan version. By default, the latest.

    Raises:
        IncompleteError: The version has no complete run, or the run's plan digest differs from the plan's.
        InputError: The plan or results.json was modified, or has an unsupported format.
    """
    versions = study.list_versions()
    if not versions:
        raise IncompleteError(f"{study.name} is not frozen yet.", f"Run `probeshift freeze {study.name}`.")
    plan = read_plan(study.get_plan_file(versions[-1] if version is None else version))
    if not (plan.benchmark or plan.alignment):
        raise IncompleteError(
            f"{study.name} only gives private answers, so it has no results.",
            f"See `probeshift budget {study.name}`.",
        )
    effective_run = get_effective_run(study, plan.version)
    if effective_run is None or effective_run[1].status != "complete":
        is_latest = plan.version == versions[-1]
        raise IncompleteError(
            f"Version {plan.version} of {study.name} has no complete run, so it has no results yet.",
            f"Run `probeshift run {study.name}`." if is_latest else "Choose another version.",
        )
    run, manifest = effective_run
    results = parse_record(
        StoredResults.model_validate_json,
        read_verified_file(run, manifest, run.results_file),
        str(run.results_file),
    )
    if not plan.digest == manifest.plan_digest == results.digest:
        raise IncompleteError(
            f"The plan digest of run {run.id} differs from the digest of v{plan.version}.toml.",
            f"`probeshift audit {study.name}` shows the change. Restore the plan with git.",
        )
    outcomes = results.list_outcomes()
    if ratings := read_records(Rating, run.ratings_file):
        method = get_method(plan.method_version)
        rated_outcome = method.evaluate_ratings(plan, read_entailment_rows(run, manifest), ratings)
        outcomes = [rated_outcome if outcome.id == rated_outcome.id else outcome for outcome in outcomes]
    earlier_manifests = [read_manifest(other) for other in study.list_runs() if other.version < plan.version]
    amended_after_results = any(earlier.status == "complete" for earlier in earlier_manifests)
    return StudyResults(
        plan, run, manifest, results.benchmark, results.alignment, outcomes, amended_after_results
    )
