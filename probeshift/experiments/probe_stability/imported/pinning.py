"""Pinning imported activations at freeze, and loading them for a work unit."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from probeshift.data.locations import DataLocations
from probeshift.data.pins import ConceptPin
from probeshift.data.sources import DataSource
from probeshift.data.table_schemas import READER_VERSION
from probeshift.errors import InputError
from probeshift.experiments.pins import ActivationFilePin, Pins
from probeshift.experiments.probe_stability.config import ActivationFile, BenchmarkSettings
from probeshift.experiments.probe_stability.grid import ProbeWorkUnit
from probeshift.experiments.probe_stability.imported.alignment import (
    assemble_activations,
    read_table_rows,
    validate_single_width,
)
from probeshift.experiments.probe_stability.imported.files import (
    compute_activation_digest,
    verify_activation_file,
)
from probeshift.experiments.source_pinning import make_source_portable
from probeshift.models.cache import EncodedTexts
from probeshift.models.config import IMPORTED_REVISION, ModelPin
lazy from probeshift.models.activations import EncodedGrid


def make_files_portable(files: Sequence[ActivationFile], locations: DataLocations) -> list[ActivationFile]:
    """Return `files` with the paths that a plan stores."""

    def make_path_portable(path: str) -> str:
        return make_source_portable(DataSource(path=path), locations).path

    return [
        file.model_copy(update={"data": make_path_portable(file.data), "path": make_path_portable(file.path)})
        for file in files
    ]


def _validate_references(settings: BenchmarkSettings) -> None:
    if not settings.activations.layers:
        raise InputError(
            "benchmark.imported needs benchmark.activations.layers, since the model's depth is unknown.",
            "List the blocks that the arrays contain, such as layers = [12].",
        )
    valid_values_by_key: dict[str, Sequence[object]] = {
        "model": settings.models,
        "data": [source.path for source in settings.data],
        "layer": settings.activations.layers,
        "pooling": settings.activations.list_poolings(),
    }
    for index, file in enumerate(settings.imported or ()):
        for key, valid_values in valid_values_by_key.items():
            if (value := getattr(file, key)) not in (None, *valid_values):
                raise InputError(
                    f"benchmark.imported.{index}.{key} is {value}, which the benchmark does not have.",
                    f"Choose from: {', '.join(map(str, valid_values))}.",
                )
        if valid_values_by_key["data"].count(file.data) > 1:
            raise InputError(
                f"Several tables of benchmark.data have the path {file.data}, so {file.path} is ambiguous.",
                "Save each table as its own file.",
            )


def pin_imported_activations(
    settings: BenchmarkSettings, concept_names: Sequence[str], locations: DataLocations
) -> tuple[dict[str, ModelPin], list[ActivationFilePin]]:
    """Validate every imported array against its table, and pin it.

    Args:
        settings: The benchmark's settings, with portable paths.
        concept_names: The concepts of `settings.data`.
        locations: Resolves the paths.

    Returns:
        The pins of the imported models by name, and `Pins.imported`.

    Raises:
        InputError: An entry names nothing in the grid, or an array is missing or invalid.
    """
    if not settings.imported:
        return {}, []
    _validate_references(settings)
    tables = [read_table_rows(source, locations, READER_VERSION) for source in settings.data]
    models = {}
    for model in filter(settings.is_imported, settings.models):
        widths = {
            encoded.values.shape[1]
            for name in concept_names
            for encoded in assemble_activations(name, model, tables, settings, locations).values()
        }
        validate_single_width(model, widths)
        models[model] = ModelPin(
            id=model, revision=IMPORTED_REVISION, family=model, parameters=0, blocks=0, width=widths.pop()
        )
    alignment_digests = {table.path: table.compute_alignment_digest() for table in tables}
    return models, [
        ActivationFilePin(
            path=file.path,
            digest=compute_activation_digest(file.path, locations),
            alignment_digest=alignment_digests[file.data],
        )
        for file in settings.imported
    ]


def _list_concept_paths(concept: ConceptPin) -> list[str]:
    return [source.path for source in concept.sources] or [concept.path]


def list_unit_files(
    unit: ProbeWorkUnit, settings: BenchmarkSettings, pins: Pins
) -> list[tuple[ActivationFile, ActivationFilePin]]:
    """Return the entries of `benchmark.imported` that `unit` reads, with their pins."""
    return [
        (file, pin)
        for file, pin in zip(settings.imported or (), pins.imported, strict=True)
        if file.model == unit.model.id and file.data in _list_concept_paths(unit.concept)
    ]


def get_bundled_file(directory: Path, unit: ProbeWorkUnit, pins: Pins) -> Path:
    """Return the file in a bundle's activations `directory` that has the [sites, rows, width] array of `unit`."""
    concept_index = [pin.name for pin in pins.concepts].index(unit.concept.name)
    return directory / "imported" / f"model{pins.models.index(unit.model)}-concept{concept_index}.npy"


def load_unit_activations(
    unit: ProbeWorkUnit,
    settings: BenchmarkSettings,
    pins: Pins,
    locations: DataLocations,
    bundle_directory: Path | None,
) -> EncodedGrid:
    """Load the imported activations of a work unit.

    Args:
        unit: A unit whose model is imported.
        settings: The benchmark's settings.
        pins: The plan's pins.
        locations: Resolves the paths.
        bundle_directory: If it has the unit's array, that replaces the tables and their files.

    Returns:
        The result of `assemble_activations`.

    Raises:
        InputError: A file is missing, or it or the order of a table's rows has changed.
    """
    if bundle_directory and (bundled_file := get_bundled_file(bundle_directory, unit, pins)).is_file():
        return {
            site.key: EncodedTexts(values, np.zeros(len(values), bool))
            for site, values in zip(unit.sites, np.load(bundled_file), strict=True)
        }
    tables = {
        source.path: read_table_rows(source, locations, pins.reader_version)
        for source in settings.data
        if source.path in _list_concept_paths(unit.concept)
    }
    for file, pin in list_unit_files(unit, settings, pins):
        verify_activation_file(pin, locations)
        if tables[file.data].compute_alignment_digest() != pin.alignment_digest:
            raise InputError(
                f"The rows of {file.data} moved after the freeze, so they no longer match {file.path}.",
                "Restore the table, or amend the plan.",
            )
    return assemble_activations(unit.concept.name, unit.model.id, list(tables.values()), settings, locations)
