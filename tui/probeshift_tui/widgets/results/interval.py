"""Character plots of an estimate and its interval against a threshold."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from rich.text import Text

from probeshift_tui.formatting import MUTED

type Interval = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    """An axis of `width` cells. The threshold has its own cell, so no value is drawn on its wrong side."""

    low: float
    threshold: float
    high: float
    width: int

    @classmethod
    def from_values(cls, threshold: float, values: Iterable[float | None], width: int) -> Self:
        """Return an axis that is centered on `threshold` and covers `values`, ignoring None and infinities."""
        half_width = (
            max(
                (abs(value - threshold) for value in values if value is not None and math.isfinite(value)),
                default=0.0,
            )
            or 1.0
        )
        return cls(threshold - half_width, threshold, threshold + half_width, width)

    @property
    def threshold_index(self) -> int:
        """The index of the threshold's cell, which is never the first or last."""
        fraction = (self.threshold - self.low) / (self.high - self.low)
        return min(max(round(fraction * (self.width - 1)), 1), self.width - 2)

    def get_cell_index(self, value: float) -> int:
        """Return the index of the cell that displays `value`, clamped to the axis."""
        fraction = (value - self.low) / (self.high - self.low)
        index = round(min(max(fraction, 0), 1) * (self.width - 1))
        if value == self.threshold:
            return self.threshold_index
        return (
            min(index, self.threshold_index - 1)
            if value < self.threshold
            else max(index, self.threshold_index + 1)
        )

    def draw_interval(
        self, estimate: float | None, interval: Interval | None, color: str, supported_side: str = ""
    ) -> Text:
        """Draw an estimate and its interval.

        Args:
            estimate: The point estimate, or None to omit it.
            interval: The lower and upper bounds, or None to omit them.
            color: The color of both.
            supported_side: `above` or `below` to dot the side that supports the hypothesis.

        Returns:
            One line of `width` cells.
        """
        cells = [(" ", MUTED)] * self.width
        for index in {
            "above": range(self.threshold_index, self.width),
            "below": range(self.threshold_index),
        }.get(supported_side, ()):
            cells[index] = ("·", MUTED)
        cells[self.threshold_index] = ("│", "white")
        if interval:
            for index in range(self.get_cell_index(interval[0]), self.get_cell_index(interval[1]) + 1):
                cells[index] = ("┿" if index == self.threshold_index else "━", color)
        if estimate is not None:
            cells[self.get_cell_index(estimate)] = ("●", color)
        return Text.assemble(*cells, no_wrap=True)
