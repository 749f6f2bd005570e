"""Scaling of the audit's run time with the number of cells, on synthetic studies."""

import tempfile
from pathlib import Path

from benchmarks.startup import measure_python_command
from benchmarks.timing import SpeedComparison
from probeshift.experiments.cell_tables import UnitResult
from probeshift.plan.grid import list_work_units
from probeshift.plan.serialization import serialize_with_digest, to_document
from probeshift.runner.attempts import begin_attempt
from probeshift.runner.finalize import finalize_run
from probeshift.runner.worker import write_unit_result
from probeshift.storage.paths import StudyPaths
from probeshift.storage.repository import Repository
from tests.experiments.probe_stability.analysis.synthetic import build_synthetic_plan, build_synthetic_rows


def create_synthetic_study(root: Path, **shape: int) -> None:
    """Create a repository at `root` with a complete synthetic study of the given `shape`."""
    plan = build_synthetic_plan(**shape)
    rows = {row.cell: row for row in build_synthetic_rows(plan)}
    study = StudyPaths(root, plan.name)
    repository = Repository.create(study.root)
    repository.set_identity("Benchmark", "benchmark@example.invalid")
    repository.commit_files({study.get_plan_file(1): serialize_with_digest(to_document(plan))}, "Freeze")
    run, manifest = begin_attempt(study, plan)
    for unit in list_work_units(plan):
        write_unit_result(
            run,
            UnitResult(unit=unit.id, plan_digest=plan.digest, rows=[rows[cell] for cell in unit.cell_ids]),
        )
    finalize_run(study, plan, run, manifest)


def measure_audit(**shape: int) -> float:
    """Return the seconds to audit a synthetic study of the given `shape`."""
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory).resolve()
        create_synthetic_study(root, **shape)
        return measure_python_command("-m", "probeshift", "audit", repeats=2, working_directory=root)


def run_benchmark(large: bool) -> list[SpeedComparison]:
    """Compare the audit of a demo-sized grid with grids ten times as large."""
    baseline_seconds = measure_audit()
    scaled_seconds = {"models": measure_audit(models=20), "concepts": measure_audit(held_out=130, dev=30)}
    return [
        SpeedComparison(f"audit of a demo-sized grid against ten times the {axis}", baseline_seconds, seconds)
        for axis, seconds in scaled_seconds.items()
    ]
