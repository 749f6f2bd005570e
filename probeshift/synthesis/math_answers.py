"""Parsing and comparison of mathematical expressions, with math-verify."""

import logging
import re
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any
from unicodedata import normalize

lazy import sympy
lazy from math_verify import parse, verify

from probeshift.synthesis.answer_extraction import AnswerSpan, list_boxed_answers
from probeshift.synthesis.number_answers import parse_number_span
from probeshift.synthesis.timeouts import call_with_timeout

TIMEOUT_SECONDS = 10
_MAX_UNMARKED_CHARACTERS = 2000
_DECIMAL_RELATIVE_TOLERANCE = 1e-3
_EXACT_RELATIVE_TOLERANCE = 1e-30

_LATEX_BY_SYMBOL = str.maketrans(
    {
        "π": r"\pi ",
        "∞": r"\infty ",
        "\u00d7": r"\times ",
        "·": r"\cdot ",
        "÷": r"\div ",
        "\u2212": "-",
        "±": r"\pm ",
    }
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "\u222a": r"\cup ", "°": r"^\circ ", "θ": r"\theta "}
)
_ROOT_PATTERN = re.compile(
    r"(?P<symbol>[√∛∜]|(?<![\\a-z])sqrt)\s*(?:\((?P<group>(?:[^()]|\([^()]*\))*)\)|\{(?P<braced>[^{}]*)\}|(?P<atom>\d+(?:\.\d+)?|[a-zπ]))"
)
_ROOT_INDEX_BY_SYMBOL = {"∛": "[3]", "∜": "[4]"}
_SUPERSCRIPT_PATTERN = re.compile("⁻?[⁰¹²³⁴-⁹]+")
_VULGAR_FRACTION_PATTERN = re.compile("[¼-¾⅐-⅞]")
_SEPARATOR_PATTERN = re.compile(r"(?<=\d)(?:,\\!\s?|\{,\}|\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
_INLINE_MATH_PATTERN = re.compile(r"(?<!\\)\$+((?:\\\$|[^$])+)\$+|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_BOLD_PATTERN = re.compile(r"(?<![\w)])\*\*([^*\n]+)\*\*(?!:)(?<!:\*\*)")
_TEXT_COMMAND_PATTERN = re.compile(r"\\(?:text[a-z]*|mbox|mathrm|operatorname|begin|end)\s*\{[^{}]*\}")
_WORD_PATTERN = re.compile(
    r"(?<![\\a-z\d])(?!(?:arc)?(?:sin|cos|tan|cot|sec|csc)\b|(?:log|exp|and|or)\b)"
    r"(?:[a-z]{3,}|(?:is|to|of|in|so|we|it|be|as|at|by|if|cm)\b)",
    re.IGNORECASE,
)


def _replace_root(match: re.Match[str]) -> str:
    radicand = _ROOT_PATTERN.sub(_replace_root, match["group"] or match["braced"] or match["atom"] or "")
    return rf"\sqrt{_ROOT_INDEX_BY_SYMBOL.get(match['symbol'], '')}{{{radicand}}}"


def _convert_to_latex(text: str) -> str:
    """Rewrite Unicode and plain-text notation, which math-verify would partly skip, as LaTeX."""
    text = _ROOT_PATTERN.sub(_replace_root, _SEPARATOR_PATTERN.sub("", text))
    text = _SUPERSCRIPT_PATTERN.sub(lambda match: f"^{{{normalize('NFKC', match[0])}}}", text)
    text = _VULGAR_FRACTION_PATTERN.sub(
        lambda match: r"\frac{{{}}}{{{}}}".format(*normalize("NFKC", match[0]).split("\N{FRACTION SLASH}")),
        text,
    )
    return re.sub(r"(?<![\\a-z])pi\b", r"\\pi ", text).translate(_LATEX_BY_SYMBOL)


def _find_first_word(latex: str) -> int | None:
    """Return the offset of the first word of prose in `latex`, or None if it is a formula."""
    word = _WORD_PATTERN.search(_TEXT_COMMAND_PATTERN.sub(lambda match: " " * len(match[0]), latex))
    return word.start() if word else None


def parse_math_span(span: AnswerSpan) -> str | None:
    """Return the LaTeX of the answer in a span, which may be a formula or prose, or None if it has none."""
    text = span.text.strip()
    if span.kind == "unmarked":
        lines = [
            line
            for line in text[-_MAX_UNMARKED_CHARACTERS:].splitlines()
            if re.search(r"[\d$]|\\[a-z(]", line)
        ]
        text = re.split(r"\.\s+(?=[A-Z].*[\d$])", lines[-1])[-1] if lines else text if " " not in text else ""
    text = _convert_to_latex(text).strip().removesuffix(".")
    if bold_texts := _BOLD_PATTERN.findall(text):
        text = bold_texts[-1]
    text = text.strip("* ")
    formula = re.sub(r"(?<!\\)\$|\\[()\[\]](?<!\\\\.)", "", text).strip().removesuffix(".")
    word_offset = _find_first_word(formula)
    if word_offset is None:
        return formula or None
    if span.kind != "unmarked" and re.search(r"\d|\\[a-z]", formula[:word_offset]):
        return formula[:word_offset].rstrip(" ,;(")
    inline_formulas = ["".join(groups) for groups in _INLINE_MATH_PATTERN.findall(text)]
    if inline_formulas and _find_first_word(inline_formulas[-1]) is None:
        return inline_formulas[-1]
    if re.search(r"\\[a-z]|\^", formula):
        fragments = [part for part in _WORD_PATTERN.split(formula) if re.search(r"\\[a-z]|\^", part)]
        return fragments[-1].strip(" ,;:") if fragments else None
    if readings := parse_number_span(AnswerSpan(formula, span.kind)):
        return (
            str(readings[0])
            if max(abs(readings[0].numerator), readings[0].denominator) < 10**100
            else formula
        )
    is_name = span.kind == "delimited" or " " not in formula
    return rf"\text{{{formula}}}" if is_name else None


@cache
def _load_math_verify() -> None:
    """Import math-verify, and silence its warning that its own timeouts, which fail on Windows, are off."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    _parse_formula("x")


@lru_cache(maxsize=1024)
def _parse_formula(formula: str) -> list[Any]:
    return list(parse(rf"$\boxed{{{formula}}}$", extraction_mode="first_match", parsing_timeout=None))


def _differs_in_magnitude(expected: Any, actual: Any) -> bool:
    """Compare by relative difference: math-verify's tolerance is absolute, so all tiny values pass it."""
    expected, actual = (value.rhs if isinstance(value, sympy.Eq) else value for value in (expected, actual))
    if isinstance(expected, sympy.MatrixBase | sympy.Tuple) and type(expected) is type(actual):
        return any(map(_differs_in_magnitude, expected, actual, strict=False))
    values = (expected, actual)
    # An unevaluated factor is a percent sign, which math-verify treats as optional.
    if not all(isinstance(value, sympy.Expr) and value.is_number for value in values) or any(
        value.has(sympy.UnevaluatedExpr) for value in values
    ):
        return False
    has_decimal = any(value.has(sympy.Float) for value in values)
    tolerance = _DECIMAL_RELATIVE_TOLERANCE if has_decimal else _EXACT_RELATIVE_TOLERANCE
    expected, actual = (value.doit().evalf(50) for value in values)
    return bool(expected.is_finite and abs(expected - actual) > tolerance * abs(expected))


def _compare_formulas(expected_formula: str, actual_formula: str) -> bool:
    expected, actual = _parse_formula(expected_formula), _parse_formula(actual_formula)
    return bool(verify(expected, actual, timeout_seconds=None)) and not _differs_in_magnitude(
        expected[0], actual[0]
    )


def _is_parsable(formula: str) -> bool:
    return bool(_parse_formula(formula))


def _evaluate_predicate(predicate: Callable[..., bool], *formulas: str) -> bool:
    try:
        return call_with_timeout(partial(predicate, *formulas), TIMEOUT_SECONDS, _load_math_verify)
    except TimeoutError:
        return False


def parse_reference_formula(answer: str) -> str | None:
    """Return the LaTeX of a reference answer, or of the last box of a worked solution. None if unparsable."""
    boxes = list_boxed_answers(answer)
    text = boxes[-1][1] if boxes else answer.rpartition("####")[2]
    formula = re.sub(r"(?<!\\)\$", "", _convert_to_latex(text)).strip()
    return formula if formula and _evaluate_predicate(_is_parsable, formula) else None


@lru_cache(maxsize=4096)
def are_formulas_equal(expected: str, actual: str) -> bool:
    """Return whether two LaTeX formulas are equivalent. A comparison that times out is False."""
    return expected == actual or _evaluate_predicate(_compare_formulas, expected, actual)
