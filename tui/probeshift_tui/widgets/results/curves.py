"""Plots of accuracy and proxy reward against the number of candidates."""

import math
from collections.abc import Sequence

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical
from textual.widgets import Static
from textual_plot import HiResMode, NumericAxisFormatter, PlotWidget

from probeshift.experiments.private_best_of_n.analysis.summary import AlignmentSummary, CurveSummary
from probeshift.experiments.private_best_of_n.simulator import get_display_name
from probeshift.text import format_number
from probeshift_tui.formatting import MUTED, align_right, format_muted
from probeshift_tui.widgets.option_switcher import OptionSwitcher
from probeshift_tui.widgets.table import TextTable

# BoN is the baseline, so it is drawn last, on top.
_LINE_STYLES = {
    "itp": ("△", "cyan"),
    "privitp": ("▲", "magenta"),
    "privbon": ("●", "green"),
    "bon": ("○", "yellow"),
}
_DEFAULT_LINE_STYLE = ("◆", "blue")
_METRIC_LABELS = {"accuracy": "Accuracy", "proxy_reward": "Proxy reward"}


def _get_line_style(mechanism: str) -> tuple[str, str]:
    """Return the marker and the color of a mechanism's curve."""
    return _LINE_STYLES.get(mechanism, _DEFAULT_LINE_STYLE)


class _PowerOfTwoFormatter(NumericAxisFormatter):
    """Labels a log2 axis with powers of two."""

    def get_ticks(self, min_: float, max_: float, max_ticks: int = 8) -> list[float]:
        return [
            float(power) for power in range(math.ceil(min_), int(max_) + 1, round((max_ - min_) / 4.5) or 1)
        ]

    def get_labels_for_ticks(self, ticks: Sequence[float]) -> list[str]:
        return [format_number(2**tick, 0) for tick in ticks]


class _Plot(PlotWidget, can_focus=False):
    def on_mount(self) -> None:
        self.margin_top, self.margin_bottom, self.margin_left = 0, 1, 6
        self.set_x_formatter(_PowerOfTwoFormatter())


class CurvesView(Vertical, can_focus=True):
    """Plots each mechanism's curves for one pool and reward model at a time."""

    HELP = """
    The quality of the selected answer as the number of candidates, n, grows. Accuracy is the ground
    truth; proxy reward is the reward model's score. Rising proxy reward with falling accuracy indicates
    reward hacking. Above the pool's size, a curve shows the limit of the pool, not of the policy.
    """
    DEFAULT_CSS = """
    CurvesView {
        #switchers { height: 1; padding: 0 1; }
        #legend { padding: 0 1; }
        #plots { height: 1fr; }
        _Plot { width: 1fr; padding: 0 1 0 0; }
        _Plot > .plot--axis, _Plot > .plot--tick { color: $muted; text-style: none; }
        DataTable { display: none; height: auto; max-height: 33%; }
    }
    .-tall CurvesView DataTable { display: block; }
    """
    SCOPED_CSS = False
    BINDINGS = [
        Binding("m", "next_option", "Reward model", show=False, tooltip="Show the next pool and reward model")
    ]

    def __init__(self, summary: AlignmentSummary) -> None:
        super().__init__()
        self._points_by_source: dict[str, list[CurveSummary]] = {}
        for point in summary.curves:
            self._points_by_source.setdefault(f"{point.pool}: {point.reward_model}", []).append(point)
        self._switcher = OptionSwitcher("m", list(self._points_by_source), max_width=66)

    def compose(self) -> ComposeResult:
        yield Horizontal(self._switcher, id="switchers")
        with Horizontal(id="plots"):
            for metric, title in _METRIC_LABELS.items():
                plot = _Plot(id=metric, classes="card", allow_pan_and_zoom=False)
                plot.border_title = f"{title} against n"
                yield plot
        yield Static(id="legend")
        yield TextTable(cursor_type="row")

    def on_mount(self) -> None:
        self.call_after_refresh(self.on_option_switcher_changed)

    def on_option_switcher_changed(self) -> None:
        if not self.screen.is_current:  # The screen was closed before the first refresh.
            return
        points = self._points_by_source[self._switcher.options[self._switcher.index]]
        curves = {
            name: line
            for name in dict.fromkeys([*_LINE_STYLES, *(point.mechanism for point in points)])
            if (line := [point for point in points if point.mechanism == name])
        }
        for metric in _METRIC_LABELS:
            self._draw_curves(self.query_one(f"#{metric}", _Plot), curves, metric)
        legend = Text("  ").join(
            Text(f"{marker} {get_display_name(name)}", color)
            for name in reversed(curves)
            for marker, color in [_get_line_style(name)]
        )
        if oversized_n := [point.n for point in points if point.above_pool_size]:
            legend += format_muted(f"   n ≥ {min(oversized_n)} exceeds the pool's size")
        self.query_one("#legend", Static).update(legend)
        self._update_table(dict(reversed(curves.items())))

    @staticmethod
    def _draw_curves(plot: PlotWidget, curves: dict[str, list[CurveSummary]], metric: str) -> None:
        plot.clear()
        lines = {
            name: ([math.log2(point.n) for point in line], [getattr(point, metric) for point in line])
            for name, line in curves.items()
        }
        # Pad the limits, so that the frame does not cover the outermost markers.
        for set_limits, axis in ((plot.set_xlimits, 0), (plot.set_ylimits, 1)):
            values = [value for line in lines.values() for value in line[axis]]
            padding = 0.06 * (max(values) - min(values)) or 0.05
            set_limits(min(values) - padding, max(values) + padding)
        for name, (x, y) in lines.items():
            plot.plot(x, y, _get_line_style(name)[1], HiResMode.BRAILLE)
        for name, (x, y) in lines.items():
            plot.scatter(x, y, *_get_line_style(name))

    def _update_table(self, curves: dict[str, list[CurveSummary]]) -> None:
        header = [
            align_right(f"{get_display_name(name)} {metric_name}")
            for metric_name in ("accuracy", "proxy")
            for name in curves
        ]
        rows = []
        for points_at_n in zip(*curves.values(), strict=True):
            style = MUTED if points_at_n[0].above_pool_size else ""
            values = (
                format_number(getattr(point, metric)) for metric in _METRIC_LABELS for point in points_at_n
            )
            rows.append([align_right(text, style) for text in (str(points_at_n[0].n), *values)])
        self.query_one(TextTable).set_rows([align_right("n"), *header], rows)

    def action_next_option(self) -> None:
        self._switcher.select_next()
