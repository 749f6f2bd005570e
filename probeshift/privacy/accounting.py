"""The accountant interface and its registry.

Amounts are summed in fixed point, with charges rounded up and the budget rounded down, so sums are exact.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import ClassVar, Literal

from probeshift.registry import Registry

FIXED_POINT_SCALE = 10**12


@dataclass(frozen=True)
class PrivacyCost:
    """The privacy loss of one query, as pure epsilon and as zCDP rho."""

    epsilon: float
    rho: float


def to_fixed_point(amount: float) -> int:
    """Scale the decimal representation of `amount` and round up, so 40 charges of 0.2 sum to exactly 8."""
    return math.ceil(Decimal(str(amount)) * FIXED_POINT_SCALE)


@dataclass(frozen=True)
class Accountant(ABC):
    """A composition rule applied to one (epsilon, delta) budget.

    A rule whose `charge_unit` is not epsilon overrides `get_amount`, `compute_total_amount` and `to_epsilon`.
    """

    rule: ClassVar[str]
    """The name in plans and ledgers."""
    uses_delta: ClassVar[bool] = False
    charge_unit: ClassVar[Literal["epsilon", "rho"]] = "epsilon"

    epsilon: float
    delta: float

    @abstractmethod
    def select_charged_cost(self, worst_case_cost: PrivacyCost, realized_cost: PrivacyCost) -> PrivacyCost:
        """Return the cost that this rule charges for an answered query."""

    def get_amount(self, cost: PrivacyCost) -> float:
        """Return `cost` in `charge_unit`."""
        return cost.epsilon

    def compute_total_amount(self) -> float:
        """Return the total budget in `charge_unit`."""
        return self.epsilon

    def to_epsilon(self, amount: int) -> float:
        """Convert a fixed-point `amount` of `charge_unit` to epsilon."""
        return amount / FIXED_POINT_SCALE

    @cached_property
    def capacity(self) -> int:
        """The total budget in fixed point, rounded down."""
        return -to_fixed_point(-self.compute_total_amount())

    def compute_charge(self, worst_case_cost: PrivacyCost, realized_cost: PrivacyCost) -> float:
        """Return the charge of an answered query in `charge_unit`."""
        return self.get_amount(self.select_charged_cost(worst_case_cost, realized_cost))

    def can_admit_query(self, committed: int, worst_case_cost: PrivacyCost) -> bool:
        """Return whether `worst_case_cost` fits, given the fixed-point amount already spent or reserved."""
        return committed + to_fixed_point(self.get_amount(worst_case_cost)) <= self.capacity

    def count_worst_case_queries(self, worst_case_cost: PrivacyCost) -> int:
        """Return the number of queries that the budget admits if each is charged `worst_case_cost`."""
        return self.capacity // to_fixed_point(self.get_amount(worst_case_cost))

    def count_admitted_queries(
        self, worst_case_cost: PrivacyCost, realized_costs: Iterable[PrivacyCost]
    ) -> tuple[int, float]:
        """Charge queries in order until one is rejected.

        Args:
            worst_case_cost: The cost that must fit for a query to be admitted.
            realized_costs: The cost of each query's outcome. May be infinite in length.

        Returns:
            The number of admitted queries and the epsilon that they spent.
        """
        admission_limit = self.capacity - to_fixed_point(self.get_amount(worst_case_cost))
        query_count = spent = 0
        for cost in realized_costs:
            if spent > admission_limit:
                break
            query_count += 1
            spent += to_fixed_point(self.compute_charge(worst_case_cost, cost))
        return query_count, self.to_epsilon(spent)


ACCOUNTANTS: Registry[type[Accountant]] = Registry("accounting rule", "probeshift.privacy.accountants")


def create_accountant(rule: str, epsilon: float, delta: float) -> Accountant:
    """Return the accountant of `rule` for an (`epsilon`, `delta`) budget.

    Raises:
        InputError: `rule` is not registered.
    """
    return ACCOUNTANTS.get(rule)(epsilon, delta)
