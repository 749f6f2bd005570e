"""Figures of single concepts: accuracy by domain, metrics against layer, and the domain matrix."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probeshift.data.shifts import IN_DISTRIBUTION, get_shift_type
from probeshift.document.blocks import FigureBlock
from probeshift.document.drawing import (
    GRAY,
    add_shared_legend,
    format_label,
    get_series_style,
    paginate_items,
    set_row_labels,
)
from probeshift.experiments.probe_stability.analysis.summary import CellSummary
from probeshift.experiments.probe_stability.estimators.registry import get_estimator_display_name
from probeshift.experiments.probe_stability.transfer.settings import SELECTED_LAYER
from probeshift.experiments.probe_stability.transfer.summary import (
    DomainAccuracy,
    SeriesRecord,
    TransferEstimates,
    select_headline_layer,
)
from probeshift.stats.estimate import Estimate
from probeshift.text import format_number

_PANELS_PER_PAGE = 4
_MAX_ANNOTATED_DOMAINS = 10
_MIN_AXIS_RANGE = 0.1
_LAYER_METRIC_LABELS = {"accuracy": "balanced accuracy", "auroc": "AUROC", "rotation": "rotation"}
_MASK_NOTE = "A probe that failed the accuracy gate is masked."


def _group_records[Record](records: Iterable[Record], *keys: str) -> dict[tuple[object, ...], list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[tuple(getattr(record, key) for key in keys)].append(record)
    return groups


def _describe_headline_layer(records: Sequence[SeriesRecord]) -> str:
    is_selected = records[0].layer == SELECTED_LAYER
    return " Each seed uses the layer with the best cross-validated training accuracy." if is_selected else ""


def _format_domain(domain: str) -> str:
    return "in distribution" if domain == IN_DISTRIBUTION else domain


def _format_probe(record: SeriesRecord | CellSummary) -> str:
    return f"{get_estimator_display_name(record.estimator)}, {record.pooling} pooling"


def _format_title(*parts: str, width: int = 44) -> str:
    return "\n".join(format_label(part, width) for part in parts)


def _get_field_name(domain: str, metric: str) -> str:
    if metric == "rotation":
        return metric
    return f"id_{metric}" if domain == IN_DISTRIBUTION else f"ood_{metric}"


def _get_domain_estimate(estimates: TransferEstimates, metric: str) -> Estimate | None:
    """Return `accuracy`, `auroc` or `rotation` on the domain of `estimates`, or None if it is masked."""
    return (
        getattr(estimates, _get_field_name(estimates.shift, metric))
        if estimates.passes_accuracy_gate
        else None
    )


def _draw_panels[Panel](
    draw_panel: Callable[[Axes, Panel], None], panels: Sequence[Panel], figure: Figure
) -> None:
    column_count = min(2, len(panels))
    for index, panel in enumerate(panels, 1):
        draw_panel(figure.add_subplot(ceil(len(panels) / column_count), column_count, index), panel)
    if any(axes.get_legend_handles_labels()[0] for axes in figure.axes):
        add_shared_legend(figure)


def _draw_domain_accuracy(axes: Axes, records: Sequence[TransferEstimates]) -> None:
    domains = list(dict.fromkeys(record.shift for record in records))
    probes = _group_records(records, "estimator", "pooling").values()
    for probe_index, probe_records in enumerate(probes):
        style: dict[str, Any] = get_series_style(probe_index) | {"linestyle": "none"}
        offset = 0.8 * ((probe_index + 0.5) / len(probes) - 0.5)
        axes.plot([], [], label=_format_probe(probe_records[0]), **style)
        for record in probe_records:
            y = domains.index(record.shift) + offset
            if estimate := _get_domain_estimate(record, "accuracy"):
                axes.plot(estimate.interval, [y, y], color=style["color"])
                axes.plot(estimate.estimate, y, **style)
            else:
                text = "not measurable" if record.passes_accuracy_gate else "masked: at chance"
                axes.text(
                    0.12,
                    y,
                    text,
                    color=style["color"],
                    size=6,
                    ha="left",
                    va="center",
                    transform=axes.get_yaxis_transform(),
                )
    axes.axvline(records[0].chance_accuracy, color=GRAY, linewidth=0.6, linestyle=":")
    set_row_labels(axes, list(map(_format_domain, domains)))
    axes.set_xlim(min(axes.get_xlim()[0], records[0].chance_accuracy - 0.03), 1.01)
    axes.set(xlabel="balanced accuracy", title=_format_title(records[0].concept, records[0].model, width=32))


def build_domain_accuracy_figures(transfer: Sequence[TransferEstimates]) -> Iterator[FigureBlock]:
    """Yield the plots of accuracy in distribution and under each named shift, one panel per concept and model."""
    records = select_headline_layer(transfer)
    panels = list(_group_records(records, "concept", "model").values())
    for name, page in paginate_items("domain-accuracy", panels, _PANELS_PER_PAGE):
        caption = (
            "Accuracy in distribution and under each shift, with jackknife intervals. The dotted line is chance."
            f"{_describe_headline_layer(records)} {_MASK_NOTE}"
        )
        panel_height = min(4.0, 0.9 + max(0.9, 0.13 * max(map(len, page))))
        yield FigureBlock(
            name,
            caption,
            panel_height * ceil(len(page) / 2) + 0.4,
            partial(_draw_panels, _draw_domain_accuracy, page),
        )


@dataclass(frozen=True)
class _LayerCurves:
    """One row of the layer figure."""

    title: str
    layers: list[int]
    estimates: dict[str, dict[str, list[Estimate | None]]]
    """By metric and then by domain, one per layer."""
    masked_layers: list[int]
    chance_accuracy: float | None = None


def _draw_layer_curves(rows: Sequence[_LayerCurves], figure: Figure) -> None:
    subfigures = figure.subfigures(len(rows), 1, squeeze=False)[:, 0]
    for subfigure, curves in zip(subfigures, rows, strict=True):
        subfigure.suptitle(format_label(curves.title, 100), size=8)
        panels = subfigure.subplots(1, len(_LAYER_METRIC_LABELS), sharex=True)
        baselines = {"accuracy": curves.chance_accuracy, "auroc": 0.5, "rotation": 0.0}
        span = curves.layers[-1] - curves.layers[0]
        for axes, (metric, label) in zip(panels, _LAYER_METRIC_LABELS.items(), strict=True):
            for index, (domain, estimates) in enumerate(curves.estimates[metric].items()):
                # Offset each series, so that overlapping intervals stay visible.
                x = np.array(curves.layers) + 0.08 * span * (
                    (index + 0.5) / len(curves.estimates[metric]) - 0.5
                )
                values = [(item.estimate, *item.interval) if item else (np.nan,) * 3 for item in estimates]
                y, lower, upper = np.array(values).T
                style = get_series_style(index)
                axes.vlines(x, lower, upper, color=style["color"], linewidth=0.7)
                axes.plot(x, y, label=f" {format_label(_format_domain(domain), 20)}", **style)
            for layer in curves.masked_layers:
                axes.text(
                    layer,
                    0.5,
                    "at chance",
                    color=GRAY,
                    size=6,
                    rotation=90,
                    ha="center",
                    va="center",
                    transform=axes.get_xaxis_transform(),
                )
            if not any(map(any, curves.estimates[metric].values())):
                axes.set_yticks([])
                if not curves.masked_layers:
                    axes.text(
                        0.5, 0.5, "not measurable", color=GRAY, size=6, ha="center", transform=axes.transAxes
                    )
            elif (baseline := baselines[metric]) is not None:
                axes.axhline(baseline, color=GRAY, linewidth=0.6, linestyle=":")
                axes.set_ylim(top=max(axes.get_ylim()[1], baseline + _MIN_AXIS_RANGE))
            axes.set_xticks(curves.layers[:: ceil(len(curves.layers) / 8)])
            axes.set(
                xlabel="layer", ylabel=label, xlim=(curves.layers[0] - span / 8, curves.layers[-1] + span / 8)
            )
        subfigure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", fontsize=6.5)


def _build_concept_curves(records: Sequence[TransferEstimates]) -> _LayerCurves:
    first, records_by_domain = records[0], _group_records(records, "shift")
    gates = {record.layer: record.passes_accuracy_gate for record in records if isinstance(record.layer, int)}
    return _LayerCurves(
        f"{first.concept} in {first.model}: {_format_probe(first)}",
        list(gates),
        {
            metric: {
                domain_records[0].shift: [_get_domain_estimate(record, metric) for record in domain_records]
                for domain_records in records_by_domain.values()
            }
            for metric in _LAYER_METRIC_LABELS
        },
        [layer for layer, passes in gates.items() if not passes],
        first.chance_accuracy,
    )


def _average_by_layer(
    series: Iterable[Sequence[CellSummary]], field: str, layer_count: int
) -> list[Estimate | None]:
    """Average the elements of `series` that are usable at every layer, so that all layers have the same cells."""
    values = [[None if cell.is_at_chance else getattr(cell, field) for cell in cells] for cells in series]
    means = [fmean(column) for column in zip(*(row for row in values if None not in row), strict=True)]
    return [Estimate(mean, mean, mean) for mean in means] or [None] * layer_count


def _build_mean_curves(cells: Sequence[CellSummary]) -> _LayerCurves:
    layers = sorted({cell.layer for cell in cells if cell.layer})
    series = list(_group_records(cells, "concept", "shift").values())
    series_by_domain = {IN_DISTRIBUTION: series}
    for shift_cells in sorted(series, key=lambda shift_cells: shift_cells[0].shift):
        series_by_domain.setdefault(get_shift_type(shift_cells[0].shift), []).append(shift_cells)
    estimates = {
        metric: {
            domain: _average_by_layer(
                [] if (metric, domain) == ("rotation", IN_DISTRIBUTION) else domain_series,
                _get_field_name(domain, metric),
                len(layers),
            )
            for domain, domain_series in series_by_domain.items()
        }
        for metric in _LAYER_METRIC_LABELS
    }
    return _LayerCurves(f"{cells[0].model}: {_format_probe(cells[0])}", layers, estimates, [])


def _paginate_curves(name: str, caption: str, curves: Iterable[_LayerCurves]) -> Iterator[FigureBlock]:
    for page_name, page in paginate_items(
        name, [row for row in curves if len(row.layers) > 1], _PANELS_PER_PAGE
    ):
        yield FigureBlock(page_name, caption, 1.75 * len(page), partial(_draw_layer_curves, page))


def build_layer_figures(transfer: Sequence[TransferEstimates]) -> Iterator[FigureBlock]:
    """Yield the plots of each concept's metrics against layer, if the grid has several layers."""
    fixed_layer_records = (record for record in transfer if record.layer != SELECTED_LAYER)
    groups = _group_records(fixed_layer_records, "concept", "model", "estimator", "pooling").values()
    caption = (
        "Accuracy, AUROC and rotation against layer, with jackknife intervals. The dotted line is chance, "
        f"or no rotation. {_MASK_NOTE} A gap in rotation is not measurable."
    )
    return _paginate_curves("layers", caption, map(_build_concept_curves, groups))


