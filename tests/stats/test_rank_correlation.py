import numpy as np
import pytest
from scipy import stats

from probeshift.stats.intervals import Tails
from probeshift.stats.jackknife import BootstrapSettings, JackknifeStatistic
from probeshift.stats.proportion import compute_exact_interval
from probeshift.stats.rank_correlation import JackknifeRankCorrelator, compute_centered_ranks
from probeshift.stats.student import compute_student_interval
from tests.experiments.probe_stability.analysis.studies import compute_partial_spearman


@pytest.mark.parametrize(("sample_size", "decimals"), [(20, 9), (20, 0), (360, 9), (1100, 1)])
def test_correlations_equal_reference_without_each_unit(sample_size, decimals):
    random = np.random.default_rng(sample_size + decimals)
    units, target = random.integers(5, size=sample_size), random.normal(size=sample_size).round(decimals)
    scores = (target + random.normal(size=(2, sample_size))).round(decimals)
    classes = (target + random.normal(size=sample_size) > 0).astype(float)
    # The second control is constant, the third is collinear with the first, and unit 5 is empty.
    controls = np.array(
        [classes, np.ones(sample_size), 2 * classes, scores[0] + random.normal(size=sample_size)]
    )

    actual = JackknifeRankCorrelator(target, controls, units, 6).correlate_scores(scores, with_tau=True)

    for score_index, replicate in np.ndindex(2, 7):
        retained = units != replicate - 1
        pair = scores[score_index, retained], target[retained]
        partial = [compute_partial_spearman(*pair, controls[:count, retained].T) for count in range(1, 5)]
        expected = [stats.spearmanr(*pair)[0], *partial, stats.kendalltau(*pair)[0]]
        assert actual[:, score_index, replicate] == pytest.approx(expected, abs=1e-10)


def test_constant_score_and_control_correlate_at_zero():
    control = np.array([[0.0, 0, 1, 1, 2, 2]])
    correlator = JackknifeRankCorrelator(np.arange(6.0), control, np.arange(6), 6)
    raw, partial = correlator.correlate_scores(np.r_[np.ones((1, 6)), control], with_tau=False)
    assert not raw[0].any() and raw[1].min() > 0.9 and not partial.any()


def test_centered_ranks_are_midranks():
    values = np.array([3.0, 1, 3, 7, 1, 1])
    assert np.array_equal(compute_centered_ranks(values) + 3.5, stats.rankdata(values))


def test_interval_of_a_mean_spans_student_and_bootstrap():
    sample = np.r_[np.zeros(38), 1, 1]
    statistic = JackknifeStatistic(
        values=np.r_[sample.mean(), (sample.sum() - sample) / 39, 7],
        unit_mask=np.arange(41) < 40,
        bootstrap=BootstrapSettings(10_000, 0),
        max_magnitude=1,
    )
    half_width = stats.t.isf(0.01, 39) * np.sqrt(39 / 37) * stats.sem(sample)

    lower, upper = statistic.compute_bounds(Tails(0.01, 0.01))

    assert lower == pytest.approx(0.05 - half_width)
    assert upper == pytest.approx(stats.binom.ppf(0.99, 40, 0.05) / 40) and upper > 0.05 + half_width


def test_student_interval_matches_scipy():
    values = np.random.default_rng(0).normal(size=12)
    greater, less = (stats.ttest_1samp(values, 0, alternative=side) for side in ("greater", "less"))
    expected = greater.confidence_interval(0.99).low, less.confidence_interval(0.975).high
    assert compute_student_interval(values, Tails(0.01, 0.025)) == pytest.approx(expected)


@pytest.mark.parametrize("count", [0, 43, 50])
def test_exact_interval_matches_scipy(count):
    expected = stats.binomtest(count, 50).proportion_ci(0.98)
    assert compute_exact_interval(count, 50, Tails(0.01, 0.01)) == pytest.approx(tuple(expected))
