"""The step that lists, adds and removes concept files and candidate pools."""

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.widget import Widget
from textual.widgets import Static

from probeshift.data.sources import ConceptSource, PoolSource
from probeshift.data.tables import get_source_stem
from probeshift.study import subprocess_tasks
from probeshift.text import pluralize
from probeshift_tui.formatting import (
    MUTED,
    format_muted,
    format_plain,
    join_lines,
    truncate_left,
    truncate_right,
)
from probeshift_tui.screens.column_mapping import ColumnMappingDialog
from probeshift_tui.screens.file_picker import FilePickerDialog
from probeshift_tui.widgets.draft.state import DraftState
from probeshift_tui.widgets.draft.step import EntryTable, Step


class DataStep(Step):
    """Lists the draft's pools and concept files with their column mappings."""

    HELP = """
    A concept file has a text and a label on each row, and marks the rows that are reworded or from another
    domain. A pool has candidate answers with their scores. Pilots and tuning see only dev concepts; verdicts
    use only the rest. The built-in concepts were written and labeled by a model.
    """
    DEFAULT_CSS = "DataStep EntryTable { height: 1fr; }"
    BINDINGS = [
        Binding(
            "a",
            "add_table('concepts')",
            "Add concepts",
            tooltip="Pick a file or directory, and map its columns",
        ),
        Binding("p", "add_table('pools')", "Add pool", tooltip="Pick a scored pool, and map its columns"),
        Binding("x,delete", "remove_table", "Remove", tooltip="Remove this file from the study"),
    ]

    def __init__(self, state: DraftState) -> None:
        super().__init__(state, "Data")
        self._summary, self._entry_table = Static(), EntryTable()

    def compose(self) -> ComposeResult:
        yield self._summary
        yield self.status_line
        yield self._entry_table

    def get_initial_focus(self) -> Widget:
        return self._entry_table

    def on_mount(self) -> None:
        self._show_sources()

    def _get_sources(self) -> tuple[list[ConceptSource], list[PoolSource]]:
        draft = self.state.draft
        return (
            draft.benchmark.data if draft.benchmark else [],
            draft.alignment.pools if draft.alignment else [],
        )

    def _show_sources(self) -> None:
        concepts, pools = self._get_sources()
        dev_concepts = self.state.draft.benchmark.dev_concepts if self.state.draft.benchmark else []
        counts = [
            pluralize(len(sources), noun)
            for sources, noun in ((concepts, "concept file"), (pools, "pool"))
            if sources
        ]
        summary = format_plain(f"{' and '.join(counts)}. ", "bold")
        self._summary.update(summary + format_plain("Press enter to continue with these, or add your own."))
        rows = [self._build_row("pool", source) for source in pools]
        rows += [
            self._build_row(
                "dev" if (source.concept or get_source_stem(source)) in dev_concepts else "concept", source
            )
            for source in concepts
        ]
        self._entry_table.set_rows(["Kind", "File"], rows)

    def _build_row(self, kind: str, source: ConceptSource | PoolSource) -> list[Text]:
        max_width = self.app.size.width - 40
        mapping = (
            truncate_right(f"  {role}: {column}", max_width, MUTED) for role, column in source.columns.items()
        )
        return [format_muted(kind), join_lines(truncate_left(source.path, max_width), *mapping)]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        concepts, pools = self._get_sources()
        return action != "add_table" or bool(pools if parameters == ("pools",) else concepts)

    @work(group="change")
    async def action_add_table(self, table_kind: str) -> None:
        user_input = await self.app.push_screen_wait(
            FilePickerDialog(f"Add {table_kind}", self.state.study.root)
        )
        if user_input is None:
            return
        if await self.app.push_screen_wait(ColumnMappingDialog(self.state, table_kind, user_input)):
            with self.status_line.show_activity("Reading the draft"):
                self.state.reload()
                self._show_sources()

    @work(group="change")
    async def action_remove_table(self) -> None:
        if self.status_line.is_busy:
            return
        row, pool_count = self._entry_table.cursor_row, len(self._get_sources()[1])
        table_kind, index = ("pools", row) if row < pool_count else ("concepts", row - pool_count)
        with self.status_line.show_activity("Removing the file"):
            await subprocess_tasks.run_task(
                self.state.study, subprocess_tasks.remove_table, table_kind, index
            )
            self.state.reload()
            self._show_sources()
