"""Metrics, layer selection and intervals from stored jackknife replicates. The audit recomputes them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, harmonic_mean

import numpy as np

from probeshift.data.shifts import IN_DISTRIBUTION
from probeshift.experiments.probe_stability.config import ProtocolSettings
from probeshift.experiments.probe_stability.records import BLOCK_COUNT, Cosines, PerSeedValues, ReplicateRow
from probeshift.experiments.probe_stability.rotation_gates import (
    PREDICTOR_DIGITS,
    compute_seed_mean,
    find_unreliable_side,
    is_above_chance,
)
from probeshift.experiments.probe_stability.transfer.settings import TransferMetric
from probeshift.stats.bootstrap import Float64Array
from probeshift.stats.estimate import Estimate
from probeshift.stats.intervals import compute_critical_value, compute_tail_probability

DEFAULT_TAIL = 0.025
RESAMPLING_DESCRIPTION = (
    "Jackknife intervals: every probe is refitted without each tenth of its concept's groups. "
    "They cover another sample of texts like these, not another concept, model or way of shifting."
)
_BOUNDS = {"accuracy_drop": (-1.0, 1.0), "rotation": (-math.inf, math.inf)}
_UNIT_INTERVAL = (0.0, 1.0)


@dataclass(frozen=True)
class JackknifeStatistic:
    """A statistic on the whole sample and on each replicate. Differences and means stay paired by replicate."""

    values: Float64Array
    """[1 + `BLOCK_COUNT`], finite, starting with the whole sample."""
    bounds: tuple[float, float]
    min_standard_error: float = 0.0
    trial_count: float | None = None
    """The n for which a true score s appears perfect with probability at most s ** n. None for rotation.

    A perfect score has zero jackknife variance, so this binomial bound sets the minimum half-width.
    """

    @property
    def estimate(self) -> float:
        return float(self.values[0])

    @property
    def standard_error(self) -> float:
        return max(math.sqrt((BLOCK_COUNT - 1) * np.var(self.values[1:])), self.min_standard_error)

    def __sub__(self, other: JackknifeStatistic) -> JackknifeStatistic:
        bounds = self.bounds[0] - other.bounds[1], self.bounds[1] - other.bounds[0]
        return JackknifeStatistic(
            self.values - other.values,
            bounds,
            max(self.min_standard_error, other.min_standard_error),
            min(filter(None, (self.trial_count, other.trial_count)), default=None),
        )

    @classmethod
    def average(cls, statistics: Sequence[JackknifeStatistic]) -> JackknifeStatistic:
        """Return the mean of `statistics`, which measure one metric."""
        trial_counts = [statistic.trial_count for statistic in statistics if statistic.trial_count]
        return cls(
            np.mean([statistic.values for statistic in statistics], axis=0),
            statistics[0].bounds,
            fmean(statistic.min_standard_error for statistic in statistics),
            harmonic_mean(trial_counts) if trial_counts else None,
        )

    def compute_interval(self, tail: float = DEFAULT_TAIL) -> tuple[float, float]:
        """Return the unrounded interval whose ends each have the error probability `tail`."""
        half_width = compute_critical_value(BLOCK_COUNT, tail) * self.standard_error
        if self.trial_count:
            half_width = max(half_width, 1 - math.pow(tail, 1 / self.trial_count))
        return max(self.bounds[0], self.estimate - half_width), min(
            self.bounds[1], self.estimate + half_width
        )

    def build_estimate(self, tail: float = DEFAULT_TAIL) -> Estimate:
        """Return the estimate and its interval, rounded for storage."""
        return Estimate.from_unrounded(self.estimate, *self.compute_interval(tail))

    def compute_p_value(self, threshold: float, *, is_greater: bool) -> float:
        """Return the one-sided p-value for exceeding `threshold`, or for being below it if not `is_greater`."""
        margin = self.estimate - threshold if is_greater else threshold - self.estimate
        min_p_value = math.pow(min(max(1 - margin, 0), 1), self.trial_count) if self.trial_count else 0.0
        if self.standard_error == 0:
            return max(float(margin <= 0), min_p_value)
        return max(compute_tail_probability(BLOCK_COUNT, margin / self.standard_error), min_p_value)


def _select_layer_indices(training_accuracies: Sequence[PerSeedValues]) -> list[int]:
    """Return each seed's index of the best layer in `training_accuracies` [layers][seeds]. Ties take the first."""
    accuracies = np.nan_to_num(np.array(training_accuracies, dtype=float), nan=-1)
    return [int(index) for index in accuracies.argmax(0)]


def _gather_selected_values(values: Sequence[PerSeedValues], layer_indices: Sequence[int]) -> PerSeedValues:
    """Return each seed's value at its layer, from `values` [layers][seeds]. Empty lists give None."""
    return [values[index][seed] if values[index] else None for seed, index in enumerate(layer_indices)]


