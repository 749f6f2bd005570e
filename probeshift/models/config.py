"""Model pins and activation settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, field_validator, model_validator

from probeshift.errors import InputError
from probeshift.schema import Section, validate_unique

IMPORTED_REVISION = "imported"


class ModelPin(Section):
    """A model's immutable revision and dimensions."""

    id: str
    """The Hub id, or the model directory's name in the plan."""
    revision: str
    """The Hub commit, or `sha256:` and the digest of a local directory's weights, config and tokenizer."""
    family: str
    parameters: int
    blocks: int
    width: int
    cache_version: int | None = None
    """Set for an architecture whose activations release 0.1.1 computed wrongly, so that none is read from its cache."""

    @property
    def is_imported(self) -> bool:
        """Whether only activations of this model exist. Its `parameters` and `blocks` are then 0."""
        return self.revision == IMPORTED_REVISION


TextPooling = Literal["mean", "last"]

Pooling = Literal[TextPooling, "assistant_mean"]

Dtype = Literal["float32", "bfloat16"]

SpecialTokenMode = Literal["stop", "parse", "text"]

Depth = Annotated[float, Field(gt=0, le=1)]

DEFAULT_DEPTH = 0.5


def is_directory_revision(revision: str) -> bool:
    """Return whether `revision` is the digest of a local model directory, and not a Hub commit."""
    return revision.startswith("sha256:")


def get_layer_index(block_count: int, depth: float) -> int:
    """Return the 1-based index of the block at relative `depth` among `block_count` blocks."""
    return max(1, round(depth * block_count))


def to_list[Value](value: Value | list[Value]) -> list[Value]:
    """Return `value` if it is a list, or else a list of it alone."""
    return value if isinstance(value, list) else [value]


def _build_scalar_or_list_validator(element_type: Any) -> BeforeValidator:
    """Validate only the matching member of `element_type | list[element_type]`, which gives one error, not two."""

    def validate_value(value: Any) -> Any:
        expected_type = list[element_type] if isinstance(value, list) else element_type
        return TypeAdapter(expected_type).validate_python(value, strict=True)

    return BeforeValidator(validate_value)


class ActivationSettings(Section):
    """Which activations to extract, and how to pool them."""

    depth: Annotated[Depth | list[Depth], _build_scalar_or_list_validator(Depth)] = Field(
        default=DEFAULT_DEPTH,
        description="Probe the output of block round(depth x blocks). A number in (0, 1], or a list of them.",
    )
    layers: list[Annotated[int, Field(ge=1)]] | None = Field(
        default=None, description="The blocks to probe, numbered from 1, in place of depth."
    )
    pooling: Annotated[Pooling | list[Pooling], _build_scalar_or_list_validator(Pooling)] = Field(
        default="mean",
        description="Average over all tokens, take the last, or average over a conversation's assistant "
        "messages. One value, or a list.",
    )
    dtype: Dtype = Field(
        default="float32",
        description="Precision of the forward pass. bfloat16 is faster on hardware that supports it.",
    )
    max_tokens: int = Field(default=256, ge=2, le=32_768, description="Maximum text length, in tokens.")
    too_long: Literal["drop", "truncate", "stop"] = Field(
        default="drop", description="For a longer text: drop it with its item, truncate it, or stop the run."
    )
    special_tokens: SpecialTokenMode = Field(
        default="stop",
        description="For plain text that spells out a chat token such as <|im_start|>: stop, parse it as that "
        "token, or read it as ordinary text.",
    )

    @field_validator("depth", "layers", "pooling")
    @classmethod
    def _validate_list(cls, value: Any) -> Any:
        if value == []:
            raise ValueError("is an empty list; give at least one value")
        validate_unique([str(element) for element in to_list(value)])
        return value

    @model_validator(mode="after")
    def _validate_layer_choice(self) -> Self:
        if self.layers and self.depth != DEFAULT_DEPTH:
            raise ValueError("sets both depth and layers; remove one")
        return self

    def list_layers(self, pin: ModelPin) -> list[int]:
        """Return the distinct 1-based blocks to probe in the model `pin`, in ascending order.

        Raises:
            InputError: If `layers` has a block that the model lacks.
        """
        layers = self.layers or [get_layer_index(pin.blocks, depth) for depth in to_list(self.depth)]
        if max(layers) > pin.blocks and not pin.is_imported:
            raise InputError(
                f"layers includes {max(layers)}, but {pin.id} has {pin.blocks} blocks.",
                f"Use block numbers from 1 to {pin.blocks}, or relative depths.",
            )
        return sorted(set(layers))

    def list_poolings(self) -> list[Pooling]:
        """Return the poolings, in the order given."""
        return self.pooling if isinstance(self.pooling, list) else [self.pooling]
