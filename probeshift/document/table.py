"""A table of plain text. Each output format applies its own escaping."""

import re
from dataclasses import dataclass

_NUMERIC_PATTERN = re.compile(r"(?:[-+<>\d.,e\[\] ]|inf)*")


@dataclass(frozen=True)
class TextTable:
    """A titled table of formatted cells, with an optional note below it."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""

    def get_numeric_flags(self) -> list[bool]:
        """Return, for each column, whether every cell is a number, an interval or a bound."""
        return [
            all(_NUMERIC_PATTERN.fullmatch(row[index]) for row in self.rows)
            for index in range(len(self.header))
        ]
