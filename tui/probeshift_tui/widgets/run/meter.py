"""The live epsilon meter."""

import math

from rich.text import Text
from textual.widget import Widget

from probeshift.experiments.private_best_of_n.simulator import get_display_name
from probeshift.privacy.budget_status import BudgetStatus
from probeshift.text import format_count, format_epsilon, format_significant
from probeshift_tui.formatting import MUTED, format_muted, format_plain, join_lines, truncate_left


def _draw_gauge(budget: BudgetStatus, width: int) -> Text:
    """Draw the gauge, rounding spent and reserved cells up so that the remainder is never overstated."""
    spent_width = min(math.ceil(budget.spent / budget.total * width), width)
    reserved_width = min(math.ceil(budget.reserved / budget.total * width), width - spent_width)
    remaining_width = width - spent_width - reserved_width
    return Text.assemble(
        ("█" * spent_width, "magenta"), ("▒" * reserved_width, "yellow"), ("░" * remaining_width, MUTED)
    )


def _format_amounts(budget: BudgetStatus) -> Text:
    delta = f", δ {format_significant(budget.delta)}" if budget.delta else ""
    return Text.assemble(
        ("█ ", "magenta"),
        ("spent ", MUTED),
        (format_epsilon(budget.spent), "bold"),
        ("  ▒ ", "yellow"),
        ("reserved ", MUTED),
        (format_epsilon(budget.reserved), "bold"),
        ("  ░ left ", MUTED),
        (format_epsilon(budget.left), "bold"),
        (f"  of ε {format_significant(budget.total)}{delta} ({budget.rule})", MUTED),
    )


def _format_query_counts(budget: BudgetStatus) -> Text:
    return Text.assemble(
        ("Answered ", MUTED),
        (format_count(budget.answered), "bold"),
        (f"; {budget.describe_queries_left()}", MUTED),
        ("" if budget.rho_left is None else f"; rho left {format_epsilon(budget.rho_left)}", MUTED),
        ("  ■ exhausted" if budget.exhausted else "", "bold yellow"),
    )


def _format_last_charge(budget: BudgetStatus) -> Text:
    if budget.last_charge is None or budget.ceiling is None:
        return format_muted("No query has been charged yet.")
    return Text.assemble(
        (f"Last {get_display_name(budget.mechanism or 'query')} charge ε ", MUTED),
        (format_epsilon(budget.last_charge), "bold"),
        (" of at most ", MUTED),
        (format_significant(budget.ceiling), "bold"),
        (" per query", MUTED),
    )


def _format_sensitivity(budget: BudgetStatus) -> Text:
    change = "replacing" if budget.relation == "replace" else "adding or removing"
    return Text.assemble(
        (f"Sensitivity {format_significant(budget.sensitivity, 4)} is ", MUTED),
        ("proven", "bold green") if budget.proven else ("assumed", "bold yellow"),
        (f", for {change} one {budget.unit}", MUTED),
    )


class EpsilonMeter(Widget):
    """Displays the most recent budget until the user selects another."""

    HELP = """
    The meter only reads the ledger. A query's worst-case cost is reserved before any reward is read, and
    is then replaced by its charge. A budget is exhausted once the remainder is below one worst-case cost.
    The guarantee to publish is the total budget, not the amount spent.
    """
    DEFAULT_CSS = "EpsilonMeter { height: auto; }"

    def __init__(self) -> None:
        super().__init__(classes="card")
        self.border_title = "Privacy budget"
        self.budgets: list[BudgetStatus] = []
        self._placeholder = "Reading the ledger."
        self._selected_index: int | None = None

    @property
    def index(self) -> int:
        """The index of the displayed budget."""
        last_index = len(self.budgets) - 1
        return last_index if self._selected_index is None else min(self._selected_index, last_index)

    def show_budgets(self, budgets: list[BudgetStatus], placeholder: str) -> None:
        """Display `budgets`, or `placeholder` if the list is empty."""
        if (budgets, placeholder) != (self.budgets, self._placeholder):
            self.budgets, self._placeholder = budgets, placeholder
            self._refresh_display()

    def select_next(self) -> None:
        """Select the next budget; selecting the last one resumes following the most recent."""
        next_index = (self.index + 1) % len(self.budgets)
        self._selected_index = None if next_index == len(self.budgets) - 1 else next_index
        self._refresh_display()

    def on_click(self) -> None:
        if self.budgets:
            self.select_next()

    def _refresh_display(self) -> None:
        if self.budgets:
            budget = self.budgets[self.index]
            kind = "simulated, so not private" if budget.simulated else "REAL RELEASE"
            self.border_title = f"Privacy budget: {kind}"
            self.border_subtitle = truncate_left(budget.label, 48) + format_muted(
                f" {self.index + 1}/{len(self.budgets)}"
            )
        self.refresh(layout=True)

    def render(self) -> Text:
        if not self.budgets:
            return format_plain(self._placeholder, MUTED)
        budget = self.budgets[self.index]
        gauge = _draw_gauge(budget, self.size.width)
        return join_lines(
            gauge,
            _format_amounts(budget),
            _format_query_counts(budget),
            _format_last_charge(budget),
            _format_sensitivity(budget),
        )
