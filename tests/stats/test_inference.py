import itertools

import numpy as np
import pytest
from scipy import stats

from probeshift.stats.bootstrap import bootstrap_means, generate_resample_counts
from probeshift.stats.effect_sizes import compute_cliffs_delta, compute_cohens_d, compute_wilcoxon_p_value
from probeshift.stats.estimate import round_for_storage
from probeshift.stats.holm import apply_holm_correction
from probeshift.stats.proportion import estimate_proportion


def run_bootstrap(values, draws=2000, seed=0):
    return bootstrap_means(values, resample_count=draws, confidence=0.95, seed=seed)


def test_halfway_rounding_is_independent_of_last_bit():
    below, above = np.nextafter(0.012345, [0, 1]).tolist()
    assert round(below, 5) != round(above, 5)
    assert round_for_storage(below) == round_for_storage(above)


def test_holm_steps_down_and_counts_a_missing_test():
    assert apply_holm_correction([0.04, 0.01, 0.03]) == [0.06, 0.03, 0.06]
    assert apply_holm_correction([0.02, None, None]) == [0.06, 1, 1]
    assert apply_holm_correction([1e-12, 0.5]) == [2e-12, 0.5]
    assert apply_holm_correction([]) == []


@pytest.mark.parametrize("successes", [0, 45, 50])
def test_proportion_interval_matches_wilson(successes):
    expected = stats.binomtest(successes, 50).proportion_ci(0.9, method="wilson")
    assert estimate_proportion(successes, 50, 0.9).interval == pytest.approx(tuple(expected), abs=1e-5)


def test_resample_blocks_sum_to_unit_count():
    blocks = list(generate_resample_counts(3000, 700, seed=1))
    assert len(blocks) > 1
    assert np.array_equal(np.vstack(blocks).sum(axis=1), np.full(700, 3000))


def test_large_sample_mean_matches_scipy_bootstrap():
    values = np.random.default_rng(0).exponential(size=400) - 0.93
    expected = stats.bootstrap([values], np.mean, method="percentile", rng=np.random.default_rng(1))

    [actual] = run_bootstrap(values, draws=10_000)

    assert actual.mean.interval == pytest.approx(tuple(expected.confidence_interval), abs=0.008)
    assert actual.p_negative == pytest.approx((expected.bootstrap_distribution >= 0).mean(), abs=0.01)


def test_contrast_is_independent_of_other_rows_and_symmetric_in_sign():
    values = np.random.default_rng(0).normal(0.2, size=(3, 30))
    [single_row], [mirrored] = run_bootstrap(values[1]), run_bootstrap(-values[1])

    assert run_bootstrap(values)[1] == single_row
    assert (mirrored.p_positive, mirrored.p_negative) == (single_row.p_negative, single_row.p_positive)


def test_small_sample_controls_type_1_error():
    null = np.random.default_rng(0).normal(size=(4000, 10))
    percentile = (null @ next(generate_resample_counts(10, 1000, 0)).T <= 0).mean(axis=1)

    assert np.mean(percentile < 0.05) > 0.065
    assert np.mean([test.p_positive < 0.05 for test in run_bootstrap(null, draws=1000)]) < 0.058


def test_degenerate_means():
    zeros, constant = run_bootstrap([[0.0] * 5, [0.02] * 5], draws=999)
    [single] = run_bootstrap([3.0])

    assert (zeros.p_positive, zeros.p_negative) == (1, 1)
    assert (constant.p_positive, constant.p_negative, constant.mean.interval) == (0.001, 1, (0.02, 0.02))
    assert (single.mean.estimate, single.p_positive) == (3, 1)


@pytest.mark.parametrize("seed", range(5))
def test_wilcoxon_equals_scipy_without_ties_and_enumeration_with_them(seed):
    untied = np.random.default_rng(seed).normal(0.4, size=22)
    expected = stats.wilcoxon(untied, alternative="greater", method="exact").pvalue
    assert compute_wilcoxon_p_value(untied) == pytest.approx(expected, rel=1e-4)

    tied = (2 * untied[:11]).round()
    nonzero = tied[tied != 0]
    ranks = stats.rankdata(np.abs(nonzero))
    sums = np.array(list(itertools.product([0, 1], repeat=len(ranks)))) @ ranks
    assert compute_wilcoxon_p_value(tied) == pytest.approx(
        np.mean(sums >= ranks[nonzero > 0].sum()), rel=1e-4
    )


def test_all_zero_differences_give_p_one():
    assert compute_wilcoxon_p_value(np.zeros(9)) == 1


def test_effect_sizes_follow_from_the_matching_tests():
    first, second = np.random.default_rng(0).normal([[0.5], [0]], size=(2, 12)).round(1)
    counts = np.arange(12.0) % 3
    u = stats.mannwhitneyu(*(np.repeat(side, counts.astype(int)) for side in (first, second))).statistic

    assert compute_cliffs_delta(first, second, counts[:, None])[0] == pytest.approx(2 * u / 12**2 - 1)
    assert compute_cohens_d(first, second) == pytest.approx(
        stats.ttest_ind(first, second)[0] / 6**0.5, abs=1e-5
    )
    assert compute_cohens_d(np.ones(4), np.zeros(4)) is None
