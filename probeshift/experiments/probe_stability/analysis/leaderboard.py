"""The correlation of every predictor with every target: overall, by shift type, and on two-class concepts."""

from collections.abc import Sequence
from typing import Any

from probeshift.experiments.outcome import HypothesisOutcome
from probeshift.experiments.probe_stability.analysis.cell_array import SHIFT_TYPE_AXIS
from probeshift.experiments.probe_stability.analysis.context import ORACLE_PREDICTOR, AnyContext
from probeshift.experiments.probe_stability.analysis.correlations import Correlations
from probeshift.experiments.probe_stability.analysis.summary import LeaderboardRow, LeaderboardScope
from probeshift.experiments.probe_stability.config import PredictionTarget


def build_leaderboard(context: AnyContext) -> list[LeaderboardRow]:
    """Return every ranking, starting with the plan's target. The oracle is the last row of each ranking."""
    cell_array, plan_target = context.cell_array, context.benchmark.target
    rows: list[LeaderboardRow] = []
    for target in sorted(context.targets, key=lambda name: name != plan_target):
        overall = (
            context.target_correlations if target == plan_target else context.correlate_predictors(target)
        )
        two_class = overall
        if (cell_array.class_counts != 2).any():
            two_class = context.correlate_predictors(target, cell_array.class_counts == 2)
        rows += _rank_predictors(context, overall, target, "overall")
        for shift_type_index in range(len(cell_array.shift_types)):
            rows += _rank_predictors(context, overall, target, "shift_type", shift_type_index)
        rows += _rank_predictors(context, two_class, target, "two_class")
    return rows


def demote_pac(rows: list[LeaderboardRow], outcomes: Sequence[HypothesisOutcome]) -> list[LeaderboardRow]:
    """Return `rows` with PAC as an ordinary entry, unless H3 is supported."""
    if any(outcome.id == "H3" and outcome.verdict == "supported" for outcome in outcomes):
        return rows
    return [row.model_copy(update={"kind": "other"}) if row.predictor == "pac" else row for row in rows]


def _rank_predictors(
    context: AnyContext,
    correlations: Correlations[Any],
    target: PredictionTarget,
    scope: LeaderboardScope,
    shift_type_index: int | None = None,
) -> list[LeaderboardRow]:
    """Return the rows of one scope by descending rho, or an empty list if no rho is defined."""
    rows = []
    levels = {} if shift_type_index is None else {SHIFT_TYPE_AXIS: [shift_type_index]}
    for name in (*context.predictor_scores, ORACLE_PREDICTOR):
        rho, tau = (
            correlations.compute_mean(name, "rho", levels),
            correlations.compute_mean(name, "tau", levels),
        )
        raw_rho = correlations.compute_mean(name, "raw_rho", levels)
        statistics: dict[str, float] = {}
        for key, statistic in {"rho": rho, "tau": tau}.items():
            if estimate := context.compute_interval(statistic):
                statistics |= {
                    key: estimate.estimate,
                    f"{key}_lower": estimate.lower,
                    f"{key}_upper": estimate.upper,
                }
        rows.append(
            LeaderboardRow(
                predictor=name,
                kind=context.get_predictor_kind(name),
                target=target,
                scope=scope,
                shift_type=None
                if shift_type_index is None
                else context.cell_array.shift_types[shift_type_index],
                concepts=defined_rho.concept_count if (defined_rho := rho or raw_rho) else 0,
                raw_rho=raw_rho.estimate if raw_rho else None,
                rho_given_accuracy=context.compute_interval(
                    correlations.compute_mean(name, "rho_given_accuracy", levels)
                ),
                **statistics,
            )
        )
    if all(row.rho is None for row in rows):
        return []
    return sorted(
        rows, key=lambda row: (row.kind == "oracle", row.rho is None, -(row.rho or 0), row.predictor)
    )
