"""The predictors, ranked by their correlation with probe stability."""

from collections.abc import Callable
from typing import Any

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal
from textual.widgets import DataTable, Static

from probeshift.experiments.probe_stability.analysis.summary import BenchmarkSummary, LeaderboardRow
from probeshift.experiments.probe_stability.predictors.registry import get_predictor_display_name
from probeshift.text import format_interval, format_number, format_significant
from probeshift_tui.formatting import MUTED, align_right, format_muted, format_plain, truncate_right
from probeshift_tui.widgets.option_switcher import OptionSwitcher
from probeshift_tui.widgets.results.interval import Axis
from probeshift_tui.widgets.results.view import ResultsView
from probeshift_tui.widgets.table import TextTable

_SORT_KEYS: dict[str, Callable[[LeaderboardRow], Any]] = {
    "rho": lambda row: (row.rho is None, -(row.rho or 0)),
    "Interval": lambda row: (row.rho_lower is None, -(row.rho_lower or 0)),
    "tau": lambda row: (row.tau is None, -(row.tau or 0)),
    "Predictor": lambda row: get_predictor_display_name(row.predictor).casefold(),
    "Kind": lambda row: row.kind,
}
_COLUMNS = ("Predictor", "Kind", "", "rho", "Interval", "tau", "n")
_KIND_COLORS = {
    "existing": "blue",
    "composite": "magenta",
    "other": "cyan",
    "control": MUTED,
    "oracle": "yellow",
}


def _describe_scope(row: LeaderboardRow) -> str:
    return {"overall": "all shifts", "two_class": "two-class concepts"}.get(
        row.scope, f"{row.shift_type} shifts"
    )


def _build_row(row: LeaderboardRow, axis: Axis) -> list[Text]:
    interval = None if row.rho_lower is None or row.rho_upper is None else (row.rho_lower, row.rho_upper)
    return [
        truncate_right(get_predictor_display_name(row.predictor), 14, "bold"),
        format_plain(row.kind, _KIND_COLORS[row.kind]),
        axis.draw_interval(row.rho, interval, _KIND_COLORS[row.kind]),
        *map(
            align_right,
            (
                format_number(row.rho, 2),
                format_interval(interval, 2),
                format_number(row.tau, 2),
                str(row.concepts),
            ),
        ),
    ]


class LeaderboardView(ResultsView):
    """A sortable table of predictors for one target and scope at a time."""

    HELP = """
    rho is Spearman's correlation, and tau is Kendall's, between a predictor and stability on held-out
    concepts. Except in a method 1 study, rho is partial: it controls for the class count and the
    training-row count. The oracle needs shifted labels, so it is always listed last. Click a heading
    to sort by it, and again to reverse.
    """
    DEFAULT_CSS = """
    LeaderboardView {
        Horizontal, & > Static { height: auto; padding: 0 1; }
        DataTable { height: 1fr; max-height: 16; }
    }
    """
    BINDINGS = [
        Binding("s", "next_sort_column", "Sort", tooltip="Sort by the next column"),
        Binding("t", "next_option(0)", "Target", show=False, tooltip="Rank against another stability metric"),
        Binding(
            "v",
            "next_option(1)",
            "Scope",
            show=False,
            tooltip="Rank within one shift type, or on two-class concepts",
        ),
    ]

    def __init__(self, summary: BenchmarkSummary, min_rho: float) -> None:
        super().__init__()
        self._summary, self._min_rho = summary, min_rho
        self._sort_column, self._is_reversed = "rho", False
        targets = dict.fromkeys([summary.target, *(row.target for row in summary.leaderboard)])
        scopes = dict.fromkeys(["all shifts", *map(_describe_scope, summary.leaderboard)])
        self._switchers = OptionSwitcher("t", list(targets)), OptionSwitcher("v", list(scopes))
        self._table = TextTable(cursor_type="row", cursor_foreground_priority="renderable")
        self._legend = Static()

    def compose(self) -> ComposeResult:
        yield Horizontal(*self._switchers)
        yield self._table
        yield self._legend

    def update_content(self) -> None:
        target, scope = (switcher.options[switcher.index] for switcher in self._switchers)
        rows = [
            row for row in self._summary.leaderboard if (row.target, _describe_scope(row)) == (target, scope)
        ]
        rows.sort(key=_SORT_KEYS[self._sort_column], reverse=self._is_reversed)
        rows.sort(key=lambda row: row.kind == "oracle")
        is_tested = (target, scope) == (self._summary.target, "all shifts")
        axis = Axis(-1, self._min_rho if is_tested else 0, 1, max(min(self.window_width - 64, 71), 9))
        arrow = "▴" if self._is_reversed else "▾"
        predictor, kind, _, *numeric_headings = (
            name + arrow if name == self._sort_column else name for name in _COLUMNS
        )
        headings = [predictor, kind, "-1".ljust(axis.width - 1) + "1"]
        self._table.set_rows(
            [*headings, *map(align_right, numeric_headings)], (_build_row(row, axis) for row in rows)
        )
        threshold_label = (
            f"H2's threshold, {format_significant(self._min_rho)}"
            if is_tested
            else "zero; this view is described, not tested"
        )
        legend = f"│ is {threshold_label}. n counts held-out concepts."
        self._legend.update(format_muted(legend if rows else "No predictor could be ranked; see H2's note."))

    def on_data_table_header_selected(self, event: DataTable.HeaderSelected) -> None:
        if (name := _COLUMNS[event.column_index]) in _SORT_KEYS:
            self._sort_column, self._is_reversed = name, name == self._sort_column and not self._is_reversed
            self.update_content()

    def action_next_sort_column(self) -> None:
        names = list(_SORT_KEYS)
        self._sort_column, self._is_reversed = names[(names.index(self._sort_column) + 1) % len(names)], False
        self.update_content()

    def action_next_option(self, switcher_index: int) -> None:
        self._switchers[switcher_index].select_next()
