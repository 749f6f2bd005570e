import io
from dataclasses import replace
from itertools import combinations

import matplotlib
import pytest
from matplotlib.figure import Figure

from probeshift.document.blocks import FigureBlock
from probeshift.document.drawing import format_label, render_figure
from probeshift.report.sections import build_report
from tests.report.variants import MODELS, REWARD_MODELS, copy_with_models, copy_with_reward_models


def build_figure_blocks(results, audit):
    blocks = build_report(results.plan, results, audit).iter_blocks()
    return {block.name: block for block in blocks if isinstance(block, FigureBlock)}


def test_verdict_figure_plots_stored_intervals_and_thresholds(results, audit):
    figure = Figure()
    build_figure_blocks(results, audit)["verdicts-benchmark"].draw_figure(figure)
    x_coordinates = {tuple(line.get_xdata()) for line in figure.axes[1].lines}
    for test in results.hypotheses[1].tests:
        assert {test.interval, (test.estimate,), (0.4, 0.4)} <= x_coordinates


def test_heat_map_averages_estimators_that_passed_placebo(results, audit):
    summary = results.benchmark
    placebo = [row.model_copy(update={"passed": row.estimator == "logistic"}) for row in summary.placebo]
    blocks = build_figure_blocks(
        replace(results, benchmark=summary.model_copy(update={"placebo": placebo})), audit
    )
    first = min(cell.concept for cell in summary.cells if cell.role == "held_out")
    logistic, mass_mean = (
        cell for cell in summary.cells if (cell.concept, cell.shift) == (first, "paraphrase")
    )
    expected = {
        "rotation": logistic.rotation,
        "accuracy-drop": (logistic.accuracy_drop + mass_mean.accuracy_drop) / 2,
    }
    for name, value in expected.items():
        blocks[f"heat-map-{name}"].draw_figure(figure := Figure())
        assert figure.axes[0].collections[0].get_array()[0, 1] == pytest.approx(value)


def test_rendering_ignores_user_settings_and_omits_date(results, audit):
    block = build_figure_blocks(results, audit)["budget"]
    first = render_figure(block)
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        assert render_figure(block) == first
    assert b"CreationDate" not in first.pdf and b"/Author" not in first.pdf


def test_shortened_labels_remain_distinct():
    assert len({format_label(name, 32) for name in REWARD_MODELS}) == len(REWARD_MODELS)


@pytest.mark.slow
def test_paper_sized_figures_have_no_clipping_or_overlap(results, audit):
    large_results = copy_with_models(copy_with_reward_models(results, REWARD_MODELS), MODELS)

    def draw_and_measure(block, figure):
        block.draw_figure(figure)
        figure.savefig(io.BytesIO(), format="raw")
        bounding_box = figure.get_tightbbox()
        assert bounding_box.x0 > -0.02 and bounding_box.y0 > -0.02, block.name
        assert (
            bounding_box.x1 < figure.get_figwidth() + 0.02 and bounding_box.y1 < block.height_inches + 0.02
        ), block.name
        titles = [axes.title.get_window_extent() for axes in figure.axes if axes.get_title()]
        assert not any(left.overlaps(right) for left, right in combinations(titles, 2)), block.name

    for block in build_figure_blocks(large_results, audit).values():
        assert block.height_inches <= 9.5
        render_figure(replace(block, draw_figure=lambda figure, block=block: draw_and_measure(block, figure)))
