"""The step that runs an exploratory pilot on dev data."""

from operator import attrgetter

from pydantic import BaseModel
from rich.console import Group, RenderableType
from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.widget import Widget
from textual.widgets import Static

from probeshift.experiments.private_best_of_n.records import SweepPoint
from probeshift.experiments.private_best_of_n.simulator import get_display_name
from probeshift.experiments.probe_stability.analysis.summary import CellSummary
from probeshift.experiments.probe_stability.estimators.registry import get_estimator_display_name
from probeshift.study.background import launch_command
from probeshift.text import format_number, format_significant
from probeshift_tui.formatting import build_column_table, format_plain
from probeshift_tui.screens.identity import ensure_identity
from probeshift_tui.subprocesses import wait_for_process
from probeshift_tui.widgets.draft.state import DraftState
from probeshift_tui.widgets.draft.step import Step

_INTRODUCTION = (
    "Optional. A pilot runs this draft on its dev concepts and dev prompts only, so that you can choose "
    "thresholds and noise without seeing the data that will test them. The audit will list it."
)


class _PilotPool(BaseModel):
    reward_model: str
    base_accuracy: float
    suggested: dict[str, SweepPoint]


class _PilotReport(BaseModel):
    """The displayed fields of `probeshift pilot --json`."""

    cells: list[CellSummary]
    pools: list[_PilotPool]


def _build_tables(report: _PilotReport) -> list[RenderableType]:
    renderables: list[RenderableType] = []
    if report.pools:
        rows = (
            [
                pool.reward_model,
                get_display_name(name),
                format_significant(point.sigma),
                format_number(point.beta, 2),
                format_number(point.epsilon, 2),
                format_number(pool.base_accuracy, 2),
                format_number(point.accuracy, 2),
            ]
            for pool in report.pools
            for name, point in pool.suggested.items()
        )
        header = ["Reward model", "Mechanism", "Sigma", "Beta", "ε", "Base", "Accuracy"]
        renderables += [
            format_plain("Suggested noise (exploratory)", "bold yellow"),
            build_column_table(header, rows),
            Text(),
        ]
    get_probe_key = attrgetter("model", "layer", "pooling", "estimator")
    for probe_key in dict.fromkeys(map(get_probe_key, report.cells)):
        model, layer, pooling, estimator = probe_key
        rows = (
            [
                cell.concept,
                cell.shift,
                format_number(cell.id_accuracy, 2),
                format_number(cell.accuracy_drop, 2),
                format_number(cell.rotation, 2),
            ]
            for cell in report.cells
            if get_probe_key(cell) == probe_key
        )
        header = ["Concept", "Shift", "ID accuracy", "Drop", "Rotation"]
        renderables += [
            format_plain(
                f"{model}, layer {layer}, {pooling}, {get_estimator_display_name(estimator)} (exploratory)",
                "bold yellow",
            ),
            build_column_table(header, rows),
            Text(),
        ]
    return renderables


class PilotStep(Step, can_focus=True):
    """Starts or cancels a pilot, and displays its output."""

    HELP = "Data used by a pilot can never be held out. The pilot continues if you open another step."
    BINDINGS = [
        Binding("p", "start_pilot", "Run a pilot", tooltip="Run the draft on dev data; the audit lists it"),
        Binding("c", "cancel_pilot", "Cancel pilot"),
        Binding("enter", "screen.move_step(1)", show=False),
    ]

    def __init__(self, state: DraftState) -> None:
        super().__init__(state, "Pilot")
        self._output = Static(format_plain("Press p to run one, or enter to continue.", "bold"))

    def compose(self) -> ComposeResult:
        yield Static(_INTRODUCTION)
        yield self.status_line
        yield self._output

    def get_initial_focus(self) -> Widget:
        return self

    def on_mount(self) -> None:
        self._wait_for_pilot()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        is_running = self.state.pilot_process is not None and self.state.pilot_process.is_running
        return {"start_pilot": not is_running, "cancel_pilot": is_running}.get(action, True)

    @work(group="start", exclusive=True)
    async def action_start_pilot(self) -> None:
        with self.status_line.show_activity("Starting"):
            if await ensure_identity(self.app, self.state.study):
                self.state.pilot_process = launch_command(self.state.study, "pilot", "--json")
                self._wait_for_pilot()

    def action_cancel_pilot(self) -> None:
        if self.state.pilot_process:
            self.state.pilot_process.process.terminate()
            self.state.pilot_process = None
            self._wait_for_pilot()

    @work(exclusive=True)
    async def _wait_for_pilot(self) -> None:
        self.refresh_bindings()
        if pilot := self.state.pilot_process:
            self._output.update()
            with self.status_line.show_activity("Piloting. A first run downloads the models"):
                await wait_for_process(pilot)
                self._output.update(
                    Group(*_build_tables(_PilotReport.model_validate_json(pilot.stdout_path.read_bytes())))
                )
            self.refresh_bindings()
