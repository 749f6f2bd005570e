"""Query counts and spent epsilon of the simulated deployments."""

from textual.app import ComposeResult
from textual.widgets import Static

from probeshift.experiments.private_best_of_n.analysis.summary import BudgetSummary
from probeshift.experiments.private_best_of_n.simulator import get_display_name
from probeshift.text import format_number, format_significant
from probeshift_tui.formatting import align_right, format_muted, format_plain, join_lines, truncate_right
from probeshift_tui.widgets.results.view import ResultsView
from probeshift_tui.widgets.table import TextTable


class BudgetView(ResultsView):
    """One row per reward model, mechanism and accounting rule."""

    HELP = """
    Each mechanism answered held-out prompts until its budget was exhausted, under each accounting rule.
    basic charges the worst case, fsrc the realized cost of each query, and zcdp uses delta. Numbers are
    means over seeds. Δ is the sensitivity.
    """
    DEFAULT_CSS = "BudgetView { Static { padding: 0 1; } DataTable { height: 1fr; margin-top: 1; } }"

    def __init__(self, budget: BudgetSummary) -> None:
        super().__init__()
        self._budget = budget
        self._table = TextTable(cursor_type="row")

    def compose(self) -> ComposeResult:
        budget = self._budget
        summary = (
            f"ε {format_significant(budget.epsilon)} (δ {format_significant(budget.delta)} under zcdp) "
            f"at n = {budget.deploy_n}, for one {budget.unit} ({budget.relation}). * is frozen."
        )
        yield Static(join_lines(format_plain(summary), format_plain(budget.notice, "yellow")))
        yield self._table

    def update_content(self) -> None:
        rows = (
            [
                truncate_right(f"{row.reward_model}, {row.pool}", max(self.window_width - 59, 12)),
                format_plain(get_display_name(row.mechanism)),
                format_plain(f"{row.rule} *", "bold")
                if row.rule == self._budget.rule
                else format_plain(row.rule),
                align_right(f"{'≥' if row.capped else ''}{format_number(row.queries, 1)}"),
                align_right(format_number(row.epsilon_spent, 2)),
                format_muted(row.sensitivity_basis),
                align_right(format_number(row.accuracy)),
            ]
            for row in self._budget.spending
        )
        self._table.set_rows(
            ["Reward model", "Mechanism", "Rule", "Queries", "ε spent", "Δ", "Accuracy"], rows
        )
