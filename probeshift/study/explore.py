"""Measuring one concept without a plan or a repository."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, get_args

from probeshift.data.concepts import build_concept_pin, read_merged_concepts, select_concept
from probeshift.data.locations import DataLocations
from probeshift.data.sources import ConceptSource
from probeshift.errors import InputError
from probeshift.experiments.methods import get_current_method_version
from probeshift.experiments.pins import Pins
from probeshift.experiments.plugin_trust import are_plugins_trusted
from probeshift.experiments.probe_stability.analysis.summary import CellSummary
from probeshift.experiments.probe_stability.experiment import ProbeStabilityExperiment
from probeshift.experiments.probe_stability.grid import list_probe_units
from probeshift.experiments.probe_stability.pinning import pin_layers, pin_plugins
from probeshift.experiments.probe_stability.transfer.settings import TransferMetric
from probeshift.experiments.probe_stability.transfer.summary import DomainAccuracy, TransferEstimates
from probeshift.experiments.protocol import RunContext
from probeshift.models.devices import select_device
from probeshift.models.pinning import pin_probed_model
from probeshift.plan.schema import Draft, Plan
from probeshift.plan.serialization import to_document, validate_document
from probeshift.stats.estimate import Estimate
from probeshift.study.components import build_components
from probeshift.study.draft_file import set_dotted_key
from probeshift.study.exposure import find_exploration_projects, record_exploration


@dataclass(frozen=True)
class ExplorationResult:
    """The output of `probeshift explore`."""

    cells: list[CellSummary]
    transfer: list[TransferEstimates]
    """The intervals of each cell, of all in-distribution rows, and of the selected layer if there are several."""
    domain_matrix: list[DomainAccuracy]
    recorded_study_names: list[str]
    """The studies that use some of the explored rows."""
    dropped_row_count: int
    recorded_project_roots: list[Path]

    @property
    def intervals(self) -> list[dict[str, Estimate | None]]:
        """One for each of `cells`, by metric."""
        get_key = attrgetter("shift", "estimator", "layer", "pooling")
        estimates_by_key = {get_key(estimates): estimates for estimates in self.transfer}
        return [
            {metric: getattr(estimates_by_key[get_key(cell)], metric) for metric in get_args(TransferMetric)}
            for cell in self.cells
        ]


def run_exploration(
    sources: Sequence[ConceptSource],
    locations: DataLocations,
    model: str,
    settings: Mapping[str, Any],
    *,
    concept_name: str | None = None,
    allow_held_out: bool = False,
    device: str | None = None,
    on_progress: Callable[[int, int], None] = lambda completed, total: None,
) -> ExplorationResult:
    """Measure one concept, after recording the exploration in the enclosing repository.

    Args:
        sources: The concept's files.
        locations: Resolves paths.
        model: A Hub id or a model directory.
        settings: Draft settings by dotted key.
        concept_name: The concept to select if `sources` have several.
        allow_held_out: Whether to proceed if a study holds some of the rows out.
        device: The compute device. None selects the default.
        on_progress: Called with (completed, total).

    Returns:
        The cells and their intervals.

    Raises:
        HeldOutDataError: A study holds some of the rows out, and `allow_held_out` is False.
        InputError: The concept is ambiguous or has no shifts, or the model or a setting is invalid.
    """
    concept = select_concept(read_merged_concepts(sources, locations), concept_name)
    concept_pin, model_pin = (
        build_concept_pin(concept, concept.paths[0], "dev"),
        pin_probed_model(model, locations),
    )
    if not concept_pin.shifts:
        raise InputError(
            f"{concept.name} has no shifted rows, so there is no stability to measure.",
            "Map a shift column with --column shift=NAME, add a file per domain as NAME:DOMAIN=FILE, "
            "pass --shift-by-length 0.25, or make shifts with `probeshift data rewrite`.",
        )
    document: dict[str, Any] = {
        "benchmark": {"models": [model_pin.id], "data": list(map(to_document, sources))}
    }
    for key, value in {**settings, "benchmark.intervals": True}.items():
        set_dotted_key(document, key, value)
    plan_fields: dict[str, Any] = {
        "name": "explore",
        "version": 1,
        "method_version": get_current_method_version(),
        "digest": "",
    }
    draft = validate_document(Draft, document, "--set")
    assert draft.benchmark is not None
    layers = pin_layers(draft.benchmark.activations, [model_pin])
    plan_fields["pins"] = to_document(
        Pins(
            models=[model_pin],
            layers=layers,
            concepts=[concept_pin],
            plugins=pin_plugins(draft.benchmark, locations.root),
        )
    )
    components = to_document(build_components(draft))
    plan = validate_document(Plan, {**to_document(draft), **plan_fields, "components": components}, "--set")
    assert plan.benchmark is not None
    select_device(device)  # An invalid device must fail before the pilot is recorded.
    experiment, [unit] = ProbeStabilityExperiment(plan), list_probe_units(plan)
    context = RunContext({concept.name: concept}, {}, locations, device, trusts_plugins=are_plugins_trusted())
    experiment.load_plugins(context)
    data_paths = list(filter(None, map(locations.resolve_path, concept.paths)))
    study_names = record_exploration([concept], data_paths, allow_held_out=allow_held_out, plan=plan)
    summary = experiment.analyze(experiment.measure_probe_unit(unit, context, on_progress))
    return ExplorationResult(
        summary.cells,
        summary.transfer,
        summary.domain_matrix,
        study_names,
        concept.dropped_row_count,
        [project.root for project in find_exploration_projects(data_paths)],
    )
