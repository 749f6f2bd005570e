"""The alignment experiment's summary tables, shared by the report and the CLI."""

from collections.abc import Iterable, Sequence

from probeshift.document.table import TextTable
from probeshift.experiments.components import Components
from probeshift.experiments.private_best_of_n.analysis.summary import AlignmentSummary, BudgetSummary
from probeshift.experiments.private_best_of_n.simulator import get_display_name
from probeshift.experiments.verdict_table import format_estimate, format_verdict_interval
from probeshift.privacy.accounting import ACCOUNTANTS
from probeshift.text import format_number


def select_stored_names(planned_names: Sequence[str], stored_names: Iterable[str]) -> list[str]:
    """Return the elements of `planned_names` that occur in `stored_names`, in the plan's order."""
    stored = set(stored_names)
    return [name for name in planned_names if name in stored]


def describe_delta_rules(budget: BudgetSummary, components: Components) -> str:
    """Return a sentence that names the plan's rules that spend delta, or an empty string if none does."""
    rules = [rule for rule in components.accounting_rules if _uses_delta(rule)]
    if not rules:
        return ""
    return f"Compare counts only at equal delta: it is {budget.delta:g} under {', '.join(rules)}, and otherwise 0."


def _uses_delta(rule: str) -> bool:
    return rule in ACCOUNTANTS and ACCOUNTANTS.get(rule).uses_delta


def move_single_pool_to_note(table: TextTable) -> TextTable:
    """Replace the first column, the pool, with a note if all rows have the same pool."""
    if len({row[0] for row in table.rows}) != 1:
        return table
    note = f"Pool: {table.rows[0][0]}. {table.note}".strip()
    return TextTable(table.title, table.header[1:], [row[1:] for row in table.rows], note)


def build_lift_table(summary: AlignmentSummary, components: Components, include_intervals: bool) -> TextTable:
    """Tabulate the paper's main result: each mechanism's lift at the largest n, by pool and reward model."""
    n = max((row.n for row in summary.curves), default=0)
    cells = {
        (row.pool, row.reward_model, row.mechanism): format_estimate(row.lift)
        + (f" {format_verdict_interval(row.lift_interval)}" if include_intervals else "")
        for row in summary.curves
        if row.n == n
    }
    mechanisms = select_stored_names(components.mechanisms, (row.mechanism for row in summary.curves))
    rows = [
        [
            row.pool,
            row.reward_model,
            *(cells.get((row.pool, row.reward_model, name), "-") for name in mechanisms),
        ]
        for row in summary.scaling
        if not row.reason
    ]
    header = ["pool", "reward model", *map(get_display_name, mechanisms)]
    return TextTable(f"Lift at n = {n}", header, rows, "Lift is held-out accuracy minus the base policy's.")


def build_selection_table(summary: AlignmentSummary, components: Components) -> TextTable:
    """Tabulate the held-out accuracy of each mechanism, and of output perturbation, at the deployment n."""
    n = summary.budget.deploy_n
    accuracy = {
        (row.pool, row.reward_model, row.mechanism): row.accuracy for row in summary.curves if row.n == n
    }
    mechanisms = select_stored_names(components.mechanisms, (row.mechanism for row in summary.curves))
    rows = [
        [row.pool, row.reward_model, format_number(row.base_accuracy)]
        + [format_number(accuracy.get((row.pool, row.reward_model, mechanism))) for mechanism in mechanisms]
        for row in summary.scaling
    ]
    notes = [f"{row.pool}, {row.reward_model}: {row.reason}" for row in summary.scaling if row.reason]
    header = ["pool", "reward model", "base", *map(get_display_name, mechanisms)]
    if perturbed := {(row.pool, row.reward_model): row.accuracy for row in summary.output_perturbation}:
        header.append("perturbed")
        for row in rows:
            row.append(format_number(perturbed.get((row[0], row[1]))))
        notes.append(
            "The last column is output perturbation: BoN on a head whose weights were noised once with the whole "
            "budget and its delta, which then answers any number of queries."
        )
    return TextTable(f"Held-out accuracy at n = {n}", header, rows, "\n".join(notes))


def build_reward_error_table(summary: AlignmentSummary) -> TextTable:
    """Tabulate the reward error and the coverage, from which the regret bounds follow."""
    rows = [
        [
            row.pool,
            row.reward_model,
            str(row.prompts),
            format_estimate(row.reward_error),
            format_estimate(row.coverage),
        ]
        for row in summary.regret
    ]
    note = (
        "Means over the held-out prompts that have a correct candidate. e is the root mean square of scaled minus "
        "true reward, and C is 1 over the fraction of correct candidates."
    )
    return TextTable(
        "Reward error and coverage", ["pool", "reward model", "prompts", "error e", "coverage C"], rows, note
    )


def build_regret_table(summary: AlignmentSummary, components: Components) -> TextTable:
    """Tabulate each mechanism's regret at the largest n beside the skyline and the bound."""
    mechanisms = select_stored_names(
        components.mechanisms, (name for row in summary.regret for name in row.regret)
    )
    rows = [
        [
            row.pool,
            row.reward_model,
            *map(format_estimate, (row.skyline, row.bound)),
            *(format_estimate(row.regret.get(name)) for name in mechanisms),
        ]
        for row in summary.regret
    ]
    header = ["pool", "reward model", "skyline", "bound", *map(get_display_name, mechanisms)]
    note = (
        "Regret is the best candidate's accuracy minus the selected one's. The skyline is sqrt(C) e / 4 and the "
        "bound is 3 sqrt(C) e. Each is a mean over the same prompts as e and C."
    )
    return TextTable(f"Regret at n = {max((row.n for row in summary.regret), default=0)}", header, rows, note)


def build_budget_table(budget: BudgetSummary, components: Components) -> TextTable:
    """Tabulate the epsilon spent, and the queries answered under each accounting rule."""
    rules = select_stored_names(components.accounting_rules, (row.rule for row in budget.spending))
    queries: dict[tuple[str, str, str], dict[str, str]] = {}
    for row in budget.spending:
        queries.setdefault((row.pool, row.reward_model, row.mechanism), {})[row.rule] = (
            f"{row.queries:.1f}{'+' if row.capped else ''}"
        )
    rows = [
        [
            row.pool,
            row.reward_model,
            get_display_name(row.mechanism),
            f"{row.epsilon_spent:.2f} ({row.sensitivity_basis})",
            *(queries[row.pool, row.reward_model, row.mechanism].get(rule, "-") for rule in rules),
        ]
        for row in budget.spending
        if row.rule == budget.rule
    ]
    note = (
        f"Each rule's column is queries answered, as means over seeds. {describe_delta_rules(budget, components)}\n"
        f"Sensitivity {budget.sensitivity:g} ({budget.sensitivity_basis}) for one {budget.unit}, {budget.relation}. "
        f"{budget.notice}"
    )
    title = f"Budget: epsilon {budget.epsilon:g} ({budget.sensitivity_basis} sensitivity) under {budget.rule}"
    return TextTable(title, ["pool", "reward model", "mechanism", "epsilon spent", *rules], rows, note)


def build_summary_tables(summary: AlignmentSummary, components: Components) -> list[TextTable]:
    """Return the nonempty tables that `results` prints."""
    tables = [
        build_lift_table(summary, components, include_intervals=False),
        build_reward_error_table(summary),
        build_regret_table(summary, components),
        build_selection_table(summary, components),
        build_budget_table(summary.budget, components),
    ]
    return [move_single_pool_to_note(table) for table in tables if table.rows]