def build_layer_mean_figures(cells: Sequence[CellSummary]) -> Iterator[FigureBlock]:
    """Yield the plots of the held-out means against layer, if the grid has several layers."""
    held_out = (cell for cell in cells if cell.role == "held_out")
    groups = _group_records(held_out, "model", "estimator", "pooling").values()
    caption = (
        "Accuracy, AUROC and rotation against layer, by shift type: the mean over the held-out concepts and shifts "
        "that pass the accuracy gate and are measurable at every layer."
    )
    return _paginate_curves("layer-means", caption, map(_build_mean_curves, groups))


def _draw_domain_matrix(axes: Axes, entries: Sequence[DomainAccuracy]) -> None:
    first, domains = entries[0], list(dict.fromkeys(entry.test_domain for entry in entries))
    values = [entry.accuracy if entry.passes_accuracy_gate else None for entry in entries]
    grid = np.array(values, dtype=float).reshape(len(domains), len(domains))
    chance, positions = first.chance_accuracy, np.arange(len(domains)) + 0.5
    axes.set_facecolor("#dddddd")
    mesh = axes.pcolormesh(grid, cmap="RdBu", vmin=2 * chance - 1, vmax=1, edgecolors="white", linewidth=0.5)
    if len(domains) <= _MAX_ANNOTATED_DOMAINS:
        for (row, column), value in np.ndenumerate(grid):
            text = "-" if np.isnan(value) else format_number(value, 2)
            color = "white" if abs(value - chance) > 0.6 * (1 - chance) else "black"
            axes.text(
                column + 0.5, row + 0.5, text, ha="center", va="center", size=6, color=color, in_layout=False
            )
    else:
        axes.figure.colorbar(mesh, ax=axes)
    labels = [format_label(_format_domain(domain), 20) for domain in domains]
    axes.set_xticks(positions, labels, rotation=30, ha="right", rotation_mode="anchor")
    axes.set_yticks(positions, labels)
    axes.set(xlabel="tested on", ylabel="trained on", ylim=(len(domains), 0))
    axes.set_title(_format_title(first.concept, first.model, _format_probe(first), width=34), size=7)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def build_domain_matrix_figures(matrix: Sequence[DomainAccuracy]) -> Iterator[FigureBlock]:
    """Yield the train-domain by test-domain matrices, one panel per concept, model, estimator and pooling."""
    entries = select_headline_layer(matrix)
    groups = _group_records(entries, "concept", "model", "estimator", "pooling").values()
    for name, page in paginate_items(
        "domain-matrix", [group for group in groups if len(group) > 1], _PANELS_PER_PAGE
    ):
        caption = (
            "Balanced accuracy of a probe trained on one domain and tested on the held-out groups of each. White is "
            f"chance.{_describe_headline_layer(entries)} A gray row failed the accuracy gate or is not measurable."
        )
        yield FigureBlock(
            name, caption, 2.7 * ceil(len(page) / 2), partial(_draw_panels, _draw_domain_matrix, page)
        )
