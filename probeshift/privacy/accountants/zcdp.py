"""The zero-concentrated differential privacy (zCDP) filter of Feldman and Zrnic (2021)."""

import math
from collections.abc import Callable
from functools import lru_cache

from probeshift.privacy.accounting import ACCOUNTANTS, FIXED_POINT_SCALE, Accountant, PrivacyCost


class ZcdpAccountant(Accountant):
    """Sum the realized rho of the queries and convert the total to epsilon at `delta`."""

    rule = "zcdp"
    uses_delta = True
    charge_unit = "rho"

    def select_charged_cost(self, worst_case_cost: PrivacyCost, realized_cost: PrivacyCost) -> PrivacyCost:
        return realized_cost

    def get_amount(self, cost: PrivacyCost) -> float:
        return cost.rho

    def compute_total_amount(self) -> float:
        return compute_zcdp_rho(self.epsilon, self.delta)

    def to_epsilon(self, amount: int) -> float:
        return compute_zcdp_epsilon(amount / FIXED_POINT_SCALE, self.delta)


ACCOUNTANTS.register(ZcdpAccountant.rule, ZcdpAccountant, order=30)


def compute_zcdp_epsilon(rho: float, delta: float) -> float:
    """Convert rho-zCDP to (epsilon, delta)-DP (Canonne, Kamath and Steinke 2020).

    Args:
        rho: The zCDP parameter, at least 0.
        delta: The failure probability, in (0, 1).

    Returns:
        The minimum epsilon over all Renyi orders.
    """
    if rho == 0:
        return 0.0
    excess = _find_order_excess(lambda excess: _compute_rho_for_order(excess, delta) <= rho, delta)
    return max(0.0, (1 + excess) * rho + _compute_conversion_term(excess, delta))


@lru_cache(maxsize=64)
def compute_zcdp_rho(epsilon: float, delta: float) -> float:
    """Invert `compute_zcdp_epsilon`.

    Args:
        epsilon: The total budget.
        delta: The failure probability, in (0, 1).

    Returns:
        The maximum rho that converts to at most `epsilon`.
    """

    def is_above_optimum(excess: float) -> bool:
        rho = _compute_rho_for_order(excess, delta)
        return (1 + excess) * rho + _compute_conversion_term(excess, delta) <= epsilon

    excess = _find_order_excess(is_above_optimum, delta)
    return max(0.0, (epsilon - _compute_conversion_term(excess, delta)) / (1 + excess) * (1 - 1e-14))


def _compute_conversion_term(excess: float, delta: float) -> float:
    """Return epsilon - alpha rho at Renyi order alpha = 1 + `excess`. Every order gives a valid bound."""
    return -math.log1p(1 / excess) - (math.log(delta) + math.log1p(excess)) / excess


def _compute_rho_for_order(excess: float, delta: float) -> float:
    """Return the rho for which 1 + `excess` is the optimal Renyi order."""
    return -(math.log(delta) + math.log1p(excess)) / excess**2


def _find_order_excess(is_above_optimum: Callable[[float], bool], delta: float) -> float:
    """Return the optimal Renyi order minus 1, by bisection on a logarithmic scale."""
    low, high = 1e-15, min(1 / delta - 1, 1e100)
    for _ in range(60):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_above_optimum(middle) else (middle, high)
    return high
