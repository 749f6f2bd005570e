"""A dialog that creates a study, and a repository if there is none."""

from itertools import count
from pathlib import Path

from textual import work
from textual.app import ComposeResult
from textual.widgets import Input, Select, Static

from probeshift.storage.paths import list_study_names
from probeshift.study.background import launch_command
from probeshift.study.presets import PRESET_DESCRIPTIONS
from probeshift.study.project import Project, Study
from probeshift_tui.formatting import format_plain
from probeshift_tui.screens.dialog import Dialog
from probeshift_tui.subprocesses import wait_for_process
from probeshift_tui.widgets.form_field import FormField

_EXPERIMENT_OPTIONS = {
    "Both experiments": "",
    "Probe benchmark": "benchmark",
    "Private selection": "alignment",
}


class NewStudyDialog(Dialog[Study]):
    """Returns the new study."""

    HELP = "A preset fills in every setting. You can change each of them, and the data, before you freeze."
    DEFAULT_CSS = "NewStudyDialog FormField { margin-top: 1; .label { width: 8; } }"

    def __init__(self, directory: Path) -> None:
        self._project = Project.find_enclosing(directory) and Project.require_for_new_study(directory)
        self._root = self._project.root if self._project else directory
        super().__init__("New study", "Create study" if self._project else "Create repository and study")
        existing_names = list_study_names(self._root)
        name = next(name for number in count(1) if (name := f"study-{number}") not in existing_names)
        self._name_input = Input(name, compact=True)
        self._preset_select = Select.from_values(PRESET_DESCRIPTIONS, allow_blank=False, compact=True)
        self._experiment_select = Select(_EXPERIMENT_OPTIONS.items(), allow_blank=False, compact=True)
        self._preset_field = FormField("Preset", self._preset_select, "What the draft starts from.")

    def compose_form(self) -> ComposeResult:
        yield FormField("Name", self._name_input, "Letters, digits, - and _.")
        yield self._preset_field
        yield FormField("Scope", self._experiment_select, "The experiments that the study runs.")
        if self._project is None:
            message = (
                "A study is recorded in a git repository, and there is none here. One will be created in"
            )
            yield Static(format_plain(f"\n{message} {self._root}", "yellow"))

    def on_select_changed(self) -> None:
        self._preset_field.show_description(PRESET_DESCRIPTIONS[str(self._preset_select.value)])

    @work
    async def accept(self) -> None:
        if self.status_line.is_busy:
            return
        with self.status_line.show_activity("Writing the draft, with settings that suit this machine"):
            study = Project(self._root).create_study(self._name_input.value.strip())
            self._project = self._project or Project.create(self._root)
            only_arguments = (
                [f"--only={self._experiment_select.value}"] if self._experiment_select.value else []
            )
            await wait_for_process(
                launch_command(study, "new", f"--preset={self._preset_select.value}", *only_arguments)
            )
            self.dismiss(study)
