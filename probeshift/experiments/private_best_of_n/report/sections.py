"""The report sections of the alignment experiment."""

from collections.abc import Iterable
from dataclasses import replace

from probeshift.document.blocks import Paragraph, ReportBlock, ReportRow, ReportSection, TableBlock
from probeshift.document.listings import apply_display_names, build_table_block
from probeshift.experiments.components import Components
from probeshift.experiments.private_best_of_n.analysis.summary import AlignmentSummary, PoolRecord
from probeshift.experiments.private_best_of_n.report import figures
from probeshift.experiments.private_best_of_n.report.summary_tables import (
    build_budget_table,
    build_lift_table,
    build_regret_table,
    build_reward_error_table,
    build_selection_table,
    move_single_pool_to_note,
)
from probeshift.experiments.private_best_of_n.simulator import get_display_name

_POOL_COLUMNS = ("pool", "reward_model")
_CURVE_COLUMNS = (*_POOL_COLUMNS, "mechanism", "n")
_COST_KEYS = ("epsilon", "epsilon_spent", "rho", "queries")
# Elsewhere in the report, rho and tau are rank correlations.
_HEADERS = {"rho": "zCDP cost", "tau": "weight noise"}


def _convert_to_rows(summary: AlignmentSummary, records: Iterable[PoolRecord]) -> list[ReportRow]:
    """Put the pool columns first, and the sensitivity basis directly after the privacy cost."""
    bases = {(row.pool, row.reward_model): row.sensitivity_basis for row in summary.scaling}
    rows: list[ReportRow] = []
    for record in records:
        values, row = dict(record), {key: getattr(record, key) for key in _POOL_COLUMNS}
        cost_key = next((key for key in _COST_KEYS if key in values), None)
        for key, value in values.items():
            if key != "sensitivity_basis" or cost_key is None:
                row[key] = value
            if key == cost_key:
                row["sensitivity_basis"] = bases[record.pool, record.reward_model]
        rows.append(row)
    return rows


def _list_interval_columns(*measures: str) -> list[str]:
    return [key for measure in measures for key in (measure, f"{measure}_interval")]


def _build_selection_section(summary: AlignmentSummary, components: Components) -> ReportSection:
    n = summary.budget.deploy_n
    deployment_rows = _convert_to_rows(summary, (row for row in summary.curves if row.n == n))
    max_n = max((row.n for row in summary.curves), default=0)
    lift_rows = _convert_to_rows(summary, (row for row in summary.curves if row.n == max_n))
    regret_rows = [
        row.model_dump(exclude={"regret"}) | {f"regret_{name}": value for name, value in row.regret.items()}
        for row in summary.regret
    ]
    blocks: list[ReportBlock] = [
        Paragraph(summary.budget.notice),
        TableBlock("lift", build_lift_table(summary, components, include_intervals=True), lift_rows),
        TableBlock("reward-error", build_reward_error_table(summary), regret_rows),
        TableBlock("regret", build_regret_table(summary, components), regret_rows),
        TableBlock("selection", build_selection_table(summary, components), deployment_rows),
        *figures.build_curve_figures(summary, components),
        build_table_block(
            "curves",
            "Accuracy against n",
            summary.curves,
            "Above the pool size, a curve shows the pool's limit and not the policy's.",
            (*_CURVE_COLUMNS, *_list_interval_columns("accuracy", "lift"), "samples", "above_pool_size"),
        ),
        build_table_block(
            "curves-reward",
            "Proxy reward, win rate and hacking gap against n",
            summary.curves,
            columns=(*_CURVE_COLUMNS, *_list_interval_columns("proxy_reward", "win_rate", "hacking_gap")),
        ),
        build_table_block(
            "scaling", "Scaling of scores to rewards", _convert_to_rows(summary, summary.scaling)
        ),
    ]
    return ReportSection("Selection", blocks, {"deploy n": str(n)})


