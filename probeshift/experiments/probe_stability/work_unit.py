"""The benchmark's work unit: from one concept's activations in one model to its stored rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from probeshift.data.concept import Concept
from probeshift.experiments.probe_stability.cells import (
    PSTAT_FLIP_RATE,
    ConceptMeasurement,
    PredictorEvaluator,
    build_trained_probes,
)
from probeshift.experiments.probe_stability.concept_arrays import BoolArray, FloatArray
from probeshift.experiments.probe_stability.plan_view import BenchmarkDraft, BenchmarkPlan
from probeshift.experiments.probe_stability.predictors.pstat import compute_pstat_flip_rate
from probeshift.experiments.probe_stability.predictors.registry import PREDICTORS, PredictorFunction
from probeshift.experiments.probe_stability.records import ProbeRow, ReplicateRow, ShiftRow
from probeshift.experiments.probe_stability.seed_split import (
    SplitNotMeasurableError,
    build_seed_split,
    load_concept_activations,
)
from probeshift.experiments.probe_stability.sites import UNSPECIFIED_SITE, Site
from probeshift.experiments.probe_stability.training_set import TrainedProbe
from probeshift.experiments.probe_stability.transfer.replicates import measure_replicates
from probeshift.experiments.probe_stability.unit_inputs import (
    ExtractionLayout,
    build_extraction_layout,
    build_row_layout,
)
from probeshift.models.cache import ModelInput


def list_required_texts(concept: Concept, plan: BenchmarkDraft) -> list[ModelInput]:
    """Return the distinct inputs whose activations the work unit needs. They are the same for every model."""
    return build_extraction_layout(concept, plan).texts


def _build_layout(concept: Concept, model: str, plan: BenchmarkDraft) -> ExtractionLayout:
    if plan.benchmark and plan.benchmark.is_imported(model):
        return build_row_layout(concept, plan.benchmark, plan.seed)
    return build_extraction_layout(concept, plan)


def build_predictor_evaluator(plan: BenchmarkDraft) -> PredictorEvaluator:
    """Build the function that computes a plan's predictors for one seed.

    Args:
        plan: A frozen plan selects `components.predictors`. A draft selects every registered predictor.

    Returns:
        A function from one seed's probes to each probe's values by predictor name.

    Raises:
        InputError: The plan lists a predictor that is not registered.
    """
    names = plan.components.predictors if isinstance(plan, BenchmarkPlan) else PREDICTORS.list_names()
    per_seed: dict[str, PredictorFunction] = {}
    per_probe: dict[str, PredictorFunction] = {}
    for name in names:
        predictor = PREDICTORS.get(name)
        if predictor.compute:
            (per_probe if predictor.depends_on_estimator else per_seed)[name] = predictor.compute

    def evaluate_predictors(probes: list[TrainedProbe]) -> Iterator[dict[str, float]]:
        seed_values = {name: compute(probes[0]) for name, compute in per_seed.items()}
        for probe in probes:
            probe_values = {name: compute(probe) for name, compute in per_probe.items()}
            yield seed_values | probe_values | {PSTAT_FLIP_RATE: compute_pstat_flip_rate(probe)}

    return evaluate_predictors


@torch.inference_mode()
def measure_concept(
    concept: Concept,
    values: FloatArray,
    truncated: BoolArray,
    model: str,
    plan: BenchmarkDraft,
    device: str | torch.device,
    site: Site = UNSPECIFIED_SITE,
    *,
    with_replicates: bool = False,
) -> list[ProbeRow | ShiftRow | ReplicateRow]:
    """Compute every cell of one site of a work unit.

    Args:
        concept: The parsed concept file.
        values: [texts, width], in the order of `list_required_texts`, or of `concept.rows` if imported.
        truncated: [texts], True where a text exceeds the token limit.
        model: The model's id.
        plan: A draft or a frozen plan.
        device: The device for fitting.
        site: The layer and pooling of `values`.
        with_replicates: Whether to refit on the jackknife replicates and on each domain.

    Returns:
        The probe rows, then the shift rows, then any replicate rows.

    Raises:
        InputError: A predictor or an estimator is not registered, or a text is too long under `too_long =
            "stop"`.
    """
    activations = load_concept_activations(
        _build_layout(concept, model, plan), values, truncated, model, device, site
    )
    measurement = ConceptMeasurement(activations, build_predictor_evaluator(plan))
    return [*measurement.build_rows(), *(measure_replicates(measurement) if with_replicates else ())]


@torch.inference_mode()
def export_fit_arrays(
    concept: Concept,
    values: FloatArray,
    truncated: BoolArray,
    model: str,
    plan: BenchmarkDraft,
    device: str | torch.device,
) -> dict[str, NDArray[Any]]:
    """Export each measurable seed's split, scaler and main probes.

    Args:
        concept: The parsed concept file.
        values: [texts, width], in the order of `list_required_texts`, or of `concept.rows` if imported.
        truncated: [texts], True where a text exceeds the token limit.
        model: The model's id.
        plan: A draft or a frozen plan.
        device: The device for fitting.

    Returns:
        Arrays under keys such as `seed0/logistic/weights`. `training_rows` and `evaluation_rows` index
        `concept.rows`. A probe's input is (activation - mean) / scale.
    """
    activations = load_concept_activations(
        _build_layout(concept, model, plan), values, truncated, model, device
    )
    layout, arrays = activations.layout, {}
    for index in range(layout.settings.seeds):
        try:
            split = build_seed_split(activations, index)
        except SplitNotMeasurableError:
            continue
        for name, rows in (
            ("training_rows", layout.training_masks[index]),
            ("evaluation_rows", split.evaluation_mask),
        ):
            arrays[f"seed{index}/{name}"] = layout.concept_arrays.original_row_indices[
                rows & activations.retained_row_mask
            ]
        tensors = {"mean": split.training_set.mean, "scale": split.training_set.scale}
        for probe in build_trained_probes(activations, split):
            tensors |= {
                f"{probe.fitter.estimator}/{name}": tensor[0]
                for name, tensor in probe.main.get_tensors().items()
            }
        for name, tensor in tensors.items():
            arrays[f"seed{index}/{name}"] = np.ascontiguousarray(tensor.cpu().numpy())
    return arrays
