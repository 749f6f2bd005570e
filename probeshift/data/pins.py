"""The digests and metadata of concepts and pools that a frozen plan stores."""

from typing import Literal

from probeshift.schema import Section

ConceptRole = Literal["dev", "held_out"]


class SourcePin(Section):
    path: str
    digest: str
    """The digest of the rows that this source has of the concept, before they are merged."""


class ConceptPin(Section):
    name: str
    path: str
    """The first source's path."""
    digest: str
    role: ConceptRole
    classes: list[str]
    rows: int
    shifts: list[str]
    """Every scored shift, sorted, without `none`."""
    rewritten: list[str]
    """The shifts whose rows are rewrites of in-distribution items."""
    filtered_by: list[str]
    family: str | None = None
    """Shared by the concepts from one corpus. Unset if it is the concept's name."""

    def get_family(self) -> str:
        """Return the name of the unit that the statistics resample, and that the dev split keeps whole."""
        return self.family or self.name

    sources: list[SourcePin] = []
    """Empty unless the concept has several sources. Each can then be verified without the others."""
    dropped_rows: int = 0


class PoolPin(Section):
    name: str
    path: str
    digest: str
    reward_models: list[str]
    dev: list[str]
    held_out: list[str]
