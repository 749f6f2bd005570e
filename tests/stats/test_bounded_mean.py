import numpy as np
import pytest
from scipy import stats

from probeshift.stats.bounded_mean import estimate_bounded_mean
from probeshift.stats.intervals import Tails
from probeshift.stats.jackknife import BootstrapSettings

TAILS, BOOTSTRAP = Tails(0.01, 0.025), BootstrapSettings(10_000, seed=0)


@pytest.mark.parametrize("success_count", [0, 14, 20])
def test_values_at_the_bounds_give_the_exact_binomial_interval(success_count):
    result = estimate_bounded_mean(np.where(np.arange(20) < success_count, 1.0, -1), 1, TAILS, BOOTSTRAP)
    greater, less = (stats.binomtest(success_count, 20, alternative=side) for side in ("greater", "less"))
    expected = np.array([greater.proportion_ci(0.99).low, less.proportion_ci(0.975).high])
    assert result.interval == pytest.approx(2 * expected - 1, abs=0.02)
    assert result.p_positive == pytest.approx(greater.pvalue, abs=0.01)


@pytest.mark.parametrize("sample_size", [8, 13, 50])
@pytest.mark.parametrize(("gain", "loss"), [(1, -1), (1 / 3, -4 / 3), (0.1, -1.9), (0.05, -0.95), (2, -0.1)])
def test_error_rates_for_a_two_valued_distribution_with_mean_zero(sample_size, gain, loss):
    loss_counts = np.arange(sample_size + 1)
    samples = np.where(np.arange(sample_size) < loss_counts[:, None], loss, gain)
    intervals = np.array([estimate_bounded_mean(values, 2, TAILS, BOOTSTRAP).interval for values in samples])
    probabilities = stats.binom.pmf(loss_counts, sample_size, gain / (gain - loss))
    assert probabilities[intervals[:, 0] > 0].sum() <= TAILS.lower
    assert probabilities[intervals[:, 1] <= 0].sum() <= TAILS.upper


def test_too_few_draws_for_a_tail_give_the_bound():
    result = estimate_bounded_mean(np.ones(30), 2, Tails(0.001, 0.025), BootstrapSettings(100, seed=0))
    assert result.interval[0] == -2
