"""The bundle files that reproduce the benchmark without a model: concepts, activations, probes and splits."""

from collections.abc import Callable
from pathlib import Path

lazy import numpy as np
lazy from safetensors.numpy import save

from probeshift.data.concept import Concept
from probeshift.data.concepts import compute_concept_digest, read_merged_concepts, write_concepts
from probeshift.data.locations import DataLocations
from probeshift.data.sources import ConceptSource
from probeshift.errors import InputError
from probeshift.experiments.probe_stability.experiment import ProbeStabilityExperiment
from probeshift.experiments.probe_stability.grid import list_probe_units
from probeshift.experiments.work_unit import BaseWorkUnit
from probeshift.files import write_atomically
from probeshift.plan.pinned_data import DataChangedError, StudyData, read_pinned_concepts
from probeshift.plan.schema import Plan
from probeshift.runner.attempts import require_registered_components
from probeshift.runner.executor import build_run_context
from probeshift.study.project import Study
lazy from probeshift.experiments.probe_stability.imported.pinning import get_bundled_file
lazy from probeshift.experiments.probe_stability.work_unit import export_fit_arrays, list_required_texts
lazy from probeshift.models.devices import select_device


def get_concept_file(directory: Path, index: int) -> Path:
    """Return the file of the concept at `index` in the plan. A concept's name may not be a valid file name."""
    return directory / "concepts" / f"{index}.jsonl"


def list_bundled_units(plan: Plan) -> list[BaseWorkUnit]:
    """Return the units of `plan` that can be recomputed from bundled activations."""
    return [*list_probe_units(plan)]


def read_bundled_data(plan: Plan, directory: Path) -> StudyData:
    """Read the concepts that `export_concepts` wrote.

    Args:
        plan: The plan that pins the concepts.
        directory: The bundle's activations directory.

    Returns:
        The concepts, and no pools.

    Raises:
        InputError: A concept does not match its pinned digest.
    """
    concepts: dict[str, Concept] = {}
    for index, pin in enumerate(plan.pins.concepts):
        relative_path = get_concept_file(directory, index).relative_to(directory).as_posix()
        concept = read_merged_concepts(
            [ConceptSource(path=relative_path)], DataLocations(directory), plan.pins.reader_version
        )[0]
        if (actual_digest := compute_concept_digest(concept)) != pin.digest:
            raise InputError(
                DataChangedError(pin.name, relative_path, pin.digest, actual_digest).message,
                "Use the --version that README.txt specifies, or extract the bundle again.",
            )
        concepts[pin.name] = Concept(pin.name, concept.rows)
    return StudyData(concepts, {})


def export_concepts(study: Study, plan: Plan, output_directory: Path) -> None:
    """Write the plan's concepts, omitting every source column that the study does not read.

    Args:
        study: Resolves the data paths.
        plan: The plan that pins the concepts.
        output_directory: The bundle's activations directory.

    Raises:
        InputError: The plan has no benchmark, or a concept does not match its pinned digest.
    """
    if plan.benchmark is None:
        raise InputError(
            f"{study.name} has no probe benchmark, so it has no activations.", "Omit --with-activations."
        )
    index_by_name = {pin.name: index for index, pin in enumerate(plan.pins.concepts)}
    for name, concept in read_pinned_concepts(plan, study.locations).items():
        write_concepts(get_concept_file(output_directory, index_by_name[name]), [concept])


def export_activations(
    study: Study,
    plan: Plan,
    output_directory: Path,
    device: str | None,
    on_progress: Callable[[int, int], None],
) -> None:
    """Write each probe unit's activations, splits and fitted probes. Uncached activations are recomputed.

    Args:
        study: Resolves the model paths.
        plan: The plan whose units are exported.
        output_directory: The directory that `export_concepts` wrote to.
        device: The compute device. None selects the default.
        on_progress: Called with (completed, total) after each unit.

    Raises:
        InputError: A model does not match its pin, or the method version is unsupported.
    """
    require_registered_components(plan)
    experiment = ProbeStabilityExperiment(plan)
    context = build_run_context(read_bundled_data(plan, output_directory), study.locations, device)
    experiment.load_plugins(context)
    units = list_probe_units(plan)
    for completed_count, unit in enumerate(units, start=1):
        concept, grid = context.concepts[unit.concept.name], experiment.load_activations(unit, context)
        if unit.model.is_imported:
            bundled_file = get_bundled_file(output_directory, unit, plan.pins)
            bundled_file.parent.mkdir(exist_ok=True)
            np.save(bundled_file, np.stack([grid[site.key].values for site in unit.sites]))
        else:
            encoder = experiment.get_encoder(unit.model, context)
            encoder.export_activations(list_required_texts(concept, plan), output_directory)
        stem = f"model{plan.pins.models.index(unit.model)}-concept{plan.pins.concepts.index(unit.concept)}"
        for site in unit.sites:
            arrays = export_fit_arrays(concept, *grid[site.key], unit.model.id, plan, select_device(device))
            metadata = {"format": "1", "model": unit.model.id, "concept": concept.name}
            metadata |= {"layer": str(site.layer), "pooling": str(site.pooling)}
            name = stem if site.is_only_site else f"{stem}-layer{site.layer}-{site.pooling}"
            write_atomically(output_directory / "probes" / f"{name}.safetensors", save(arrays, metadata))
        on_progress(completed_count, len(units))
