"""The alignment experiment's figures, with one panel or row per pool and reward model."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import ceil
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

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
from probeshift.experiments.components import Components
from probeshift.experiments.private_best_of_n.analysis.summary import (
    AlignmentSummary,
    BudgetSummary,
    PoolRecord,
    ScalingSummary,
)
from probeshift.experiments.private_best_of_n.records import GAUSSIAN_ABLATION
from probeshift.experiments.private_best_of_n.report.summary_tables import (
    describe_delta_rules,
    select_stored_names,
)
from probeshift.experiments.private_best_of_n.simulator import get_display_name

_MAX_PANELS, _MAX_ROWS, _MAX_TICKS = 15, 20, 6


def _list_panel_labels(pairs: Sequence[PoolRecord]) -> list[tuple[str, ...]]:
    """Return each panel's labels, omitting the pool if all panels have the same one."""
    has_single_pool = len({pair.pool for pair in pairs}) == 1
    return [(pair.reward_model,) if has_single_pool else (pair.pool, pair.reward_model) for pair in pairs]


def _build_caption(text: str, pairs: Sequence[PoolRecord]) -> str:
    pools = list(dict.fromkeys(pair.pool for pair in pairs))
    return f"{text} Simulated on {', '.join(pools)}, and not private."


def _filter_rows(rows: Sequence[Any], pair: PoolRecord, mechanism: str) -> list[Any]:
    key = (pair.pool, pair.reward_model, mechanism)
    return [row for row in rows if (row.pool, row.reward_model, row.mechanism) == key]


def _plot_series(axes: Axes, rows: Sequence[Any], x: str, y: str, style_index: int, suffix: str = "") -> None:
    rows = sorted(rows, key=lambda row: getattr(row, x))
    if not rows:
        return
    x_values = [getattr(row, x) for row in rows]
    label = (
        "Gaussian noise" if rows[0].mechanism == GAUSSIAN_ABLATION else get_display_name(rows[0].mechanism)
    )
    style = get_series_style(style_index)
    lower, upper = zip(*(getattr(row, f"{y}_interval") for row in rows), strict=True)
    if len(rows) > 1:
        axes.fill_between(x_values, lower, upper, color=style["color"], alpha=0.1, linewidth=0)
    else:
        axes.vlines(x_values, lower, upper, color=style["color"], alpha=0.4)
    axes.plot(x_values, [getattr(row, y) for row in rows], label=label + suffix, markersize=2.5, **style)


def _set_log_axis(axes: Axes, values: Sequence[float], name: str) -> None:
    """Use a log scale with plain tick labels, since the default labels need mathtext."""
    ticks = sorted(set(values))
    ticks = ticks[:: ceil(len(ticks) / _MAX_TICKS)]
    axes.set(xscale="log", xlabel=name)
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()


def _plot_base_policy(axes: Axes, value: float | None) -> None:
    if value is not None:
        axes.axhline(value, color=GRAY, linewidth=0.7, label="base policy")


def _draw_curve_panel(
    summary: AlignmentSummary, mechanisms: Sequence[str], measure: str, axes: Axes, pair: ScalingSummary
) -> None:
    for index, mechanism in enumerate(mechanisms):
        _plot_series(axes, _filter_rows(summary.curves, pair, mechanism), "n", measure, index)
    _plot_base_policy(axes, getattr(pair, f"base_{measure}"))
    n_values = [row.n for row in summary.curves]
    if max(n_values) > pair.smallest_pool:
        start = max(pair.smallest_pool, min(n_values))
        axes.axvspan(start, max(n_values), color="#f0f0f0", zorder=0, label="n above the pool size")
    _set_log_axis(axes, n_values, "candidates, n")
    axes.set_ylabel(measure.replace("_", " "))


def _draw_sweep_panel(
    summary: AlignmentSummary, mechanisms: Sequence[str], axes: Axes, pair: ScalingSummary
) -> None:
    """Draw each swept mechanism as a curve, and each non-private mechanism as a level."""
    private_mechanisms = {row.mechanism for row in summary.budget.spending}
    for index, mechanism in enumerate([*mechanisms, GAUSSIAN_ABLATION]):
        rows = [
            row for row in _filter_rows(summary.sweeps, pair, mechanism) if row.beta is None or row.best_beta
        ]
        suffix = ", best beta on dev" if any(row.best_beta for row in rows) else ""
        _plot_series(axes, rows, "sigma", "accuracy", index, suffix)
        for row in _filter_rows(summary.curves, pair, mechanism):
            if row.n == summary.budget.deploy_n and mechanism not in private_mechanisms:
                color, label = get_series_style(index)["color"], get_display_name(mechanism)
                axes.axhline(row.accuracy, color=color, linestyle="-.", linewidth=0.8, label=label)
    _plot_base_policy(axes, pair.base_accuracy)
    _set_log_axis(axes, [row.sigma for row in summary.sweeps], "noise, sigma")
    axes.set_ylabel("accuracy")


