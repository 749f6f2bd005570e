"""Assembling a concept's activations from the arrays of its tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from probeshift.data.concept_tables import ConceptPart, read_concept_parts
from probeshift.data.concepts import merge_concept_parts
from probeshift.data.locations import DataLocations
from probeshift.data.sources import ConceptSource
from probeshift.digest import compute_digest
from probeshift.errors import InputError
from probeshift.experiments.probe_stability.concept_arrays import FloatArray
from probeshift.experiments.probe_stability.config import ActivationFile, BenchmarkSettings
from probeshift.experiments.probe_stability.imported.files import read_activation_array
from probeshift.models.cache import EncodedTexts
from probeshift.models.config import Pooling
lazy from probeshift.models.activations import EncodedGrid

type SiteKey = tuple[int, Pooling]


@dataclass(frozen=True)
class TableRows:
    """A parsed concept table, with the array index of each of its rows."""

    path: str
    parts: dict[str, ConceptPart]
    """By concept name."""
    index_by_row_number: dict[int, int]

    def compute_alignment_digest(self) -> str:
        """Return `ActivationFilePin.alignment_digest`."""
        return compute_digest(
            {
                name: [self.index_by_row_number[number] for number in part.row_numbers]
                for name, part in self.parts.items()
            }
        )


def read_table_rows(source: ConceptSource, locations: DataLocations, reader_version: int) -> TableRows:
    """Read the table of `source`, or raise `InputError` if a row has several texts."""
    parts = read_concept_parts(source, locations, reader_version)
    row_numbers = sorted(
        number for part in parts for number in (*part.row_numbers, *part.dropped_row_numbers)
    )
    index_by_row_number = {number: index for index, number in enumerate(row_numbers)}
    if len(index_by_row_number) < len(row_numbers):
        raise InputError(
            f"{source.path} has several texts per row, so its rows cannot be matched with imported activations.",
            "Write one file with one text per row.",
        )
    return TableRows(source.path, {part.name: part for part in parts}, index_by_row_number)


def _read_site_arrays(
    file: ActivationFile, settings: BenchmarkSettings, row_count: int, locations: DataLocations
) -> dict[SiteKey, FloatArray]:
    """Return the [rows, width] array of each site in `file`."""
    layers = (settings.activations.layers or []) if file.layer is None else [file.layer]
    poolings = [file.pooling] if file.pooling else settings.activations.list_poolings()
    array = read_activation_array(file, locations)
    axes = {"layers": len(layers), "poolings": len(poolings)}
    leading_axes = {name: size for name, size in axes.items() if size > 1}
    actual_leading_sizes = [size for size in array.shape[:-2] if size != 1]
    if (
        array.shape[-2:-1] != (row_count,)
        or actual_leading_sizes != list(leading_axes.values())
        or not array.size
    ):
        expected = "".join(f"{size} {name}, " for name, size in leading_axes.items())
        raise InputError(
            f"{file.path} has the shape {list(array.shape)}; expected [{expected}{row_count} rows, width].",
            f"Save one pooled vector for each row of {file.data}, and list the array's layers and poolings in "
            "benchmark.activations.",
        )
    return dict(zip(product(layers, poolings), array.reshape(-1, *array.shape[-2:]), strict=True))


def _read_table_sites(
    table: TableRows, model: str, settings: BenchmarkSettings, locations: DataLocations
) -> dict[SiteKey, FloatArray]:
    """Return the [rows, width] array of every site of the grid, each from exactly one file."""
    arrays: dict[SiteKey, list[FloatArray]] = {
        site: [] for site in product(settings.activations.layers or [], settings.activations.list_poolings())
    }
    for file in settings.imported or ():
        if (file.model, file.data) == (model, table.path):
            for site, array in _read_site_arrays(
                file, settings, len(table.index_by_row_number), locations
            ).items():
                arrays[site].append(array)
    for (layer, pooling), site_arrays in arrays.items():
        if len(site_arrays) != 1:
            raise InputError(
                f"benchmark.imported has {len(site_arrays)} arrays of {model} for {table.path} at layer {layer} with "
                f"{pooling} pooling.",
                "Give exactly one for each table, layer and pooling.",
            )
    return {site: array for site, [array] in arrays.items()}


def assemble_activations(
    concept_name: str,
    model: str,
    tables: Sequence[TableRows],
    settings: BenchmarkSettings,
    locations: DataLocations,
) -> EncodedGrid:
    """Gather one concept's rows from the imported arrays of its tables.

    Args:
        concept_name: The concept.
        model: A model whose activations are imported.
        tables: Tables of `settings.data`, in its order, that include all of the concept's.
        settings: The benchmark's settings.
        locations: Resolves the arrays' paths.

    Returns:
        By (layer, pooling): float32 `values` [rows, width] in the order of `Concept.rows`, none truncated.

    Raises:
        InputError: An array is missing, has the wrong shape or is not finite, or the widths differ.
    """
    tables = [table for table in tables if concept_name in table.parts]
    # A merged concept names its rows PATH:NUMBER. `shift_by_length` may have dropped some.
    references = set(merge_concept_parts([table.parts[concept_name] for table in tables]).row_numbers)
    blocks: dict[SiteKey, list[FloatArray]] = {}
    for table in tables:
        numbers = [
            number
            for number in table.parts[concept_name].row_numbers
            if {number, f"{table.path}:{number}"} & references
        ]
        indices = [table.index_by_row_number[number] for number in numbers]
        for site, array in _read_table_sites(table, model, settings, locations).items():
            values = np.asarray(array[indices], dtype=np.float32)
            if not (is_finite := np.isfinite(values).all(1)).all():
                raise InputError(
                    f"The activations of {model} for {table.path} have NaN or infinity at array row "
                    f"{indices[is_finite.argmin()]} of layer {site[0]}.",
                    "Extract them again, in float32 or bfloat16.",
                )
            blocks.setdefault(site, []).append(values)
    validate_single_width(model, {block.shape[1] for site_blocks in blocks.values() for block in site_blocks})
    return {
        site: EncodedTexts(np.concatenate(site_blocks), np.zeros(len(references), bool))
        for site, site_blocks in blocks.items()
    }


def validate_single_width(model: str, widths: set[int]) -> None:
    """Raise `InputError` if the arrays of `model` have several `widths`."""
    if len(widths) > 1:
        raise InputError(
            f"The activations of {model} have the widths {', '.join(map(str, sorted(widths)))}.",
            "Check that every file comes from the same model and hook.",
        )
