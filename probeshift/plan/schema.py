"""The schemas of the editable draft and of the frozen plan, which adds the values resolved at freeze."""

from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from probeshift.experiments.components import Components
from probeshift.experiments.hypothesis import list_hypotheses
from probeshift.experiments.methods import get_current_method_version
from probeshift.experiments.pins import Pins
from probeshift.experiments.private_best_of_n.config import AlignmentSettings
from probeshift.experiments.probe_stability.config import BenchmarkSettings
from probeshift.experiments.thresholds import (
    FrozenHypothesisSettings,
    HypothesisSettings,
    build_draft_schema,
    parse_frozen_settings,
)
from probeshift.privacy.config import PrivacySettings
from probeshift.privacy.limits import validate_draft_names
from probeshift.schema import MAX_SAFE_INTEGER, Section
from probeshift.serving.config import ReleaseSettings

# The schema has a table per registered hypothesis, which a type checker cannot enumerate.
if TYPE_CHECKING:
    DraftHypothesisSettings = HypothesisSettings
else:
    DraftHypothesisSettings = build_draft_schema(get_current_method_version(), __name__)


class Draft(Section):
    format: Literal[1, 2] = Field(default=2, description="The version of this file's format.")
    title: str = Field(default="", description="A one-line description for the report.")
    seed: int = Field(
        default=0, ge=0, le=MAX_SAFE_INTEGER, description="The root seed of every split and resample."
    )
    tolerance: float = Field(
        default=0.02,
        gt=0,
        description="The maximum change in a value when `reproduce` recomputes a unit.",
    )
    hypotheses: DraftHypothesisSettings = Field(default_factory=DraftHypothesisSettings)
    benchmark: BenchmarkSettings | None = None
    alignment: AlignmentSettings | None = None
    privacy: PrivacySettings = Field(default_factory=PrivacySettings)
    release: ReleaseSettings | None = None

    @field_validator("benchmark")
    @classmethod
    def _validate_estimators(cls, benchmark: BenchmarkSettings | None) -> BenchmarkSettings | None:
        if benchmark and not issubclass(cls, Plan):
            benchmark.validate_estimators()
        return benchmark

    @model_validator(mode="after")
    def _validate_privacy_names(self) -> Self:
        if not isinstance(self, Plan):
            validate_draft_names(self.privacy, self.release.mechanism if self.release else None)
        return self

    @model_validator(mode="after")
    def _validate_hypothesis_ids(self) -> Self:
        if isinstance(self, Plan):
            return self
        built_in = list_hypotheses(get_current_method_version())
        applicable_ids = [hypothesis.id for hypothesis in built_in if hypothesis.applies_to(self)]
        if unknown_ids := [name for name in self.hypotheses.enabled or () if name not in applicable_ids]:
            raise ValueError(
                f"hypotheses.enabled lists {', '.join(unknown_ids)}; choose from {', '.join(applicable_ids)}"
            )
        if self.hypotheses.custom and not self.benchmark:
            raise ValueError("hypotheses.custom needs a [benchmark] table")
        used_ids = {hypothesis.id.casefold() for hypothesis in built_in}
        for custom in self.hypotheses.custom or ():
            if custom.id.casefold() in used_ids:
                raise ValueError(f"hypotheses.custom: another hypothesis has the id {custom.id}; rename it")
            used_ids.add(custom.id.casefold())
        return self

    @model_validator(mode="after")
    def _validate_has_experiment(self) -> Self:
        if not (self.benchmark or self.alignment or self.release):
            raise ValueError("a study needs a [benchmark], an [alignment] or a [release] table")
        return self


class Plan(Draft):
    format: Literal[2] = 2
    """Always the current format in memory: `migrations` upgrades older files."""
    hypotheses: FrozenHypothesisSettings
    name: str
    version: int = Field(ge=1)
    method_version: int
    parent: str | None = None
    """The digest of the version that this one amends."""
    reason: str | None = None
    holm_families: dict[str, list[str]] = {}
    """By hypothesis id, the tests that Holm's method corrects together."""
    not_evaluable: dict[str, str] = {}
    """By hypothesis id, the reason why this grid cannot test it."""
    components: Components
    pins: Pins
    digest: str

    @model_validator(mode="before")
    @classmethod
    def _parse_thresholds(cls, document: Any) -> Any:
        """Validate the thresholds against the schemas of the plan's method version."""
        if not isinstance(document, dict):
            return document
        table, method_version = document.get("hypotheses"), document.get("method_version")
        if not (isinstance(table, dict | HypothesisSettings) and isinstance(method_version, int)):
            return document
        return document | {"hypotheses": parse_frozen_settings(dict(table), method_version)}
