"""The ex-post privacy filter of arXiv 2608.26324: the sum of realized epsilons."""

from probeshift.privacy.accounting import ACCOUNTANTS, Accountant, PrivacyCost


class FsrcAccountant(Accountant):
    """Admit a query on its worst-case epsilon and charge the ex-post epsilon of its outcome."""

    rule = "fsrc"

    def select_charged_cost(self, worst_case_cost: PrivacyCost, realized_cost: PrivacyCost) -> PrivacyCost:
        return realized_cost


ACCOUNTANTS.register(FsrcAccountant.rule, FsrcAccountant, order=20)
