"""A number with its interval, and the rounding that stored numbers get."""

from dataclasses import dataclass
from typing import SupportsFloat

STORED_DIGITS = 5


def round_for_storage(value: SupportsFloat, digits: int = STORED_DIGITS) -> float:
    """Round `value` to `digits` decimals, identically on every machine.

    A mean of rounded numbers is often exactly halfway, where the summation order would decide the result;
    the first rounding removes that noise. Adding zero converts -0.0 to 0.0.
    """
    return round(round(float(value), digits + 4), digits) + 0.0


def round_significant_digits(value: SupportsFloat) -> float:
    """Round `value` to `STORED_DIGITS` significant digits, so that a small p-value stays nonzero."""
    return float(f"{float(value):.{STORED_DIGITS}g}")


@dataclass(frozen=True)
class Estimate:
    """A point estimate with its confidence interval. It can be a field of a stored record."""

    estimate: float
    lower: float
    upper: float

    @classmethod
    def from_unrounded(cls, estimate: SupportsFloat, lower: SupportsFloat, upper: SupportsFloat) -> Estimate:
        """Return the estimate rounded for storage, so that verdicts use the displayed values."""
        return cls(round_for_storage(estimate), round_for_storage(lower), round_for_storage(upper))

    @property
    def interval(self) -> tuple[float, float]:
        return self.lower, self.upper
