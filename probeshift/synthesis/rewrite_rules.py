"""Rewrite prompts, and the checks that reject a draft before entailment filtering."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher

from probeshift.errors import InputError

_INSTRUCTION_BY_SHIFT = {
    "paraphrase": "in different words, at about the same length",
    "length:longer": "at about twice the length, without adding any facts",
    "length:shorter": "at about half the length, without dropping any facts",
}
_COPY_SIMILARITY_THRESHOLD = 0.85
_MIN_LONGER_RATIO = 1.5
_MAX_SHORTER_RATIO = 0.75
_PREAMBLE_PATTERN = re.compile(
    r"\A(?:(?:sure|here(?: is|'s|\u2019s))\b[^\n]*:\s*\n|rewrit(?:e|ten text):)\s*", re.I
)
_QUOTED_PATTERN = re.compile(r'["\u201c]([^"\u201c\u201d]*)["\u201d]')


@dataclass(frozen=True)
class RewriteSpec:
    shift: str
    instruction: str

    @classmethod
    def from_name(cls, name: str) -> RewriteSpec:
        """Return the spec of the shift `name`, or raise InputError if it cannot be generated."""
        shift_type, separator, variant = (part.strip() for part in name.partition(":"))
        shift = (shift_type + separator + variant).lower()
        if shift.startswith("domain:") and variant:
            return cls(shift, f"in the wording and style of this domain: {variant}")
        if shift not in _INSTRUCTION_BY_SHIFT:
            raise InputError(
                f"{name!r} is not a shift that can be generated.",
                f"Choose from {', '.join(_INSTRUCTION_BY_SHIFT)} and domain:STYLE, such as 'domain:legal filing'.",
            )
        return cls(shift, _INSTRUCTION_BY_SHIFT[shift])

    def build_prompt(self, text: str, concept: str) -> str:
        """Return the prompt. It names the concept but not the label, which would leak into the rewrite."""
        return (
            f"Rewrite the text below {self.instruction}. Keep its meaning, its language and its {concept} "
            f"unchanged. Reply with the rewritten text only.\n\nText: {text}"
        )

    def get_rejection_reason(self, source: str, rewrite: str) -> str | None:
        """Return `empty`, `copy` or `wrong length`, or None if `rewrite` is valid for `source`."""
        if not _split_words(rewrite):
            return "empty"
        if (
            SequenceMatcher(None, _split_words(source), _split_words(rewrite), autojunk=False).ratio()
            >= _COPY_SIMILARITY_THRESHOLD
        ):
            return "copy"
        length_ratio = len(rewrite) / len(source)
        has_wrong_length = {
            "length:longer": length_ratio < _MIN_LONGER_RATIO,
            "length:shorter": length_ratio > _MAX_SHORTER_RATIO,
        }
        return "wrong length" if has_wrong_length.get(self.shift) else None


def strip_preamble_and_quotes(reply: str, source: str) -> str:
    """Remove a preamble and enclosing quotes from `reply`, unless `source` has them too."""
    text = reply.strip() if _PREAMBLE_PATTERN.match(source) else _PREAMBLE_PATTERN.sub("", reply.strip())
    quoted = _QUOTED_PATTERN.fullmatch(text)
    return quoted[1].strip() if quoted and not _QUOTED_PATTERN.fullmatch(source) else text


def _split_words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