def _get_column_count(panel_count: int) -> int:
    return 2 if panel_count == 4 else min(panel_count, 3)


def _draw_panels(
    draw: Callable[[Axes, ScalingSummary], None], pairs: Sequence[ScalingSummary], figure: Figure
) -> None:
    column_count = _get_column_count(len(pairs))
    for index, (pair, names) in enumerate(zip(pairs, _list_panel_labels(pairs), strict=True)):
        first_axes = figure.axes[0] if index else None
        axes = figure.add_subplot(ceil(len(pairs) / column_count), column_count, index + 1, sharey=first_axes)
        draw(axes, pair)
        axes.set_title("\n".join(format_label(name, 96 // column_count, 2) for name in names), size=7)
        if index % column_count:
            axes.set_ylabel("")
            axes.tick_params(labelleft=False)
        if index + column_count < len(pairs):
            axes.set_xlabel("")
    add_shared_legend(figure)


def _build_panel_figures(
    name: str, caption: str, summary: AlignmentSummary, draw: Callable[[Axes, ScalingSummary], None]
) -> Iterator[FigureBlock]:
    measured_pairs = {(row.pool, row.reward_model) for row in summary.curves}
    pairs = [row for row in summary.scaling if (row.pool, row.reward_model) in measured_pairs]
    for page_name, page in paginate_items(name, pairs, _MAX_PANELS):
        height = 1.5 * ceil(len(page) / _get_column_count(len(page))) + 1.3
        yield FigureBlock(page_name, _build_caption(caption, page), height, partial(_draw_panels, draw, page))


def build_curve_figures(summary: AlignmentSummary, components: Components) -> Iterator[FigureBlock]:
    """Yield the plots of accuracy and proxy reward against n."""
    for measure in ("accuracy", "proxy_reward"):
        measure_label = measure.replace("_", " ")
        caption = (
            f"Held-out {measure_label} against n at the frozen noise, with bootstrap intervals over prompts."
        )
        draw = partial(_draw_curve_panel, summary, components.mechanisms, measure)
        yield from _build_panel_figures(f"scaling-{measure.replace('_', '-')}", caption, summary, draw)


def build_sigma_sweep_figures(summary: AlignmentSummary, components: Components) -> Iterator[FigureBlock]:
    """Yield the plots of accuracy against the noise scale, if the study has sweeps."""
    if summary.sweeps:
        caption = f"Held-out accuracy against the noise, at n = {summary.budget.deploy_n}."
        yield from _build_panel_figures(
            "sigma-sweep", caption, summary, partial(_draw_sweep_panel, summary, components.mechanisms)
        )


def _draw_budget(
    summary: BudgetSummary, components: Components, pairs: Sequence[PoolRecord], figure: Figure
) -> None:
    mechanisms = select_stored_names(components.mechanisms, (row.mechanism for row in summary.spending))
    rules = select_stored_names(components.accounting_rules, (row.rule for row in summary.spending))
    panels = figure.subplots(1, len(mechanisms), sharey=True, squeeze=False)[0]
    for axes, mechanism in zip(panels, mechanisms, strict=True):
        set_row_labels(axes, [": ".join(names) for names in _list_panel_labels(pairs)])
        for row_index, pair in enumerate(pairs):
            for row in _filter_rows(summary.spending, pair, mechanism):
                rule_index = rules.index(row.rule)
                style = get_series_style(rule_index) | {"linestyle": "none"}
                y = row_index + 0.75 * ((rule_index + 0.5) / len(rules) - 0.5)
                axes.plot(row.queries_range, [y, y], color=style["color"])
                label = (
                    row.rule
                    + (" (frozen)" if row.rule == summary.rule else "")
                    + (", at least" if row.capped else "")
                )
                axes.plot(row.queries, y, label=label, fillstyle="none" if row.capped else "full", **style)
        axes.update_datalim([(0, 0)])
        axes.autoscale(axis="x")
        axes.set_xlabel("queries answered")
        axes.set_title(
            f"{get_display_name(mechanism)}\n"
            f"epsilon {summary.epsilon:g} ({summary.sensitivity_basis} sensitivity)"
        )
    add_shared_legend(figure)


def build_budget_figures(summary: BudgetSummary, components: Components) -> Iterator[FigureBlock]:
    """Yield the plots of queries answered under each accounting rule."""
    pairs = list({(row.pool, row.reward_model): row for row in summary.spending}.values())
    caption = (
        "Queries answered before the budget is exhausted, under each accounting rule: the mean and the range over "
        f"seeds. {describe_delta_rules(summary, components)}"
    )
    for name, page in paginate_items("budget", pairs, _MAX_ROWS):
        yield FigureBlock(
            name,
            _build_caption(caption, page),
            2 * ROW_HEIGHT_INCHES * len(page) + 1.2,
            partial(_draw_budget, summary, components, page),
        )
