"""The stored result of a hypothesis."""

import math
from typing import Annotated, Literal

from pydantic import AllowInfNan, BeforeValidator, PlainSerializer

from probeshift.experiments.components import Quantifier
from probeshift.experiments.notes import NoteText
from probeshift.schema import Record

Verdict = Literal["supported", "contradicted", "inconclusive", "not evaluable"]
Direction = Literal["above", "below"]

_END_SERIALIZER = PlainSerializer(lambda end: None if math.isinf(end) else end, return_type=float | None)
Interval = tuple[
    Annotated[
        float, AllowInfNan(), BeforeValidator(lambda end: -math.inf if end is None else end), _END_SERIALIZER
    ],
    Annotated[
        float, AllowInfNan(), BeforeValidator(lambda end: math.inf if end is None else end), _END_SERIALIZER
    ],
]
"""An unbounded end is infinite in memory and `null` in JSON."""


class HypothesisTest(Record):
    """One member test: a predictor, a PAC component, a shift type, or a pool and reward model."""

    name: str
    verdict: Verdict
    estimate: float | None = None
    interval: Interval | None = None
    threshold: float
    p: float | None = None
    p_holm: float | None = None
    note: NoteText = ""
    supported_if: Direction | None = None
    """None under method 1, where every member has the direction of its outcome."""
    unit: str = ""
    """The quantity of `estimate`, `interval` and `threshold`. Empty under method 1."""
    is_gate: bool = False
    """A gate can block support but never contradicts. A point gate has an `estimate` and no `interval`."""


class HypothesisOutcome(Record):
    """The verdict on a hypothesis, with the statistics of the deciding test."""

    id: str
    title: str | None = None
    """Set for a custom hypothesis. A built-in one has its title in the registry."""
    verdict: Verdict
    statistic: NoteText
    """The quantity that `estimate` estimates."""
    estimate: float | None = None
    interval: Interval | None = None
    threshold: float
    supported_if: Direction = "above"
    p: float | None = None
    p_holm: float | None = None
    note: NoteText = ""
    tests: list[HypothesisTest] = []
    quantifier: Quantifier | None = None
    """None under method 1."""
    unit: str = ""
    """The quantity of the headline. It differs from `statistic` when a gate blocks support."""
    headline_member: str | None = None
    """The name of the element of `tests` that decides the verdict or blocks a decision."""


def determine_verdict(*, supported: bool, contradicted: bool) -> Verdict:
    """Return `supported` or `contradicted`, in that order of precedence, or else `inconclusive`."""
    if supported:
        return "supported"
    return "contradicted" if contradicted else "inconclusive"
