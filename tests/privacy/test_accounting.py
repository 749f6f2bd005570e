import numpy as np
import pytest
from scipy import optimize

from probeshift.errors import BudgetExhausted, InputError
from probeshift.privacy import PrivBoN
from probeshift.privacy.accountants.zcdp import compute_zcdp_epsilon, compute_zcdp_rho
from probeshift.privacy.accounting import ACCOUNTANTS, create_accountant
from probeshift.privacy.budget import Budget
from probeshift.privacy.budget_status import BudgetStatus
from probeshift.privacy.config import PrivacySettings
from probeshift.privacy.ledger import OpenEvent
from probeshift.privacy.limits import compute_mechanism_limits, validate_privacy_settings

parametrize_rules = pytest.mark.parametrize("rule", ACCOUNTANTS.list_names())


def test_zcdp_conversions_match_reference_values():
    assert compute_zcdp_epsilon(1, 1e-6) == pytest.approx(7.766217, abs=1e-6)
    assert [compute_zcdp_rho(8, 1e-6), compute_zcdp_rho(50, 1e-5)] == pytest.approx(
        [1.052358, 20.718340], abs=1e-6
    )


def test_zcdp_conversions_match_numerical_minimum_and_stay_within_epsilon():
    for epsilon, delta in 10 ** np.random.RandomState(0).uniform([-2, -15], [4, -2], (60, 2)):
        rho = compute_zcdp_rho(epsilon, delta)

        def compute_epsilon_bound(log_excess, rho=rho, delta=delta):
            order = 1 + np.exp(log_excess)
            return order * rho + np.log(1 - 1 / order) - np.log(delta * order) / (order - 1)

        minimum = optimize.minimize_scalar(
            compute_epsilon_bound, bounds=(-8, 12), options={"xatol": 1e-9}
        ).fun
        assert minimum == pytest.approx(epsilon, rel=1e-7)
        assert epsilon * (1 - 1e-9) < compute_zcdp_epsilon(rho, delta) <= epsilon


def test_query_counts_match_reference_values():
    worst_case_cost = PrivBoN(sensitivity=0.025, sigma=0.25).worst_case_cost
    assert [
        create_accountant(rule, 8, 1e-6).count_worst_case_queries(worst_case_cost)
        for rule in ACCOUNTANTS.list_names()
    ] == [
        40,
        40,
        210,
    ]
    worst_case_cost = PrivBoN(sensitivity=0.5, sigma=0.5).worst_case_cost
    assert [
        create_accountant(rule, 8, 1e-6).count_worst_case_queries(worst_case_cost)
        for rule in ACCOUNTANTS.list_names()
    ] == [
        4,
        4,
        2,
    ]


def create_budget(rule, name="privitp"):
    privacy = PrivacySettings(rule=rule)
    return Budget.open_ledger(
        OpenEvent.from_settings(privacy, "test"),
        privacy.build_mechanism(name, 16),
        privacy.get_max_query_epsilon(name),
    )


@parametrize_rules
@pytest.mark.parametrize("name", ["privbon", "privitp"])
def test_budget_never_overspends_and_matches_count_admitted_queries(rule, name):
    budget, rng = create_budget(rule, name), np.random.RandomState(3)
    outcomes = [(rng.uniform(-0.05, 0.95), rng.randint(17) or None) for _ in range(300)]
    spent = [0.0]
    for outcome in outcomes:
        if not budget.can_admit_query():
            break
        query = budget.reserve_query()
        reserved_status = BudgetStatus.from_totals(budget.totals)
        assert reserved_status.reserved > 0
        assert reserved_status.spent + reserved_status.reserved + reserved_status.left == pytest.approx(50)
        budget.settle_query(query, *outcome)
        spent.append(BudgetStatus.from_totals(budget.totals).spent)
        assert spent[-2] < spent[-1] <= min(50, reserved_status.spent + reserved_status.reserved + 1e-9)
    with pytest.raises(BudgetExhausted):
        budget.reserve_query()
    accountant, worst_case_cost = budget.totals.accountant, budget.mechanism.worst_case_cost
    costs = (budget.mechanism.compute_cost(*outcome) for outcome in outcomes)
    assert accountant.count_admitted_queries(worst_case_cost, costs) == (len(spent) - 1, spent[-1])
    assert len(spent) - 1 >= accountant.count_worst_case_queries(worst_case_cost) > 0


@parametrize_rules
def test_pending_queries_count_at_worst_case_cost(rule):
    budget, queries = create_budget(rule), []
    while budget.can_admit_query():
        queries.append(budget.reserve_query())
    assert len(queries) == budget.totals.accountant.count_worst_case_queries(budget.mechanism.worst_case_cost)
    for query in queries:
        budget.settle_query(query, 0.45, 1)
    assert budget.can_admit_query() == (rule != "basic")


@parametrize_rules
def test_invalid_settlement_leaves_totals_unchanged(rule):
    budget = create_budget(rule)
    query = budget.reserve_query()
    before = BudgetStatus.from_totals(budget.totals)
    with pytest.raises(InputError):
        budget.settle_query(query, 0.5, 99)
    assert BudgetStatus.from_totals(budget.totals) == before
    budget.settle_query(query, 0.5, 1)
    with pytest.raises(ValueError, match="no reservation"):
        budget.settle_query(query, 0.5, 1)


def test_min_sigma_is_the_smallest_that_satisfies_max_query_epsilon():
    for sensitivity in (0.1, 0.0037, 1.0):
        limits = compute_mechanism_limits(PrivacySettings(sensitivity=sensitivity), 16)
        for factor in (1, 0.989):
            privbon_sigma, privitp_sigma = (limits[name].min_sigma * factor for name in limits)
            noise = {"sigma_threshold": privitp_sigma, "sigma_reward": privitp_sigma}
            changed = PrivacySettings(
                sensitivity=sensitivity, privbon={"sigma": privbon_sigma}, privitp=noise
            )
            assert [
                result.is_within_max_query_epsilon
                for result in compute_mechanism_limits(changed, 16).values()
            ] == [factor == 1] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"privbon": {"sigma": 0.1}},
            r"max_query_epsilon = 1\. Raise privacy.privbon.sigma to at least 0\.2,",
        ),
        (
            {"privitp": {"sigma_reward": 1e-9}},
            r"privacy.privitp.sigma_threshold and sigma_reward to at least",
        ),
        ({"epsilon": 5.0}, r"privacy.epsilon = 5 admits no privitp query"),
        ({"epsilon": 1e-9, "rule": "zcdp"}, r"admits no privbon query under zcdp"),
    ],
)
def test_invalid_settings_error_names_the_field_and_the_fix(settings, message):
    validate_privacy_settings(PrivacySettings(), 16)
    with pytest.raises(InputError, match=message):
        validate_privacy_settings(PrivacySettings(**settings), 16)
