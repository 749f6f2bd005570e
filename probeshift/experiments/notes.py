"""Notes in results: stored as reason codes with values, and rendered as text when they are read."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, SerializationInfo

from probeshift.experiments.format_1_notes import FORMAT_1_TEMPLATES
from probeshift.registry import Registry
from probeshift.schema import Record

HYPOTHESIS_PACKAGES = (
    "probeshift.experiments.probe_stability.analysis.hypotheses",
    "probeshift.experiments.probe_stability.analysis.method_1.hypotheses",
    "probeshift.experiments.private_best_of_n.analysis.hypotheses",
)
REASON_TEMPLATES = Registry[str]("reason code", *HYPOTHESIS_PACKAGES)

# Values for the `context` argument of `model_dump`. Without one, a note is serialized as its current text.
AS_REASON_CODES = {"notes": "reason_codes"}
AS_FORMAT_1_TEXT = {"notes": "format_1_text"}

type ReasonValue = str | int | float


class Reason(Record):
    """The stored form of one sentence of a note."""

    code: str
    values: dict[str, ReasonValue] = {}


class _RenderedNote(str):
    """Rendered text that retains its parts. A `str` part is copied from a plan, a cell or a format 1 file."""

    parts: tuple[Reason | str, ...]


@dataclass(frozen=True)
class ReasonCode:
    """A registered reason code. Create one with `register_reason`."""

    code: str

    def format(self, **values: ReasonValue) -> str:
        """Return the rendered note. A `NoteText` field stores it as this code and `values`."""
        return _build_note([Reason(code=self.code, values=values)])


def register_reason(code: str, template: str) -> ReasonCode:
    """Register a reason code.

    Args:
        code: The stored identifier. It and the names of its values must never change.
        template: A `str.format` template. Rewording it changes no stored result.

    Returns:
        The object that builds notes with this code.

    Raises:
        ValueError: `code` is already registered.
    """
    REASON_TEMPLATES.register(code, template)
    return ReasonCode(code)


def join_notes(*notes: str) -> str:
    """Return the non-empty `notes` joined by spaces. Unlike `str.join`, this retains their reason codes."""
    return _build_note([part for note in notes for part in _get_parts(note)])


def has_reason(note: str, reason: ReasonCode) -> bool:
    """Return whether `note` contains the code of `reason`."""
    return any(isinstance(part, Reason) and part.code == reason.code for part in _get_parts(note))


def render_format_1_text(note: str) -> str:
    """Return `note` in the wording that format 1 results store."""
    return " ".join(
        FORMAT_1_TEMPLATES[part.code].format_map(part.values)
        if isinstance(part, Reason) and part.code in FORMAT_1_TEMPLATES
        else _render_part(part)
        for part in _get_parts(note)
    )


def _get_parts(note: str) -> tuple[Reason | str, ...]:
    if isinstance(note, _RenderedNote):
        return note.parts
    return (note,) if note else ()


def _render_part(part: Reason | str) -> str:
    if isinstance(part, str):
        return part
    if part.code not in REASON_TEMPLATES:
        return f"{part.code} {part.values}" if part.values else part.code
    try:
        return REASON_TEMPLATES.get(part.code).format_map(part.values)
    except KeyError as error:
        raise ValueError(f"reason code {part.code} requires the value {error}") from None


def _build_note(parts: list[Reason | str]) -> str:
    note = _RenderedNote(" ".join(map(_render_part, parts)))
    note.parts = tuple(parts)
    return note


def _parse_note(value: object) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise ValueError(f"expected a string or a list of reason codes, got {type(value).__name__}")
    return _build_note([part if isinstance(part, str) else Reason.model_validate(part) for part in value])


def _serialize_note(note: str, info: SerializationInfo) -> Any:
    parts = _get_parts(note)
    if info.context == AS_REASON_CODES and any(isinstance(part, Reason) for part in parts):
        return [part if isinstance(part, str) else part.model_dump() for part in parts]
    return render_format_1_text(note) if info.context == AS_FORMAT_1_TEXT else str(note)


NoteText = Annotated[str, PlainValidator(_parse_note), PlainSerializer(_serialize_note)]
"""A string field whose stored form is a list of reason codes."""
