"""The concept-by-shift heat map, for one model, site, estimator and metric at a time."""

from collections import Counter
from itertools import groupby
from operator import attrgetter, itemgetter

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal
from textual.widgets import Static

from probeshift.experiments.probe_stability.analysis.summary import BenchmarkSummary, CellSummary
from probeshift.experiments.probe_stability.config import METRIC_DISPLAY_NAMES
from probeshift.experiments.probe_stability.estimators.registry import get_estimator_display_name
from probeshift.experiments.probe_stability.predictors.registry import get_predictor_display_name
from probeshift.text import format_number
from probeshift_tui.formatting import (
    align_right,
    build_column_table,
    build_key_value_table,
    format_muted,
    format_plain,
)
from probeshift_tui.screens.dialog import MessageDialog
from probeshift_tui.widgets.option_switcher import OptionSwitcher
from probeshift_tui.widgets.results.heat_grid import HeatCell, HeatGrid
from probeshift_tui.widgets.results.view import ResultsView
lazy from probeshift.models.config import Pooling

_HEAT_MAP_METRICS = ("rotation", "accuracy_drop", "rotation_raw", "flip_rate")
_MIN_WIDTH_FOR_DETAILS = 130
_COMPARISON_METRICS = ("id_accuracy", "accuracy_drop", "rotation")


def _get_unmasked_value(cell: CellSummary, metric: str) -> float | None:
    return None if cell.is_at_chance else getattr(cell, metric)


