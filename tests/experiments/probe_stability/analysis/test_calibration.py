"""Error rates and coverage in simulated studies. `benchmarks.probe_verdicts` prints the full tables."""

import pytest
from scipy import stats

from benchmarks.probe_verdicts import (
    FAMILY_COUNTS,
    list_scenarios,
    simulate_coverage,
    simulate_h5,
    simulate_rate,
)

SCENARIOS = list_scenarios()


def parametrize_scenarios(is_error):
    scenarios = [scenario for scenario in SCENARIOS if scenario.is_error == is_error]
    ids = [
        f"{scenario.hypothesis_id} {scenario.counted_verdict}: {scenario.description}"
        for scenario in scenarios
    ]
    return pytest.mark.parametrize("scenario", scenarios, ids=ids)


def compute_max_error_rate(study_count):
    """Return the rate that a true rate of 5% exceeds in 1% of simulations."""
    return stats.binom.ppf(0.99, study_count, 0.05) / study_count


def test_useless_predictors_do_not_support_h4():
    [scenario] = [scenario for scenario in SCENARIOS if scenario.description == "useless predictors"]
    assert simulate_rate(scenario, 20, 40) <= compute_max_error_rate(40)


def test_only_declared_families_give_coverage():
    assert simulate_coverage(12, 100) >= 0.92
    assert simulate_coverage(12, 100, declares_families=False) < 0.9


@pytest.mark.slow
@pytest.mark.parametrize("family_count", FAMILY_COUNTS)
@parametrize_scenarios(is_error=True)
def test_error_rate_at_boundary(scenario, family_count):
    assert simulate_rate(scenario, family_count, 500) <= compute_max_error_rate(500)


@pytest.mark.slow
@parametrize_scenarios(is_error=False)
def test_clear_effect_is_decided(scenario):
    assert simulate_rate(scenario, 100, 100) >= 0.8


@pytest.mark.slow
@pytest.mark.parametrize("family_count", FAMILY_COUNTS)
def test_coverage_with_correlated_families(family_count):
    assert simulate_coverage(family_count, 500) >= 0.92


@pytest.mark.slow
def test_h5_operating_characteristic():
    assert simulate_h5(1, 1, 100)["supported"] == 100
    assert simulate_h5(0.95, 1, 500)["contradicted"] / 500 <= compute_max_error_rate(500)
    assert simulate_h5(0.85, 1, 100)["contradicted"] >= 95
