"""The step that lists and edits every setting of the draft."""

from textual import work
from textual.app import ComposeResult
from textual.widget import Widget
from textual.widgets import DataTable, Static

from probeshift.study.draft_file import get_setting_description
from probeshift.study.draft_settings import format_setting_value, iter_setting_keys
from probeshift_tui.formatting import format_plain, truncate_right
from probeshift_tui.screens.dialog import Dialog
from probeshift_tui.widgets.draft.setting_field import SettingField
from probeshift_tui.widgets.draft.state import DraftState
from probeshift_tui.widgets.draft.step import Step
from probeshift_tui.widgets.table import TextTable


class SettingDialog(Dialog[bool]):
    """Edits the setting `key`."""

    DEFAULT_CSS = """
    SettingDialog #form SettingField {
        layout: vertical;

        .label { display: none; }
        Input { width: 100%; }
        .description { padding: 1 0 0 0; }
    }
    """
    AUTO_FOCUS = "Input, Select"

    def __init__(self, state: DraftState, key: str) -> None:
        super().__init__(key, cancel_label="Done")
        self._field = SettingField(state, key)

    def compose_form(self) -> ComposeResult:
        yield self._field

    def accept(self) -> None:
        if not self._field.is_invalid:
            self.dismiss(True)


class AdvancedSettingsStep(Step):
    """A table of all settings; selecting a row opens a `SettingDialog`."""

    HELP = "The frozen plan stores all of these settings, including defaults. Press enter to change one."
    DEFAULT_CSS = (
        "AdvancedSettingsStep { DataTable { height: 1fr; } & > Static { height: 2; margin: 1 0 0 0; } }"
    )

    def __init__(self, state: DraftState) -> None:
        super().__init__(state, "All settings")
        self._keys = list(iter_setting_keys(state.draft))
        self._table = TextTable(cursor_type="row")
        self._description = Static(classes="muted")

    def compose(self) -> ComposeResult:
        yield self._table
        yield self._description

    def get_initial_focus(self) -> Widget:
        return self._table

    def on_mount(self) -> None:
        self._show_settings()

    def _show_settings(self) -> None:
        value_width = min(self.app.size.width, 140) - max(map(len, self._keys)) - 23
        rows = (
            [
                format_plain(key),
                truncate_right(format_setting_value(self.state.get_value(key)), value_width, "bold"),
            ]
            for key in self._keys
        )
        self._table.set_rows(["Setting", "Value"], rows)

    def on_data_table_row_highlighted(self, event: DataTable.RowHighlighted) -> None:
        self._description.update(format_plain(get_setting_description(self._keys[event.cursor_row])))

    @work
    async def on_data_table_row_selected(self, event: DataTable.RowSelected) -> None:
        await self.app.push_screen_wait(SettingDialog(self.state, self._keys[event.cursor_row]))
        self._show_settings()
