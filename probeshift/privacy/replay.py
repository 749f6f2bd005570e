"""Ledger verification: the hash chain, every charge and the total."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from probeshift.errors import InputError
from probeshift.privacy.accounting import create_accountant, to_fixed_point
from probeshift.privacy.budget_status import BudgetStatus
from probeshift.privacy.ledger import (
    LedgerEntry,
    OpenEvent,
    ReserveEvent,
    ReserveHeadEvent,
    SettleEvent,
    SettleHeadEvent,
    TermsEvent,
    UnsupportedLedgerError,
    UseEvent,
    parse_entry,
)
from probeshift.privacy.ledger_totals import LedgerTotals
from probeshift.privacy.mechanism import NO_OVERRIDES, Mechanism, MechanismOverrides, get_mechanism_class

LedgerIssueKind = Literal["malformed", "removed", "reordered", "edited", "undercharged", "overspent"]


@dataclass(frozen=True)
class LedgerIssue:
    kind: LedgerIssueKind
    line_number: int
    """1-based, over all input lines."""
    detail: str


@dataclass
class LedgerState:
    """One replayed ledger. `open_event` and `budget_status` are None for lines before the first open event."""

    open_event: OpenEvent | None = None
    budget_status: BudgetStatus | None = None
    mechanisms: list[Mechanism] = field(default_factory=list)
    max_query_epsilons: list[float] = field(default_factory=list)
    """Parallel to `mechanisms`."""
    issues: list[LedgerIssue] = field(default_factory=list)


def replay(
    lines: Iterable[str | bytes],
    overrides: MechanismOverrides = NO_OVERRIDES,
    *,
    get_overrides: Callable[[int], MechanismOverrides] | None = None,
) -> list[LedgerState]:
    """Verify concatenated ledgers and recompute every charge.

    Args:
        lines: The lines of a ledger file.
        overrides: The mechanism classes of the method version that wrote the ledgers.
        get_overrides: For a release ledger, replaces `overrides` with those of each recorded method version.

    Returns:
        One state per ledger. Invalid content is reported in `issues` and never raised.
    """
    verifiers: list[_LedgerVerifier] = []
    for line_number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        entry, parse_error = None, "the line is not a ledger entry"
        try:
            entry = parse_entry(line)
        except UnsupportedLedgerError as error:
            parse_error = str(error)
        except ValueError:
            pass
        open_event = entry.event if entry and isinstance(entry.event, OpenEvent) else None
        if open_event or not verifiers:
            verifiers.append(_LedgerVerifier(open_event, get_overrides or (lambda version: overrides)))
        verifier = verifiers[-1]
        verifier.line_number = line_number
        if entry is None:
            verifier.report_issue("malformed", parse_error)
        else:
            verifier.check_entry(entry)
    return [verifier.build_state() for verifier in verifiers]


class _LedgerVerifier:
    def __init__(
        self, open_event: OpenEvent | None, get_overrides: Callable[[int], MechanismOverrides]
    ) -> None:
        self.line_number = 0
        self._get_overrides = get_overrides
        self._state = LedgerState(open_event)
        self._totals = LedgerTotals(open_event) if open_event else None
        self._entries: list[tuple[int, LedgerEntry]] = []
        self._mechanism: Mechanism | None = None
        self._mechanism_by_query: dict[int, Mechanism] = {}

    def check_entry(self, entry: LedgerEntry) -> None:
        self._entries.append((self.line_number, entry))
        if self._totals is None:
            return
        if self._totals.is_closed:
            self.report_issue("reordered", f"entry {entry.seq} follows the close event")
        try:
            match entry.event:
                case UseEvent():
                    self._check_use_event(entry.event)
                case ReserveEvent():
                    self._check_reserve_event(entry.seq, entry.event, self._totals)
                case SettleEvent():
                    self._check_settle_event(entry.event, self._totals)
                case TermsEvent():
                    self._check_terms_event(entry.event, self._totals)
                case ReserveHeadEvent():
                    self._check_head_reservation(entry.event, self._totals)
                case SettleHeadEvent():
                    self._check_head_settlement(entry.event, self._totals)
        except (InputError, TypeError) as error:
            self.report_issue("malformed", f"the cost of entry {entry.seq} cannot be computed: {error}")
        self._totals.apply_event(entry.seq, entry.event)

    def build_state(self) -> LedgerState:
        if totals := self._totals:
            self._state.budget_status = BudgetStatus.from_totals(totals)
            if totals.open_event.simulated and not totals.is_closed:
                self.report_issue("removed", "the ledger has no close event")
            guarantee = create_accountant(
                totals.open_event.rule, totals.guaranteed_epsilon, totals.open_event.delta
            )
            if totals.spent + totals.reserved > guarantee.capacity:
                self.report_issue("overspent", "the sum of the charges exceeds the budget")
        self._check_hash_chain()
        self._state.issues.sort(key=lambda issue: issue.line_number)
        return self._state

    def report_issue(self, kind: LedgerIssueKind, detail: str) -> None:
        self._state.issues.append(LedgerIssue(kind, self.line_number, detail))

    def _check_use_event(self, event: UseEvent) -> None:
        self._mechanism = None  # Stays None if the constructor raises.
        self._mechanism = mechanism = get_mechanism_class(
            event.mechanism, self._get_overrides(event.method_version or 1)
        )(**event.parameters)
        self._state.mechanisms.append(mechanism)
        self._state.max_query_epsilons.append(event.ceiling)
        self._check_amount("the worst-case epsilon", event.worst_epsilon, mechanism.worst_case_cost.epsilon)
        if _is_below(event.ceiling, mechanism.worst_case_cost.epsilon):
            self.report_issue(
                "overspent", f"a query can cost more than max_query_epsilon = {event.ceiling:g}"
            )

    def _check_reserve_event(self, seq: int, event: ReserveEvent, totals: LedgerTotals) -> None:
        if self._mechanism is None:
            self.report_issue("malformed", f"query {seq} has no mechanism")
            return
        self._mechanism_by_query[seq] = self._mechanism
        expected = totals.accountant.get_amount(self._mechanism.worst_case_cost)
        self._check_amount(f"reservation {seq}", event.amount, expected)
        if totals.spent + totals.reserved + to_fixed_point(event.amount) > totals.accountant.capacity:
            self.report_issue("overspent", f"query {seq} was admitted although its worst case did not fit")

    def _check_settle_event(self, event: SettleEvent, totals: LedgerTotals) -> None:
        mechanism = self._mechanism_by_query.pop(event.query, None)
        if mechanism is None:
            self.report_issue("undercharged", f"query {event.query} was answered without a reservation")
            return
        realized_cost = mechanism.compute_cost(event.threshold, event.accepted_at)
        expected = totals.accountant.compute_charge(mechanism.worst_case_cost, realized_cost)
        self._check_amount(f"the charge of query {event.query}", event.charge, expected)
        if not _is_below(event.charge, expected):
            self._check_amount(f"the epsilon of query {event.query}", event.epsilon, realized_cost.epsilon)

    def _check_terms_event(self, event: TermsEvent, totals: LedgerTotals) -> None:
        if totals.open_event.simulated:
            self.report_issue("edited", "a simulated ledger changed its terms")
        elif name := totals.find_rejected_term(event):
            self.report_issue("overspent", f"{name} changed after the first charge")

    def _check_head_reservation(self, event: ReserveHeadEvent, totals: LedgerTotals) -> None:
        if totals.open_event.simulated or totals.accountant.charge_unit != "rho":
            self.report_issue("malformed", f"head {event.head} was released without a real zCDP budget")
        if event.head in totals.head_reservations:
            self.report_issue("reordered", f"head {event.head} was reserved twice")
        noise_ratio = event.sensitivity / event.tau
        self._check_amount(f"the rho of head {event.head}", event.rho, noise_ratio * noise_ratio / 2)
        if to_fixed_point(event.rho) > totals.remaining_amount:
            self.report_issue("overspent", f"head {event.head} was admitted although its rho did not fit")

    def _check_head_settlement(self, event: SettleHeadEvent, totals: LedgerTotals) -> None:
        if event.head not in totals.head_reservations or event.head in totals.head_digests:
            self.report_issue("undercharged", f"head {event.head} was released without a reservation")

    def _check_hash_chain(self) -> None:
        hashes = {-1: ""} | {entry.seq: entry.hash for _, entry in self._entries}
        previous_seq = -1
        for line_number, entry in self._entries:
            self.line_number = line_number
            if entry.seq <= previous_seq:
                self.report_issue("reordered", f"entry {entry.seq} follows entry {previous_seq}")
            if entry.seq - 1 not in hashes:
                self.report_issue("removed", f"entry {entry.seq - 1} is missing")
            elif not entry.has_valid_hash(hashes[entry.seq - 1]):
                self.report_issue("edited", f"entry {entry.seq} does not match its hash")
            previous_seq = entry.seq

    def _check_amount(self, description: str, actual: float, expected: float) -> None:
        if _is_below(actual, expected):
            self.report_issue("undercharged", f"{description} is {actual:.9g}, expected {expected:.9g}")


def _is_below(actual: float, expected: float) -> bool:
    """Compare with a tolerance for another machine rounding a charge up in the ninth decimal."""
    return actual < expected * (1 - 1e-9) - min(1.5e-9, expected / 2)
