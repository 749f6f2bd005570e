"""Results as pandas data frames."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import pandas as pd

from probeshift.experiments.probe_stability.config import METRIC_DISPLAY_NAMES
from probeshift.plan.results import read_results
from probeshift.study.project import Project


@dataclass(frozen=True, repr=False)
class ResultTables:
    """The result tables, empty for an experiment that the study omits. `tables["cells"]` is `tables.cells`.

    Attributes:
        hypotheses: One row per hypothesis, with its verdict and interval. `tests` has their members.
        cells: The ground truth of each concept, model, layer, pooling, estimator and shift.
        predictors: One row per probe, with a column for each predictor.
        intervals: Each metric's `estimate`, `lower` and `upper`, for the cells that have jackknife replicates.
        curves: Each mechanism's accuracy against n. `budget` has the queries answered.
    """

    digest: str
    hypotheses: pd.DataFrame
    tests: pd.DataFrame
    leaderboard: pd.DataFrame
    cells: pd.DataFrame
    predictors: pd.DataFrame
    intervals: pd.DataFrame
    curves: pd.DataFrame
    budget: pd.DataFrame

    def keys(self) -> list[str]:
        """Return the field names."""
        return [field.name for field in fields(self)]

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __repr__(self) -> str:
        tables = {name: table for name, table in vars(self).items() if isinstance(table, pd.DataFrame)}
        return f"ResultTables({', '.join(f'{name}: {len(table)} rows' for name, table in tables.items())})"


def _build_interval_table(cells: list[dict[str, Any]]) -> pd.DataFrame:
    """Return one row per cell and metric of the `transfer` records `cells`."""
    return pd.DataFrame(
        {key: value for key, value in cell.items() if key not in METRIC_DISPLAY_NAMES}
        | {"metric": metric, **cell[metric]}
        for cell in cells
        for metric in METRIC_DISPLAY_NAMES
        if cell.get(metric)
    )


def load_results(name: str, *, version: int | None = None, root: str | Path | None = None) -> ResultTables:
    """Load a study's results.

    Args:
        name: The study's name.
        version: The plan version. None selects the latest.
        root: A directory in the repository. None selects the working directory.

    Returns:
        The result tables.

    Raises:
        InputError: The study does not exist.
        IncompleteError: The version has no complete run.
    """
    study = Project.open_for_reading(Path(root) if root else None).get_study(name)
    document = read_results(study, version).to_json()
    tests = [{"hypothesis": row["id"], **test} for row in document["hypotheses"] for test in row.pop("tests")]
    benchmark = document["benchmark"] or {}
    probes = [(probe.pop("predictors"), probe) for probe in benchmark.get("probes", [])]
    return ResultTables(
        digest=document["digest"],
        hypotheses=pd.DataFrame(document["hypotheses"]),
        tests=pd.DataFrame(tests),
        leaderboard=pd.DataFrame(document["leaderboard"]),
        cells=pd.DataFrame(document["cells"]),
        predictors=pd.DataFrame(probe | values for values, probe in probes),
        intervals=_build_interval_table(benchmark.get("transfer", [])),
        curves=pd.DataFrame(document["curves"]),
        budget=pd.DataFrame(document["budget"]["spending"] if document["budget"] else []),
    )
