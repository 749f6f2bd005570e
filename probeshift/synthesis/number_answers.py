"""Parsing of numeric answers."""

import re
from decimal import Decimal
from fractions import Fraction
from unicodedata import normalize

from probeshift.synthesis.answer_extraction import AnswerSpan

_MAX_UNMARKED_CHARACTERS = 20_000
_MULTIPLIER_BY_WORD = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NUMBER_WORDS = [
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
]

_LATEX_SEPARATOR_PATTERN = re.compile(
    r"(?<=\d)(?:(?:\{,\}|,)(?:\\!)? ?(?<! )|,\\! |\\[,;: ] ?|['\u2019\u00a0\u2009\u202f])(?=\d{3}(?!\d))"
)
_SPACED_NUMBER_PATTERN = re.compile(r"^([\s*$-]*)([1-9]\d{0,2}(?: \d{3})+)(?![\d/-])")
_LATEX_FRACTION_PATTERN = re.compile(r"\\[dt]?frac(?:\{(-?[\d,.]+)\}|(\d))(?:\{([\d,]+)\}|(\d))")
_VULGAR_FRACTION_PATTERN = re.compile("[¼-¾⅐-⅞]")
# A minus counts as a sign only where it cannot be a subtraction or a range.
_NUMBER_PATTERN = re.compile(
    r"(?P<sign>(?<![\w)])(?<![\d)] )[-\u2212\u2013])?(?:\\?\$|[€£¥₹])?"
    r"(?:(?P<whole>\d+) (?=\d{1,2}/[1-9]\d?(?!\d)))?"
    r"(?:(?P<digits>(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|[1-9]\d?(?:,\d\d)+,\d{3}(?!\d))(?:\.\d+)?)"
    r"|(?<!\d,)(?<![(\[])(?P<comma_decimal>0,\d+|\d+,\d\d?)(?!,?\d)|(?P<plain>\d+(?:\.\d+)?|(?<![\w.])\.\d+))"
    r"(?:/(?P<denominator>0*[1-9]\d*))?"
    r"(?:(?:[eE]|\s*(?:\\times|\\cdot|[x\u00d7*])\s*10\^\{?)(?P<exponent>[-+]?\d{1,3})(?!\d)\}?)?"
    rf"(?: (?P<multiplier>{'|'.join(_MULTIPLIER_BY_WORD)}))?",
    re.ASCII,
)
_EXPRESSION_SUFFIX_PATTERN = re.compile(r"\s*(?:[√∛π²³]|\\sqrt|\\pi\b|\^(?!\{?\\circ))")
_EXPRESSION_PREFIX_PATTERN = re.compile(r"(?:[√∛]\(?|\\sqrt\{?)$")
_LEADING_MARKUP_PATTERN = re.compile(r"""(?:[\s*$"'`({\[~≈]|\\[(\[$]|\\[a-z]+\{)*""")
_BOLD_PATTERN = re.compile(r"\*\*([^*\n]*\d[^*\n]*)\*\*(?!:)(?<!:\*\*)")
_PARENTHESES_PATTERN = re.compile(r"(?<!\\)\([^()]*\)")
# A number after one of these words describes a condition ("with 4 painters") rather than the result.
_CONDITION_PATTERN = re.compile(
    r"\b(?:with|in|for|after|before|from|over|during|among|across|within|per|each|every|all|the|these|those"
    r"|his|her|their|day|week|step|(?<!total )(?<!profit )(?<!average )of)\s+$",
    re.IGNORECASE,
)
_ADJECTIVE_SUFFIX_PATTERN = re.compile(r"-[a-z]|(?:st|nd|rd|th)\b")
_NUMBER_WORD_PATTERN = re.compile(
    rf"\W*({'|'.join(_NUMBER_WORDS)})\b(?![ -](?:hundred|thousand|half|third|of))", re.I
)

type NumberReadings = tuple[Fraction, ...]
"""The values that an answer may denote: two for "1.5 million", and none for an expression such as 5√2."""


