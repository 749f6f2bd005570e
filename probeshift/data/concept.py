"""In-memory representation of a concept's labeled texts."""

from dataclasses import dataclass, field
from typing import NamedTuple

from probeshift.data.messages import Conversation
from probeshift.data.pins import SourcePin


class ConceptRow(NamedTuple):
    text: str
    """For a conversation, its transcript, which serves grouping and display but is never a model's input."""
    label: str
    shift: str
    item: str | None
    """The id shared by a source row and its rewrites."""
    group: str
    """Rows with the same group are assigned to the same partition of every split."""
    entailed: bool | None = None
    """The entailment filter's result for a rewrite. Rows with False are never scored."""
    filtered_by: str | None = None
    messages: Conversation | None = None

    @property
    def model_input(self) -> str | Conversation:
        """The conversation, which goes through the model's chat template, or else the text."""
        return self.messages or self.text


@dataclass(frozen=True)
class Concept:
    name: str
    rows: tuple[ConceptRow, ...]
    family: str | None = field(default=None, compare=False)
    """The `family` that its sources set."""
    paths: tuple[str, ...] = field(default=(), compare=False)
    """The path of each source that has rows of the concept."""
    source_pins: tuple[SourcePin, ...] = field(default=(), compare=False)
    """The digest of each source, if there are several."""
    dropped_row_count: int = field(default=0, compare=False)
    """Rows that were dropped: those without text or label, and rewrites of rows that `shift_by_length` moved."""

    @property
    def classes(self) -> list[str]:
        """The distinct labels, sorted."""
        return sorted({row.label for row in self.rows})

    @property
    def retained_rows(self) -> list[ConceptRow]:
        """The rows that did not fail the entailment filter."""
        return [row for row in self.rows if row.entailed is not False]
