"""The ledger format.

A ledger is a JSON Lines file. Each line holds one event, its index `seq`, and a `hash` that covers the line
and the previous hash. Simulations and releases write the same events for queries.
"""

import hashlib
import json
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, TypeAdapter
from pydantic_core import from_json

from probeshift.privacy.accounting import (
    ACCOUNTANTS,
    Accountant,
    PrivacyCost,
    create_accountant,
)
from probeshift.privacy.config import (
    AccountingRule,
    NeighborRelation,
    PrivacySettings,
    PrivacyUnit,
    PrivateMechanismName,
)

LEDGER_FORMAT = 1


class UnsupportedLedgerError(ValueError):
    """An open event has a format or an accounting rule that this release does not implement."""


class _Event(BaseModel):
    """A stored event. A field may be added with a default, but never changes its meaning."""

    model_config = ConfigDict(extra="ignore", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


class OpenEvent(_Event):
    """The initial terms of a budget."""

    event: Literal["open"] = "open"
    format: Literal[1] = 1
    label: str
    simulated: bool
    rule: AccountingRule
    epsilon: PositiveFloat
    delta: float = Field(gt=0, lt=1)
    sensitivity: PositiveFloat
    proven: bool
    unit: PrivacyUnit
    relation: NeighborRelation

    @classmethod
    def from_settings(
        cls, privacy: PrivacySettings, label: str, *, simulated: bool = True, proven: bool = False
    ) -> Self:
        """Build the open event of the budget in `privacy`. `proven` refers to the sensitivity."""
        budget_fields = privacy.model_dump(
            include={"rule", "epsilon", "delta", "sensitivity", "unit", "relation"}
        )
        return cls(label=label, simulated=simulated, proven=proven, **budget_fields)

    @property
    def accountant(self) -> Accountant:
        return create_accountant(self.rule, self.epsilon, self.delta)


class TermsEvent(_Event):
    """New terms of a release ledger. `LedgerTotals.find_rejected_term` restricts them after a charge."""

    event: Literal["terms"] = "terms"
    rule: AccountingRule
    epsilon: PositiveFloat
    delta: float = Field(gt=0, lt=1)
    unit: PrivacyUnit
    relation: NeighborRelation

    @classmethod
    def from_open_event(cls, open_event: OpenEvent) -> Self:
        """Return the terms that `open_event` states."""
        return cls.model_validate(open_event.model_dump(exclude={"event"}))


class UseEvent(_Event):
    """The mechanism of all subsequent reservations."""

    event: Literal["use"] = "use"
    mechanism: PrivateMechanismName
    parameters: dict[str, int | float]
    ceiling: PositiveFloat
    """The stored name of `max_query_epsilon`."""
    worst_epsilon: PositiveFloat
    worst_rho: PositiveFloat
    method_version: int | None = None
    """In a release, the method version of the costs. Release 0.1.1 recorded none and used version 1."""

    @property
    def worst_case_cost(self) -> PrivacyCost:
        return PrivacyCost(self.worst_epsilon, self.worst_rho)


class ReserveEvent(_Event):
    """The admission of a query, written before any reward is read. It reserves the worst-case cost."""

    event: Literal["reserve"] = "reserve"
    amount: NonNegativeFloat
    """In the accountant's `charge_unit`."""
    request: str | None = None
    """Written only by release 0.1.1, like `content`. See `RequestKey`."""
    content: str | None = None


class SettleEvent(_Event):
    """The answer to a query. Its charge replaces the reservation."""

    event: Literal["settle"] = "settle"
    query: int
    """The `seq` of its reservation."""
    charge: NonNegativeFloat
    """In the accountant's `charge_unit`."""
    epsilon: NonNegativeFloat
    """The pure epsilon of this query, comparable to `max_query_epsilon`."""
    threshold: float | None = None
    accepted_at: int | None = None
    index: int | None = None
    """Written only by release 0.1.1, like `text`. See `StoredAnswer`."""
    text: str | None = None


class ReserveHeadEvent(_Event):
    """The admission of a head's release by output perturbation, written before any noise is drawn."""

    event: Literal["reserve_head"] = "reserve_head"
    head: str
    rho: PositiveFloat
    sensitivity: PositiveFloat
    """The L2 sensitivity of the weights."""
    tau: PositiveFloat
    method_version: int


class SettleHeadEvent(_Event):
    """The release of a head, written after its noised weights are stored and before they are exported."""

    event: Literal["settle_head"] = "settle_head"
    head: str
    digest: str
    """The SHA-256 of the noised weights, as little-endian float64."""


class CloseEvent(_Event):
    """The end of a simulation, which makes truncation detectable."""

    event: Literal["close"] = "close"


LedgerEvent = (
    OpenEvent
    | TermsEvent
    | UseEvent
    | ReserveEvent
    | SettleEvent
    | ReserveHeadEvent
    | SettleHeadEvent
    | CloseEvent
)


@dataclass(frozen=True, slots=True)
class LedgerEntry:
    seq: int
    hash: str
    event: LedgerEvent
    body: dict[str, Any]
    """The line without its hash."""

    def has_valid_hash(self, previous_hash: str) -> bool:
        """Return whether `hash` is the chain hash of `previous_hash` and the body."""
        return self.hash == _compute_chain_hash(previous_hash, self.body)

    def to_json_line(self) -> bytes:
        """Serialize the body and its hash as one newline-terminated JSON line."""
        return json.dumps(self.body | {"hash": self.hash}, separators=(",", ":")).encode() + b"\n"


def build_entry(event: LedgerEvent, seq: int, previous_hash: str) -> LedgerEntry:
    """Return the entry at index `seq` that holds `event` and is chained to `previous_hash`."""
    body = {"seq": seq} | event.model_dump(exclude_none=True)
    return LedgerEntry(seq, _compute_chain_hash(previous_hash, body), event, body)


def parse_entry(line: str | bytes) -> LedgerEntry:
    """Parse one ledger line without verifying its hash.

    Raises:
        UnsupportedLedgerError: The line opens a ledger with an unknown format or accounting rule.
        ValueError: The line is not a ledger entry.
    """
    body = from_json(line)
    if isinstance(body, dict) and body.get("event") in ("open", "terms"):
        _validate_ledger_support(body)
    event = _get_event_adapter().validate_python(body)
    seq, line_hash = body.get("seq"), body.pop("hash", None)
    if type(seq) is not int or type(line_hash) is not str:
        raise ValueError("a ledger entry requires an integer `seq` and a string `hash`")
    return LedgerEntry(seq, line_hash, event, body)


def _validate_ledger_support(body: dict[str, Any]) -> None:
    ledger_format, rule = body.get("format", LEDGER_FORMAT), body.get("rule")
    if ledger_format != LEDGER_FORMAT:
        raise UnsupportedLedgerError(
            f"ledger format {ledger_format!r} is not supported (expected {LEDGER_FORMAT})"
        )
    if isinstance(rule, str) and rule not in ACCOUNTANTS:
        raise UnsupportedLedgerError(
            f"accounting rule {rule!r} is not one of {', '.join(ACCOUNTANTS.list_names())}"
        )


@cache
def _get_event_adapter() -> TypeAdapter[LedgerEvent]:
    return TypeAdapter(Annotated[LedgerEvent, Field(discriminator="event")])


def _compute_chain_hash(previous_hash: str, body: dict[str, Any]) -> str:
    canonical = json.dumps([previous_hash, body], sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()[:32]
