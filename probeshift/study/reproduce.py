"""Recomputing a random sample of a complete run's units outside runs/, and comparing the rows."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import BaseModel

from probeshift.experiments.cell_tables import read_cell_rows
from probeshift.experiments.protocol import list_experiment_classes
from probeshift.plan.diff import FieldChange, diff_documents
from probeshift.plan.grid import list_work_units
from probeshift.plan.pinned_data import read_pinned_data
from probeshift.plan.results import read_results
from probeshift.runner.attempts import require_registered_components
from probeshift.runner.executor import UnitExecutor, build_run_context
from probeshift.schema import BaseRow
from probeshift.study.bundle_inputs import list_bundled_units, read_bundled_data
from probeshift.study.project import Study

type FieldsByModel = Mapping[type[BaseModel], set[str]]


@dataclass(frozen=True)
class ReproductionResult:
    """The outcome of `reproduce_units`."""

    tolerance: float
    differences: dict[str, list[FieldChange]]
    """By unit id, the values that differ by more than `tolerance`: `before` is stored, `after` recomputed."""

    @property
    def is_within_tolerance(self) -> bool:
        return not any(self.differences.values())


def _iterate_models(value: object) -> Iterator[BaseModel]:
    """Yield every model in `value`, at any depth."""
    if isinstance(value, BaseModel):
        yield value
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for child in value:
            yield from _iterate_models(child)


def collect_stored_fields(rows: Iterable[BaseRow]) -> FieldsByModel:
    """Return, for each record type in the parsed `rows`, the fields that at least one stored record has."""
    fields: dict[type[BaseModel], set[str]] = defaultdict(set)
    for model in _iterate_models(list(rows)):
        fields[type(model)] |= model.model_fields_set
    return dict(fields)


def _select_fields(value: object, fields: FieldsByModel) -> Any:
    """Convert `value` to JSON types, omitting each record field that `fields` does not list for its type."""
    if isinstance(value, BaseModel):
        names = fields.get(type(value), vars(value))
        return {name: _select_fields(child, fields) for name, child in value if name in names}
    if isinstance(value, dict):
        return {key: _select_fields(child, fields) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_select_fields(child, fields) for child in value]
    return value


def _build_comparison_document(rows: Sequence[BaseRow], fields: FieldsByModel) -> dict[str, Any]:
    return {
        row.cell: experiment_class.reduce_for_comparison(row, _select_fields(row, fields))
        for experiment_class in list_experiment_classes()
        for row in experiment_class.select_rows(rows)
    }


def diff_rows(
    stored: Sequence[BaseRow],
    recomputed: Sequence[BaseRow],
    tolerance: float,
    stored_fields: FieldsByModel | None = None,
) -> list[FieldChange]:
    """Compare rows on the values that the analysis reads, such as means over seeds.

    Args:
        stored: The rows that a run stored.
        recomputed: The same cells, recomputed.
        tolerance: The largest absolute or relative difference that counts as equal.
        stored_fields: The fields to compare, from `collect_stored_fields`. None compares every field.

    Returns:
        The differences, named by cell id and field.
    """
    before, after = (_build_comparison_document(rows, stored_fields or {}) for rows in (stored, recomputed))
    return list(diff_documents(before, after, tolerance))


def reproduce_units(
    study: Study,
    sample_size: int,
    *,
    version: int | None = None,
    device: str | None = None,
    on_progress: Callable[[int, int], None] = lambda completed, total: None,
) -> ReproductionResult:
    """Recompute a sample of units. The sample is unseeded, so an author cannot predict it.

    In a bundle with activations, only probe units are sampled, and the activations replace the models.
    Fields that were added to the row types after the run are not compared.

    Args:
        study: A study with a complete run.
        sample_size: The maximum number of units to recompute.
        version: The plan version. None selects the latest.
        device: The compute device. None selects the default.
        on_progress: Called with (completed, total) after each unit.

    Returns:
        The differences that exceed the plan's tolerance.

    Raises:
        IncompleteError: The version has no complete run.
        InputError: The data or a model does not match its pin, or the method version is unsupported.
    """
    results = read_results(study, version)
    plan, rows_by_cell = results.plan, read_cell_rows(results.run, results.manifest)
    require_registered_components(plan)
    # Collected over the whole run, so that deleting a field from some rows does not exempt it.
    stored_fields = collect_stored_fields(rows_by_cell.values())
    bundle_directory = study.activations_directory if study.activations_directory.is_dir() else None
    units = list_bundled_units(plan) if bundle_directory else list_work_units(plan)
    data = (
        read_bundled_data(plan, bundle_directory)
        if bundle_directory
        else read_pinned_data(plan, study.locations)
    )
    sample = [
        units[index] for index in sorted(random.sample(range(len(units)), min(sample_size, len(units))))
    ]
    differences = {}
    with TemporaryDirectory() as temporary_directory:
        # The cache starts empty, so that the forward passes are reproduced too.
        cache_directory = bundle_directory or Path(temporary_directory, "cache")
        executor = UnitExecutor(plan, build_run_context(data, study.locations, device, cache_directory))
        for completed_count, unit in enumerate(sample, start=1):
            recomputed = executor.compute_unit(unit, Path(temporary_directory, "ledgers")).rows
            stored = [rows_by_cell[cell] for cell in unit.cell_ids]
            differences[unit.id] = diff_rows(stored, recomputed, plan.tolerance, stored_fields)
            on_progress(completed_count, len(sample))
    return ReproductionResult(plan.tolerance, differences)
