"""Text and number formatting shared by the CLI, the app and reports."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

_CONTROL_CHARACTER_PATTERN = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_control_characters(text: str) -> str:
    """Replace control and bidirectional characters with escape sequences, so that a terminal prints them."""
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def format_number(value: float | None, digits: int = 3) -> str:
    """Format `value` with `digits` decimals, or as `-` if it is None."""
    return "-" if value is None else f"{value:z.{digits}f}"


def format_significant(value: float, digits: int = 6) -> str:
    """Format `value` with at most `digits` significant digits and no trailing zeros."""
    return f"{value:.{digits}g}"


def format_epsilon(value: float) -> str:
    """Format a computed privacy cost with four significant digits."""
    return format_significant(value, 4)


def format_count(count: int) -> str:
    """Format `count` with thousands separators."""
    return f"{count:,}"


def format_interval(interval: tuple[float, float] | None, digits: int = 3) -> str:
    """Format `interval` as `[lower, upper]`, or as `-` if it is None."""
    return (
        "-"
        if interval is None
        else f"[{format_number(interval[0], digits)}, {format_number(interval[1], digits)}]"
    )


def format_p_value(value: float | None) -> str:
    """Format a p-value with three decimals, or as `<0.001`."""
    return "<0.001" if value is not None and value < 0.001 else format_number(value)


def _is_formula(text: str) -> bool:
    return text.lstrip().startswith(("=", "+", "-", "@"))


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that `format_csv` adds."""
    return text[1:] if text.startswith("'") and _is_formula(text[1:]) else text


def format_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return CSV with a byte-order mark for Excel. Text that would parse as a formula gets an apostrophe."""

    def escape_formula(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and _is_formula(value) else value

    stream = io.StringIO()
    csv.writer(stream).writerows([escape_formula(value) for value in row] for row in [header, *rows])
    return "\ufeff" + stream.getvalue()


def format_duration(seconds: float) -> str:
    """Format `seconds` in seconds, minutes or hours."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def pluralize(count: int, noun: str) -> str:
    """Return `count` and `noun`, with an `s` unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
