"""The `[alignment]` table of a plan."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from probeshift.data.sources import PoolSource
from probeshift.privacy.config import PrivacySettings
from probeshift.privacy.mechanism import MECHANISMS
from probeshift.schema import Section

MechanismName = str
SampleCount = Annotated[int, Field(ge=1, le=65_536)]

# Grid sizes are inversely proportional to sigma. Below this fraction of reward_max they exceed memory.
MIN_NOISE_FRACTION = 0.002
# With fewer, intervals over prompts are too narrow.
MIN_HELD_OUT_PROMPTS = 50


class AlignmentSettings(Section):
    n: list[SampleCount] = Field(
        default=[2**power for power in range(13)], min_length=1, description="Candidate counts on the curves."
    )
    deploy_n: SampleCount = Field(default=16, description="Candidates per query in deployment and in A5.")
    compare_n: SampleCount | None = Field(
        default=None,
        description="Candidates per query in A3 and A4, exempt from max_query_epsilon. Default: the largest n.",
    )
    deploy_seeds: int = Field(default=10, ge=2, le=1000, description="Simulated deployments per rule.")
    deploy_max_queries: int = Field(
        default=2000,
        ge=1,
        le=100_000,
        description="Maximum queries per simulated deployment. Reaching it marks the result as capped.",
    )
    dev_fraction: float = Field(
        default=0.2,
        gt=0,
        lt=1,
        description="Fraction of prompts for pilots, A1's best n and the score bounds.",
    )
    bounds_quantile: float = Field(
        default=0.0,
        ge=0,
        lt=0.5,
        description="The score bounds are the quantiles q and 1 - q of the dev scores; 0 uses the extremes.",
    )
    threshold_draws: int = Field(
        default=256,
        ge=1,
        le=10_000,
        description="Thresholds sampled for each prompt's ITP and PrivITP curves; fewer above n = 16.",
    )
    sigma_sweep: list[Annotated[float, Field(ge=MIN_NOISE_FRACTION, le=1000)]] = Field(
        default=[0.02, 0.05, 0.1, 0.25, 0.5, 1.0],
        min_length=1,
        description="Swept noise scales, as fractions of reward_max; descriptive only.",
    )
    beta_sweep: list[Annotated[float, Field(ge=1e-6, le=1000)]] = Field(
        default=[0.01, 0.05, 0.2],
        min_length=1,
        description="Swept values of beta, as fractions of reward_max; descriptive only.",
    )
    pools: list[PoolSource] = Field(min_length=1, description="Scored candidate pools.")

    @model_validator(mode="after")
    def _validate_n(self) -> Self:
        if self.n != sorted(set(self.n)):
            raise ValueError("n must be strictly increasing")
        for key, value in (("deploy_n", self.deploy_n), ("compare_n", self.get_compare_n())):
            if value not in self.n:
                raise ValueError(f"{key} = {value} must be one of the values of n")
        return self

    def get_compare_n(self) -> int:
        """Return `compare_n`, or the largest n if it is unset."""
        return self.compare_n or self.n[-1]


def scale_sweep_values(fractions: list[float], privacy: PrivacySettings) -> list[float]:
    """Multiply `fractions` by `reward_max` and round to 12 digits to remove floating-point error."""
    return [float(f"{fraction * privacy.reward_max:.12g}") for fraction in fractions]


def get_simulation_rejection_reason(privacy: PrivacySettings) -> str | None:
    """Return why a configured sigma is too small to simulate, or None if none is."""
    min_sigma = MIN_NOISE_FRACTION * privacy.reward_max
    for name in privacy.list_configured_mechanisms():
        if name not in MECHANISMS:
            continue
        for field_name in MECHANISMS.get(name).sigma_fields:
            sigma = getattr(privacy.get_mechanism_settings(name), field_name)
            if sigma < min_sigma:
                key = f"privacy.{name}.{field_name}"
                return f"{key} = {sigma:g} is too small to simulate. Raise it to {min_sigma:g} or more."
    return None
