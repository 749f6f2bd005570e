"""Transfer metrics and predictors for activations from any source."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, get_args

import torch
from numpy.typing import ArrayLike

from probeshift.api.arguments import Label, list_classes, parse_features, parse_labels, resolve_estimator
from probeshift.data.shifts import IN_DISTRIBUTION
from probeshift.errors import InputError
from probeshift.experiments.probe_stability.cells import ConceptMeasurement, build_trained_probes
from probeshift.experiments.probe_stability.predictors.registry import PREDICTORS, list_computed_predictors
from probeshift.experiments.probe_stability.seed_split import SplitNotMeasurableError, build_seed_split
from probeshift.experiments.probe_stability.transfer.arrays import LabeledFeatures, load_array_activations
from probeshift.experiments.probe_stability.transfer.jackknife import ProbeSeries
from probeshift.experiments.probe_stability.transfer.replicates import measure_replicates
from probeshift.experiments.probe_stability.transfer.settings import TransferMetric
from probeshift.models.devices import select_device
from probeshift.stats.estimate import Estimate

_SHIFT = "shifted"
_NOT_MEASURABLE = Estimate(math.nan, math.nan, math.nan)
_MAX_SEED_COUNT = 100


@dataclass(frozen=True, repr=False)
class TransferResult:
    """Each metric has an `estimate` and a 95% interval from `lower` to `upper`, or NaN if it is not measurable.

    Attributes:
        id_accuracy: Balanced accuracy in distribution. `ood_accuracy` is that on the shifted rows.
        accuracy_drop: Their difference.
        id_auroc: AUROC in distribution. `ood_auroc` is that on the shifted rows.
        rotation: The change of direction, corrected for sampling noise. `rotation_raw` is uncorrected.
        reason: Why `rotation` is not measurable, or None.
    """

    id_accuracy: Estimate
    ood_accuracy: Estimate
    accuracy_drop: Estimate
    id_auroc: Estimate
    ood_auroc: Estimate
    rotation: Estimate
    rotation_raw: Estimate
    reason: str | None

    def __repr__(self) -> str:
        lines = [
            f"  {field.name:<14}{value.estimate:6.3f} [{value.lower:.3f}, {value.upper:.3f}]"
            for field in fields(self)
            if isinstance(value := getattr(self, field.name), Estimate)
        ]
        return "\n".join(
            ["TransferResult", *lines, *([f"  No rotation: {self.reason}."] if self.reason else [])]
        )


def _parse_domain(
    prefix: str,
    features: ArrayLike,
    labels: Iterable[Any],
    groups: Iterable[Any] | None,
    classes: list[Label] | None = None,
) -> tuple[LabeledFeatures, list[Label]]:
    """Validate the arguments whose names start with `prefix`, and encode the labels as indices of `classes`."""
    array = parse_features(features, f"{prefix}features")
    label_list = parse_labels(labels, f"{prefix}labels", len(array))
    classes = classes or list_classes(label_list)
    if set(label_list) != set(classes):
        raise InputError(
            f"`{prefix}labels` has the classes {sorted(set(label_list), key=str)}, but `labels` has {classes}.",
            "Use the same classes on both sides.",
        )
    index_by_class = {label: index for index, label in enumerate(classes)}
    group_ids = None if groups is None else parse_labels(groups, f"{prefix}groups", len(array))
    if group_ids is not None:
        group_ids = [
            int(group) if isinstance(group, float) and group.is_integer() else group for group in group_ids
        ]
    return LabeledFeatures(array, [index_by_class[label] for label in label_list], group_ids), classes


def _describe_classes(reason: str, classes: list[Label]) -> str:
    """Replace the class index in `reason` with its label."""
    for index, label in enumerate(classes):
        if f"class {index} " in reason:
            return reason.replace(f"class {index} ", f"class {label!r} ")
    return reason


@torch.inference_mode()
def measure_transfer(
    features: ArrayLike,
    labels: Iterable[Any],
    shifted_features: ArrayLike,
    shifted_labels: Iterable[Any],
    groups: Iterable[Any] | None = None,
    estimator: Any = "logistic",
    *,
    shifted_groups: Iterable[Any] | None = None,
    seeds: int = 5,
    seed: int = 0,
    device: str | None = None,
) -> TransferResult:
    """Measure how a probe transfers to shifted rows, with the splits and metrics of a study.

    Args:
        features: In-distribution activations [rows, width]. Each seed trains on 40% of their groups.
        labels: Their labels [rows].
        shifted_features: Shifted activations [shifted rows, width].
        shifted_labels: Their labels, of the same classes.
        groups: Rows with one id, such as an author's, stay on one side of every split. Default: one per row.
        estimator: An estimator's name, or a scikit-learn linear classifier.
        shifted_groups: The shifted rows' group ids. Give a rewrite the id of its source row in `groups`.
        seeds: The number of splits to average.
        seed: The root seed of all splits.
        device: The torch device, or None for the default.

    Returns:
        The metrics with delete-a-group jackknife intervals.

    Raises:
        InputError: An argument is invalid, or a class has too few groups to train on.
    """
    in_distribution, classes = _parse_domain("", features, labels, groups)
    shifted, _ = _parse_domain("shifted_", shifted_features, shifted_labels, shifted_groups, classes)
    width, shifted_width = in_distribution.features.shape[1], shifted.features.shape[1]
    if width != shifted_width:
        raise InputError(
            f"`features` has width {width}, but `shifted_features` has {shifted_width}.",
            "Use one model and layer for both.",
        )
    if shifted_groups is not None and groups is None:
        raise InputError(
            "`shifted_groups` is set without `groups`.", "Pass both, such as groups=range(rows)."
        )
    if not (isinstance(seeds, int) and 1 <= seeds <= _MAX_SEED_COUNT):
        raise InputError(f"`seeds` is {seeds!r}.", f"Pass a count from 1 to {_MAX_SEED_COUNT}.")
    activations = load_array_activations(
        {IN_DISTRIBUTION: in_distribution, _SHIFT: shifted},
        seed=seed,
        device=select_device(device),
        estimators=[resolve_estimator(estimator)],
        seeds=seeds,
    )
    measurement = ConceptMeasurement(activations, with_controls=False)
    series = ProbeSeries(measure_replicates(measurement), len(classes), activations.layout.settings.protocol)
    statistics = {metric: series.compute_statistic(_SHIFT, metric) for metric in get_args(TransferMetric)}
    if statistics["id_accuracy"] is None:
        reason = measurement.training_failure_reason or "a class has too few groups"
        raise InputError(
            f"Transfer is not measurable: {_describe_classes(reason, classes)}.", "Add more rows."
        )
    estimates = {
        metric: statistic.build_estimate() if statistic else _NOT_MEASURABLE
        for metric, statistic in statistics.items()
    }
    if statistics["rotation"]:
        return TransferResult(**estimates, reason=None)
    if series.passes_accuracy_gate:
        return TransferResult(**estimates, reason="probes on two halves of one side do not agree")
    return TransferResult(**estimates, reason="the probe's cross-validated accuracy is too near chance")


@torch.inference_mode()
def compute_predictors(
    features: ArrayLike,
    labels: Iterable[Any],
    groups: Iterable[Any] | None = None,
    estimator: Any = "logistic",
    *,
    seed: int = 0,
    device: str | None = None,
) -> dict[str, float]:
    """Compute the predictors of stability for a probe that is trained on all the given rows.

    Args:
        features: Activations [rows, width].
        labels: Their labels [rows].
        groups: Rows with one id stay on one side of every fold and subsample. Default: one per row.
        estimator: An estimator's name, or a scikit-learn linear classifier.
        seed: The root seed of all resampling.
        device: The torch device, or None for the default.

    Returns:
        The values by name. `augmentation` and `pstat` are NaN, since they need new forward passes.

    Raises:
        InputError: An argument is invalid, or a class has fewer than three groups.
    """
    domain, classes = _parse_domain("", features, labels, groups)
    activations = load_array_activations(
        {IN_DISTRIBUTION: domain},
        seed=seed,
        device=select_device(device),
        estimators=[resolve_estimator(estimator)],
        seeds=1,
        protocol={"train_fraction": math.nextafter(1, 0)},
    )
    try:
        (probe,) = build_trained_probes(activations, build_seed_split(activations, 0))
    except SplitNotMeasurableError as error:
        raise InputError(
            f"The predictors are not measurable: {_describe_classes(str(error), classes)}.", "Add more rows."
        ) from None
    functions = {name: PREDICTORS.get(name).compute for name in list_computed_predictors()}
    return {name: float(compute(probe)) for name, compute in functions.items() if compute}
