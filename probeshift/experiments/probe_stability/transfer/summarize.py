"""From a run's jackknife replicates to intervals, domain matrices and the verdicts of custom hypotheses."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, get_args

import numpy as np

from probeshift.experiments.members import build_member, combine_members
from probeshift.experiments.outcome import HypothesisOutcome
from probeshift.experiments.probe_stability.analysis import reasons
from probeshift.experiments.probe_stability.analysis.hypothesis import get_benchmark
from probeshift.experiments.probe_stability.analysis.summary import BenchmarkSummary
from probeshift.experiments.probe_stability.config import ProtocolSettings
from probeshift.experiments.probe_stability.plan_view import BenchmarkPlan
from probeshift.experiments.probe_stability.records import ReplicateRow
from probeshift.experiments.probe_stability.transfer.jackknife import (
    JackknifeStatistic,
    ProbeSeries,
)
from probeshift.experiments.probe_stability.transfer.selection import CellKey, list_selected_cells
from probeshift.experiments.probe_stability.transfer.settings import (
    SELECTED_LAYER,
    CustomHypothesis,
    LayerChoice,
    TransferMetric,
)
from probeshift.experiments.probe_stability.transfer.summary import DomainAccuracy, TransferEstimates
from probeshift.stats.estimate import round_for_storage, round_significant_digits
from probeshift.stats.holm import apply_holm_correction
from probeshift.stats.intervals import compute_tail
from probeshift.stats.jackknife import compute_standard_error

type SeriesKey = tuple[str, str, str | None, str, LayerChoice | None]
"""Concept, model, pooling, estimator and layer."""


class _NotEvaluableError(Exception):
    """A selected cell has no value. The only argument is the outcome's note."""


def _build_series(
    rows: Iterable[ReplicateRow], class_counts: Mapping[str, int], protocol: ProtocolSettings
) -> dict[SeriesKey, ProbeSeries]:
    """Return the series of each layer and of the selected layer, sorted by key with the selected layer last."""
    rows_by_probe = defaultdict(list)
    for row in sorted(rows, key=lambda row: (row.concept, row.model, row.pooling, row.estimator, row.layer)):
        rows_by_probe[row.concept, row.model, row.pooling, row.estimator].append(row)
    series: dict[SeriesKey, ProbeSeries] = {}
    for key, layer_rows in rows_by_probe.items():
        class_count = class_counts[layer_rows[0].concept]
        series |= {(*key, row.layer): ProbeSeries([row], class_count, protocol) for row in layer_rows}
        series[*key, SELECTED_LAYER] = ProbeSeries(layer_rows, class_count, protocol)
    return series


def _get_coordinates(series: ProbeSeries) -> dict[str, Any]:
    row = series.rows[0]
    layer = row.layer if len(series.rows) == 1 else SELECTED_LAYER
    return row.model_dump(include={"concept", "model", "pooling", "estimator"}) | {
        "layer": layer,
        "chance_accuracy": round_for_storage(1 / series.class_count),
    }


def iter_estimates(series: ProbeSeries, tail: float) -> Iterator[TransferEstimates]:
    """Yield the metrics of `none` and of each shift. Each end of an interval has the error probability `tail`."""
    for shift in series.domains:
        statistics = {metric: series.compute_statistic(shift, metric) for metric in get_args(TransferMetric)}
        yield TransferEstimates(
            **_get_coordinates(series),
            shift=shift,
            selected_layers=series.selected_layers,
            passes_accuracy_gate=series.passes_accuracy_gate,
            **{
                metric: statistic and statistic.build_estimate(tail)
                for metric, statistic in statistics.items()
            },
        )


def iter_domain_accuracies(series: ProbeSeries) -> Iterator[DomainAccuracy]:
    """Yield the domain matrix of `series` by training domain and then by test domain."""
    for training_domain, test_domain in product(series.domains, repeat=2):
        yield DomainAccuracy(
            **_get_coordinates(series),
            training_domain=training_domain,
            test_domain=test_domain,
            passes_accuracy_gate=series.is_accurate_on(training_domain),
            accuracy=series.compute_domain_accuracy(training_domain, test_domain),
        )


def _compute_cell_statistic(
    cell: CellKey, metric: TransferMetric, series_by_key: Mapping[SeriesKey, ProbeSeries]
) -> JackknifeStatistic:
    series = series_by_key[cell.concept, cell.model, cell.pooling, cell.estimator, cell.layer]
    # A probe at chance has no accuracy to lose, which would count as robustness.
    if metric in ("accuracy_drop", "rotation") and not series.passes_accuracy_gate:
        raise _NotEvaluableError(reasons.CUSTOM_LOW_ACCURACY.format(**vars(cell)))
    if statistic := series.compute_statistic(cell.shift, metric):
        return statistic
    is_unreliable = metric == "rotation" and not series.is_reliable(cell.shift)
    reason = reasons.CUSTOM_LOW_RELIABILITY if is_unreliable else reasons.CUSTOM_TOO_FEW_ROWS
    raise _NotEvaluableError(reason.format(**vars(cell)))


