"""The cells that custom hypotheses select from a plan's grid."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from probeshift.data.pins import ConceptPin
from probeshift.data.shifts import IN_DISTRIBUTION, get_shift_type
from probeshift.errors import InputError
from probeshift.experiments.pins import Pins
from probeshift.experiments.probe_stability.config import BenchmarkSettings
from probeshift.experiments.probe_stability.plan_view import BenchmarkPlan
from probeshift.experiments.probe_stability.transfer.settings import (
    IN_DISTRIBUTION_METRICS,
    SELECTED_LAYER,
    CellSelector,
    CustomHypothesis,
    LayerChoice,
)


@dataclass(frozen=True)
class CellKey:
    """One cell. The shift `none` stands for all in-distribution evaluation rows."""

    concept: str
    shift: str
    model: str
    estimator: str
    layer: LayerChoice
    pooling: str


def _list_matching_shifts(hypothesis: CustomHypothesis, pin: ConceptPin) -> list[str]:
    shift = hypothesis.where.shift
    if hypothesis.metric in IN_DISTRIBUTION_METRICS and shift in (None, IN_DISTRIBUTION):
        return [IN_DISTRIBUTION]
    return [name for name in pin.shifts if shift in (None, name, get_shift_type(name))]


def _iter_matching_cells(
    hypothesis: CustomHypothesis, benchmark: BenchmarkSettings, pins: Pins
) -> Iterator[CellKey]:
    where = hypothesis.where
    concepts = [pin for pin in pins.concepts if pin.role == "held_out" and where.concept in (None, pin.name)]
    models = [pin.id for pin in pins.models if where.model in (None, pin.id)]
    estimators = [name for name in benchmark.estimators if where.estimator in (None, name)]
    poolings = [name for name in benchmark.activations.list_poolings() if where.pooling in (None, name)]
    for pin, model, estimator, pooling in product(concepts, models, estimators, poolings):
        layers: list[LayerChoice] = [
            layer for layer in pins.get_layers(model) if where.layer in (None, layer)
        ]
        if where.layer == SELECTED_LAYER:
            layers = [SELECTED_LAYER]
        for shift, layer in product(_list_matching_shifts(hypothesis, pin), layers):
            yield CellKey(pin.name, shift, model, estimator, layer, pooling)


def list_selected_cells(
    hypothesis: CustomHypothesis, benchmark: BenchmarkSettings, pins: Pins
) -> tuple[list[CellKey], list[CellKey]]:
    """Return the cells that `where` matches, and each one's `minus` cell, or no such cells without `minus`."""
    cells = list(_iter_matching_cells(hypothesis, benchmark, pins))
    replacements = hypothesis.minus.get_values() if hypothesis.minus else None
    return cells, [replace(cell, **replacements) for cell in cells] if replacements else []


def list_replicated_units(plan: BenchmarkPlan) -> set[tuple[str, str]]:
    """Return the (model, concept) pairs whose work units store jackknife replicates."""
    if plan.benchmark is None:
        return set()
    if plan.benchmark.intervals:
        return {(model.id, concept.name) for model in plan.pins.models for concept in plan.pins.concepts}
    return {
        (cell.model, cell.concept)
        for hypothesis in plan.hypotheses.custom or ()
        for cells in list_selected_cells(hypothesis, plan.benchmark, plan.pins)
        for cell in cells
    }


def _list_valid_values(
    hypothesis: CustomHypothesis, selector: CellSelector, benchmark: BenchmarkSettings, pins: Pins
) -> dict[str, list[str | int]]:
    """Return the values of each key in the grid, within the concept and model that `selector` names."""
    held_out = [pin for pin in pins.concepts if pin.role == "held_out"]
    shifts = {shift for pin in held_out if selector.concept in (None, pin.name) for shift in pin.shifts}
    if selector is hypothesis.where:
        shifts |= set(map(get_shift_type, shifts))
    if hypothesis.metric in IN_DISTRIBUTION_METRICS:
        shifts.add(IN_DISTRIBUTION)
    layers = {
        layer for pin in pins.models if selector.model in (None, pin.id) for layer in pins.get_layers(pin.id)
    }
    return {
        "concept": [pin.name for pin in held_out],
        "model": [pin.id for pin in pins.models],
        "shift": [*sorted(shifts)],
        "estimator": [*benchmark.estimators],
        "layer": [*sorted(layers), SELECTED_LAYER],
        "pooling": [*benchmark.activations.list_poolings()],
    }


def _validate_selector(
    hypothesis: CustomHypothesis, key: str, selector: CellSelector, benchmark: BenchmarkSettings, pins: Pins
) -> None:
    prefix = f"Hypothesis {hypothesis.id}: {key}"
    if selector.concept in benchmark.dev_concepts:
        raise InputError(
            f"{prefix}.concept is the dev concept {selector.concept}, and verdicts use only held-out concepts.",
            "Remove it from benchmark.dev_concepts, or select another concept.",
        )
    for name, valid_values in _list_valid_values(hypothesis, selector, benchmark, pins).items():
        if (value := getattr(selector, name)) not in (None, *valid_values):
            raise InputError(
                f"{prefix}.{name} is {value!r}, which matches no cell that has {hypothesis.metric}.",
                f"Choose from: {', '.join(map(str, valid_values))}."
                if valid_values
                else "Add it to the grid.",
            )


def validate_selection(hypothesis: CustomHypothesis, benchmark: BenchmarkSettings, pins: Pins) -> None:
    """Require that a hypothesis selects cells, and that each has a distinct `minus` cell in the grid.

    Raises:
        InputError: It does not. The message names the key and its valid values.
    """
    _validate_selector(hypothesis, "where", hypothesis.where, benchmark, pins)
    cells, subtracted_cells = list_selected_cells(hypothesis, benchmark, pins)
    if not cells:
        raise InputError(
            f"Hypothesis {hypothesis.id}: no held-out cell has {hypothesis.metric}.",
            "Add a held-out concept with shifted rows.",
        )
    if hypothesis.minus is None:
        return
    if set(cells) & set(subtracted_cells):
        raise InputError(
            f"Hypothesis {hypothesis.id}: minus subtracts a cell from itself.",
            f"Set {' and '.join(hypothesis.minus.get_values())} to another value in where.",
        )
    for cell in dict.fromkeys(subtracted_cells):
        _validate_selector(hypothesis, "minus", CellSelector.model_validate(vars(cell)), benchmark, pins)
