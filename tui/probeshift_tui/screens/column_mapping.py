"""A dialog that maps a file's columns to roles, below a preview of the file."""

from dataclasses import replace

from textual import work
from textual.app import ComposeResult
from textual.containers import Grid, Horizontal
from textual.content import Content
from textual.widgets import Checkbox, Input, Select

from probeshift.data.sources import BUILTIN_PREFIX
from probeshift.data.tables import TablePreview
from probeshift.study import subprocess_tasks
from probeshift_tui.formatting import truncate_right
from probeshift_tui.screens.dialog import Dialog
from probeshift_tui.widgets.draft.state import DraftState
from probeshift_tui.widgets.form_field import FormField
from probeshift_tui.widgets.table import TextTable

_ROLE_DESCRIPTIONS = {
    "concepts": {
        "text": "The text that the model reads. Required.",
        "label": "Its class. Required.",
        "shift": "none for in-distribution text; otherwise a kind of shift, such as paraphrase or domain:tweets.",
        "item": "Links a rewrite to its source row.",
        "group": "Rows that must stay on one side of every split.",
        "concept": "For a file that holds several concepts.",
    },
    "pools": {
        "id": "Names the prompt. This or the prompt is required.",
        "prompt": "The prompt's text.",
        "candidates": "A list of candidates, for a file with one row per prompt.",
        "text": "One candidate, for a file with one row per candidate.",
        "correct": "Whether that candidate is correct.",
        "gold": "A graded score, instead of correct.",
        "score": "One reward model's score for it.",
        "scores": "Several reward models' scores, by name.",
    },
}
_SHIFTS_DESCRIPTION = "Maps the values of the shift column to shift names."


class _TextCheckbox(Checkbox):
    """A checkbox drawn as [x] or [ ]; Textual's default shows its state by color only."""

    def render(self) -> Content:
        return Content.assemble("[x] " if self.value else "[ ] ", self.label.plain)