class HeatMapView(ResultsView):
    """A heat grid with option switchers, and the selected cell's details in wide windows."""

    HELP = """
    Each cell is one concept under one shift, averaged over seeds. A warmer cell, with a taller bar, is a less
    stable probe. The scale is the same for every model and estimator. n/m is not measurable or a probe at
    chance, and opening the cell says why. Dev concepts count toward no verdict.
    """
    DEFAULT_CSS = """
    HeatMapView {
        #switchers { height: 1; padding: 0 1; }
        HeatGrid { width: 1fr; overflow: auto auto; }
        #details { width: 72; height: 100%; }
        #legend { padding: 0 1; }
    }
    """
    BINDINGS = [
        Binding("t", "next_option(0)", "Metric", show=False, tooltip="Show the next metric"),
        Binding("m", "next_option(1)", "Model", show=False, tooltip="Show the next model"),
        Binding("p", "next_option(2)", "Estimator", show=False, tooltip="Show the next estimator"),
        Binding("l", "next_option(3)", "Layer", show=False, tooltip="Show the next layer and pooling"),
    ]

    def __init__(self, summary: BenchmarkSummary) -> None:
        super().__init__()
        self._probes = summary.probes
        sites = sorted({(cell.model, cell.layer, cell.pooling) for cell in summary.cells})
        self._sites_by_model = {model: list(group) for model, group in groupby(sites, itemgetter(0))}
        self._cells = {
            (cell.concept, cell.shift, (cell.model, cell.layer, cell.pooling), cell.estimator): cell
            for cell in summary.cells
        }
        roles = {cell.concept: cell.role for cell in summary.cells}
        self._concepts = sorted(roles, key=lambda concept: (roles[concept] == "dev", concept))
        # Sort shifts by frequency, so that the initially visible columns are the most populated.
        shift_counts = Counter(cell.shift for cell in summary.cells)
        self._shifts = sorted(shift_counts, key=lambda shift: (-shift_counts[shift], shift))
        self._models = list(dict.fromkeys(cell.model for cell in summary.cells))
        self._estimators = list(dict.fromkeys(cell.estimator for cell in summary.cells))
        self._max_values = {
            name: max(_get_unmasked_value(cell, name) or 0.0 for cell in summary.cells)
            for name in _HEAT_MAP_METRICS
        }
        self._switchers = (
            OptionSwitcher(
                "t",
                [METRIC_DISPLAY_NAMES[name] for name in _HEAT_MAP_METRICS],
                _HEAT_MAP_METRICS.index(summary.target),
            ),
            OptionSwitcher("m", self._models, max_width=28),
            OptionSwitcher("p", [get_estimator_display_name(name) for name in self._estimators]),
            OptionSwitcher("l", self._list_site_labels(self._models[0])),
        )
        self._switchers[3].display = len(sites) > len(self._models)
        names = [concept + (" (dev)" if roles[concept] == "dev" else "") for concept in self._concepts]
        self._grid = HeatGrid(names, self._shifts, self._get_heat_cell)
        self._details, self._legend = Static(id="details", classes="card"), Static(id="legend")

    def _list_site_labels(self, model: str) -> list[str]:
        return [f"layer {layer}, {pooling}" for _, layer, pooling in self._sites_by_model[model]]

    def _get_site(self, model: str) -> tuple[str, int | None, Pooling | None]:
        return self._sites_by_model[model][self._switchers[3].index]

    def compose(self) -> ComposeResult:
        yield Horizontal(*self._switchers, id="switchers")
        yield Horizontal(self._grid, self._details)
        yield self._legend

    @property
    def _metric(self) -> str:
        return _HEAT_MAP_METRICS[self._switchers[0].index]

    def _get_summary(self, row: int, column: int) -> CellSummary | None:
        model, estimator = self._models[self._switchers[1].index], self._estimators[self._switchers[2].index]
        return self._cells.get((self._concepts[row], self._shifts[column], self._get_site(model), estimator))

    def _get_heat_cell(self, row: int, column: int) -> HeatCell | None:
        if (cell := self._get_summary(row, column)) is None:
            return None
        value, max_value = _get_unmasked_value(cell, self._metric), self._max_values[self._metric]
        return HeatCell(value, max(value or 0.0, 0.0) / max_value if max_value > 0 else 0.0)

    def _build_details(self) -> tuple[str, RenderableType]:
        """Return the heading and body that describe the selected cell."""
        heading = f"{self._concepts[self._grid.row]} under {self._shifts[self._grid.column]}"
        cell = self._get_summary(self._grid.row, self._grid.column)
        if cell is None:
            return heading, format_muted("This concept has no such shift, so the plan has no such cell.")
        get_probe_key = attrgetter("concept", "model", "layer", "pooling", "estimator")
        probe = next((probe for probe in self._probes if get_probe_key(probe) == get_probe_key(cell)), None)
        predictor_values = probe.predictors.items() if probe else ()
        metrics_table = build_column_table(["Ground truth", " ", "Predictors"], [], column_gap=1)
        metrics_table.add_row(
            build_key_value_table(
                (label, align_right(format_number(getattr(cell, name))))
                for name, label in METRIC_DISPLAY_NAMES.items()
            ),
            "  ",
            build_key_value_table(
                (get_predictor_display_name(name), align_right(format_number(value)))
                for name, value in predictor_values
            ),
        )
        related_cells = (
            other
            for model in self._models
            for estimator in self._estimators
            if (other := self._cells.get((cell.concept, cell.shift, self._get_site(model), estimator)))
        )
        comparison_table = build_column_table(
            ["Model", "Estimator", "ID accuracy", "Drop", "Rotation"],
            (
                [
                    related.model,
                    get_estimator_display_name(related.estimator),
                    *(format_number(getattr(related, name)) for name in _COMPARISON_METRICS),
                ]
                for related in related_cells
            ),
        )
        role = "dev" if cell.role == "dev" else "held out"
        reason = [format_plain(f"Rotation is not measurable: {cell.reason}", "yellow")] if cell.reason else []
        if cell.is_at_chance:
            reason.append(
                format_plain("Masked in the map: a probe at chance has no accuracy to lose.", "yellow")
            )
        site = f"layer {cell.layer}, {cell.pooling}, " if self._switchers[3].display else ""
        return heading, Group(
            format_plain(f"{cell.model}, {site}{get_estimator_display_name(cell.estimator)}, {role}"),
            *reason,
            Text(),
            metrics_table,
            Text(),
            comparison_table,
        )

    def on_heat_grid_moved(self) -> None:
        self._details.display = self.window_width >= _MIN_WIDTH_FOR_DETAILS
        if self._details.display:
            heading, body = self._build_details()
            self._details.border_title = format_plain(heading)
            self._details.update(body)

    def update_content(self) -> None:
        self._switchers[3].options = self._list_site_labels(self._models[self._switchers[1].index])
        self._switchers[3].refresh(layout=True)
        scale = f"0 ▁▂▃▄▅▆▇█ {format_number(self._max_values[self._metric], 2)}"
        self._legend.update(
            format_muted(f"{scale}: less stable    n/m not measurable or at chance    · no such shift")
        )
        self._grid.refresh()
        self.on_heat_grid_moved()

    def on_heat_grid_opened(self) -> None:
        self.app.push_screen(MessageDialog(*self._build_details()))

    def action_next_option(self, switcher_index: int) -> None:
        self._switchers[switcher_index].select_next()
