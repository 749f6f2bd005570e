"""Every output prints each verdict beside the interval or value, and the threshold, from which it follows."""

import html
import math
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
from textual.app import App

from probeshift.cli.results_text import print_results
from probeshift.document.blocks import FigureBlock, Report
from probeshift.experiments.members import build_member, combine_members, convert_to_point_gate
from probeshift.experiments.verdict_table import format_estimate
from probeshift.plan.rescoring import rescore_hypotheses
from probeshift.plan.results import read_results
from probeshift.report.html import render_html
from probeshift.report.latex import render_latex_files
from probeshift.report.overview import build_overviews
from probeshift.report.sections import build_report
from probeshift.storage.paths import StudyPaths
from probeshift_tui.widgets.results.findings import FindingsView
from probeshift_tui.widgets.results.verdicts import VerdictsView
from tests.studies import run_cli
from tests.tui.driver import AppDriver

ROOT = Path(__file__).parents[2]
VERDICT = r"(supported|contradicted|inconclusive)"
NUMBER = r"-?(?:inf|[\d.]+(?:e[-+]\d+)?)(?<!\.)"
INTERVAL = rf"\[({NUMBER}), ({NUMBER})\]"
ROW_PATTERN = re.compile(rf"{VERDICT} (?:[·│━┿● ]+ )?{NUMBER} {INTERVAL} ([<>]) ({NUMBER})")
SENTENCE_PATTERN = re.compile(rf"is {VERDICT}: [^\[]*{INTERVAL}[^\[]*? needs it (above|below) ({NUMBER})")
POINT_ROW_PATTERN = re.compile(rf"{VERDICT} (?:[·│● ]+ )?({NUMBER}) --? ([<>]) ({NUMBER})")
POINT_SENTENCE_PATTERN = re.compile(
    rf"is {VERDICT}: only a gate blocks support, as [^\[]*? is ({NUMBER}) and support needs it (above|below) ({NUMBER})"
)
POINT_PATTERNS = {ROW_PATTERN: POINT_ROW_PATTERN, SENTENCE_PATTERN: POINT_SENTENCE_PATTERN}


def build_random_gate(rng, scale):
    """Return a gate whose interval is one value, often within rounding distance of the threshold."""
    threshold, unit, direction = scale
    value = threshold + rng.choice([-1, 0, 1]) * 10 ** -rng.uniform(0, 7)
    return build_member(
        "point", value, (value, value), threshold=threshold, unit=unit, supported_if=direction, is_gate=True
    )


def test_point_gate_keeps_its_verdict_and_becomes_a_headline_without_interval():
    rng = random.Random(0)
    member = build_member("member", 2, (1, 3), threshold=0, unit="gain")
    for _ in range(500):
        threshold, direction = rng.choice([0.05, 0.33, 0.3305, 0.123456789]), rng.choice(["above", "below"])
        gate = build_random_gate(rng, (threshold, "value", direction))
        point_gate = convert_to_point_gate(gate)
        printed = float(format_estimate(point_gate.estimate))
        is_supported = printed > threshold if direction == "above" else printed < threshold
        outcome = combine_members("H3", [member, point_gate], "all", statistic="gain")
        expected = "supported" if is_supported else "inconclusive"
        assert (gate.verdict, point_gate.verdict, outcome.verdict) == (expected,) * 3
        assert point_gate.interval is None
        assert (outcome.estimate, outcome.interval) == ((2, (1, 3)) if is_supported else (printed, None))


def build_random_member(rng, name, scale, is_gate=False):
    """Return a member whose ends are often within rounding distance of the threshold."""
    threshold, unit, direction = scale
    offsets = (
        rng.choice([-1, 1]) * rng.choice([0, math.inf, *(10 ** -rng.uniform(0, 7) for _ in range(8))])
        for _ in "ab"
    )
    lower, upper = sorted(threshold + offset for offset in offsets)
    if rng.random() < 0.1 or lower == upper:
        return build_member(
            name, None, None, threshold=threshold, unit=unit, supported_if=direction, is_gate=is_gate
        )
    estimate = min(max(threshold + rng.gauss(0, 1e-4), lower), upper)
    return build_member(
        name,
        estimate,
        (lower, upper),
        threshold=threshold,
        unit=unit,
        supported_if=direction,
        is_gate=is_gate,
    )


