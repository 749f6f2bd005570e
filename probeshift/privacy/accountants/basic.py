"""Basic composition: the sum of worst-case epsilons."""

from probeshift.privacy.accounting import ACCOUNTANTS, Accountant, PrivacyCost


class BasicAccountant(Accountant):
    """Charge every query its worst-case epsilon, regardless of its outcome."""

    rule = "basic"

    def select_charged_cost(self, worst_case_cost: PrivacyCost, realized_cost: PrivacyCost) -> PrivacyCost:
        return worst_case_cost


ACCOUNTANTS.register(BasicAccountant.rule, BasicAccountant, order=10)
