"""The running totals of a ledger's events."""

from dataclasses import dataclass, field

from probeshift.privacy.accounting import to_fixed_point
from probeshift.privacy.ledger import (
    CloseEvent,
    LedgerEvent,
    OpenEvent,
    ReserveEvent,
    ReserveHeadEvent,
    SettleEvent,
    SettleHeadEvent,
    TermsEvent,
    UseEvent,
)


@dataclass
class LedgerTotals:
    """The state of a ledger after a prefix of its events. Amounts are in fixed-point `charge_unit`.

    Checkpoints store these fields. A field may be added with a default, but never changes its meaning.
    """

    open_event: OpenEvent
    """With the terms now in force."""
    use_event: UseEvent | None = None
    spent: int = 0
    reserved: int = 0
    answered_count: int = 0
    last_settle_event: SettleEvent | None = None
    is_closed: bool = False
    pending_amounts: dict[int, float] = field(default_factory=dict)
    """The amount of each unsettled query, by the `seq` of its reservation."""
    max_admitted_epsilon: float = 0.0
    """The largest total under which anything was admitted; 0 before the first charge."""
    head_reservations: dict[str, ReserveHeadEvent] = field(default_factory=dict)
    """By head id, settled or not."""
    head_digests: dict[str, str] = field(default_factory=dict)
    """By head id, the digest of each released head's weights."""

    def __post_init__(self) -> None:
        self.accountant = self.open_event.accountant

    def apply_event(self, seq: int, event: LedgerEvent) -> None:
        """Update the totals with the `event` at index `seq`."""
        match event:
            case TermsEvent():
                self.open_event = self.open_event.model_copy(update=event.model_dump(exclude={"event"}))
                self.accountant = self.open_event.accountant
            case UseEvent():
                self.use_event = event
            case ReserveEvent():
                self.pending_amounts[seq] = event.amount
                self._reserve_amount(event.amount)
            case SettleEvent():
                self.reserved -= to_fixed_point(self.pending_amounts.pop(event.query, 0))
                self.spent += to_fixed_point(event.charge)
                self.answered_count += 1
                self.last_settle_event = event
            case ReserveHeadEvent():
                self.head_reservations[event.head] = event
                self.use_event = None
                self._reserve_amount(event.rho)
            case SettleHeadEvent():
                if event.head in self.head_reservations and event.head not in self.head_digests:
                    amount = to_fixed_point(self.head_reservations[event.head].rho)
                    self.reserved, self.spent = self.reserved - amount, self.spent + amount
                    self.head_digests[event.head] = event.digest
            case CloseEvent():
                self.is_closed = True

    def _reserve_amount(self, amount: float) -> None:
        self.reserved += to_fixed_point(amount)
        self.max_admitted_epsilon = max(self.max_admitted_epsilon, self.open_event.epsilon)

    @property
    def guaranteed_epsilon(self) -> float:
        """The total to publish. Lowering the total after a charge stops queries, but cannot improve it."""
        return max(self.max_admitted_epsilon, self.open_event.epsilon)

    @property
    def remaining_amount(self) -> int:
        """The fixed-point amount that is neither spent nor reserved."""
        return max(0, self.accountant.capacity - self.spent - self.reserved)

    @property
    def remaining_epsilon(self) -> float:
        """The epsilon that is neither spent nor reserved."""
        if not self.remaining_amount:
            return 0.0
        return max(
            0.0, round(self.open_event.epsilon - self.accountant.to_epsilon(self.spent + self.reserved), 12)
        )

    def find_rejected_term(self, terms: OpenEvent | TermsEvent) -> str | None:
        """Return the first field of `terms` that an earlier charge makes impossible, or None."""
        if not self.max_admitted_epsilon:
            return None
        for name in ("rule", "unit", "relation", *(["delta"] if self.accountant.uses_delta else [])):
            if getattr(terms, name) != getattr(self.open_event, name):
                return name
        return "epsilon" if terms.epsilon > self.max_admitted_epsilon else None
