"""The entry point of the alignment analysis, for both the run and the audit."""

from collections.abc import Iterable

from probeshift.errors import InputError
from probeshift.experiments.hypothesis import list_frozen_hypotheses
from probeshift.experiments.outcome import HypothesisOutcome
from probeshift.experiments.private_best_of_n.analysis import tables
from probeshift.experiments.private_best_of_n.analysis.contrasts import (
    AnalysisContext,
    bootstrap_contrasts,
    build_descriptive_contrasts,
)
from probeshift.experiments.private_best_of_n.analysis.hypothesis import (
    BaseAlignmentHypothesis,
    get_alignment,
)
from probeshift.experiments.private_best_of_n.analysis.pool_results import MeasuredUnit, collect_unit_results
from probeshift.experiments.private_best_of_n.analysis.summary import AlignmentSummary, BudgetSummary
from probeshift.experiments.private_best_of_n.config import AlignmentSettings
from probeshift.experiments.private_best_of_n.plan_view import AlignmentPlan
from probeshift.experiments.private_best_of_n.records import AlignmentRow, get_sensitivity_basis


def _list_alignment_hypotheses(plan: AlignmentPlan) -> list[BaseAlignmentHypothesis]:
    hypotheses = list_frozen_hypotheses(plan.components, plan.method_version)
    return [hypothesis for hypothesis in hypotheses if isinstance(hypothesis, BaseAlignmentHypothesis)]


def rescore_alignment(
    plan: AlignmentPlan, stored_settings: AlignmentSettings, rows: Iterable[AlignmentRow]
) -> list[HypothesisOutcome]:
    """Evaluate the hypotheses of `plan` on the rows of a run under an earlier method version.

    Args:
        plan: The plan, converted to the current method version.
        stored_settings: The `[alignment]` table that determines the shapes of `rows`.
        rows: The stored rows. A member is `not evaluable` if they lack the per-prompt values that it needs.
    """
    unit_results = collect_unit_results(plan, stored_settings, rows)
    context = AnalysisContext(
        plan, get_alignment(plan), unit_results, {result.unit.id: {} for result in unit_results}
    )
    return [hypothesis.evaluate(context) for hypothesis in _list_alignment_hypotheses(plan)]


def summarize_alignment(
    plan: AlignmentPlan, rows: Iterable[AlignmentRow], require_equal_delta: bool = True
) -> AlignmentSummary:
    """Compute the alignment experiment's verdicts and tables.

    Args:
        plan: Only the hypotheses in `plan.components` are evaluated.
        rows: The stored rows, in any order. A missing or malformed cell makes its tests `not evaluable`.
        require_equal_delta: Whether query counts are compared only at equal delta. False under method 1.

    Raises:
        InputError: `plan` has no `[alignment]` table, or lists an unknown hypothesis.
    """
    settings, privacy = plan.alignment, plan.privacy
    if settings is None:
        raise InputError(f"The study {plan.name} has no [alignment] table.")
    hypotheses = _list_alignment_hypotheses(plan)
    unit_results = collect_unit_results(plan, settings, rows)
    measured_units = [result for result in unit_results if isinstance(result, MeasuredUnit)]
    contrasts_by_unit = []
    for result in measured_units:
        contrasts = build_descriptive_contrasts(result, settings)
        for hypothesis in hypotheses:
            if hypothesis.id not in plan.not_evaluable:
                contrasts |= hypothesis.build_contrasts(plan, result)
        contrasts_by_unit.append((result, contrasts))
    contrast_results = bootstrap_contrasts(plan, contrasts_by_unit)
    context = AnalysisContext(plan, settings, unit_results, contrast_results)
    scaling = [tables.summarize_scaling(result, privacy) for result in unit_results]
    is_proven = {row.sensitivity_basis for row in scaling} == {"proven"}
    return AlignmentSummary(
        hypotheses=[hypothesis.evaluate(context) for hypothesis in hypotheses],
        curves=[row for result in measured_units for row in tables.summarize_curves(result)],
        budget=BudgetSummary(
            **privacy.model_dump(include={"rule", "epsilon", "delta", "sensitivity", "unit", "relation"}),
            sensitivity_basis="proven" if is_proven else get_sensitivity_basis(privacy, None),
            deploy_n=settings.deploy_n,
            spending=[row for result in measured_units for row in tables.summarize_spending(result, privacy)],
        ),
        scaling=scaling,
        sweeps=[row for result in measured_units for row in tables.summarize_sweeps(result)],
        crossovers=[
            row for result in measured_units for row in tables.find_crossovers(result, settings, privacy)
        ],
        noise=[row for result in measured_units for row in tables.compare_noise_distributions(result)],
        matched_rho=[
            row
            for result in measured_units
            for row in tables.compare_at_matched_rho(result, settings, contrast_results[result.unit.id])
        ],
        output_perturbation=[
            row for result in measured_units for row in tables.summarize_output_perturbation(result)
        ],
        equal_gain=[
            row
            for result in measured_units
            for row in tables.compare_at_equal_gain(result, settings, privacy, require_equal_delta)
        ],
        regret=[row for result in measured_units for row in tables.summarize_regret(result, settings)],
    )
