"""The `[release]` table of a plan: the public parameters of a private dataset and its reward head."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from probeshift.models.config import Dtype, TextPooling
from probeshift.privacy.config import OUTPUT_PERTURBATION, PrivacyUnit, PrivateMechanismName
from probeshift.privacy.mechanism import Scale
from probeshift.schema import Section

DEFAULT_CANDIDATE_COUNT = 16
RANDOM_ID_PATTERN = r"^[0-9a-f]{32}$"
# These fields determine the file names of the heads of release 0.1.1. Never change this set.
_FORMAT_1_HEAD_FIELDS = frozenset(
    {"depth", "pooling", "max_tokens", "ridge", "clip", "shards"}
    | {"kind", "unit", "units", "encoder", "revision", "dtype", "reference"}
)


class HeadSettings(Section):
    """The hyperparameters of a reward head. They must not be tuned on private preferences."""

    depth: float = Field(
        default=0.5, gt=0, le=1, description="Read the output of block round(depth x blocks)."
    )
    pooling: TextPooling = Field(
        default="mean", description="Average over the text's tokens, or take the last."
    )
    max_tokens: int = Field(default=512, ge=8, le=32_768, description="Longer inputs are truncated.")
    ridge: float = Field(default=0.01, ge=1e-8, le=1e4, description="The penalty (ridge/2)|w|^2.")
    clip: float = Field(
        default=0.25, ge=1e-3, le=2, description="Each pair's feature difference is clipped to this norm."
    )
    shards: int | None = Field(
        default=None, ge=2, le=10_000, description="Number of heads to average. Default: one linear head."
    )


class HeadParameters(HeadSettings):
    """The public parameters of a trained head. The sensitivity proof uses no others."""

    kind: Literal["linear", "shards"] = Field(description="One Bradley-Terry head, or a sharded ensemble.")
    unit: PrivacyUnit = Field(description="The privacy unit of training.")
    units: int | None = Field(
        default=None, ge=1, description="Public count of a linear head's training pairs or people."
    )
    encoder: str = Field(description="The frozen public model whose activations are the features.")
    revision: str = Field(description="That model's commit, or the digest of its directory.")
    dtype: Dtype = Field(description="Precision of the encoder's forward pass.")
    reference: str = Field(description="The digest of the public texts that standardize the features.")

    @model_validator(mode="after")
    def _validate_kind(self) -> Self:
        is_linear = self.kind == "linear"
        if (self.units is not None, self.shards is None) != (is_linear, is_linear):
            raise ValueError("a linear head has units and no shards, an ensemble has shards and no units")
        return self

    def get_identity_fields(self) -> dict[str, Any]:
        """Return the format 1 fields, and any later field that differs from its default."""
        format_1_fields = self.model_dump(include=set(_FORMAT_1_HEAD_FIELDS), exclude_none=True)
        return format_1_fields | self.model_dump(exclude=set(_FORMAT_1_HEAD_FIELDS), exclude_defaults=True)


class ReleaseSettings(Section):
    head_id: str | None = Field(
        default=None, pattern=RANDOM_ID_PATTERN, description="The random id of one trained head."
    )
    data_id: str | None = Field(
        default=None,
        pattern=RANDOM_ID_PATTERN,
        description="Replaces head_id for a head that release 0.1.1 trained: the id of its preferences.",
    )
    mechanism: PrivateMechanismName = Field(
        default="privbon", description="output_perturbation releases the head once. Others charge each query."
    )
    n: int = Field(
        default=DEFAULT_CANDIDATE_COUNT, ge=1, le=65_536, description="Candidates drawn per query and phase."
    )
    bound: Scale | None = Field(
        default=None,
        description="A linear head's rewards are clipped to [-bound, bound]. Default: its proven range.",
    )
    rho: Scale | None = Field(
        default=None, description="The charge of output_perturbation. Default: all the rho that is left."
    )
    gumbel_scale: Scale | None = Field(
        default=None, description="Free Gumbel noise on a released head's scores, against reward hacking."
    )
    head: HeadParameters

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if (self.head_id is None) == (self.data_id is None):
            raise ValueError(
                "needs the head_id that `probeshift reward train` printed, and no data_id beside it"
            )
        if self.mechanism == OUTPUT_PERTURBATION:
            if self.head.kind != "linear":
                raise ValueError(f"{OUTPUT_PERTURBATION} needs a linear head; use privbon or privitp")
            if self.bound is not None:
                raise ValueError(f"bound does not apply to {OUTPUT_PERTURBATION}; remove it")
        elif self.rho is not None or self.gumbel_scale is not None:
            raise ValueError(f"rho and gumbel_scale apply to {OUTPUT_PERTURBATION} only; remove them")
        if self.bound is not None and self.head.kind != "linear":
            raise ValueError("bound applies to a linear head only; remove it")
        return self
