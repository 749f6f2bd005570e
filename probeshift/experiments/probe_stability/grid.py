"""The work units and cells that a plan requires of the benchmark."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

from probeshift.data.pins import ConceptPin
from probeshift.data.shifts import get_shift_type
from probeshift.experiments.cell_ids import build_cell_id
from probeshift.experiments.probe_stability.plan_view import BenchmarkPlan
from probeshift.experiments.probe_stability.records import REPLICATES_CELL_SUFFIX
from probeshift.experiments.probe_stability.sites import Site, list_sites
from probeshift.experiments.probe_stability.transfer.selection import list_replicated_units
from probeshift.experiments.work_unit import BaseWorkUnit, get_table_file_name
from probeshift.models.config import ModelPin


@dataclass(frozen=True)
class ProbeWorkUnit(BaseWorkUnit):
    """One concept in one model, over every site, estimator, shift and seed."""

    experiment_name = "benchmark"

    model: ModelPin
    concept: ConceptPin
    sites: tuple[Site, ...]
    has_replicates: bool

    @property
    @override
    def stage_name(self) -> str:
        return f"Probes: {self.model.id}"


@dataclass(frozen=True)
class EntailmentWorkUnit(BaseWorkUnit):
    """H5's entailment judgments of one rewritten shift type."""

    experiment_name = "benchmark"

    shift_type: str

    @property
    @override
    def stage_name(self) -> str:
        return "Entailment judge"


def list_judged_concepts(concepts: Sequence[ConceptPin], exempt: Sequence[str]) -> list[ConceptPin]:
    """Return the held-out `concepts` that have rewrites and whose names are not in `exempt`."""
    return [pin for pin in concepts if pin.role == "held_out" and pin.rewritten and pin.name not in exempt]


def is_filter_model(judge: str, concepts: Sequence[ConceptPin]) -> bool:
    """Return whether any revision of `judge` filtered the rewrites of `concepts`. Hub ids ignore case."""
    filter_ids = {name.partition("@")[0].casefold() for pin in concepts for name in pin.filtered_by}
    return judge.partition("@")[0].casefold() in filter_ids


def list_probe_units(plan: BenchmarkPlan) -> list[ProbeWorkUnit]:
    """Return one unit for each model and concept of `plan`, ordered by model."""
    units: list[ProbeWorkUnit] = []
    estimators = plan.benchmark.estimators if plan.benchmark else []
    replicated_units = list_replicated_units(plan)
    for model in plan.pins.models:
        table_file_name = get_table_file_name("model", model.id)
        sites = tuple(list_sites(plan, model.id))
        for concept in plan.pins.concepts:
            unit_id = build_cell_id("benchmark", model.id, concept.name)
            probe_cells = [
                site.build_probe_cell_id(model.id, concept.name, estimator)
                for site in sites
                for estimator in estimators
            ]
            shift_cells = [build_cell_id(cell, shift) for cell in probe_cells for shift in concept.shifts]
            has_replicates = (model.id, concept.name) in replicated_units
            replicate_cells = [cell + REPLICATES_CELL_SUFFIX for cell in probe_cells if has_replicates]
            cell_ids = (*probe_cells, *shift_cells, *replicate_cells)
            units.append(
                ProbeWorkUnit(unit_id, table_file_name, cell_ids, model, concept, sites, has_replicates)
            )
    return units


def list_entailment_units(plan: BenchmarkPlan) -> list[EntailmentWorkUnit]:
    """Return one unit for each rewritten shift type of the judged concepts of `plan`."""
    if not plan.hypotheses.is_enabled("H5"):
        return []
    judged_concepts = list_judged_concepts(plan.pins.concepts, plan.hypotheses.h5.exempt)
    units: list[EntailmentWorkUnit] = []
    for shift_type in sorted({get_shift_type(shift) for pin in judged_concepts for shift in pin.rewritten}):
        unit_id = build_cell_id("entailment", shift_type)
        units.append(EntailmentWorkUnit(unit_id, "entailment.jsonl", (unit_id,), shift_type))
    return units