class ProbeSeries:
    """One estimator and pooling on one concept and model, at a fixed or at the selected layer.

    Args:
        rows: One row per candidate layer, ascending. Each seed of each sample uses the candidate with the best
            cross-validated training accuracy, so a single row is a fixed layer.
        class_count: The number of classes.
        protocol: The thresholds of the accuracy and reliability gates.
    """

    def __init__(self, rows: Sequence[ReplicateRow], class_count: int, protocol: ProtocolSettings) -> None:
        self.rows, self.class_count, self.protocol = rows, class_count, protocol
        self._layer_indices = [
            _select_layer_indices([row.samples[index].training_accuracy for row in rows])
            for index in range(1 + BLOCK_COUNT)
        ]

    @property
    def domains(self) -> list[str]:
        """`none`, and then the shifts by name."""
        return sorted(self.rows[0].scored_groups, key=lambda domain: (domain != IN_DISTRIBUTION, domain))

    @property
    def selected_layers(self) -> list[int | None]:
        """Each seed's layer on the whole sample."""
        return [self.rows[index].layer for index in self._layer_indices[0]]

    @property
    def passes_accuracy_gate(self) -> bool:
        """Whether the probe trained on the in-distribution rows is above chance."""
        return self.is_accurate_on(IN_DISTRIBUTION)

    def compute_domain_accuracy(self, training_domain: str, test_domain: str | None) -> float | None:
        """Return one entry of the domain matrix, or the cross-validated accuracy if `test_domain` is None."""
        transfers = [row.domains[training_domain] for row in self.rows]
        values = [transfer.training_accuracy for transfer in transfers]
        layer_indices = _select_layer_indices(values)
        if test_domain is None:
            return compute_seed_mean(_gather_selected_values(values, layer_indices), PREDICTOR_DIGITS)
        values = [transfer.accuracy[test_domain] for transfer in transfers]
        return compute_seed_mean(_gather_selected_values(values, layer_indices))

    def _is_above_chance(self, training_domain: str, test_domain: str | None, margin: float) -> bool:
        return is_above_chance(
            self.compute_domain_accuracy(training_domain, test_domain), self.class_count, margin
        )

    def is_accurate_on(self, domain: str) -> bool:
        """Return whether the probe trained on `domain` has both margins above chance that `retention` needs.

        Cross-validation alone is not enough: the best of several layers passes it by luck too often.
        """
        return self._is_above_chance(
            domain, None, self.protocol.min_accuracy_margin
        ) and self._is_above_chance(domain, domain, self.protocol.min_retention_margin)

    def _average_seeds(self, sample_index: int, shift: str, field: str) -> float:
        values = [getattr(row.samples[sample_index].shifts[shift], field) for row in self.rows]
        mean = compute_seed_mean(_gather_selected_values(values, self._layer_indices[sample_index]), 12)
        return math.nan if mean is None else mean

    def _compute_cosines(self, sample_index: int, shift: str) -> Cosines | None:
        means = {name: self._average_seeds(sample_index, shift, name) for name in Cosines.model_fields}
        return Cosines(**means) if all(map(math.isfinite, means.values())) else None

    def _compute_metric(self, sample_index: int, shift: str, metric: TransferMetric) -> float:
        if metric == "accuracy_drop":
            id_accuracy = self._average_seeds(sample_index, shift, "id_accuracy")
            return id_accuracy - self._average_seeds(sample_index, shift, "ood_accuracy")
        if metric in ("rotation", "rotation_raw"):
            rotation: float | None = getattr(self._compute_cosines(sample_index, shift), metric, None)
            return math.nan if rotation is None else rotation
        return self._average_seeds(sample_index, shift, metric)

    def is_reliable(self, shift: str) -> bool:
        """Return whether both split-half cosines of `shift` reach `min_reliability` on the whole sample."""
        cosines = self._compute_cosines(0, shift)
        return cosines is not None and not find_unreliable_side(cosines, self.protocol)

    def _compute_trial_count(self, shift: str, metric: TransferMetric) -> float | None:
        """Return `JackknifeStatistic.trial_count` for `metric`."""
        if metric.startswith("rotation"):
            return None
        groups = self.rows[0].scored_groups[shift]
        counts_by_side = {"id": groups.id_count, "ood": groups.ood_count}
        group_count = counts_by_side.get(metric.partition("_")[0], min(counts_by_side.values()))
        if metric.endswith("auroc"):
            # A trial is a pair of a positive and a negative row, and independent pairs share no group.
            return group_count / min(groups.classes_per_group, 2)
        # The product of the recalls is at most their mean ** class_count. Classes in one group can fail together.
        return group_count * self.class_count / groups.classes_per_group

    def compute_statistic(self, shift: str, metric: TransferMetric) -> JackknifeStatistic | None:
        """Return a metric's values in every sample.

        Args:
            shift: A shift of the concept, or `none` for all in-distribution evaluation rows.
            metric: The metric.

        Returns:
            None if the metric is undefined in a sample, or if it is `rotation` and a gate fails.
        """
        if metric == "rotation" and not (self.passes_accuracy_gate and self.is_reliable(shift)):
            return None
        values = np.array([self._compute_metric(index, shift, metric) for index in range(1 + BLOCK_COUNT)])
        if not np.isfinite(values).all():
            return None
        return JackknifeStatistic(
            values, _BOUNDS.get(metric, _UNIT_INTERVAL), trial_count=self._compute_trial_count(shift, metric)
        )