def _build_noise_section(summary: AlignmentSummary, components: Components) -> ReportSection:
    blocks: list[ReportBlock] = [
        Paragraph("Sweeps are descriptive. Hypotheses are tested only at the frozen noise."),
        *figures.build_sigma_sweep_figures(summary, components),
        build_table_block(
            "sweeps",
            f"Sweeps of sigma and beta at n = {summary.budget.deploy_n}",
            _convert_to_rows(summary, summary.sweeps),
            "Epsilon is one query's worst case. The best beta is chosen on dev prompts.",
        ),
        build_table_block(
            "crossovers",
            "The n from which PrivBoN stays above BoN",
            (
                {**row, "n": "never" if row["n"] is None else row["n"]}
                for row in _convert_to_rows(summary, summary.crossovers)
            ),
        ),
        build_table_block(
            "noise",
            "Gumbel noise beside Gaussian noise of the same variance",
            _convert_to_rows(summary, summary.noise),
        ),
        build_table_block(
            "matched-rho",
            "PrivITP minus PrivBoN at equal zCDP cost",
            _convert_to_rows(summary, summary.matched_rho),
            "This repeats A3, at its n, with equal mean cost instead of equal sigma. It is not a test.",
            headers=_HEADERS,
        ),
    ]
    return ReportSection("Noise", blocks)


def _build_equal_gain_rows(summary: AlignmentSummary) -> list[ReportRow]:
    """Omit the ratios across different deltas, which method 1 stores."""
    deltas = {row.rule: row.delta for row in summary.equal_gain}
    records = (
        row if deltas.get(row.baseline_rule) == row.delta else row.model_copy(update={"ratio": None})
        for row in summary.equal_gain
    )
    return _convert_to_rows(summary, records)


def _build_budget_section(summary: AlignmentSummary, components: Components) -> ReportSection:
    budget = summary.budget
    spending = _convert_to_rows(summary, budget.spending)
    budget_rows = [{key: value for key, value in budget if key != "spending"}]
    blocks: list[ReportBlock] = [
        TableBlock("budget", build_budget_table(budget, components), budget_rows),
        *figures.build_budget_figures(budget, components),
        build_table_block(
            "spending", "Deployment under each rule", spending, f"Means over seeds. {budget.notice}"
        ),
        build_table_block(
            "equal-gain",
            "Queries answered within the budget at PrivITP's proxy gain",
            _build_equal_gain_rows(summary),
            "The ratio is to PrivITP under the baseline rule, and is given only at equal delta.",
        ),
        build_table_block(
            "output-perturbation",
            "Baseline: a head made private once, which then answers without limit",
            _convert_to_rows(summary, summary.output_perturbation),
            "The range is over draws of the noise, of which a real release gets one. This baseline uses "
            "the head's own sensitivity, while the other mechanisms are charged at the plan's, which may be larger.",
            headers=_HEADERS,
        ),
    ]
    macro_values = {
        "epsilon": f"{budget.epsilon:g} ({budget.sensitivity_basis} sensitivity)",
        "delta": f"{budget.delta:g}",
        "sensitivity": f"{budget.sensitivity:g} ({budget.sensitivity_basis})",
        "rule": budget.rule,
    }
    return ReportSection("Privacy budget", blocks, macro_values)


def _move_single_pool_to_note(block: ReportBlock) -> ReportBlock:
    return (
        replace(block, table=move_single_pool_to_note(block.table))
        if isinstance(block, TableBlock)
        else block
    )


def build_alignment_sections(summary: AlignmentSummary, components: Components) -> list[ReportSection]:
    """Build the selection, noise and budget sections, with mechanisms under their display names."""
    sections = [
        _build_selection_section(summary, components),
        _build_noise_section(summary, components),
        _build_budget_section(summary, components),
    ]
    return [
        replace(
            section,
            blocks=[
                apply_display_names(_move_single_pool_to_note(block), {"mechanism": get_display_name})
                for block in section.blocks
            ],
        )
        for section in sections
    ]
