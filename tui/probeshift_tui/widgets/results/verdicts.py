"""Each hypothesis's verdict, with its interval drawn against the frozen threshold."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Static

from probeshift.experiments.outcome import HypothesisOutcome, HypothesisTest
from probeshift.experiments.verdict_table import (
    describe_decision,
    format_member_label,
    format_note,
    format_numbers,
    get_direction,
)
from probeshift.report.overview import HypothesisFinding
from probeshift_tui.formatting import (
    align_right,
    format_muted,
    format_plain,
    format_status,
    get_status_color,
    truncate_right,
)
from probeshift_tui.widgets.results.interval import Axis
from probeshift_tui.widgets.results.view import ResultsView
from probeshift_tui.widgets.table import TextTable

_MIN_WIDTH_FOR_NUMBERS = 130
_MAX_TITLE_WIDTH = 41
_MEMBER_PLOT_WIDTH = 21
_PANEL_MARGIN = 6
_NUMBER_HEADER = ("Estimate", "Interval", "Threshold", "p", "Holm p")


def _build_axis(threshold: float, rows: Sequence[HypothesisOutcome | HypothesisTest], width: int) -> Axis:
    values = [value for row in rows for value in (row.estimate, *(row.interval or ()))]
    return Axis.from_values(threshold, values, width)


def _draw_plot(row: HypothesisOutcome | HypothesisTest, axis: Axis, supported_side: str) -> Text:
    return axis.draw_interval(row.estimate, row.interval, get_status_color(row.verdict), supported_side)


class VerdictsView(ResultsView):
    """A table of verdicts above the selected hypothesis's tests and decision rule."""

    HELP = """
    In each plot ● is the estimate, ━ its interval and │ the threshold that was frozen. The dotted side
    supports the hypothesis. Each row has its own scale. Holm adjusts p within the family that the plan froze.

    A test is supported if its whole interval is on the dotted side. H5 and method 1 have their own rules.
    A gate with no interval compares its value.
    A contradicted hypothesis is a valid result. Tab moves to the details, which scroll.
    """
    DEFAULT_CSS = """
    VerdictsView {
        DataTable { height: auto; max-height: 60%; }
        #details { height: 1fr; }
    }
    """

    def __init__(self, findings: Sequence[HypothesisFinding]) -> None:
        super().__init__()
        self._findings = findings
        self._table = TextTable(cursor_type="row", cursor_foreground_priority="renderable")
        self._details_text = Static()
        self._details_panel = VerticalScroll(self._details_text, id="details", classes="card")

    def compose(self) -> ComposeResult:
        yield self._table
        yield self._details_panel

    def update_content(self) -> None:
        is_wide = self.window_width >= _MIN_WIDTH_FOR_NUMBERS
        width = max(min(self.window_width - (121 if is_wide else 62), 41), 9)
        header = _NUMBER_HEADER if is_wide else []
        rows = []
        for finding in self._findings:
            outcome = finding.outcome
            rows.append(
                [
                    truncate_right(f"{outcome.id} {finding.title}", _MAX_TITLE_WIDTH),
                    format_status(outcome.verdict),
                    _draw_plot(
                        outcome, _build_axis(outcome.threshold, [outcome], width), outcome.supported_if
                    ),
                    *(map(align_right, format_numbers(outcome)) if is_wide else []),
                ]
            )
            rows[-1][0].stylize("bold", 0, len(outcome.id))
        self._table.set_rows(
            ["Hypothesis", "Verdict", "threshold".center(width), *map(align_right, header)], rows
        )

    def on_data_table_row_highlighted(self) -> None:
        finding = self._findings[self._table.cursor_row]
        self._details_panel.border_title = format_plain(f"{finding.outcome.id}: {finding.outcome.statistic}")
        self._details_text.update(Group(*self._iterate_details(finding)))
        self._details_panel.scroll_home()

    def _iterate_details(self, finding: HypothesisFinding) -> Iterator[RenderableType]:
        outcome = finding.outcome
        estimate, interval, threshold, p_value, holm_p_value = format_numbers(outcome)
        if outcome.estimate is not None:
            yield Text.assemble(
                (estimate, "bold"),
                f" {interval}" if outcome.interval else "",
                format_muted("  must be "),
                (threshold, "bold"),
                format_muted("  p "),
                p_value,
                format_muted("  Holm p "),
                holm_p_value,
            )
        if finding.rescored:
            yield format_plain(finding.describe_rescored_outcome(), "yellow")
        spacer = [Text()] if self.window_width >= _MIN_WIDTH_FOR_NUMBERS else []
        if outcome.tests:
            yield from (*spacer, *self._iterate_member_rows(outcome))
        yield from (*spacer, format_plain(describe_decision(outcome)), format_muted(finding.rule))

    def _iterate_member_rows(self, outcome: HypothesisOutcome) -> Iterator[Text]:
        """Yield aligned rows, each followed by its note. If they are too wide, each name gets its own line."""
        is_wide = self.window_width >= _MIN_WIDTH_FOR_NUMBERS
        rows = [[format_muted(name) for name in ("Test", "Verdict", "", *_NUMBER_HEADER)]]
        for test in outcome.tests:
            comparable_tests = [
                other
                for other in outcome.tests
                if (other.threshold, other.unit) == (test.threshold, test.unit)
            ]
            axis = _build_axis(test.threshold, comparable_tests, _MEMBER_PLOT_WIDTH)
            plot = _draw_plot(test, axis, get_direction(outcome, test)) if is_wide else Text()
            name, numbers = format_plain(format_member_label(test)), format_numbers(outcome, test)
            rows.append([name, format_status(test.verdict), plot, *map(format_plain, numbers)])
        widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
        gap = "  " if is_wide else " "
        is_inline = sum(widths) + len(gap) * len(widths) <= self.window_width - _PANEL_MARGIN
        for (name, *cells), member in zip(rows, [None, *outcome.tests], strict=True):
            if member and not is_inline:
                yield name
            padded = [
                cell + " " * (width - cell.cell_len)
                for cell, width in zip([name, *cells], widths, strict=True)
            ]
            line = Text(gap).join(padded if is_inline else [Text(), *padded[1:]])
            line.rstrip()
            yield line
            if member and member.note not in outcome.note:
                yield format_muted(f"  {format_note(member.note)}")
