"""The benchmark's figures. A figure without data is omitted."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure

from probeshift.data.shifts import get_shift_type
from probeshift.document.blocks import FigureBlock
from probeshift.document.drawing import (
    GRAY,
    ROW_HEIGHT_INCHES,
    add_shared_legend,
    format_label,
    get_series_style,
    paginate_items,
    set_row_labels,
)
from probeshift.experiments.probe_stability.analysis.summary import (
    BenchmarkSummary,
    CellSummary,
    LeaderboardRow,
    NoShiftAnalysis,
)
from probeshift.experiments.probe_stability.estimators.registry import get_estimator_display_name
from probeshift.experiments.probe_stability.predictors.registry import get_predictor_display_name
from probeshift.experiments.probe_stability.report.summary_tables import list_varying_site_columns
from probeshift.stats.estimate import Estimate
from probeshift.text import format_interval, format_number

_PREDICTOR_KINDS = ("existing", "composite", "other", "control", "oracle")
_MEASURE_LABELS = {
    "accuracy_drop": "accuracy drop",
    "rotation": "rotation",
    "rotation_raw": "raw rotation",
    "rotation_covariance": "covariance rotation",
}
_MAX_COLUMNS, _MAX_CONCEPTS = 12, 36

type Panel = tuple[str, str]
"""A model, and the description of a site, which is empty if the model has only one."""
MeasureMeans = Mapping[tuple[Panel, str, str], float]
"""Means keyed by (panel, concept, shift type)."""


def _draw_leaderboard(
    ranking: Sequence[LeaderboardRow], rows: Sequence[LeaderboardRow], figure: Figure
) -> None:
    row_indices = {row.predictor: row_index for row_index, row in enumerate(ranking)}
    targets = list(dict.fromkeys([ranking[0].target, *(row.target for row in rows)]))
    statistic = "rho" if all(row.raw_rho is None for row in rows) else "partial rho"
    for axes, target in zip(figure.subplots(1, len(targets), sharey=True), targets, strict=True):
        set_row_labels(axes, [get_predictor_display_name(name) for name in row_indices])
        axes.axvline(0, color=GRAY, linewidth=0.6)
        axes.set(xlim=(-1.05, 1.05), xlabel=f"{statistic} with stability")
        axes.set_title(
            _MEASURE_LABELS[target] + ("\n(registered target)" if target == ranking[0].target else "")
        )
        for row in rows:
            if row.target == target and row.rho is not None and row.predictor in row_indices:
                style = get_series_style(_PREDICTOR_KINDS.index(row.kind)) | {"linestyle": "none"}
                row_index = row_indices[row.predictor]
                if row.rho_lower is not None and row.rho_upper is not None:
                    axes.plot([row.rho_lower, row.rho_upper], [row_index, row_index], color=style["color"])
                axes.plot(row.rho, row_index, label=row.kind, **style)
        if ranking[-1].kind == "oracle":
            axes.axhline(len(ranking) - 1.5, color=GRAY, linewidth=0.6, linestyle=":")
    add_shared_legend(figure)


def build_leaderboard_figures(summary: BenchmarkSummary) -> Iterator[FigureBlock]:
    """Yield the plot of each predictor's rho and interval for every target."""
    ranking = sorted(summary.get_overall_ranking(), key=lambda row: row.kind == "oracle")
    rows = [row for row in summary.leaderboard if row.scope == "overall" and row.rho is not None]
    if ranking and rows:
        caption = (
            "Each predictor's rho with stability on held-out concepts, with its interval, for every target. "
            "An empty row is not measurable. The oracle, below the dotted line, reads shifted labels."
        )
        yield FigureBlock(
            "leaderboard",
            caption,
            ROW_HEIGHT_INCHES * len(ranking) + 1,
            partial(_draw_leaderboard, ranking, rows),
        )