def build_random_outcome(rng, hypothesis_id):
    scales = [
        (rng.choice([0.0, -0.02, 0.4, 2.0, 0.123456789, 1e-5]), unit, rng.choice(["above", "below"]))
        for unit in ("first", "second")[: rng.randint(1, 2)]
    ]
    members = [
        build_random_member(rng, "m" * rng.choice([1, 60]) + str(index), rng.choice(scales))
        for index in range(rng.randint(1, 3))
    ]
    gates = [build_random_member(rng, "gate", scales[0], is_gate=True) for _ in range(rng.randint(0, 1))]
    gates += [convert_to_point_gate(build_random_gate(rng, scales[0])) for _ in range(rng.randint(0, 1))]
    return combine_members(
        hypothesis_id, members + gates, rng.choice(["any", "all"]), statistic="the quantity"
    )


def build_variants(results, count):
    """Return the run's results, a copy that a point gate blocks, and `count` random copies. H5 has no interval rule."""
    rng = random.Random(0)
    stored = [outcome for outcome in results.hypotheses if outcome.id != "H5"]
    random_outcomes = (
        [build_random_outcome(rng, outcome.id) for outcome in results.hypotheses] for _ in range(count)
    )
    members = [
        build_member("member", 2, (1, 3), threshold=0, unit="gain"),
        convert_to_point_gate(
            build_member("point", 0.3304, (0.3304, 0.3304), threshold=0.33, unit="delta", is_gate=True)
        ),
    ]
    blocked = [combine_members(outcome.id, members, "all", statistic="gain") for outcome in stored[:1]]
    return [
        replace(results, hypotheses=outcomes) for outcomes in (stored, blocked + stored[1:], *random_outcomes)
    ]


def count_consistent_verdicts(pattern, text):
    """Assert that each printed verdict follows from the numbers printed with it, and return how many there are."""
    matches = pattern.findall(" ".join(text.split()))
    for verdict, lower, upper, direction, threshold in matches:
        low, high, limit = float(lower), float(upper), float(threshold)
        is_above = direction in (">", "above")
        is_supported, is_contradicted = (
            (low > limit, high <= limit) if is_above else (high < limit, low >= limit)
        )
        expected = "supported" if is_supported else "contradicted" if is_contradicted else "inconclusive"
        assert verdict == expected, (lower, upper, direction, threshold)
    point_matches = POINT_PATTERNS[pattern].findall(" ".join(text.split()))
    for verdict, value, direction, threshold in point_matches:
        margin = (float(value) - float(threshold)) * (1 if direction in (">", "above") else -1)
        assert verdict == ("supported" if margin > 0 else "inconclusive"), (value, direction, threshold)
    return len(matches) + len(point_matches)


def count_estimates(results):
    """Return the number of headlines and the number of members that have an estimate."""
    members = [test for outcome in results.hypotheses for test in outcome.tests]
    return tuple(sum(row.estimate is not None for row in rows) for rows in (results.hypotheses, members))


@pytest.mark.parametrize("is_terminal", [False, True])
def test_terminal_verdicts_follow_from_printed_intervals(results, monkeypatch, capsys, is_terminal):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    for variant in build_variants(results, 10):
        print_results(variant)
        text = capsys.readouterr().out
        counts = (
            count_consistent_verdicts(SENTENCE_PATTERN, text),
            count_consistent_verdicts(ROW_PATTERN, text),
        )
        assert counts == count_estimates(variant)


def convert_latex_to_text(latex):
    for command, character in {
        r"\ensuremath{-}": "-",
        r"\textless{}": "<",
        r"\textgreater{}": ">",
        "{[}": "[",
        r"\allowbreak{}": "",
        "&": " ",
    }.items():
        latex = latex.replace(command, character)
    return latex


