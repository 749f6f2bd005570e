import numpy as np
import pytest
from scipy import stats

from probeshift.experiments.probe_stability.analysis.method_1.rank_correlator import RankCorrelator
from probeshift.experiments.probe_stability.analysis.method_1.resampled_statistic import (
    ResampledStatistic,
    build_cluster_counts,
)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("cell_count", "decimals"), [(20, 9), (20, 0), (45, 1), (700, 1)])
def test_weighted_correlations_equal_scipy_on_the_expanded_sample(seed, cell_count, decimals):
    random = np.random.default_rng(seed)
    clusters = random.integers(9, size=cell_count)
    target = random.normal(size=cell_count).round(decimals)
    scores = (target + random.normal(size=cell_count)).round(decimals)
    counts = build_cluster_counts(9, 6, seed)

    rho, tau = RankCorrelator(target, clusters, counts).correlate_scores(scores, with_tau=True)

    for column, weights in enumerate(counts.T):
        rows = np.repeat(np.arange(cell_count), weights[clusters].astype(int))
        assert rho[column] == pytest.approx(stats.spearmanr(scores[rows], target[rows])[0], abs=1e-12)
        assert tau[column] == pytest.approx(stats.kendalltau(scores[rows], target[rows])[0], abs=1e-12)


def test_correlation_is_zero_for_constant_input_or_empty_resample():
    counts = np.array([[1.0, 3, 0], [1, 0, 0], [1, 0, 0]])
    correlator = RankCorrelator(np.arange(3.0), np.arange(3), counts)

    assert np.allclose(correlator.correlate_scores(np.arange(3.0), with_tau=True), [1, 0, 0])
    assert not np.any(correlator.correlate_scores(np.ones(3), with_tau=True))


def test_counts_hold_the_sample_then_the_jackknife_then_a_frozen_bootstrap():
    counts = build_cluster_counts(4, 2, 0)
    drawn = np.random.RandomState(0).randint(4, size=(2, 4))

    assert np.array_equal(counts[:, :5].T, [np.ones(4), *(1 - np.eye(4))])
    assert np.array_equal(counts[:, 5:].T, [np.bincount(row, minlength=4) for row in drawn])


def test_interval_covers_jackknife_and_bootstrap_with_jackknife_p_value():
    leave_one_out_values = np.array([0.5, 0.55, 0.62, 0.66, 0.58])
    standard_error = np.sqrt(
        4 / 5 * np.sum((np.arctanh(leave_one_out_values) - np.arctanh(leave_one_out_values).mean()) ** 2)
    )
    jackknife = np.tanh(stats.t.interval(0.95, 4, np.arctanh(0.6), standard_error))
    draws = np.linspace(0.55, 0.99, 1999)
    # The sixth cluster is unused: its deletion changes nothing, and must add no degree of freedom.
    statistic = ResampledStatistic(
        np.r_[0.6, leave_one_out_values, 0.6, draws], cluster_mask=np.arange(6) < 5
    )

    actual = statistic.compute_interval(0.95)

    assert actual.lower == pytest.approx(jackknife[0], abs=1e-5)
    assert actual.upper == pytest.approx(np.quantile(draws, 0.975), abs=1e-3)
    assert actual.upper > jackknife[1]
    expected = stats.t.sf((np.arctanh(0.6) - np.arctanh(0.4)) / (standard_error * np.sqrt(4 / 2)), 4)
    assert statistic.compute_p_value_above(0.4) == pytest.approx(expected, rel=1e-4)
    assert statistic.compute_p_value_below(0.4) == pytest.approx(1 - expected, rel=1e-4)
