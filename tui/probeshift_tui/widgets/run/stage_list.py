"""A progress bar for each stage of a run."""

from rich.text import Text
from textual.reactive import reactive
from textual.widget import Widget

from probeshift.storage.progress import StageProgress
from probeshift_tui.formatting import MUTED, draw_progress_bar, format_muted, join_lines, truncate_right


class StageList(Widget):
    """Displays one line per stage: name, progress bar and unit counts."""

    DEFAULT_CSS = "StageList { height: auto; }"

    stages: reactive[list[StageProgress]] = reactive(list, layout=True)

    def render(self) -> Text:
        if not self.stages:
            return format_muted("The stages appear here when work begins.")
        width = self.size.width
        name_width = min(max(len(stage.name) for stage in self.stages), width // 2)
        digit_count = len(str(max(stage.total_count for stage in self.stages)))
        return join_lines(
            *(self._render_stage(stage, name_width, digit_count, width) for stage in self.stages)
        )

    @staticmethod
    def _render_stage(stage: StageProgress, name_width: int, digit_count: int, width: int) -> Text:
        is_complete = stage.completed_count == stage.total_count
        name = truncate_right(stage.name, name_width)
        name.align("left", name_width)
        return Text.assemble(
            ("✓ ", "green") if is_complete else ("▸ ", "blue") if stage.completed_count else ("· ", MUTED),
            name,
            " ",
            draw_progress_bar(
                stage.completed_count / stage.total_count,
                max(width - name_width - 2 * digit_count - 5, 0),
                "green" if is_complete else "blue",
            ),
            f" {stage.completed_count:>{digit_count}}/{stage.total_count}",
        )

    def get_content_height(self, *_: object) -> int:
        return len(self.stages) or 1
