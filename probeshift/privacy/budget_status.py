"""Read-only budget status, derived from a ledger."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Self

from probeshift.errors import InputError
from probeshift.privacy.accountants.basic import BasicAccountant
from probeshift.privacy.accounting import FIXED_POINT_SCALE, to_fixed_point
from probeshift.privacy.checkpoint import load_checkpoint
from probeshift.privacy.config import (
    OUTPUT_PERTURBATION,
    AccountingRule,
    NeighborRelation,
    PrivacyUnit,
    PrivateMechanismName,
)
from probeshift.privacy.ledger import OpenEvent, UseEvent, parse_entry
from probeshift.privacy.ledger_totals import LedgerTotals
from probeshift.privacy.output_perturbation import compute_releasable_rho
from probeshift.storage.jsonl_tail import JsonlTail
from probeshift.text import format_count


@dataclass(frozen=True)
class BudgetStatus:
    """The state of one budget. An amount is an epsilon, at `delta` if the rule uses it, unless it is named rho."""

    label: str
    """In a release, the data id. Keep it private: it links heads to one population."""
    simulated: bool
    rule: AccountingRule
    total: float
    """The guarantee to publish: the largest total under which anything was, or can be, admitted."""
    limit: float
    """The total now in force. It is below `total` if it was lowered after a charge."""
    delta: float
    """0 unless the rule uses delta."""
    spent: float
    reserved: float
    left: float
    rho_spent: float | None
    """None unless the rule charges rho, like `rho_reserved` and `rho_left`."""
    rho_reserved: float | None
    rho_left: float | None
    mechanism: PrivateMechanismName | None
    last_charge: float | None
    """The pure epsilon of the last answered query."""
    ceiling: float | None
    """The serialized name of `max_query_epsilon`."""
    answered: int
    """The number of charged answers. Those of a released head are free and are not counted."""
    queries_left: int | None
    """The number of further worst-case queries that `rule` admits. None for a released head: unlimited."""
    worst_case_queries: int
    """The number of queries that the total budget admits under `basic` composition."""
    released_heads: int
    exhausted: bool
    sensitivity: float
    proven: bool
    unit: PrivacyUnit
    relation: NeighborRelation

    def describe_queries_left(self) -> str:
        """Return `queries_left` as a phrase for the budget meters."""
        if self.queries_left is None:
            return "unlimited from the released head"
        if self.exhausted:
            return "0 left"
        if self.queries_left:
            return f"at least {format_count(self.queries_left)} left under {self.rule}"
        return "unlimited once the head is released" if self.mechanism else "nothing is charged yet"

    @classmethod
    def from_totals(cls, totals: LedgerTotals, use_event: UseEvent | None = None) -> Self:
        """Build the status for the mechanism of `use_event`, which defaults to the last one used."""
        open_event, accountant = totals.open_event, totals.accountant
        use_event = use_event or totals.use_event
        spent = accountant.to_epsilon(totals.spent)
        rho_spent, rho_reserved, rho_left = (
            amount / FIXED_POINT_SCALE if accountant.charge_unit == "rho" else None
            for amount in (totals.spent, totals.reserved, totals.remaining_amount)
        )
        status = cls(
            label=open_event.label,
            simulated=open_event.simulated,
            rule=open_event.rule,
            total=totals.guaranteed_epsilon,
            limit=open_event.epsilon,
            delta=open_event.delta if accountant.uses_delta else 0.0,
            spent=spent,
            reserved=round(accountant.to_epsilon(totals.spent + totals.reserved) - spent, 12),
            left=totals.remaining_epsilon,
            rho_spent=rho_spent,
            rho_reserved=rho_reserved,
            rho_left=rho_left,
            mechanism=OUTPUT_PERTURBATION if totals.head_reservations else None,
            last_charge=totals.last_settle_event.epsilon if totals.last_settle_event else None,
            ceiling=None,
            answered=totals.answered_count,
            queries_left=None if totals.head_digests else 0,
            worst_case_queries=0,
            released_heads=len(totals.head_digests),
            exhausted=False,
            sensitivity=open_event.sensitivity,
            proven=open_event.proven,
            unit=open_event.unit,
            relation=open_event.relation,
        )
        if use_event is None:
            return status
        cost = use_event.worst_case_cost
        queries_left = totals.remaining_amount // to_fixed_point(accountant.get_amount(cost))
        return replace(
            status,
            mechanism=use_event.mechanism,
            ceiling=use_event.ceiling,
            queries_left=queries_left,
            worst_case_queries=BasicAccountant(open_event.epsilon, open_event.delta).count_worst_case_queries(
                cost
            ),
            exhausted=not queries_left,
            sensitivity=use_event.parameters.get("sensitivity", open_event.sensitivity),
        )

    @classmethod
    def from_head_totals(
        cls, totals: LedgerTotals, head_id: str, rho: float | None, sensitivity: float
    ) -> Self:
        """Build the status for the head `head_id`, whose release charges `rho`, or all that is left if None."""
        remaining_rho = compute_releasable_rho(totals.remaining_amount)
        can_release = head_id in totals.head_reservations or (
            remaining_rho > 0 and remaining_rho >= (rho or 0)
        )
        return replace(
            cls.from_totals(replace(totals, use_event=None)),
            mechanism=OUTPUT_PERTURBATION,
            queries_left=None if head_id in totals.head_digests else 0,
            exhausted=not can_release,
            sensitivity=sensitivity,
        )


class BudgetStatusReader:
    """An incremental reader of a file of concatenated ledgers. It verifies nothing; `replay` does."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._reset_state()

    def poll_statuses(self) -> list[BudgetStatus]:
        """Read the new complete lines and return one status per ledger, or none if the file is missing."""
        try:
            with self.path.open("rb") as stream:
                self._read_new_lines(stream)
        except FileNotFoundError:
            self._reset_state()
        return [BudgetStatus.from_totals(totals) for totals in self._ledger_totals]

    def _reset_state(self) -> None:
        self._ledger_totals: list[LedgerTotals] = []
        self._tail = JsonlTail()

    def _read_new_lines(self, stream: BinaryIO) -> None:
        if not self._tail.is_intact(stream):  # A resumed run rewrote the file.
            self._reset_state()
        if not self._tail.offset:
            with suppress(InputError):
                if (checkpoint := load_checkpoint(self.path)) and checkpoint.tail.is_intact(stream):
                    self._ledger_totals, self._tail = [checkpoint.totals], checkpoint.tail
        for line in self._tail.read_lines(stream):
            try:
                entry = parse_entry(line)
            except ValueError:
                continue
            if isinstance(entry.event, OpenEvent):
                self._ledger_totals.append(LedgerTotals(entry.event))
            elif self._ledger_totals:
                self._ledger_totals[-1].apply_event(entry.seq, entry.event)