def _replace_latex_fraction(match: re.Match[str]) -> str:
    separator = " " if match.string[: match.start()][-1:].isdigit() else ""
    return f"{separator}{match[1] or match[2]}/{(match[3] or match[4]).replace(',', '')}"


def _normalize_notation(text: str) -> str:
    text = _LATEX_SEPARATOR_PATTERN.sub(",", text).replace("{,}", ",")
    text = _VULGAR_FRACTION_PATTERN.sub(lambda match: " " + normalize("NFKC", match[0]), text)
    return _LATEX_FRACTION_PATTERN.sub(_replace_latex_fraction, text).replace("\N{FRACTION SLASH}", "/")


def _evaluate_match(match: re.Match[str]) -> NumberReadings:
    if _EXPRESSION_SUFFIX_PATTERN.match(match.string, match.end()) or _EXPRESSION_PREFIX_PATTERN.search(
        match.string[max(0, match.start() - 8) : match.start()]
    ):
        return ()
    digits = (
        match["plain"] or (match["digits"] or "").replace(",", "") or match["comma_decimal"].replace(",", ".")
    )
    value = Fraction(Decimal(digits)) / Fraction(Decimal(match["denominator"] or 1))
    value = (value + Fraction(Decimal(match["whole"] or 0))) * Fraction(10) ** int(match["exponent"] or 0)
    value = -value if match["sign"] else value
    return (value * _MULTIPLIER_BY_WORD[match["multiplier"]], value) if match["multiplier"] else (value,)


def _find_result(sentence: str) -> re.Match[str] | None:
    """Return the number that a sentence gives as its result."""
    sentence = _SPACED_NUMBER_PATTERN.sub(lambda match: match[1] + match[2].replace(" ", ","), sentence)
    # In "18 (9 * 2 = 18)" the parentheses explain the result; in "(3 + 4) = 7" they do not hold it.
    if _NUMBER_PATTERN.search(without_parentheses := _PARENTHESES_PATTERN.sub("()", sentence)):
        sentence = without_parentheses
    clause = re.split(r"(?<=\d)\D*?\b(?:because|since)\b", sentence, maxsplit=1)[0]
    if "=" in clause and (result := _NUMBER_PATTERN.search(clause.rpartition("=")[2])):
        return result
    if leading := _NUMBER_PATTERN.match(_LEADING_MARKUP_PATTERN.sub("", sentence, count=1)):
        return leading
    if bold_texts := _BOLD_PATTERN.findall(sentence):
        sentence = bold_texts[-1]
    matches = list(_NUMBER_PATTERN.finditer(sentence))
    results = [
        match
        for match in matches
        if not _CONDITION_PATTERN.search(sentence, max(0, match.start() - 20), match.start())
        and not _ADJECTIVE_SUFFIX_PATTERN.match(sentence, match.end())
    ]
    return results[0] if results else matches[-1] if matches else None


def parse_number_span(span: AnswerSpan) -> NumberReadings | None:
    """Return the result of a marked span, or else the last line's bold number, or else the last number."""
    text = _normalize_notation(span.text[-_MAX_UNMARKED_CHARACTERS:])
    if span.kind != "unmarked":
        if match := _find_result(text):
            return _evaluate_match(match)
        word = _NUMBER_WORD_PATTERN.match(text) if span.kind == "delimited" or " " not in text else None
        return (Fraction(_NUMBER_WORDS.index(word[1].lower())),) if word else None
    matches = list(_NUMBER_PATTERN.finditer(text))
    if not matches:
        return None
    bold_texts = _BOLD_PATTERN.findall(text, text.rfind("\n", 0, matches[-1].start()) + 1)
    bold_texts = [bold_text for bold_text in bold_texts if not bold_text.lower().startswith("step")]
    return _evaluate_match((_find_result(bold_texts[-1]) if bold_texts else None) or matches[-1])


def parse_reference_number(answer: str) -> Fraction | None:
    """Parse a reference answer that is one unambiguous number, or a GSM8K solution that ends in `#### 18`."""
    match = _NUMBER_PATTERN.fullmatch(_normalize_notation(answer.rpartition("####")[2]).strip())
    return None if match is None or match["comma_decimal"] else _evaluate_match(match)[0]
