"""The step that selects models and probe settings."""

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.widget import Widget
from textual.widgets import Input, Static

from probeshift.errors import InputError
from probeshift.study import subprocess_tasks
from probeshift_tui.formatting import truncate_left
from probeshift_tui.screens.dialog import Dialog
from probeshift_tui.widgets.draft.setting_field import SettingField
from probeshift_tui.widgets.draft.state import DraftState
from probeshift_tui.widgets.draft.step import EntryTable, Step

_SETTING_KEYS = (
    "target",
    "seeds",
    "activations.{layer_key}",
    "activations.pooling",
    "activations.dtype",
    "estimators",
)


class AddModelDialog(Dialog[bool]):
    """Adds a model to the draft, and returns True once it is added."""

    HELP = "Freezing pins a Hub model to its current commit, and a directory to the digest of its files."

    def __init__(self, state: DraftState) -> None:
        super().__init__("Add a model", "Add")
        self._state = state

    def compose_form(self) -> ComposeResult:
        yield Static("A Hugging Face id, ID@REVISION, or a directory. No weights are downloaded yet.\n")
        yield Input(placeholder="such as EleutherAI/pythia-410m", compact=True)

    @work
    async def accept(self) -> None:
        user_input = self.query_one(Input).value.strip()
        if user_input and not self.status_line.is_busy:
            with self.status_line.show_activity("Resolving the model"):
                await subprocess_tasks.run_task(self._state.study, subprocess_tasks.add_model, user_input)
                self.dismiss(True)


class ModelsStep(Step):
    """Lists the draft's models above the main benchmark settings."""

    HELP = "Every concept is probed in every model, with every estimator. H4 compares the rankings."
    DEFAULT_CSS = "ModelsStep EntryTable { height: auto; max-height: 50%; margin-bottom: 1; }"
    BINDINGS = [
        Binding("a", "add_model", "Add model", tooltip="Add a Hub model or a local directory"),
        Binding("x,delete", "remove_model", "Remove", tooltip="Remove this model from the study"),
    ]

    def __init__(self, state: DraftState) -> None:
        super().__init__(state, "Models and probes")
        self._entry_table = EntryTable()

    def compose(self) -> ComposeResult:
        yield self.status_line
        yield self._entry_table
        layer_key = "layers" if self.state.get_value("benchmark.activations.layers") else "depth"
        for key in _SETTING_KEYS:
            yield SettingField(self.state, f"benchmark.{key.format(layer_key=layer_key)}")

    def get_initial_focus(self) -> Widget:
        return self._entry_table

    def on_mount(self) -> None:
        self._show_models()

    def _show_models(self) -> None:
        max_width = self.app.size.width - 32
        self._entry_table.set_rows(
            ["Model"],
            [[truncate_left(model, max_width)] for model in self.state.get_value("benchmark.models")],
        )

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "remove_model" or self._entry_table.has_focus

    @work
    async def action_add_model(self) -> None:
        if await self.app.push_screen_wait(AddModelDialog(self.state)):
            with self.status_line.show_activity("Reading the draft"):
                self.state.reload()
                self._show_models()

    def action_remove_model(self) -> None:
        models = list(self.state.get_value("benchmark.models"))
        del models[self._entry_table.cursor_row]
        with self.status_line.show_activity("Removing the model"):
            if not models:
                raise InputError("The study needs at least one model.", "Add another model first.")
            self.state.apply_edits({"benchmark.models": models})
            self._show_models()
