"""What each experiment studied, then each finding in one sentence."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Static

from probeshift.report.overview import ExperimentOverview, HypothesisFinding
from probeshift_tui.formatting import (
    build_key_value_table,
    format_muted,
    format_plain,
    get_status_color,
    join_lines,
)
from probeshift_tui.widgets.results.view import ResultsView


def _format_finding(finding: HypothesisFinding) -> Text:
    outcome = finding.outcome
    sentence = format_plain(finding.describe_outcome().removeprefix(f"{outcome.id} "))
    sentence.highlight_regex(rf"(?<=\) is ){outcome.verdict}", f"bold {get_status_color(outcome.verdict)}")
    return join_lines(
        sentence, format_muted(finding.describe_rescored_outcome()) if finding.rescored else None
    )


class FindingsView(ResultsView):
    """A scrolling page of text.

    Args:
        overviews: One per experiment.
        notice: Displayed above the findings, if nonempty.
    """

    HELP = """
    What each experiment studied, then each finding in one sentence. The arrow keys scroll.
    The next tab has every test behind the verdicts.
    """
    DEFAULT_CSS = "FindingsView VerticalScroll { padding: 0 1; }"

    def __init__(self, overviews: Sequence[ExperimentOverview], notice: str) -> None:
        super().__init__()
        self._overviews, self._notice = overviews, notice

    def compose(self) -> ComposeResult:
        yield VerticalScroll(Static(Group(*self._iterate_blocks())))

    def _iterate_blocks(self) -> Iterator[RenderableType]:
        for overview in self._overviews:
            yield format_plain(f"{overview.title}: what was studied", "bold")
            yield from (build_key_value_table(overview.facts), Text())
        if self._notice:
            yield from (format_plain(self._notice, "yellow"), Text())
        for overview in self._overviews:
            if rows := [(finding.outcome.id, _format_finding(finding)) for finding in overview.findings]:
                yield format_plain(f"{overview.title}: findings", "bold")
                yield from (build_key_value_table(rows, "bold"), Text())
