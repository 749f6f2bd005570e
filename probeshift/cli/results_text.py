"""The output of `results`: what was studied, the findings, then each experiment's tests and tables."""

import re
import textwrap
from collections.abc import Iterator, Sequence

from probeshift.cli.output import get_output_width, print_heading, print_report_table, print_stdout
from probeshift.document.table import TextTable
from probeshift.experiments.private_best_of_n.report.summary_tables import build_summary_tables
from probeshift.experiments.probe_stability.report.summary_tables import (
    build_cell_table,
    build_headline_transfer_table,
    build_leaderboard_table,
)
from probeshift.experiments.verdict_table import (
    NUMBER_HEADER,
    describe_decision,
    format_member_label,
    format_note,
    format_numbers,
)
from probeshift.plan.results import StudyResults
from probeshift.report.overview import (
    ExperimentOverview,
    HypothesisFinding,
    build_overviews,
    describe_method_change,
)
from probeshift.text import escape_control_characters

_MAX_PROSE_WIDTH = 110
_LABEL_WIDTH = 9
_UNBREAKABLE_PATTERN = re.compile(r"(?<=[\df],) (?=[-\w.]+\])|(?<=\bn) (?==)|(?<=\bn =) ")
# `textwrap` never breaks at this character, and escaped text never contains it.
_UNBREAKABLE_SPACE = "\0"


def _wrap_text(text: str, first_indent: str = "", indent: str = "") -> str:
    """Wrap `text` to the output width without splitting an interval or `n = 16`."""
    lines = textwrap.fill(
        _UNBREAKABLE_PATTERN.sub(_UNBREAKABLE_SPACE, escape_control_characters(text)),
        min(get_output_width(), _MAX_PROSE_WIDTH),
        initial_indent=first_indent,
        subsequent_indent=indent or first_indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines.replace(_UNBREAKABLE_SPACE, " ")


def _align_columns(rows: Sequence[Sequence[str]], indent: str, gap: str = "  ") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + gap.join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]


def _iterate_member_lines(finding: HypothesisFinding) -> Iterator[str]:
    """Yield one row per member with its note below. If the rows are too wide, each name gets its own line."""
    outcome, members = finding.outcome, finding.outcome.tests
    names = [" ".join(escape_control_characters(format_member_label(member)).split()) for member in members]
    rows = [
        ["verdict", *NUMBER_HEADER],
        *([member.verdict, *format_numbers(outcome, member)] for member in members),
    ]
    named_rows = [[name, *row] for name, row in zip(["test", *names], rows, strict=True)]
    layouts = (_align_columns(named_rows, "  ", gap) for gap in ("  ", " "))
    inline_layout = next((lines for lines in layouts if max(map(len, lines)) <= get_output_width()), None)
    header, *lines = inline_layout or _align_columns(rows, "    ")
    has_common_note = len(members) > 1 and len({member.note for member in members}) == 1
    yield header
    for member, name, line in zip(members, names, lines, strict=True):
        if not inline_layout:
            yield _wrap_text(name, "  ")
        yield line
        if member.note not in outcome.note and not has_common_note:
            yield _wrap_text(format_note(member.note), "    ")
    if has_common_note and members[0].note not in outcome.note:
        yield _wrap_text(f"Every test: {format_note(members[0].note)}", "  ")


def _print_tests(finding: HypothesisFinding) -> None:
    outcome = finding.outcome
    print_heading(f"{outcome.id} {finding.title}: {outcome.verdict}")
    print_stdout(_wrap_text(describe_decision(outcome), "  "))
    if outcome.title:  # Only a custom hypothesis's rule names the selected cells.
        print_stdout(_wrap_text(finding.rule, "  "))
    if outcome.tests:
        print_stdout("\n".join(_iterate_member_lines(finding)))
    print_stdout()


def _print_facts(overview: ExperimentOverview) -> None:
    print_heading(f"{overview.title}: what was studied")
    for label, text in overview.facts:
        print_stdout(_wrap_text(text, f"  {label:<{_LABEL_WIDTH}}", " " * (_LABEL_WIDTH + 2)))
    print_stdout()


def _print_findings(overview: ExperimentOverview) -> None:
    print_heading(f"{overview.title}: findings")
    for finding in overview.findings:
        print_stdout(_wrap_text(finding.describe_outcome(), "  ", "     "))
        if rescored_text := finding.describe_rescored_outcome():
            print_stdout(_wrap_text(rescored_text, "     "))
    print_stdout()


def _build_tables(results: StudyResults, experiment_name: str, include_cells: bool) -> list[TextTable]:
    if experiment_name == "alignment" and results.alignment:
        return build_summary_tables(results.alignment, results.plan.components)
    assert results.benchmark is not None
    benchmark = results.benchmark
    return [
        *([build_headline_transfer_table(benchmark.transfer)] if benchmark.transfer else []),
        *([build_leaderboard_table(benchmark)] if benchmark.compares_predictors else []),
        *([build_cell_table(benchmark.cells)] if include_cells else []),
    ]


def print_results(results: StudyResults, include_cells: bool = False) -> None:
    """Print the findings, tests and summary tables of `results`, and every cell if `include_cells` is set."""
    plan, overviews = results.plan, build_overviews(results)
    print_stdout(f"{plan.name}, version {plan.version}, run {results.run.id}\n{plan.digest}\n")
    if results.amended_after_results:
        print_stdout(
            "This version was amended after results were seen. `probeshift audit` shows what changed.\n"
        )
    for overview in overviews:
        _print_facts(overview)
    if notice := describe_method_change(results):
        print_stdout(_wrap_text(notice) + "\n")
    for overview in overviews:
        if overview.findings:
            _print_findings(overview)
    for overview in overviews:
        print_heading(f"== {overview.title}: tests and tables ==\n")
        for finding in overview.findings:
            _print_tests(finding)
        for table in _build_tables(results, overview.name, include_cells):
            print_report_table(table)