def _draw_heat_map(
    means: MeasureMeans, measure: str, models: Sequence[Panel], concepts: Mapping[str, str], figure: Figure
) -> None:
    """Draw one page. The color scale is shared by all pages, and each cell prints its signed value."""
    shift_types = sorted({shift_type for _, _, shift_type in means})
    color_limit = max(0.05, *map(abs, means.values()))
    panels = figure.subplots(1, len(models), sharey=True, squeeze=False)[0]
    for axes, model in zip(panels, models, strict=True):
        grid = np.array(
            [
                [means.get((model, concept, shift_type), np.nan) for shift_type in shift_types]
                for concept in concepts
            ]
        )
        mesh = axes.pcolormesh(
            grid, cmap="RdBu_r", vmin=-color_limit, vmax=color_limit, edgecolors="white", linewidth=0.5
        )
        for (row, column), value in np.ndenumerate(grid):
            text = "-" if np.isnan(value) else format_number(value, 2)
            text_color = "white" if abs(value) > 0.6 * color_limit else "black"
            axes.text(
                column + 0.5,
                row + 0.5,
                text,
                ha="center",
                va="center",
                size=6,
                color=text_color,
                in_layout=False,
            )
        axes.set_xticks(
            np.arange(len(shift_types)) + 0.5, [format_label(shift_type, 16) for shift_type in shift_types]
        )
        axes.tick_params(axis="x", labelrotation=90 if len(models) * len(shift_types) > 6 else 0)
        axes.set_yticks(np.arange(len(concepts)) + 0.5, list(concepts.values()))
        axes.set_ylim(len(concepts), 0)
        model_id, site = model
        parts = (format_label(part, 72 // len(models), 2) for part in model_id.rsplit("/", 1))
        axes.set_title(("/\n".join(parts) + f"\n{site}").strip(), size=7)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.colorbar(mesh, ax=list(panels), label=_MEASURE_LABELS[measure], aspect=35, pad=0.02)


def _get_panel(cell: CellSummary, has_several_sites: bool) -> Panel:
    return cell.model, f"layer {cell.layer}, {cell.pooling}" if has_several_sites else ""


def _compute_means(cells: Sequence[CellSummary], measure: str, has_several_sites: bool) -> MeasureMeans:
    values = defaultdict(list)
    for cell in cells:
        if (value := getattr(cell, measure)) is not None and not cell.is_at_chance:
            values[_get_panel(cell, has_several_sites), cell.concept, get_shift_type(cell.shift)].append(
                value
            )
    return {key: fmean(samples) for key, samples in values.items()}


def build_heat_map_figures(summary: BenchmarkSummary) -> Iterator[FigureBlock]:
    """Yield paginated heat maps of accuracy drop and rotation by concept and shift type."""
    failed_estimators = {row.estimator for row in summary.placebo if not row.passed}
    sorted_cells = sorted(summary.cells, key=lambda cell: (cell.role == "dev", cell.concept))
    concept_labels = {
        cell.concept: format_label(cell.concept, 24) + (" (dev)" if cell.role == "dev" else "")
        for cell in sorted_cells
    }
    sizes = {row.model: (row.family, row.parameters) for row in summary.secondary.by_model}
    has_several_sites = bool(list_varying_site_columns(summary.cells))
    cells_by_model = sorted(
        sorted_cells,
        key=lambda cell: (sizes.get(cell.model, ("", 0)), cell.model, cell.pooling or "", cell.layer or 0),
    )
    models = list(dict.fromkeys(_get_panel(cell, has_several_sites) for cell in cells_by_model))
    for measure in ("accuracy_drop", "rotation"):
        cells = [
            cell for cell in sorted_cells if measure != "rotation" or cell.estimator not in failed_estimators
        ]
        if not (means := _compute_means(cells, measure, has_several_sites)):
            continue
        caption = (
            f"{_MEASURE_LABELS[measure].capitalize()} by concept and shift type: the mean over seeds, named shifts and "
            f"estimators ({', '.join(sorted({cell.estimator for cell in cells}))}), where it is measurable. "
            "A dash marks where it is not, or where every probe failed the accuracy gate."
        )
        models_per_page = min(4, max(1, _MAX_COLUMNS // len({shift_type for _, _, shift_type in means})))
        pages = [
            (page_models, dict(rows))
            for _, page_models in paginate_items("", models, models_per_page)
            for _, rows in paginate_items("", list(concept_labels.items()), _MAX_CONCEPTS)
        ]
        for name, [(page_models, concepts)] in paginate_items(
            f"heat-map-{measure.replace('_', '-')}", pages, 1
        ):
            draw = partial(_draw_heat_map, means, measure, page_models, concepts)
            yield FigureBlock(name, caption, ROW_HEIGHT_INCHES * max(4, len(concepts)) + 1.3, draw)


def _draw_scatter(cells: Sequence[CellSummary], figure: Figure) -> None:
    estimators = sorted({cell.estimator for cell in cells})
    shift_types = sorted({get_shift_type(cell.shift) for cell in cells})
    panels = figure.subplots(1, len(estimators), sharex=True, sharey=True, squeeze=False)[0]
    for axes, estimator in zip(panels, estimators, strict=True):
        for index, shift_type in enumerate(shift_types):
            series_cells = [
                cell
                for cell in cells
                if cell.estimator == estimator and get_shift_type(cell.shift) == shift_type
            ]
            points = np.array([(cell.rotation, cell.accuracy_drop) for cell in series_cells]).reshape(-1, 2)
            style = get_series_style(index) | {
                "linestyle": "none",
                "fillstyle": "none",
                "markeredgewidth": 0.7,
            }
            # The leading space stops matplotlib from hiding a label that starts with an underscore.
            axes.plot(*points.T, label=f" {format_label(shift_type, 28)}", **style)
        axes.axhline(0, color=GRAY, linewidth=0.5)
        axes.axvline(0, color=GRAY, linewidth=0.5)
        axes.set(title=get_estimator_display_name(estimator), xlabel="rotation")
    panels[0].set_ylabel("accuracy drop")
    add_shared_legend(figure)


def build_drop_against_rotation_figures(summary: BenchmarkSummary) -> Iterator[FigureBlock]:
    """Yield the scatter plot of accuracy drop against rotation on held-out concepts."""
    held_out = (cell for cell in summary.cells if cell.role == "held_out")
    if cells := [cell for cell in held_out if cell.rotation is not None and cell.retention is not None]:
        caption = "Accuracy drop against rotation. A point is one held-out concept, shift, model, layer and pooling."
        yield FigureBlock("drop-against-rotation", caption, 2.7, partial(_draw_scatter, cells))


def _format_rho(rho: Estimate | None) -> str:
    return (
        f"rho with stability {format_number(rho.estimate, 2)} {format_interval(rho.interval, 2)}"
        if rho
        else "rho not measurable"
    )


def _draw_no_shift(analyses: Sequence[NoShiftAnalysis], figure: Figure) -> None:
    panels = figure.subplots(2, len(analyses), sharex="col", sharey=True, squeeze=False)
    for (raw_axes, corrected_axes), analysis in zip(panels.T, analyses, strict=True):
        raptor = [point.raptor for point in analysis.points]
        raw_axes.plot(
            raptor,
            [point.rotation_raw for point in analysis.points],
            **get_series_style(1) | {"linestyle": "none"},
        )
        corrected_axes.plot(
            raptor,
            [point.rotation for point in analysis.points],
            **get_series_style(0) | {"linestyle": "none"},
        )
        raw_axes.set_title(
            f"{get_estimator_display_name(analysis.estimator)}\n{_format_rho(analysis.raw)}", size=7
        )
        corrected_axes.set_title(_format_rho(analysis.corrected), size=7)
        corrected_axes.set_xlabel("RAPTOR (resampling stability)")
        corrected_axes.locator_params(axis="x", nbins=4)
        for axes in raw_axes, corrected_axes:
            axes.axhline(0, color=GRAY, linewidth=0.5)
    panels[0, 0].set_ylabel("raw placebo rotation")
    panels[1, 0].set_ylabel("corrected placebo rotation")


def build_no_shift_figures(analyses: Sequence[NoShiftAnalysis]) -> Iterator[FigureBlock]:
    """Yield the scatter plots of RAPTOR against raw and corrected placebo rotation."""
    if measured := [analysis for analysis in analyses if analysis.points]:
        caption = (
            "RAPTOR against placebo rotation, where nothing has shifted; a point is one held-out concept and model. "
            "Stability is low rotation. Any relation here comes from sampling noise, not from a shift."
        )
        yield FigureBlock("no-shift", caption, 4.0, partial(_draw_no_shift, measured))
