"""The entry point of the benchmark's analysis, for both the run and the audit."""

from collections.abc import Sequence
from typing import Any

from probeshift.data.pins import ConceptRole
from probeshift.errors import InputError
from probeshift.experiments.hypothesis import list_frozen_hypotheses
from probeshift.experiments.outcome import HypothesisOutcome
from probeshift.experiments.probe_stability.analysis.cells import average_seeds
from probeshift.experiments.probe_stability.analysis.context import AnalysisContext, AnyContext
from probeshift.experiments.probe_stability.analysis.cross_validation import run_cross_validation
from probeshift.experiments.probe_stability.analysis.exclusions import list_exclusions
from probeshift.experiments.probe_stability.analysis.hypothesis import BaseBenchmarkHypothesis
from probeshift.experiments.probe_stability.analysis.leaderboard import build_leaderboard, demote_pac
from probeshift.experiments.probe_stability.analysis.pac import add_pac_predictor
from probeshift.experiments.probe_stability.analysis.secondary import run_secondary_analyses
from probeshift.experiments.probe_stability.analysis.summary import (
    BenchmarkSummary,
    CellSummary,
    ProbeSummary,
)
from probeshift.experiments.probe_stability.plan_view import BenchmarkPlan
from probeshift.experiments.probe_stability.records import EntailmentRow, ProbeRow, ShiftRow
from probeshift.experiments.probe_stability.sites import find_site, list_sites

BenchmarkRow = ProbeRow | ShiftRow | EntailmentRow

_ROLES: tuple[ConceptRole, ...] = "held_out", "dev"


def build_context(
    plan: BenchmarkPlan,
    cells: Sequence[CellSummary],
    probes: Sequence[ProbeSummary],
    entailment_rows: Sequence[EntailmentRow],
    context_class: type[AnyContext] = AnalysisContext,
) -> AnyContext:
    """Split the seed means `cells` and `probes` by role, and return them as a `context_class`."""
    held_out, dev = (context_class.cell_array_class(plan, role, cells, probes) for role in _ROLES)
    return context_class(plan, held_out, dev, entailment_rows)


def _list_hypotheses(plan: BenchmarkPlan) -> list[BaseBenchmarkHypothesis[Any]]:
    hypotheses = list_frozen_hypotheses(plan.components, plan.method_version)
    return [hypothesis for hypothesis in hypotheses if isinstance(hypothesis, BaseBenchmarkHypothesis)]


def _evaluate_hypotheses(context: AnyContext) -> list[HypothesisOutcome]:
    """Return the outcome of each built-in benchmark hypothesis that `context.plan` lists."""
    plan = context.plan
    return [
        hypothesis.build_not_evaluable_outcome(plan, plan.not_evaluable[hypothesis.id])
        if hypothesis.id in plan.not_evaluable
        else hypothesis.evaluate(context)
        for hypothesis in _list_hypotheses(plan)
    ]


def summarize_benchmark(
    plan: BenchmarkPlan, rows: Sequence[BenchmarkRow], context_class: type[AnyContext] = AnalysisContext
) -> BenchmarkSummary:
    """Compute the benchmark's verdicts and tables.

    Args:
        plan: Only the hypotheses and predictors in `plan.components` are analyzed.
        rows: The stored rows, in any order. Rows outside the plan's grid are ignored; the audit reports them.
        context_class: The strata and statistics of the plan's method version.

    Raises:
        InputError: `plan` has no `[benchmark]` table, or lists an unknown hypothesis.
    """
    benchmark = plan.benchmark
    if benchmark is None:
        raise InputError(f"The study {plan.name} has no benchmark.", "Add a [benchmark] table to its draft.")
    pins = {pin.name: pin for pin in plan.pins.concepts}
    planned_rows = _select_planned_rows(plan, benchmark.estimators, rows)
    cells, probes = average_seeds(planned_rows, pins, benchmark.protocol, plan.components.predictors)
    entailment_rows = [row for row in rows if isinstance(row, EntailmentRow)]
    context = build_context(plan, cells, probes, entailment_rows, context_class)
    hypothesis_tables = {
        field: table
        for hypothesis in _list_hypotheses(plan)
        for field, table in hypothesis.build_summary_tables(context).items()
    }
    outcomes, leaderboard = _evaluate_hypotheses(context), build_leaderboard(context)
    probes_with_pac = {
        "held_out": iter(add_pac_predictor(context.cell_array, context.pac)),
        "dev": iter(add_pac_predictor(context.dev_cell_array, context.pac)),
    }
    return BenchmarkSummary(
        target=benchmark.target,
        hypotheses=outcomes,
        leaderboard=demote_pac(leaderboard, outcomes) if context.demotes_pac else leaderboard,
        cells=cells,
        probes=[next(probes_with_pac[probe.role]) for probe in probes],
        placebo=context.placebo_results,
        left_out=list_exclusions(context),
        pac=context.pac,
        validation=run_cross_validation(context),
        secondary=run_secondary_analyses(context),
        **hypothesis_tables,
    )


def _select_planned_rows(
    plan: BenchmarkPlan, estimators: Sequence[str], rows: Sequence[BenchmarkRow]
) -> list[ProbeRow | ShiftRow]:
    """Return the rows of the grid, with the plan's layer and pooling filled into format 1 rows."""
    shifts_by_concept = {pin.name: pin.shifts for pin in plan.pins.concepts}
    sites_by_model = {pin.id: list_sites(plan, pin.id) for pin in plan.pins.models}
    return [
        row.model_copy(update={"layer": site.layer, "pooling": site.pooling})
        for row in rows
        if not isinstance(row, EntailmentRow)
        and row.concept in shifts_by_concept
        and (site := find_site(sites_by_model.get(row.model, []), row.layer, row.pooling))
        and row.estimator in estimators
        and (isinstance(row, ProbeRow) or row.shift in shifts_by_concept[row.concept])
    ]
