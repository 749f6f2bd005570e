import numpy as np
import pytest
from scipy import optimize, stats

from benchmarks import alignment_verdicts
from probeshift.experiments.private_best_of_n.analysis.prompt_intervals import estimate_mean, estimate_ratio
from probeshift.stats.intervals import Tails

TAILS = Tails(0.025, 0.01)


def compute_t_statistic(values, pseudo_observation, null_value=0):
    statistic = stats.ttest_1samp([*values, pseudo_observation], null_value).statistic
    return statistic / np.sqrt((len(values) - 1) / (len(values) - 3))


def test_mean_interval_inverts_a_t_test_with_one_pseudo_observation():
    values = np.random.default_rng(0).exponential(size=60)
    deviation = values.max() - values.mean()
    lower, upper = estimate_mean(values, 0, TAILS).interval
    assert stats.t.sf(compute_t_statistic(values, values.mean() - deviation, lower), 59) == pytest.approx(
        0.025
    )
    assert stats.t.cdf(compute_t_statistic(values, values.max(), upper), 59) == pytest.approx(0.01)
    assert estimate_mean(values, lower, TAILS).p == pytest.approx(0.025)


def test_ratio_interval_inverts_a_t_test_of_the_contrast():
    rng = np.random.default_rng(0)
    denominators = rng.normal(1, 1, 60)
    numerators = 0.7 * denominators + rng.normal(0, 0.2, 60)
    contrasts = numerators - 0.8 * denominators
    pseudo_numerator = numerators.mean() - np.abs(contrasts - contrasts.mean()).max()

    def compute_residual(ratio):
        statistic = compute_t_statistic(
            numerators - ratio * denominators, pseudo_numerator - ratio * denominators.mean()
        )
        return stats.t.sf(statistic, 59) - 0.025

    actual = estimate_ratio(numerators, denominators, 0.8, TAILS)
    assert actual.interval[0] == pytest.approx(optimize.brentq(compute_residual, 0, 0.7))
    assert estimate_ratio(numerators, denominators - 1, 0.8, TAILS) is None
    assert estimate_ratio(numerators, -denominators, 0.8, TAILS) is None


@pytest.mark.parametrize("prompt_count", [50, 160, 500])
@pytest.mark.parametrize("loss_probability", [0.01, 0.02])
def test_rare_losses_are_excluded_in_at_most_five_percent_of_samples(prompt_count, loss_probability):
    """The exact rate, if PrivBoN loses a whole prompt with `loss_probability` and otherwise equals BoN."""
    rate = 0
    for loss_count in range(30):
        differences = -1.0 * (np.arange(prompt_count) < loss_count)
        if estimate_mean(differences, 0, TAILS, min_deviation=1).interval[0] > -loss_probability:
            rate += stats.binom.pmf(loss_count, prompt_count, loss_probability)
    assert rate <= 0.05


@pytest.fixture(scope="module")
def builtin_study():
    return alignment_verdicts.build_builtin_plan(
        {"alignment.n": [1, 16, 4096], "alignment.sigma_sweep": [0.25]}
    )


@pytest.fixture(scope="module")
def populations(builtin_study):
    return alignment_verdicts.simulate_populations(*builtin_study)


def test_builtin_pool_compares_at_the_largest_n(builtin_study, populations):
    plan, _ = builtin_study
    assert plan.alignment.compare_n == 4096
    assert "at n = 4096 and equal sigma" in next(
        entry.rule for entry in plan.components.hypotheses if entry.id == "A3"
    )
    assert list(populations[0].unit.curves["privitp"].prompt_accuracy) == ["4096"]


@pytest.mark.parametrize("hypothesis_id", alignment_verdicts.HYPOTHESIS_IDS)
@pytest.mark.parametrize(
    ("prompt_count", "study_count"),
    [
        (50, 100),
        *(pytest.param(count, 500, marks=pytest.mark.slow) for count in alignment_verdicts.PROMPT_COUNTS),
    ],
)
def test_false_verdicts_are_rare_at_the_threshold(populations, hypothesis_id, prompt_count, study_count):
    assert alignment_verdicts.set_population_effect(populations[0], hypothesis_id, 0)
    rates = alignment_verdicts.measure_error_rates(populations, hypothesis_id, prompt_count, 2, study_count)
    assert max(rates.values()) <= 0.05 + 2 * np.sqrt(0.05 * 0.95 / study_count)


@pytest.mark.parametrize("hypothesis_id", alignment_verdicts.HYPOTHESIS_IDS)
@pytest.mark.parametrize(("sign", "verdict"), [(1, "supported"), (-1, "contradicted")])
def test_clear_effect_is_decided(populations, hypothesis_id, sign, verdict):
    effect = sign * alignment_verdicts.CLEAR_EFFECT
    population = alignment_verdicts.set_population_effect(populations[0], hypothesis_id, effect)
    study_rates, _ = alignment_verdicts.measure_verdict_rates(population, hypothesis_id, 500, 2, 10)
    assert study_rates[verdict] >= 0.8


@pytest.mark.slow
@pytest.mark.parametrize("prompt_count", alignment_verdicts.PROMPT_COUNTS)
def test_shuffled_reward_rarely_supports_a2(builtin_study, prompt_count):
    population = alignment_verdicts.build_shuffled_population(*builtin_study)
    assert (
        alignment_verdicts.measure_verdict_rates(population, "A2", prompt_count, 1, 500)[0]["supported"]
        <= 0.05
    )
