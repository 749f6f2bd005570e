"""Admission, reservation and settlement of queries against a budget."""

from dataclasses import asdict
from typing import BinaryIO, Protocol

from probeshift.errors import BudgetExhausted, InputError
from probeshift.privacy.ledger import (
    CloseEvent,
    LedgerEvent,
    OpenEvent,
    ReserveEvent,
    SettleEvent,
    UseEvent,
    build_entry,
)
from probeshift.privacy.ledger_totals import LedgerTotals
from probeshift.privacy.mechanism import Mechanism


class LedgerWriter(Protocol):
    @property
    def totals(self) -> LedgerTotals:
        """The totals of all events so far."""

    def append_event(self, event: LedgerEvent) -> int:
        """Write `event`, apply it to `totals`, and return its `seq`."""


class _StreamLedger:
    """A simulated ledger, whose bytes depend only on its events."""

    def __init__(self, open_event: OpenEvent, stream: BinaryIO | None) -> None:
        self.totals = LedgerTotals(open_event)
        self._stream = stream
        self._next_seq, self._last_hash = 0, ""

    def append_event(self, event: LedgerEvent) -> int:
        entry = build_entry(event, self._next_seq, self._last_hash)
        if self._stream:
            self._stream.write(entry.to_json_line())
            self._stream.flush()
        self.totals.apply_event(entry.seq, event)
        self._next_seq, self._last_hash = entry.seq + 1, entry.hash
        return entry.seq


def build_use_event(
    mechanism: Mechanism, max_query_epsilon: float, method_version: int | None = None
) -> UseEvent:
    """Return the event that records `mechanism`. Raise `InputError` if it can cost more than `max_query_epsilon`."""
    cost = mechanism.worst_case_cost
    if cost.epsilon > max_query_epsilon:
        raise InputError(
            f"One {mechanism.name} query can cost epsilon {cost.epsilon:.6g}, "
            f"above max_query_epsilon = {max_query_epsilon:g}.",
            "Raise sigma or max_query_epsilon.",
        )
    return UseEvent(
        mechanism=mechanism.name,
        parameters=asdict(mechanism),
        ceiling=max_query_epsilon,
        worst_epsilon=cost.epsilon,
        worst_rho=cost.rho,
        method_version=method_version,
    )


class Budget:
    """The queries of one mechanism against one ledger. A release passes a `SharedLedger`; a simulation runs

    with path.open("wb") as stream:
        budget = Budget.open_ledger(open_event, mechanism, max_query_epsilon, stream)
        while budget.can_admit_query():
            budget.settle_query(budget.reserve_query(), threshold, accepted_at)
        budget.close()
    """

    def __init__(
        self,
        ledger: LedgerWriter,
        mechanism: Mechanism,
        max_query_epsilon: float,
        method_version: int | None = None,
    ) -> None:
        self._ledger = ledger
        self.mechanism = mechanism
        self.use_event = build_use_event(mechanism, max_query_epsilon, method_version)

    @staticmethod
    def open_ledger(
        open_event: OpenEvent, mechanism: Mechanism, max_query_epsilon: float, stream: BinaryIO | None = None
    ) -> Budget:
        """Start a ledger on `stream`, or only in memory if `stream` is None.

        Raises:
            InputError: The worst-case cost of `mechanism` exceeds `max_query_epsilon`.
        """
        ledger = _StreamLedger(open_event, stream)
        budget = Budget(ledger, mechanism, max_query_epsilon)
        ledger.append_event(open_event)
        ledger.append_event(budget.use_event)
        return budget

    @property
    def totals(self) -> LedgerTotals:
        return self._ledger.totals

    def can_admit_query(self) -> bool:
        """Return whether the worst-case cost of one more query fits in the budget."""
        return self.totals.accountant.can_admit_query(
            self.totals.spent + self.totals.reserved, self.mechanism.worst_case_cost
        )

    def require_capacity(self) -> None:
        """Raise `BudgetExhausted` unless one more query can be admitted."""
        if not self.can_admit_query():
            raise BudgetExhausted(
                f"The privacy budget is exhausted: epsilon {self.totals.remaining_epsilon:.6g} of "
                f"{self.totals.open_event.epsilon:g} remains, less than the worst-case cost of one query.",
                "Answer further queries without the private reward. A budget cannot be reset.",
            )

    def reserve_query(self) -> int:
        """Reserve the worst-case cost of the next query.

        Returns:
            The query id for `settle_query`.

        Raises:
            BudgetExhausted: The worst-case cost does not fit.
        """
        self.require_capacity()
        if self.totals.use_event != self.use_event:
            self._ledger.append_event(self.use_event)
        amount = self.totals.accountant.get_amount(self.mechanism.worst_case_cost)
        return self._ledger.append_event(ReserveEvent(amount=amount))

    def settle_query(
        self,
        query: int,
        threshold: float | None = None,
        accepted_at: int | None = None,
    ) -> SettleEvent:
        """Replace a reservation with the charge for the query's outcome.

        Args:
            query: The id from `reserve_query`.
            threshold: The released threshold, if the mechanism has one.
            accepted_at: The 1-based step of the accepted candidate, if any.

        Returns:
            The recorded event.

        Raises:
            ValueError: `query` has no pending reservation.
            InputError: The mechanism cannot produce this outcome.
        """
        if query not in self.totals.pending_amounts:
            raise ValueError(f"query {query} has no reservation")
        accountant = self.totals.accountant
        cost = accountant.select_charged_cost(
            self.mechanism.worst_case_cost, self.mechanism.compute_cost(threshold, accepted_at)
        )
        settle_event = SettleEvent(
            query=query,
            charge=accountant.get_amount(cost),
            epsilon=cost.epsilon,
            threshold=None if threshold is None else float(threshold),
            accepted_at=None if accepted_at is None else int(accepted_at),
        )
        self._ledger.append_event(settle_event)
        return settle_event

    def close(self) -> None:
        """Record the end of a simulated ledger."""
        self._ledger.append_event(CloseEvent())