def _compute_family_standard_error(
    plan: BenchmarkPlan, weighted_cells: Sequence[tuple[CellKey, float, JackknifeStatistic]]
) -> float:
    """Return the error of a weighted sum if a family's concepts correlate perfectly, or 0 if none has two.

    Each concept has its own blocks, so the replicates miss the correlation between concepts that share texts.
    """
    terms_by_concept = defaultdict(list)
    for cell, weight, statistic in weighted_cells:
        terms_by_concept[cell.concept].append(weight * statistic.values[1:])
    errors_by_family: dict[str, float] = defaultdict(float)
    for pin in plan.pins.concepts:
        if terms := terms_by_concept.get(pin.name):
            errors_by_family[pin.get_family()] += float(compute_standard_error(np.sum(terms, axis=0)))
    return math.hypot(*errors_by_family.values()) if len(errors_by_family) < len(terms_by_concept) else 0.0


def _compute_hypothesis_statistic(
    hypothesis: CustomHypothesis, plan: BenchmarkPlan, series_by_key: Mapping[SeriesKey, ProbeSeries]
) -> tuple[JackknifeStatistic | None, str]:
    """Return the statistic and a note. Averaging only the measurable cells would select on the outcome."""
    cells, subtracted_cells = list_selected_cells(hypothesis, get_benchmark(plan), plan.pins)
    try:
        statistics = {
            cell: _compute_cell_statistic(cell, hypothesis.metric, series_by_key)
            for cell in (*cells, *subtracted_cells)
        }
    except _NotEvaluableError as error:
        return None, error.args[0]
    statistic = JackknifeStatistic.average([statistics[cell] for cell in cells])
    if subtracted_cells:
        statistic -= JackknifeStatistic.average([statistics[cell] for cell in subtracted_cells])
    weighted_cells = [
        (cell, sign / len(cells), statistics[cell])
        for sign, signed_cells in ((1, cells), (-1, subtracted_cells))
        for cell in signed_cells
    ]
    family_error = _compute_family_standard_error(plan, weighted_cells)
    statistic = replace(statistic, min_standard_error=max(statistic.min_standard_error, family_error))
    return statistic, reasons.CUSTOM_CELL_COUNT.format(count=len(cells)) if len(cells) > 1 else ""


def _evaluate_custom_hypotheses(
    plan: BenchmarkPlan, series_by_key: Mapping[SeriesKey, ProbeSeries]
) -> Iterator[HypothesisOutcome]:
    has_held_out_concepts = any(pin.role == "held_out" for pin in plan.pins.concepts)  # A pilot has none.
    hypotheses = (plan.hypotheses.custom or []) if has_held_out_concepts else []
    tail = compute_tail(len(hypotheses), plan.hypotheses.alpha, plan.hypotheses.confidence)
    results = [_compute_hypothesis_statistic(hypothesis, plan, series_by_key) for hypothesis in hypotheses]
    p_values = [
        round_significant_digits(
            statistic.compute_p_value(hypothesis.threshold, is_greater=hypothesis.direction == "greater")
        )
        if statistic
        else None
        for hypothesis, (statistic, _) in zip(hypotheses, results, strict=True)
    ]
    for hypothesis, (statistic, note), p, p_holm in zip(
        hypotheses, results, p_values, apply_holm_correction(p_values), strict=True
    ):
        member = build_member(
            hypothesis.id,
            statistic.estimate if statistic else None,
            statistic.compute_interval(tail) if statistic else None,
            threshold=hypothesis.threshold,
            unit=hypothesis.metric + (" difference" if hypothesis.minus else ""),
            supported_if="above" if hypothesis.direction == "greater" else "below",
            p=p,
            p_holm=p_holm,
        )
        description = reasons.CUSTOM_DIFFERENCE if hypothesis.minus else reasons.CUSTOM_MEAN
        outcome = combine_members(
            hypothesis.id, [member], "all", statistic=description.format(metric=hypothesis.metric), note=note
        )
        yield outcome.model_copy(update={"title": hypothesis.title})


def add_transfer_results(
    summary: BenchmarkSummary, plan: BenchmarkPlan, rows: Sequence[ReplicateRow]
) -> BenchmarkSummary:
    """Add everything that follows from jackknife replicates to a summary.

    Args:
        summary: The summary of the other rows.
        plan: The frozen plan.
        rows: Every replicate row of the plan's grid, in any order.

    Returns:
        A copy with `transfer`, `domain_matrix` and the custom hypotheses' outcomes.
    """
    class_counts = {pin.name: len(pin.classes) for pin in plan.pins.concepts}
    series_by_key = _build_series(rows, class_counts, get_benchmark(plan).protocol)
    distinct_series = [
        series for key, series in series_by_key.items() if key[-1] != SELECTED_LAYER or len(series.rows) > 1
    ]
    tail = compute_tail(1, plan.hypotheses.alpha, plan.hypotheses.confidence)
    return summary.model_copy(
        update={
            "hypotheses": [*summary.hypotheses, *_evaluate_custom_hypotheses(plan, series_by_key)],
            "transfer": [
                estimates for series in distinct_series for estimates in iter_estimates(series, tail)
            ],
            "domain_matrix": [
                entry for series in distinct_series for entry in iter_domain_accuracies(series)
            ],
        }
    )
