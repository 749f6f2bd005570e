"""Plots of each test's interval against its frozen threshold."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.markers import CARETLEFT, CARETRIGHT

from probeshift.document.blocks import FigureBlock
from probeshift.document.drawing import (
    GRAY,
    compute_row_height,
    format_label,
    get_series_style,
    paginate_items,
    set_row_labels,
)
from probeshift.experiments.outcome import HypothesisTest, Verdict
from probeshift.experiments.verdict_table import get_direction
from probeshift.plan.schema import Plan
from probeshift.report.overview import ExperimentOverview, HypothesisFinding

_MAX_ROWS_HEIGHT_INCHES = 7.0
_MAX_HEIGHT_INCHES = 9.3
_PANEL_MARGIN_INCHES = 0.62
_AXIS_PADDING = 0.08
_MAX_TITLE_LENGTH, _MAX_LABEL_LENGTH = 70, 92
_STYLE_INDICES: dict[Verdict, int] = {
    "supported": 0,
    "contradicted": 1,
    "inconclusive": 3,
    "not evaluable": 3,
}


@dataclass(frozen=True)
class _Panel:
    """Members of one hypothesis that share a unit and a direction, and so an axis."""

    title: str
    axis_label: str
    tests: Sequence[HypothesisTest]


def _draw_panel(axes: Axes, panel: _Panel) -> None:
    axes.set_title(panel.title, loc="left", fontweight="bold")
    axes.set_xlabel(panel.axis_label, labelpad=2)
    set_row_labels(axes, [test.name for test in panel.tests])
    values = [
        value for test in panel.tests for value in (test.threshold, test.estimate, *(test.interval or ()))
    ]
    finite_values = [value for value in values if value is not None and math.isfinite(value)]
    padding = _AXIS_PADDING * (max(finite_values) - min(finite_values) or 1)
    left, right = min(finite_values) - padding, max(finite_values) + padding
    for row, test in enumerate(panel.tests):
        style = get_series_style(_STYLE_INDICES[test.verdict])
        axes.plot([test.threshold] * 2, [row - 0.5, row + 0.5], color=GRAY, linestyle=(0, (2, 1.5)))
        if test.interval:
            ends = max(test.interval[0], left), min(test.interval[1], right)
            axes.plot(ends, [row, row], color=style["color"])
            for end, drawn_end, marker in zip(test.interval, ends, (CARETLEFT, CARETRIGHT), strict=True):
                if math.isinf(end):
                    axes.plot(
                        drawn_end, row, marker=marker, markersize=4, color=style["color"], clip_on=False
                    )
        if test.estimate is not None:
            axes.plot(test.estimate, row, **style)
        axes.text(1.01, row, test.verdict, transform=axes.get_yaxis_transform(), va="center", fontsize=7)
    axes.set_xlim(left, right)


def _draw_panels(panels: Sequence[_Panel], figure: Figure) -> None:
    heights = [len(panel.tests) + 0.2 for panel in panels]
    for axes, panel in zip(
        figure.subplots(len(panels), squeeze=False, height_ratios=heights).flat, panels, strict=True
    ):
        _draw_panel(axes, panel)


def _iter_panels(finding: HypothesisFinding, name_prefix: str) -> Iterator[_Panel]:
    """Yield a panel for each scale on which the hypothesis has an estimate, without `name_prefix` in the labels."""
    outcome = finding.outcome
    groups: dict[tuple[bool, str, str], list[HypothesisTest]] = defaultdict(list)
    for test in outcome.tests:
        name = test.name.removeprefix(name_prefix).removesuffix(f", {test.unit}")
        groups[test.is_gate, test.unit, get_direction(outcome, test)].append(
            test.model_copy(update={"name": name})
        )
    has_single_scale = sum(not is_gate for is_gate, _, _ in groups) == 1
    for (is_gate, unit, direction), tests in groups.items():
        if any(test.estimate is not None for test in tests):
            title = f"{outcome.id} gate" if is_gate else f"{outcome.id} {finding.title}: {outcome.verdict}"
            quantity = outcome.statistic if has_single_scale and not is_gate else unit
            axis_label = f"{quantity} (supported {direction} the line)"
            yield _Panel(
                format_label(title, _MAX_TITLE_LENGTH), format_label(axis_label, _MAX_LABEL_LENGTH), tests
            )


def build_verdict_figures(overview: ExperimentOverview, plan: Plan) -> Iterator[FigureBlock]:
    """Yield paginated figures of one experiment, with one panel per hypothesis and scale that has estimates."""
    caption = f"{overview.title}: each test's estimate and interval against its frozen threshold (dashed). "
    caption += (
        "A test is supported if its whole interval is on the supporting side, except that H5 compares counts. "
        "An arrow marks an unbounded end. A gate with no interval compares its value."
        if plan.method_version > 1
        else "A method 1 verdict follows its full rule, which may be stricter or weaker than this comparison."
    )
    name_prefix = ""
    if overview.name == "alignment" and len(plan.pins.pools) == 1:
        name_prefix = f"{plan.pins.pools[0].name}: "
        caption += f" Pool: {plan.pins.pools[0].name}."
    panels = [panel for finding in overview.findings for panel in _iter_panels(finding, name_prefix)]
    row_height = compute_row_height(test.name for panel in panels for test in panel.tests)
    max_rows = int(_MAX_ROWS_HEIGHT_INCHES / row_height)
    panels = [
        replace(panel, tests=tests)
        for panel in panels
        for _, tests in paginate_items("", panel.tests, max_rows)
    ]
    max_panel_height = (
        max((row_height * len(panel.tests) for panel in panels), default=0) + _PANEL_MARGIN_INCHES
    )
    for name, page in paginate_items(
        f"verdicts-{overview.name}", panels, int(_MAX_HEIGHT_INCHES / max_panel_height)
    ):
        height = sum(row_height * len(panel.tests) + _PANEL_MARGIN_INCHES for panel in page)
        yield FigureBlock(name, caption, height + 0.1, partial(_draw_panels, page))
