"""The `[privacy]` table of a plan: the budget and one settings table per mechanism."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field
from pydantic_core import PydanticKnownError

from probeshift.privacy.accounting import Accountant, create_accountant
from probeshift.privacy.mechanism import (
    MECHANISMS,
    NO_OVERRIDES,
    Mechanism,
    MechanismOverrides,
    MechanismSettings,
    Scale,
    get_mechanism_class,
)
from probeshift.privacy.mechanisms.privbon import PrivBoNSettings
from probeshift.privacy.mechanisms.privitp import PrivITPSettings
from probeshift.schema import Section

# Plain strings, so that stored data with an unregistered name still parses.
AccountingRule = str
PrivateMechanismName = str
PrivacyUnit = Literal["pair", "person"]
NeighborRelation = Literal["replace", "add_remove"]

OUTPUT_PERTURBATION = "output_perturbation"
"""The `release.mechanism` that adds noise to a linear head's weights once and charges no query."""


def _validate_table(value: Any) -> Any:
    if not isinstance(value, dict):
        raise PydanticKnownError("extra_forbidden")
    return value


class PrivacySettings(Section):
    # Any further table holds the settings of the mechanism with that name. It is parsed on use, so a frozen
    # plan opens without that mechanism and never receives the defaults of a mechanism added later.
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Annotated[Any, AfterValidator(_validate_table)]]

    rule: AccountingRule = Field(
        default="fsrc",
        description="Composition rule: basic (worst-case cost), fsrc (realized cost) or zcdp (uses delta).",
    )
    epsilon: float = Field(default=50.0, gt=0, le=10_000, description="Total budget over all queries.")
    delta: float = Field(default=1e-6, gt=0, lt=1, description="Failure probability. Only zcdp uses it.")
    sensitivity: Scale = Field(
        default=0.1, description="Maximum change in a scaled reward from one privacy unit (Delta)."
    )
    reward_max: Scale = Field(default=1.0, description="Rewards are scaled and clipped to [0, reward_max].")
    unit: PrivacyUnit = Field(default="pair", description="Privacy unit: a preference pair or a person.")
    relation: NeighborRelation = Field(
        default="replace",
        description="Neighboring datasets differ by replacing one unit, or by adding or removing one.",
    )
    privbon: PrivBoNSettings = Field(default_factory=PrivBoNSettings)
    privitp: PrivITPSettings = Field(default_factory=PrivITPSettings)

    def list_configured_mechanisms(self) -> list[str]:
        """Return the names of the mechanisms that have a settings table, registered or not."""
        return [name for name, value in self if isinstance(value, MechanismSettings | dict)]

    def get_mechanism_settings(self, name: str) -> MechanismSettings:
        """Return the settings of mechanism `name`, or its defaults if it has no table.

        Raises:
            InputError: `name` is not registered.
            ValidationError: The table does not match the mechanism's settings class.
        """
        return MECHANISMS.get(name).settings_class.model_validate(dict(self).get(name, {}))

    def add_default_settings(self, names: Iterable[str]) -> Self:
        """Return a copy with a complete table for each private mechanism in `names`. Only freezing calls this."""
        tables = {
            name: self.get_mechanism_settings(name).model_dump() for name in names if name in MECHANISMS
        }
        return self.model_validate(self.model_dump() | tables)

    def get_max_query_epsilon(self, name: str) -> float:
        """Return the maximum epsilon per query of mechanism `name`."""
        return float(dict(self.get_mechanism_settings(name))["max_query_epsilon"])

    def build_mechanism(self, name: str, n: int, overrides: MechanismOverrides = NO_OVERRIDES) -> Mechanism:
        """Build a mechanism from these settings.

        Args:
            name: The mechanism's name.
            n: The number of candidates per query.
            overrides: The mechanism classes of an earlier method version.

        Returns:
            The mechanism. It receives `n` and `reward_max` if it has fields with those names.

        Raises:
            InputError: `name` is not registered.
        """
        mechanism_class = get_mechanism_class(name, overrides)
        values = {
            "sensitivity": min(self.sensitivity, self.reward_max),
            "reward_max": self.reward_max,
            "n": n,
        }
        values |= dict(self.get_mechanism_settings(name))
        return mechanism_class(
            **{field.name: values[field.name] for field in fields(mechanism_class) if field.name in values}
        )

    def create_accountant(self, rule: str | None = None) -> Accountant:
        """Return the accountant of this budget under `rule`, which defaults to `self.rule`."""
        return create_accountant(rule or self.rule, self.epsilon, self.delta)
