"""The predictors' rho under each level of an axis, restricted to what every level can rank."""

from collections.abc import Sequence
from typing import Any

from probeshift.experiments.probe_stability.analysis.cell_array import AXES_BY_NAME
from probeshift.experiments.probe_stability.analysis.context import BaseAnalysisContext, RhoByLevel
from probeshift.experiments.probe_stability.analysis.correlations import CorrelationEstimate
from probeshift.experiments.probe_stability.analysis.summary import ComparisonAxis, PredictorRanking

MIN_RANKED_PREDICTORS = 3


def collect_rankings[Statistic: CorrelationEstimate](
    context: BaseAnalysisContext[Statistic],
) -> dict[ComparisonAxis, RhoByLevel[Statistic]]:
    """Return the comparable rankings of each axis that has several levels. An axis with none maps to {}."""
    # Controls are excluded: a random score that always ranks last would inflate the agreement.
    return {
        name: _select_common_predictors(context.compute_rho_by_level(axis), context.candidate_predictors)
        for name, axis in AXES_BY_NAME.items()
        if context.cell_array.shape[axis] > 1
    }


def _select_common_predictors[Statistic](
    rho_by_level: RhoByLevel[Statistic], candidates: Sequence[str]
) -> RhoByLevel[Statistic]:
    """Restrict each level to the candidates that all levels rank. Return {} if too few remain."""
    levels = {level: ranking for level, ranking in rho_by_level.items() if ranking.keys() & candidates}
    names = [name for name in candidates if all(name in ranking for ranking in levels.values())]
    if len(levels) < 2 or len(names) < MIN_RANKED_PREDICTORS:
        return {}
    return {level: {name: ranking[name] for name in names} for level, ranking in levels.items()}


def list_rankings(context: BaseAnalysisContext[Any]) -> list[PredictorRanking]:
    """Return the stored form of `collect_rankings`."""
    return [
        PredictorRanking(
            axis=axis,
            level=level,
            rho={
                name: rho.estimate
                for name, rho in sorted(ranking.items(), key=lambda item: -item[1].estimate)
            },
        )
        for axis, rho_by_level in collect_rankings(context).items()
        for level, ranking in rho_by_level.items()
    ]
