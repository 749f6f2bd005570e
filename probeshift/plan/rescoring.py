"""Rescoring a run of an earlier method version under the current rules. Nothing here is stored or audited."""

from collections.abc import Sequence

from probeshift.errors import InputError
from probeshift.experiments.hypothesis import find_untestable_hypotheses, list_hypotheses
from probeshift.experiments.methods import get_current_method_version, get_method
from probeshift.experiments.outcome import HypothesisOutcome
from probeshift.experiments.probe_stability.records import Rating, select_entailment_rows
from probeshift.experiments.thresholds import parse_frozen_settings
from probeshift.plan.results import StudyResults
from probeshift.plan.rule_text import list_registered_hypotheses
from probeshift.plan.schema import Plan
from probeshift.storage.json_records import read_records
lazy from probeshift.experiments.cell_tables import CellRow, read_cell_rows
lazy from probeshift.experiments.private_best_of_n.analysis.summarize import rescore_alignment
lazy from probeshift.experiments.private_best_of_n.experiment import PrivateBestOfNExperiment
lazy from probeshift.experiments.probe_stability.experiment import ProbeStabilityExperiment


def _convert_to_current_method(plan: Plan) -> Plan:
    """Return `plan` under the current method. It keeps its thresholds, and new ones get their defaults."""
    version, tables = get_current_method_version(), plan.hypotheses.model_dump()
    for hypothesis in list_hypotheses(version):
        if schema := hypothesis.thresholds_schema:
            stored = tables.get(hypothesis.table_name, {})
            tables[hypothesis.table_name] = {key: stored[key] for key in schema.model_fields if key in stored}
    plan = plan.model_copy(
        update={
            "method_version": version,
            "hypotheses": parse_frozen_settings(tables, version),
            "alignment": plan.alignment and plan.alignment.model_copy(update={"compare_n": None}),
        }
    )
    frozen_ids = {entry.id for entry in plan.components.hypotheses}
    entries = [entry for entry in list_registered_hypotheses(plan) if entry.id in frozen_ids]
    return plan.model_copy(
        update={
            "components": plan.components.model_copy(update={"hypotheses": entries}),
            "not_evaluable": find_untestable_hypotheses(plan, plan.pins, version),
        }
    )


def _rescore_benchmark(results: StudyResults, plan: Plan, rows: Sequence[CellRow]) -> list[HypothesisOutcome]:
    method, experiment = get_method(plan.method_version), ProbeStabilityExperiment(plan)
    outcomes = experiment.analyze(experiment.select_rows(rows)).hypotheses
    if ratings := read_records(Rating, results.run.ratings_file):
        return [*outcomes, method.evaluate_ratings(plan, select_entailment_rows(rows), ratings)]
    return outcomes


def rescore_hypotheses(results: StudyResults) -> dict[str, HypothesisOutcome]:
    """Evaluate the current rules on the stored cells.

    Args:
        results: A complete run.

    Returns:
        By id, an outcome for each hypothesis of the plan whose rule changed after the plan's method version.
        It is `not evaluable` if the stored cells lack what the current rule needs, or cannot be read.
    """
    stored_plan = results.plan
    changed_ids = {
        hypothesis.id
        for hypothesis in list_hypotheses(get_current_method_version())
        if hypothesis.first_method_version > stored_plan.method_version
    } & {outcome.id for outcome in results.hypotheses}
    if not changed_ids:
        return {}
    try:
        rows = list(read_cell_rows(results.run, results.manifest).values())
    except InputError as error:
        return {
            name: HypothesisOutcome(
                id=name, verdict="not evaluable", statistic="", threshold=0, note=error.message
            )
            for name in changed_ids
        }
    plan = _convert_to_current_method(stored_plan)
    outcomes = _rescore_benchmark(results, plan, rows) if plan.benchmark else []
    if stored_plan.alignment:
        outcomes += rescore_alignment(plan, stored_plan.alignment, PrivateBestOfNExperiment.select_rows(rows))
    return {outcome.id: outcome for outcome in outcomes if outcome.id in changed_ids}
