"""The measurement's input from plain arrays, without a plan, texts or a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from probeshift.data.concept import Concept, ConceptRow
from probeshift.experiments.probe_stability.concept_arrays import FloatArray
from probeshift.experiments.probe_stability.config import BenchmarkSettings
from probeshift.experiments.probe_stability.seed_split import ConceptActivations, load_concept_activations
from probeshift.experiments.probe_stability.unit_inputs import build_row_layout

_ARRAYS_NAME = "arrays"


@dataclass(frozen=True)
class LabeledFeatures:
    """The rows of one domain."""

    features: FloatArray
    """[rows, width]"""
    labels: Sequence[object]
    """Compared as strings."""
    groups: Sequence[object] | None = None
    """Rows with equal groups, in any domain, are never split. By default each row is its own group."""


def load_array_activations(
    domains: Mapping[str, LabeledFeatures],
    *,
    seed: int = 0,
    device: str | torch.device = "cpu",
    **settings: Any,
) -> ConceptActivations:
    """Build the input of `ConceptMeasurement` and `build_seed_split`.

    `ProbeSeries(measure_replicates(ConceptMeasurement(activations)), ...)` then gives one estimator's intervals.

    Args:
        domains: The in-distribution rows under `none`, and each shift's rows under its name.
        seed: The root seed of every split.
        device: The device for fitting.
        settings: Fields of `BenchmarkSettings`, such as `estimators`, `seeds` and `protocol`.

    Returns:
        Activations on which the predictors that need forward passes are NaN.

    Raises:
        ValidationError: A setting is invalid.
    """
    rows = [
        ConceptRow(
            "",
            str(label),
            shift,
            None,
            f"row {index} of {shift}" if domain.groups is None else f"group {domain.groups[index]}",
        )
        for shift, domain in domains.items()
        for index, label in enumerate(domain.labels)
    ]
    benchmark = BenchmarkSettings.model_validate(
        {"models": [_ARRAYS_NAME], "data": [{"path": _ARRAYS_NAME}], **settings}
    )
    layout = build_row_layout(Concept(_ARRAYS_NAME, tuple(rows)), benchmark, seed)
    values = np.concatenate([domain.features for domain in domains.values()], dtype=np.float32)
    return load_concept_activations(layout, values, np.zeros(len(values), bool), _ARRAYS_NAME, device)
