"""The plan fields that every experiment reads. Each experiment's `plan_view` adds its own settings."""

from typing import Protocol

from probeshift.experiments.components import Components
from probeshift.experiments.pins import Pins
from probeshift.experiments.thresholds import HypothesisSettings


class DraftFields(Protocol):
    @property
    def seed(self) -> int: ...

    @property
    def hypotheses(self) -> HypothesisSettings: ...


class FrozenFields(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def method_version(self) -> int: ...

    @property
    def pins(self) -> Pins: ...

    @property
    def components(self) -> Components: ...

    @property
    def holm_families(self) -> dict[str, list[str]]: ...

    @property
    def not_evaluable(self) -> dict[str, str]: ...
