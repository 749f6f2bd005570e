"""Shift names and shift types."""

IN_DISTRIBUTION = "none"

_OPPOSITE_SHIFTS = ("length:longer", "length:shorter")


def get_shift_type(shift: str) -> str:
    """Return the part before the colon: `domain` for `domain:tweets`."""
    return shift.partition(":")[0]


def get_stratum_shift_type(shift: str) -> str:
    """Return the shift type under which the statistics average `shift`. Opposite length shifts stay apart."""
    return shift if shift in _OPPOSITE_SHIFTS else get_shift_type(shift)
