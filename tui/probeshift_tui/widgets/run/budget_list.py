"""A one-line summary of each of a run's budgets, displayed in large windows."""

from rich.text import Text
from textual.reactive import reactive
from textual.widget import Widget

from probeshift.privacy.budget_status import BudgetStatus
from probeshift.text import format_count
from probeshift_tui.formatting import draw_progress_bar, format_muted, join_lines, truncate_left

_BAR_WIDTH = 12


class BudgetList(Widget):
    """Displays the most recent budgets that fit its height."""

    budgets: reactive[list[BudgetStatus]] = reactive(list)

    def render(self) -> Text:
        return join_lines(*map(self._render_budget, self.budgets[-max(self.size.height, 1) :]))

    def _render_budget(self, budget: BudgetStatus) -> Text:
        answered_text = format_muted(f" {format_count(budget.answered):>6} answered  ")
        label_width = max(self.size.width - _BAR_WIDTH - len(answered_text), 2)
        return (
            draw_progress_bar(budget.spent / budget.total, _BAR_WIDTH, "magenta")
            + answered_text
            + truncate_left(budget.label, label_width)
        )
