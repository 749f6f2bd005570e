"""Base classes of plan sections and stored records."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

MAX_SAFE_INTEGER = 2**53 - 1


class Section(BaseModel):
    """A table of the plan. Unknown keys and implicit type conversions are rejected."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True, validate_default=True
    )


def validate_unique(values: list[str]) -> list[str]:
    """Return `values`, or raise `ValueError` if it has duplicates."""
    duplicates = sorted({value for value in values if values.count(value) > 1})
    if duplicates:
        raise ValueError(f"lists {', '.join(duplicates)} more than once; keep one")
    return values


class Record(BaseModel):
    """A stored record. A later release may add a field with a default, but never changes a field's meaning."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class BaseRow(Record):
    """One line of a table under cells/."""

    format: Literal[1] = 1
    cell: str
    status: Literal["done", "not measurable"] = "done"
    reason: str | None = None
