"""Parsing of multiple-choice answers."""

import re

from probeshift.synthesis.answer_extraction import AnswerSpan

_MARKUP_PATTERN = re.compile(r"\\(?:text|math)[a-z]*|\\boxed|\\[()\[\],;! ]|[*$`{}_]")
_OPTION_PREFIX = r"""[\s:]*(?i:(?:the )?(?:option|choice|letter))?[\s(\["']*"""
# "A", "I" and lowercase letters are also words, so they need punctuation or a conjunction after them.
_LETTER_END = (
    r"""(?=\s*$|\s*\n|[.,:;)\]"](?!\w)|'(?!\w)| \(| [-\u2013\u2014] |\u2014"""
    r"| (?:because|since|as|and|or|is)\b)"
)
_MARKED_LETTER_PATTERN = re.compile(
    rf"{_OPTION_PREFIX}([B-HJ](?![\w'-]|\.\w|\s*[=+^/])|[A-Ja-j]{_LETTER_END})"
    r"(?P<alternative>\)?(?:(?:,|,? and|,? or) \(?[A-J]\)?)+(?=\s*$|\.| are\b))?"
)
_LEADING_LETTER_PATTERN = re.compile(rf"""{_OPTION_PREFIX}([A-J])(?:\s*$|\s*\n|[.:)\]"'](?!\w)| - )""")
_BARE_LETTER_PATTERN = re.compile(rf"{_OPTION_PREFIX}([A-Ja-j])[\s.)\]\"']*")
_NAMED_OPTION_PATTERN = re.compile(r"(?:(?<!\w)\(|\b(?i:option|choice) \(?)([A-J])(?:\)|\b(?<! I))")
_ENDORSED_OPTION_PATTERN = re.compile(r"\b([A-J])\)? is (?:the )?(?:correct|right|best)\b")
_BOLD_LETTER_PATTERN = re.compile(r"\*\*\(?([A-J])(?:[.)][^*\n]*)?\*\*")
_OPTION_LINE_PATTERN = re.compile(r"^\W*[A-J][.):] ", re.MULTILINE)


def _get_only_letter(letters: list[str]) -> str | None:
    return letters[0] if len(set(letters)) == 1 else None


def parse_letter_span(span: AnswerSpan) -> str | None:
    """Return the uppercase option letter of a span. Several letters are returned together, and match none."""
    text = _MARKUP_PATTERN.sub("", span.text).strip()
    if span.kind != "unmarked":
        if match := _MARKED_LETTER_PATTERN.match(text):
            return match[1].upper() + (match["alternative"] or "")
        return _get_only_letter(_NAMED_OPTION_PATTERN.findall(text))
    last_line = text.rpartition("\n")[2]
    if match := _BARE_LETTER_PATTERN.fullmatch(last_line[:100]):
        return match[1].upper()
    # A reply that discusses each option in turn begins with "A." without choosing it.
    is_option_list = len(_OPTION_LINE_PATTERN.findall(text)) > 1
    if (match := _LEADING_LETTER_PATTERN.match(text)) and not (is_option_list and match[1] == "A"):
        return match[1]
    return _get_only_letter(_ENDORSED_OPTION_PATTERN.findall(text)) or _get_only_letter(
        _BOLD_LETTER_PATTERN.findall(span.text)
    )


def parse_reference_letter(answer: str) -> str | None:
    """Parse a reference answer such as `B`, `b`, `(B)` or `B.`."""
    match = _BARE_LETTER_PATTERN.fullmatch(answer)
    return match[1].upper() if match else None
