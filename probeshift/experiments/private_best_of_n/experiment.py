"""The private Best-of-N experiment's implementation of `Experiment`."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import override

from probeshift.data.locations import DataLocations
from probeshift.experiments.cell_ids import build_cell_id
from probeshift.experiments.methods import get_method
from probeshift.experiments.private_best_of_n.analysis.summary import AlignmentSummary
from probeshift.experiments.private_best_of_n.grid import PoolWorkUnit, list_pool_units
from probeshift.experiments.private_best_of_n.plan_view import AlignmentDraft, AlignmentPlan
from probeshift.experiments.private_best_of_n.records import (
    GAUSSIAN_ABLATION,
    AlignmentRow,
    CurveRow,
    DeploymentRow,
    MatchRow,
    SweepRow,
)
from probeshift.experiments.protocol import (
    Experiment,
    PinnedInputs,
    RowViolation,
    RunContext,
    UnitOutput,
    compare_components,
)
from probeshift.schema import BaseRow
lazy from probeshift.document.blocks import ReportSection
lazy from probeshift.experiments.private_best_of_n.pinning import pin_alignment_inputs
lazy from probeshift.experiments.private_best_of_n.report.sections import build_alignment_sections
lazy from probeshift.experiments.private_best_of_n.simulator import SIMULATORS
lazy from probeshift.experiments.private_best_of_n.work_unit import simulate_pool
lazy from probeshift.privacy.accounting import ACCOUNTANTS
lazy from probeshift.privacy.limits import validate_privacy_settings

_SECONDS_PER_PROMPT = 0.008


def _list_mechanisms(row: AlignmentRow) -> set[str]:
    """Return the mechanisms that `row` stores values for."""
    match row:
        case CurveRow():
            return {row.mechanism}
        case SweepRow():
            return {point.mechanism for point in row.points if point.mechanism != GAUSSIAN_ABLATION}
        case DeploymentRow():
            return {record.mechanism for record in row.deployments} | {
                ledger.mechanism for ledger in row.ledgers
            }
        case _:
            return set()


class PrivateBestOfNExperiment(
    Experiment[AlignmentDraft, AlignmentPlan, PoolWorkUnit, AlignmentRow, AlignmentSummary]
):
    """Simulates selection mechanisms and privacy budgets on scored candidate pools."""

    name = "alignment"
    writes_ledger = True

    @override
    @staticmethod
    def validate_draft(draft: AlignmentDraft) -> None:
        assert draft.alignment is not None
        validate_privacy_settings(draft.privacy, draft.alignment.deploy_n)

    @override
    @staticmethod
    def pin_inputs(draft: AlignmentDraft, locations: DataLocations) -> PinnedInputs:
        return pin_alignment_inputs(draft, locations)

    @override
    def require_registered_components(self) -> None:
        SIMULATORS.validate_names(self.plan.components.mechanisms)
        ACCOUNTANTS.validate_names(self.plan.components.accounting_rules)

    @override
    def list_work_units(self) -> list[PoolWorkUnit]:
        return list_pool_units(self.plan)

    @override
    def get_unit_inputs(self, unit: PoolWorkUnit) -> tuple[object, ...]:
        plan = self.plan
        assert plan.alignment is not None
        return (
            (unit.pool.digest, unit.pool.dev, unit.pool.held_out),
            plan.alignment.model_dump(exclude={"pools"}),
            plan.privacy,
            (plan.hypotheses.confidence, plan.hypotheses.bootstrap_draws),
            (set(plan.components.mechanisms), set(plan.components.accounting_rules)),
        )

    @override
    def estimate_unit_seconds(self, unit: PoolWorkUnit) -> float:
        return _SECONDS_PER_PROMPT * (len(unit.pool.dev) + len(unit.pool.held_out))

    @override
    def run_unit(self, unit: PoolWorkUnit, context: RunContext, ledger_directory: Path) -> UnitOutput:
        shutil.rmtree(ledger_directory, ignore_errors=True)
        ledger_directory.mkdir(parents=True)
        rows = simulate_pool(context.pools[unit.pool.name], unit, self.plan, ledger_directory)
        ledger_paths = sorted(ledger_directory.glob("*.jsonl"))
        return UnitOutput(rows, ledger="".join(path.read_text(encoding="utf-8") for path in ledger_paths))

    @override
    @staticmethod
    def select_rows(rows: Iterable[BaseRow]) -> list[AlignmentRow]:
        return [row for row in rows if isinstance(row, AlignmentRow)]

    @override
    def validate_rows(self, rows: Sequence[AlignmentRow]) -> Iterator[RowViolation]:
        for row in rows:
            part = row.mechanism if isinstance(row, CurveRow) else row.kind
            if row.cell != build_cell_id("alignment", row.pool, row.reward_model, part):
                yield RowViolation(row.cell, "one row", "describes another cell")
            yield from self._validate_components(row)
        stored_mechanisms = {row.mechanism for row in rows if isinstance(row, CurveRow)}
        for name in sorted(set(self.plan.components.mechanisms) - stored_mechanisms):
            yield RowViolation(self.name, f"mechanism {name}", f"missing mechanism {name}")

    def _validate_components(self, row: AlignmentRow) -> Iterator[RowViolation]:
        mechanisms, rules = self.plan.components.mechanisms, self.plan.components.accounting_rules
        yield from compare_components(
            row.cell, "mechanism", mechanisms, _list_mechanisms(row), require_all=False
        )
        if isinstance(row, MatchRow):
            yield from compare_components(
                row.cell,
                "accounting rule",
                rules,
                row.equal_gain_queries,
                require_all=row.equal_gain is not None,
            )
        if isinstance(row, DeploymentRow):
            for mechanism in sorted(_list_mechanisms(row)):
                stored_rules = (record.rule for record in row.deployments if record.mechanism == mechanism)
                yield from compare_components(
                    build_cell_id(row.cell, mechanism), "accounting rule", rules, stored_rules
                )

    @override
    def analyze(self, rows: Sequence[AlignmentRow]) -> AlignmentSummary:
        return get_method(self.plan.method_version).summarize_alignment(self.plan, rows)

    @override
    def build_report_sections(self, summary: AlignmentSummary) -> list[ReportSection]:
        return build_alignment_sections(summary, self.plan.components)


EXPERIMENT_CLASS = PrivateBestOfNExperiment
