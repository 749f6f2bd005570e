"""The `Hypothesis` interface, and the hypotheses of each method version.

Each hypothesis is one module in the `analysis/hypotheses` package of its experiment. The plan schema imports
those modules, so they must import NumPy, SciPy and their dependents with `lazy import`.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from probeshift.experiments.notes import HYPOTHESIS_PACKAGES
from probeshift.experiments.outcome import HypothesisOutcome
from probeshift.registry import Registry
from probeshift.schema import Section
lazy from probeshift.experiments.components import Components, Quantifier
lazy from probeshift.experiments.pins import Pins


class Hypothesis[DraftView, Context](ABC):
    """A pre-registered hypothesis. Subclass `BenchmarkHypothesis` or `AlignmentHypothesis`."""

    id: ClassVar[str]
    title: ClassVar[str]
    rationale: ClassVar[str]
    thresholds_schema: ClassVar[type[Section] | None] = None
    """The schema of the `[hypotheses.<id in lowercase>]` table. Every field needs a default."""
    display_order: ClassVar[int]
    quantifier: ClassVar[Quantifier | None] = None
    """Whether `any` or `all` members must be supported. Plans freeze it; `evaluate` reads the frozen value."""
    first_method_version: ClassVar[int] = 1
    """To change a rule, keep this class for stored studies and register one with the same `id` and a later version."""

    @property
    def table_name(self) -> str:
        """The key of this hypothesis in the `[hypotheses]` table."""
        return self.id.lower()

    def list_threshold_keys(self) -> list[str]:
        """Return the fields of `thresholds_schema` that are decision thresholds: by default, all of them."""
        return list(self.thresholds_schema.model_fields) if self.thresholds_schema else []

    @abstractmethod
    def applies_to(self, draft: DraftView) -> bool:
        """Return whether `draft` includes the experiment of this hypothesis."""

    @abstractmethod
    def describe_rule(self, draft: DraftView) -> str:
        """Return the sentence that states when the hypothesis is supported. Plans freeze it."""

    @abstractmethod
    def get_untestable_reason(self, draft: DraftView, pins: Pins) -> str | None:
        """Return why the grid of `draft` cannot test the hypothesis, or None if it can. Plans freeze it."""

    def list_holm_family(self, draft: DraftView, pins: Pins) -> list[str] | None:
        """Return the names of the tests that are corrected together, or None if there is no correction."""
        return None

    @abstractmethod
    def evaluate(self, context: Context) -> HypothesisOutcome:
        """Return the outcome on the held-out data in `context`."""


type AnyHypothesis = Hypothesis[Any, Any]


HYPOTHESIS_DEFINITIONS = Registry[AnyHypothesis]("hypothesis definition", *HYPOTHESIS_PACKAGES)


def register_hypothesis[Definition: type[AnyHypothesis]](definition: Definition) -> Definition:
    """Register a hypothesis class under `<id>@<first_method_version>` and return it. Use as a decorator.

    Raises:
        ValueError: A class with the same `id` and `first_method_version` is already registered.
    """
    HYPOTHESIS_DEFINITIONS.register(f"{definition.id}@{definition.first_method_version}", definition())
    return definition


def get_hypothesis_registry(method_version: int) -> Registry[AnyHypothesis]:
    """Return the hypotheses of `method_version` by id: the latest definition of each up to that version."""
    definitions = map(HYPOTHESIS_DEFINITIONS.get, HYPOTHESIS_DEFINITIONS.list_names())
    latest_definitions = {
        definition.id: definition
        for definition in sorted(definitions, key=lambda definition: definition.first_method_version)
        if definition.first_method_version <= method_version
    }
    registry = Registry[AnyHypothesis]("hypothesis")
    for definition in latest_definitions.values():
        registry.register(definition.id, definition, order=definition.display_order)
    return registry


def list_hypotheses(method_version: int) -> list[AnyHypothesis]:
    """Return every hypothesis of `method_version`, in display order."""
    registry = get_hypothesis_registry(method_version)
    return [registry.get(hypothesis_id) for hypothesis_id in registry.list_names()]


def list_draft_hypotheses(draft: Any, method_version: int) -> list[AnyHypothesis]:
    """Return the built-in hypotheses that freezing `draft` under `method_version` registers."""
    return [
        hypothesis
        for hypothesis in list_hypotheses(method_version)
        if hypothesis.applies_to(draft) and draft.hypotheses.is_enabled(hypothesis.id)
    ]


def list_frozen_hypotheses(components: Components, method_version: int) -> list[AnyHypothesis]:
    """Return the definitions of the built-in hypotheses that a plan lists, in the plan's order.

    Raises:
        UnknownComponentError: An id is not registered for `method_version`. The message lists the registered ids.
    """
    registry = get_hypothesis_registry(method_version)
    return [registry.get(entry.id) for entry in components.hypotheses if not entry.is_custom]


def find_untestable_hypotheses(draft: object, pins: Pins, method_version: int) -> dict[str, str]:
    """Return the plan's `not_evaluable` table: the reason for each hypothesis that the grid cannot test."""
    return {
        hypothesis.id: reason
        for hypothesis in list_draft_hypotheses(draft, method_version)
        if (reason := hypothesis.get_untestable_reason(draft, pins))
    }


def build_holm_families(draft: object, pins: Pins, method_version: int) -> dict[str, list[str]]:
    """Return the plan's `holm_families` table: the family of each testable hypothesis that has one."""
    return {
        hypothesis.id: family
        for hypothesis in list_draft_hypotheses(draft, method_version)
        if not hypothesis.get_untestable_reason(draft, pins)
        and (family := hypothesis.list_holm_family(draft, pins)) is not None
    }