def test_html_and_latex_verdicts_follow_from_printed_intervals(results, audit):
    for variant in build_variants(results, 4):
        section = next(
            section
            for section in build_report(results.plan, variant, audit).sections
            if section.title == "Verdicts"
        )
        report = Report("title", [section])
        images = {block.name: b"" for block in section.blocks if isinstance(block, FigureBlock)}
        html_text = html.unescape(re.sub(r"<[^>]*>", " ", render_html(report, images)))
        headline_count, member_count = count_estimates(variant)
        for text in (html_text, convert_latex_to_text("\n".join(render_latex_files(report).values()))):
            assert count_consistent_verdicts(SENTENCE_PATTERN, text) == headline_count
            assert count_consistent_verdicts(ROW_PATTERN, text) == headline_count + member_count


class ViewApp(App):
    def __init__(self, view):
        super().__init__()
        self.view = view

    def compose(self):
        yield self.view


@pytest.mark.parametrize("width", [80, 180])
async def test_app_verdicts_follow_from_printed_intervals(results, width):
    for variant in build_variants(results, 1):
        overviews = build_overviews(variant)
        headline_count, member_count = count_estimates(variant)
        async with ViewApp(FindingsView(overviews, "")).run_test(size=(width, 90)) as pilot:
            assert count_consistent_verdicts(SENTENCE_PATTERN, AppDriver(pilot).screen) == headline_count
        findings = [finding for overview in overviews for finding in overview.findings]
        async with ViewApp(VerdictsView(findings)).run_test(size=(width, 50)) as pilot:
            driver, row_count = AppDriver(pilot), 0
            for finding in findings:
                await driver.wait_for_text(f"Estimated: {finding.outcome.statistic}"[:40])
                row_count += count_consistent_verdicts(ROW_PATTERN, driver.screen)
                await driver.press_keys("down")
            assert row_count == member_count + (len(findings) * headline_count if width == 180 else 0)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(0.000123456, "0.000123"), (-4e-7, "-4.00e-07"), (2.1, "2.10"), (0.0, "0"), (4096, "4100")],
)
def test_estimates_have_three_significant_digits(value, expected):
    assert format_estimate(value) == expected


@pytest.fixture(scope="module")
def example_text():
    return " ".join(run_cli(ROOT, "results", "example").stdout.split())


def test_results_say_what_was_studied_before_the_findings(example_text):
    cells = [
        cell for cell in read_results(StudyPaths(ROOT, "example")).benchmark.cells if cell.role == "held_out"
    ]
    phrases = [
        "24 concepts (19 held out",
        "model-written and model-labelled",
        "EleutherAI/pythia-70m (layer 3 of 6)",
        f"In-distribution accuracy {sum(cell.id_accuracy for cell in cells) / len(cells):.3f}",
        "162 held-out and 38 dev prompts",
        "Probe stability: findings",
        "Private Best-of-N: findings",
        "Lift at n = 4096",
        "output perturbation",
    ]
    offsets = list(map(example_text.index, phrases))
    assert offsets == sorted(offsets)
    assert "rho" not in example_text.partition("Private Best-of-N: tests and tables")[2]


def test_method_1_study_shows_the_current_verdict_beside_the_registered_one(example_text):
    findings = example_text.partition("Private Best-of-N: findings")[2]
    pairs = re.findall(r"A\d \(.*?\) is (\w+).*? Under method 2 it is (not evaluable|\w+)", findings)
    assert pairs == [
        ("inconclusive", "supported"),
        ("inconclusive", "inconclusive"),
        ("inconclusive", "not evaluable"),
        ("contradicted", "not evaluable"),
        ("supported", "not evaluable"),
    ]
    assert "no accuracy per prompt at n = 4096" in findings


def test_current_method_is_not_rescored(results):
    assert rescore_hypotheses(results) == {}
