"""`probeshift explore` for Python callers."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from probeshift.data.concepts import read_merged_concepts
from probeshift.data.source_parsing import TableInput, get_cwd_locations
from probeshift.errors import InputError
from probeshift.experiments.plugin_trust import trust_plugins as set_plugin_trust
from probeshift.study.explore import ExplorationResult, run_exploration

type ExplorationData = pd.DataFrame | str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_KEY_COLUMNS = ["concept", "model", "layer", "pooling", "estimator", "shift"]


@contextmanager
def _open_as_tables(data: ExplorationData) -> Iterator[list[str]]:
    """Yield table arguments. A data frame passes through a temporary file, so that one reader validates it."""
    if not isinstance(data, pd.DataFrame):
        yield [os.fspath(data)] if isinstance(data, str | os.PathLike) else [os.fspath(path) for path in data]
        return
    if not data.columns.is_unique:
        raise InputError(
            f"`data` repeats the column {data.columns[data.columns.duplicated()][0]!r}.", "Rename one."
        )
    with TemporaryDirectory() as directory:
        path = Path(directory, "data.jsonl")
        data.to_json(path, orient="records", lines=True, date_format="iso", double_precision=15)
        yield [str(path)]


def _build_records(exploration: ExplorationResult) -> Iterator[dict[str, Any]]:
    for cell, intervals in zip(exploration.cells, exploration.intervals, strict=True):
        fields = cell.model_dump(exclude={"role"})
        record = {key: fields.pop(key) for key in _KEY_COLUMNS}
        for name, value in fields.items():
            record[name] = np.nan if value is None and name != "reason" else value
            if name in intervals:
                lower, upper = estimate.interval if (estimate := intervals[name]) else (np.nan, np.nan)
                record |= {f"{name}_lower": lower, f"{name}_upper": upper}
        yield record


def explore(
    data: ExplorationData,
    *,
    model: str | os.PathLike[str],
    depth: float | Sequence[float] | None = None,
    layers: Sequence[int] | None = None,
    pooling: str | Sequence[str] | None = None,
    estimators: Sequence[str] = ("logistic",),
    columns: Mapping[str, str] | None = None,
    shifts: Mapping[str, str] | None = None,
    shift_by_length: float | None = None,
    settings: Mapping[str, Any] | None = None,
    allow_held_out: bool = False,
    trust_plugins: bool = False,
    device: str | None = None,
) -> pd.DataFrame:
    """Measure concepts with intervals, without a plan. In a repository it is recorded like the command.

    Args:
        data: A data frame with the columns of a concept table, a path, or paths such as `truth:drugs=drugs.csv`.
        model: A Hub id, `ID@REVISION` or a local directory.
        depth: The relative depth of the block, or a list of depths. Default: 0.5.
        layers: Block numbers from 1, in place of `depth`.
        pooling: `mean` (the default), `last` or `assistant_mean`, or a list of them.
        estimators: The estimators' names.
        columns: The column of each role, such as `{"text": "body"}`.
        shifts: The shift that each value of the shift column means, such as `{"imdb": "none"}`.
        shift_by_length: The fraction of each class, the longest rows, that becomes the shift `length:longer`.
        settings: Other plan settings by dotted key, such as `{"benchmark.seeds": 2}`.
        allow_held_out: Whether to proceed if a study in the repository holds some of the rows out.
        trust_plugins: Whether plug-in code may execute.
        device: The torch device, or None for the default.

    Returns:
        One row per concept, layer, pooling, estimator and shift. A metric's 95% interval is in the columns
        `METRIC_lower` and `METRIC_upper`. A value that is not measurable is NaN, and `reason` explains it.

    Raises:
        InputError: The data, the model or a setting is invalid, or a study holds the rows out.
    """
    arguments = {
        "benchmark.activations.depth": depth,
        "benchmark.activations.layers": layers,
        "benchmark.activations.pooling": pooling,
        "benchmark.estimators": estimators,
    }
    plan_settings = {
        key: np.asarray(value, object).tolist() for key, value in arguments.items() if value is not None
    }
    column_options, shift_options = (
        [f"{key}={value}" for key, value in (mapping or {}).items()] for mapping in (columns, shifts)
    )
    locations = get_cwd_locations()
    records: list[dict[str, Any]] = []
    with _open_as_tables(data) as tables, set_plugin_trust(trust_plugins):
        inputs = [
            TableInput(table, column_options, shifts=shift_options, shift_by_length=shift_by_length)
            for table in tables
        ]
        sources = [source for table in inputs for source in table.to_concept_sources(locations)]
        for concept in read_merged_concepts(sources, locations):
            exploration = run_exploration(
                sources,
                locations,
                os.fspath(model),
                plan_settings | dict(settings or {}),
                concept_name=concept.name,
                allow_held_out=allow_held_out,
                device=device,
            )
            records += _build_records(exploration)
    return pd.DataFrame(records)
