"""Verdicts on samples whose variance or missing values hide what the hypothesis is about."""

import numpy as np
import pytest
from scipy import stats

from probeshift.errors import InputError
from probeshift.experiments.probe_stability.analysis.summarize import summarize_benchmark
from probeshift.experiments.probe_stability.pinning import pin_layers
from probeshift.experiments.probe_stability.predictors.registry import list_existing_predictors
from probeshift.experiments.probe_stability.records import (
    BLOCK_COUNT,
    DomainTransfer,
    ReplicateRow,
    Sample,
    ShiftSample,
)
from probeshift.experiments.probe_stability.transfer.settings import CustomHypothesis
from probeshift.experiments.probe_stability.transfer.summarize import add_transfer_results
from probeshift.models.config import ActivationSettings
from tests.experiments.probe_stability.analysis.studies import (
    build_study,
    get_outcome,
    summarize_study,
    update_probe_rows,
    update_shift_rows,
)
from tests.experiments.probe_stability.analysis.synthetic import (
    PREDICTOR_STRENGTHS,
    Effects,
    build_synthetic_plan,
)

SMALL_MODEL = "example/toy-10m"


@pytest.mark.parametrize("is_default_right", [False, True])
def test_identical_families_leave_h6_uncertain(is_default_right):
    """A fifth of all families can differ from these, and 17% of samples of eight then contain none."""
    plan, rows = build_study(held_out=8, dev=1, estimators=["logistic"], shifts=("domain",), draws=10_000)
    rows = update_shift_rows(
        rows,
        lambda row: (row.model == SMALL_MODEL) == (is_default_right or row.concept.startswith("held_out")),
        ood_accuracy=[0.5],
    )
    rows = update_probe_rows(
        rows, lambda row: {name: [float(row.model != SMALL_MODEL)] for name in list_existing_predictors()}
    )
    outcome = get_outcome(summarize_benchmark(plan, rows), "H6")
    assert outcome.interval[0] == pytest.approx(outcome.estimate - 2 * (1 - 0.01 ** (1 / 8)), abs=0.03)
    assert outcome.verdict == ("inconclusive" if is_default_right else "supported")


def summarize_h4_with_mlp_scores(scores):
    """Return H4 where `raptor` is best, `sip` is second, and `raptor` has `scores` under `mlp`."""
    strengths = dict.fromkeys(PREDICTOR_STRENGTHS, 0.0) | {"raptor": 0.999, "sip": 0.6}
    effects = Effects(predictor_strengths=strengths, target_noise=0.05)
    plan, rows = build_study(effects, held_out=100, dev=0, models=1, shifts=("domain",))
    rows = update_probe_rows(rows, lambda row: {"raptor": scores} if row.estimator == "mlp" else {})
    summary = summarize_benchmark(plan, rows)
    return summary.get_overall_ranking(), get_outcome(summary, "H4")


def test_h4_counts_the_regret_of_a_winner_that_is_constant_at_one_level():
    ranking, outcome = summarize_h4_with_mlp_scores([1.0])
    assert ranking[0].predictor == "raptor"
    assert outcome.verdict == "contradicted" and outcome.estimate > 0.4
    assert "raptor is best over the 3 estimators, and loses most under mlp" in outcome.note


def test_h4_is_not_supported_without_the_overall_winner():
    ranking, outcome = summarize_h4_with_mlp_scores([None])
    assert (ranking[0].predictor, outcome.verdict) == ("raptor", "not evaluable")
    assert "raptor" in outcome.note


def test_h4_names_an_excluded_level():
    outcome = get_outcome(summarize_study(Effects(placebo={"mlp": 0.3}), models=1, dev=0), "H4")
    assert "Not compared: mlp." in outcome.note


def test_depths_that_select_one_block_are_rejected():
    """H4 and H6 would otherwise compare the layers of a grid that has one."""
    models = build_synthetic_plan().pins.models
    with pytest.raises(InputError, match="selects the same block twice"):
        pin_layers(ActivationSettings(depth=[0.5, 0.55]), models)


def build_replicate_row(concept, block_accuracies):
    accuracies = [block_accuracies.mean(), *(block_accuracies.sum() - block_accuracies) / (BLOCK_COUNT - 1)]
    return ReplicateRow(
        cell=concept,
        model=SMALL_MODEL,
        concept=concept,
        estimator="logistic",
        layer=3,
        pooling="mean",
        scored_groups={"none": {"id_count": 5000, "ood_count": 5000, "classes_per_group": 1}},
        samples=[
            Sample(training_accuracy=[0.8], shifts={"none": ShiftSample(id_accuracy=[accuracy])})
            for accuracy in accuracies
        ],
        domains={"none": DomainTransfer(training_accuracy=[0.8], accuracy={"none": [0.8]})},
    )


BLOCK_ACCURACIES = [np.roll(np.linspace(0.6, 1, BLOCK_COUNT), index) for index in range(9)]


def compute_custom_interval(family_size, **selectors):
    """The nine concepts make the same errors on shared texts, but each has its own blocks."""
    plan, rows = build_study(
        held_out=9, dev=0, models=1, estimators=["logistic"], shifts=(), family_size=family_size
    )
    summary = summarize_benchmark(plan, rows)
    custom = CustomHypothesis(
        id="T1", title="Accuracy", metric="id_accuracy", direction="greater", threshold=0, **selectors
    )
    plan = plan.model_copy(update={"hypotheses": plan.hypotheses.model_copy(update={"custom": [custom]})})
    names = [pin.name for pin in plan.pins.concepts]
    replicate_rows = list(map(build_replicate_row, names, BLOCK_ACCURACIES, strict=True))
    return get_outcome(add_transfer_results(summary, plan, replicate_rows), "T1").interval


def approximate_interval(estimate, standard_error):
    half_width = stats.t.ppf(0.975, 9) * np.sqrt(9 / 7) * standard_error
    return pytest.approx((estimate - half_width, estimate + half_width), abs=1e-3)


@pytest.mark.parametrize("family_size", [3, 9])
def test_custom_mean_gains_no_precision_from_concepts_of_one_family(family_size):
    standard_error = stats.sem(BLOCK_ACCURACIES[0]) * np.sqrt(family_size / 9)
    assert compute_custom_interval(family_size) == approximate_interval(0.8, standard_error)


def test_custom_mean_over_separate_families_uses_only_the_replicates():
    assert compute_custom_interval(1) == approximate_interval(0.8, stats.sem(np.mean(BLOCK_ACCURACIES, 0)))


def test_custom_difference_adds_standard_errors_only_within_a_family():
    selectors = {"where": {"concept": "held_out_000"}, "minus": {"concept": "held_out_001"}}
    first, second = BLOCK_ACCURACIES[:2]
    assert compute_custom_interval(1, **selectors) == approximate_interval(0, stats.sem(first - second))
    assert compute_custom_interval(3, **selectors) == approximate_interval(0, 2 * stats.sem(first))
