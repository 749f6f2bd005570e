"""Private selection mechanisms, privacy accountants and the budget ledger."""

from probeshift.privacy.mechanisms.privbon import PrivBoN
from probeshift.privacy.mechanisms.privitp import PrivITP

__all__ = ["PrivBoN", "PrivITP"]