class ColumnMappingDialog(Dialog[bool]):
    """Adds a table to the draft, and returns True once it is added."""

    HELP = "Common column names are mapped automatically. The whole file is validated when you add it."
    DEFAULT_CSS = """
    ColumnMappingDialog {
        #dialog, &.-tall #dialog { width: 120; }
        DataTable { height: auto; max-height: 7; margin-bottom: 1; }
        #roles { height: auto; grid-size: 2; grid-rows: 1; grid-gutter: 0 2; }
        FormField .label { width: 11; }
        FormField Select, FormField Input { width: 1fr; }
        FormField .description { display: none; }
        #options { height: 1; margin-top: 1; }
        Checkbox { width: 1fr; }
        Checkbox:focus { color: $primary; text-style: bold underline; }
    }
    """
    AUTO_FOCUS = "#accept"

    def __init__(self, state: DraftState, table_kind: str, user_input: str) -> None:
        super().__init__(user_input, f"Add {table_kind}")
        self._study, self._selection = state.study, subprocess_tasks.TableSelection(table_kind, user_input)
        sources = state.get_value("benchmark.data" if table_kind == "concepts" else "alignment.pools")
        self._preview: TablePreview | None = None
        self._role_selects: dict[str, Select[str]] = {
            role: Select([], prompt="(none)", compact=True) for role in _ROLE_DESCRIPTIONS[table_kind]
        }
        self._preview_table = TextTable(cursor_type="none")
        self._header_checkbox = _TextCheckbox("The file has a header", True, compact=True)
        self._header_checkbox.display = not user_input.lower().endswith((".json", ".jsonl", ".parquet"))
        self._keep_builtin_checkbox = _TextCheckbox(
            f"Keep the built-in {table_kind}", user_input.startswith(BUILTIN_PREFIX), compact=True
        )
        self._keep_builtin_checkbox.display = any(
            source.path.startswith(BUILTIN_PREFIX) for source in sources
        )
        self._sheet_input = Input(placeholder="the only one", compact=True)
        self._shifts_input = Input(
            placeholder="optional, such as imdb=none, twitter=domain:tweets", compact=True
        )

    def compose_form(self) -> ComposeResult:
        yield self._preview_table
        with Grid(id="roles"):
            for role, description in _ROLE_DESCRIPTIONS[self._selection.table_kind].items():
                yield FormField(role, self._role_selects[role], description)
        if self._selection.table_kind == "concepts":
            yield FormField("shifts", self._shifts_input, _SHIFTS_DESCRIPTION)
        if self._selection.user_input.lower().endswith((".xlsx", ".xlsm")):
            yield FormField("sheet", self._sheet_input, "The sheet to read. Press enter to preview it.")
        yield Horizontal(self._header_checkbox, self._keep_builtin_checkbox, id="options")

    def on_mount(self) -> None:
        self._load_preview()

    def on_descendant_focus(self) -> None:
        field = next((node for node in (self.focused or self).ancestors if isinstance(node, FormField)), None)
        self.query_one("#dialog").border_subtitle = (
            truncate_right(field.description, self.size.width - 8) if field else "tab moves, esc closes"
        )

    def on_checkbox_changed(self, event: Checkbox.Changed) -> None:
        if event.checkbox is self._header_checkbox:
            self._load_preview()

    @work(exclusive=True)
    async def _load_preview(self) -> None:
        self._preview = None
        self._selection = replace(
            self._selection, header=self._header_checkbox.value, sheet=self._sheet_input.value.strip()
        )
        with self.status_line.show_activity("Reading the first rows"):
            self._preview = preview = await subprocess_tasks.run_task(
                self._study, subprocess_tasks.preview_table, self._selection
            )
            width = max(14, 100 // len(preview.columns)) if preview.columns else 0
            self._preview_table.set_rows(
                [truncate_right(name, width, "bold") for name in preview.columns],
                ([truncate_right(cell, width) for cell in row] for row in preview.rows),
            )
            for role, select in self._role_selects.items():
                select.set_options((truncate_right(name, 40), name) for name in preview.columns)
                if role in preview.mapping:
                    select.value = preview.mapping[role]
        self._focus_missing_role()

    def on_select_changed(self, event: Select.Changed) -> None:
        if self._preview and any(self._role_selects[role] is event.select for role in self._preview.missing):
            self._focus_missing_role()

    def _focus_missing_role(self) -> None:
        """Focus the first unmapped required role, or the accept button if there is none."""
        if self._preview is None or not self._preview.missing or self.status_line.is_busy:
            return
        missing = [role for role in self._preview.missing if self._role_selects[role].is_blank()]
        self.status_line.show_message(
            f"Choose a column for {' and '.join(missing)}." if missing else "", "yellow"
        )
        self.set_focus(self._role_selects[missing[0]] if missing else self.query_one("#accept"))

    @work(group="add")
    async def accept(self) -> None:
        if self.status_line.is_busy:
            return
        if self._preview is None or self._sheet_input.value.strip() != self._selection.sheet:
            self._load_preview()
            return
        suggested_columns = self._preview.mapping
        selected_columns = {role: select.selection for role, select in self._role_selects.items()}
        columns = {
            role: column
            for role, column in selected_columns.items()
            if column and column != suggested_columns.get(role)
        }
        # The reader always maps a column with a recognized name, so "(none)" would have no effect.
        for role, column in selected_columns.items():
            if (
                column is None
                and role in suggested_columns
                and suggested_columns[role] not in columns.values()
            ):
                self.status_line.show_error(
                    f"A column named {suggested_columns[role]} is read as the {role}. Rename it to exclude it."
                )
                return
        shifts = [pair for pair in self._shifts_input.value.split(",") if pair.strip()]
        with self.status_line.show_activity("Reading and checking the whole file"):
            selection = replace(self._selection, columns=columns, shifts=shifts)
            await subprocess_tasks.run_task(
                self._study, subprocess_tasks.add_table, selection, self._keep_builtin_checkbox.value
            )
            self.dismiss(True)
