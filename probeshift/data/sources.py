"""The plan's schema for data sources."""

from typing import Literal

from pydantic import Field

from probeshift.schema import Section

BUILTIN_PREFIX = "builtin:"
EXTERNAL_PREFIX = "external:"
HUB_PREFIX = "hf:"


class DataSource(Section):
    path: str = Field(
        min_length=1,
        description="A path from the repository root, builtin:NAME, hf:OWNER/DATASET, "
        "or external:FILE for a file outside the repository.",
    )
    columns: dict[str, str] = Field(
        default={},
        description='The column for each role, such as { text = "body" }. "A+B" joins two columns.',
    )
    header: bool = Field(
        default=True, description="False for a file with no header: columns are then 1, 2, 3 and so on."
    )
    encoding: str | None = Field(
        default=None, description="The encoding of a text file that is not UTF-8, such as cp1252."
    )
    sheet: str | None = Field(default=None, description="The sheet of an Excel workbook that has several.")
    revision: str | None = Field(default=None, description="A Hub dataset's commit. Freezing pins it.")
    config: str | None = Field(default=None, description="A Hub dataset's configuration.")
    split: str | None = Field(default=None, description="A Hub dataset's split.")


class ConceptSource(DataSource):
    concept: str | None = Field(
        default=None,
        description="The concept's name, if there is no concept column. Default: the file's stem. "
        "Sources with the same `concept` merge.",
    )
    family: str | None = Field(
        default=None,
        min_length=1,
        description="A name shared by the concepts from one corpus. Intervals resample whole families, and the dev "
        "split keeps each together. Default: the concept's name.",
    )
    shift: str | None = Field(default=None, description="The shift of all rows, such as domain:drugs.")
    shift_by_length: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="Move this fraction of each class's in-distribution rows, the longest, to the shift "
        "length:longer.",
    )
    shifts: dict[str, str] = Field(
        default={}, description='The shift for each value of the shift column, such as { imdb = "none" }.'
    )


class PoolSource(DataSource):
    name: str | None = Field(default=None, description="The pool's name. Default: the file's stem.")
    reward_models: list[str] = Field(default=[], description="The scores to study. Empty means all of them.")
    missing_score: Literal[0] | None = Field(
        default=None,
        description="0 gives a candidate without a score the lowest reward. Default: such a pool is refused.",
    )
    made_by: list[str] = Field(default=[], description="The commands that generate this pool, as provenance.")
