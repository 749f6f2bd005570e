"""Running a draft on its dev concepts and dev prompts, with a committed record of the access."""

from collections.abc import Callable
from typing import Literal

from probeshift.errors import InputError
from probeshift.experiments.private_best_of_n.pilot import PoolPilotResult, run_pool_pilot
from probeshift.experiments.probe_stability.analysis.summary import CellSummary
from probeshift.experiments.probe_stability.experiment import ProbeStabilityExperiment
from probeshift.experiments.probe_stability.grid import list_probe_units
from probeshift.runner.executor import build_run_context
from probeshift.schema import Record
from probeshift.study.draft_file import read_draft
from probeshift.study.exposure import record_pilot
from probeshift.study.project import Study
from probeshift.study.resolve import resolve_draft


class PilotReport(Record):
    """The exploratory results on dev data."""

    exploratory: Literal[True] = True
    cells: list[CellSummary]
    pools: list[PoolPilotResult]


def run_pilot(
    study: Study,
    device: str | None = None,
    on_progress: Callable[[int, int], None] = lambda completed, total: None,
) -> PilotReport:
    """Record a pilot, then run the draft on its dev data.

    Args:
        study: The study whose draft is run.
        device: The compute device. None selects the default.
        on_progress: Called with (completed, total) after each unit.

    Returns:
        The cells of the dev concepts, and one result for each pool and reward model.

    Raises:
        InputError: The draft is invalid or has no dev data.
    """
    resolved = resolve_draft(study, read_draft(study))
    dev_concepts = [pin for pin in resolved.plan.pins.concepts if pin.role == "dev"]
    dev_pins = resolved.plan.pins.model_copy(update={"concepts": dev_concepts})
    plan = resolved.plan.model_copy(update={"pins": dev_pins})
    probe_units = list_probe_units(plan)
    pool_units = [(pin, reward_model) for pin in dev_pins.pools for reward_model in pin.reward_models]
    unit_count = len(probe_units) + len(pool_units)
    if not unit_count:
        raise InputError(
            f"{study.name} has no dev data to pilot on.", "List a concept in benchmark.dev_concepts."
        )
    experiment = ProbeStabilityExperiment(plan)
    context = build_run_context(resolved.data, study.locations, device)
    experiment.load_plugins(context)
    record_pilot(study, plan, resolved.data)
    pool_results, rows = [], []
    for pin, reward_model in pool_units:
        pool_results.append(run_pool_pilot(resolved.data.pools[pin.name], pin.dev, reward_model, plan))
        on_progress(len(pool_results), unit_count)
    for completed_count, unit in enumerate(probe_units, start=len(pool_units) + 1):
        rows += experiment.measure_probe_unit(unit, context)
        on_progress(completed_count, unit_count)
    return PilotReport(cells=experiment.analyze(rows).cells if rows else [], pools=pool_results)
