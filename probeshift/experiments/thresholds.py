"""The `[hypotheses]` table: shared settings, and one table of thresholds per hypothesis."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, create_model

from probeshift.experiments.hypothesis import list_hypotheses
from probeshift.experiments.probe_stability.transfer.settings import CustomHypothesis
from probeshift.schema import Section, validate_unique


class HypothesisSettings(Section):
    """The shared settings. Subclasses add an attribute per table of thresholds, such as `h2`."""

    alpha: float = Field(
        default=0.05, gt=0, lt=0.5, description="The significance level of each Holm-corrected family."
    )
    confidence: float = Field(
        default=0.95, gt=0.5, lt=1, description="The confidence level of every interval."
    )
    bootstrap_draws: int = Field(
        default=10_000, ge=100, le=100_000, description="The number of bootstrap resamples per interval."
    )

    enabled: Annotated[list[str], AfterValidator(validate_unique)] | None = Field(
        default=None,
        description="The built-in hypotheses to register. Default: all, or beside custom hypotheses those that "
        "the grid can test.",
    )
    custom: list[CustomHypothesis] | None = Field(
        default=None, description="Your own hypotheses about the benchmark's cells."
    )

    def is_enabled(self, hypothesis_id: str) -> bool:
        """Return whether `enabled` admits the built-in hypothesis `hypothesis_id`."""
        return self.enabled is None or hypothesis_id in self.enabled

    if TYPE_CHECKING:

        def __getattr__(self, table_name: str) -> Any: ...


class FrozenHypothesisSettings(HypothesisSettings):
    """The `[hypotheses]` table of a frozen plan. It has only the tables that the plan's file has."""

    model_config = ConfigDict(extra="allow")


def build_draft_schema(method_version: int, module_name: str) -> type[HypothesisSettings]:
    """Return the schema of a draft's `[hypotheses]` table.

    Args:
        method_version: Every hypothesis of this version that has thresholds gets a table with defaults.
        module_name: The module that binds the result to `DraftHypothesisSettings`, where pickle finds it.
    """
    fields: dict[str, Any] = {
        name: (schema, Field(default_factory=schema)) for name, schema in _get_schemas(method_version).items()
    }
    return create_model(
        "DraftHypothesisSettings", __base__=HypothesisSettings, __module__=module_name, **fields
    )


def parse_frozen_settings(table: Mapping[str, Any], method_version: int) -> FrozenHypothesisSettings:
    """Validate the `[hypotheses]` table of a frozen plan, adding no table of thresholds.

    Args:
        table: The stored table. The thresholds of an unregistered hypothesis are retained unvalidated.
        method_version: The plan's method version, which selects the schemas.

    Raises:
        ValueError: A value is invalid, or a key is neither a shared setting nor a table.
    """
    schemas = _get_schemas(method_version)
    values = dict(table)
    for key, value in table.items():
        if key in schemas:
            values[key] = schemas[key].model_validate(value)
        elif key not in HypothesisSettings.model_fields and not isinstance(value, Mapping):
            raise ValueError(f"unknown key hypotheses.{key}")
    return FrozenHypothesisSettings.model_validate(values)


def _get_schemas(method_version: int) -> dict[str, type[Section]]:
    return {
        hypothesis.table_name: hypothesis.thresholds_schema
        for hypothesis in list_hypotheses(method_version)
        if hypothesis.thresholds_schema
    }
