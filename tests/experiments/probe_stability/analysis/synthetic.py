"""A plan and benchmark rows with planted effects, for tests that need results and no models.

plan = build_synthetic_plan()          # the demo's shape: 16 concepts, 2 models, 3 shifts, 3 estimators
rows = build_synthetic_rows(plan, Effects(predictor_strengths={"raptor": 0.95}))
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from probeshift.data.pins import ConceptPin
from probeshift.data.shifts import get_shift_type
from probeshift.data.sources import ConceptSource
from probeshift.digest import compute_plan_digest
from probeshift.experiments.cell_ids import build_cell_id
from probeshift.experiments.hypothesis import build_holm_families, find_untestable_hypotheses
from probeshift.experiments.methods import get_current_method_version
from probeshift.experiments.pins import Pins
from probeshift.experiments.probe_stability.config import BenchmarkSettings
from probeshift.experiments.probe_stability.grid import (
    EntailmentWorkUnit,
    ProbeWorkUnit,
    list_judged_concepts,
)
from probeshift.experiments.probe_stability.records import (
    Cosines,
    EntailmentJudgment,
    EntailmentRow,
    ProbeRow,
    Rating,
    ShiftRow,
)
from probeshift.models.config import ModelPin
from probeshift.plan.grid import list_work_units
from probeshift.plan.schema import Draft, Plan
from probeshift.stats.seeds import derive_seed
from probeshift.study.components import build_components

SHIFTS = ("domain", "length", "paraphrase")
PREDICTOR_STRENGTHS = {
    "raptor": 0.95,
    "augmentation": 0.8,
    "sip": 0.6,
    "fragility": 0.4,
    "dispersion": 0.2,
    "sip_unlabelled": 0.0,
    "pstat": -0.5,
    "id_accuracy": 0.0,
}


def build_synthetic_plan(
    held_out=13, dev=3, models=2, shifts=SHIFTS, draws=10_000, family_size=1, layers=(3,), **benchmark
):
    """Further keywords are fields of `BenchmarkSettings`. Every fifth concept has three classes."""
    concepts = [
        ConceptPin(
            name=f"{role}_{index:03}",
            path=f"data/{role}_{index:03}.jsonl",
            digest="sha256:" + "0" * 64,
            role=role,
            classes=["a", "b", "c"] if index % 5 == 4 else ["a", "b"],
            rows=1200,
            shifts=sorted(shifts),
            rewritten=sorted(shift for shift in shifts if ":" not in shift),
            filtered_by=["example/filter"],
            family=f"{role}_corpus_{index // family_size}" if family_size > 1 else None,
        )
        for role, count in (("dev", dev), ("held_out", held_out))
        for index in range(count)
    ]
    sizes = [10 * (index + 1) ** 2 for index in range(models)]
    model_pins = [
        ModelPin(
            id=f"example/toy-{size}m",
            revision="0" * 40,
            family="toy",
            parameters=size * 10**6,
            blocks=6,
            width=64,
        )
        for size in sizes
    ]
    pins = Pins(
        models=model_pins,
        layers={pin.id: list(layers) if len(layers) > 1 else layers[0] for pin in model_pins},
        concepts=concepts,
    )
    if len(layers) > 1:
        benchmark["activations"] = {"layers": list(layers)}
    draft = Draft(
        hypotheses={"bootstrap_draws": draws},
        benchmark=BenchmarkSettings(
            models=[pin.id for pin in model_pins],
            dev_concepts=[pin.name for pin in concepts if pin.role == "dev"],
            data=[ConceptSource(path=pin.path) for pin in concepts],
            **benchmark,
        ),
    )
    plan = Plan(
        **dict(draft),
        name="synthetic",
        version=1,
        method_version=get_current_method_version(),
        holm_families=build_holm_families(draft, pins, get_current_method_version()),
        not_evaluable=find_untestable_hypotheses(draft, pins, get_current_method_version()),
        components=build_components(draft),
        pins=pins,
        digest="",
    )
    return plan.model_copy(
        update={"digest": compute_plan_digest(plan.model_dump(mode="json", exclude_none=True))}
    )


@dataclass(frozen=True)
class Effects:
    """Each concept and model has a hidden, standard normal stability, which everything else follows."""

    predictor_strengths: dict[str, float] = field(default_factory=dict)
    """A predictor's correlation with that stability, overriding PREDICTOR_STRENGTHS."""
    get_predictor_strength: Callable[[str, str, str, float], float] | None = None
    """(predictor, model, estimator, correlation) -> correlation, to make rankings differ."""
    clustering: float = 0.7
    """The fraction of every variance that belongs to the concept."""
    target_noise: float = 0.2
    placebo: dict[str, float] = field(default_factory=dict)
    """The rotation that an estimator shows with no shift."""
    size_slope: float = 0.0
    """Extra accuracy drop for ten times the parameters."""
    mixed_size_slope: float = 0.0
    entailment: float = 0.98
    seed: int = 0
    held_out_seed: int = 0
    """Changes the held-out concepts alone."""


def _build_cosines(rotation, reliability):
    reliability = round(reliability, 5)
    return Cosines(r_id=reliability, r_shift=reliability, cross=round((1 - rotation) * reliability, 5))


def _apply_sigmoid(value):
    return 1 / (1 + math.exp(-value / 2))


def _build_probe_rows(plan, unit, site, effects):
    concept, model = unit.concept, unit.model
    identity = effects.seed, effects.held_out_seed * (concept.role == "held_out"), concept.name
    concept_generator = np.random.default_rng(derive_seed(*identity))
    model_generator = np.random.default_rng(
        derive_seed(*identity, model.id, *([] if site.is_only_site else site.key))
    )
    strengths = PREDICTOR_STRENGTHS | effects.predictor_strengths

    def draw_clustered():
        return (
            math.sqrt(effects.clustering) * concept_generator.normal()
            + math.sqrt(1 - effects.clustering) * model_generator.normal()
        )

    def build_seed_values(value, seed_noise=0.002):
        offsets = np.arange(plan.benchmark.seeds) - (plan.benchmark.seeds - 1) / 2
        return [round(float(value + seed_noise * offset), 5) for offset in offsets]

    stability = draw_clustered()
    noise = {name: draw_clustered() for name in strengths}
    size = math.log10(model.parameters / 1e7)
    for estimator in plan.benchmark.estimators:
        names = {"model": model.id, "concept": concept.name, "estimator": estimator}
        names |= {} if site.is_only_site else {"layer": site.layer, "pooling": site.pooling}
        probe_cell = site.build_probe_cell_id(model.id, concept.name, estimator)
        scores = {}
        for name, strength in strengths.items():
            if effects.get_predictor_strength:
                strength = effects.get_predictor_strength(name, model.id, estimator, strength)
            scores[name] = _apply_sigmoid(strength * stability + math.sqrt(1 - strength**2) * noise[name])
        scores["id_accuracy"] = 0.85 + 0.1 * scores["id_accuracy"]
        controls = {
            "n_over_d": 120 / model.width,
            "classes": len(concept.classes),
            "random": model_generator.random(),
        }
        reliability = 0.4 + 0.5 * scores["raptor"]
        yield ProbeRow(
            cell=probe_cell,
            **names,
            predictors={name: build_seed_values(value) for name, value in scores.items()}
            | {name: build_seed_values(value, 0) for name, value in controls.items()},
            pstat_flip_rate=build_seed_values(0.05),
            placebo=_build_cosines(
                effects.placebo.get(estimator, 0) + 0.01 * model_generator.normal(), reliability
            ),
        )
        for shift in concept.shifts:
            rotation, accuracy_loss, mixed = 1 - np.vectorize(_apply_sigmoid)(
                stability + effects.target_noise * model_generator.normal(size=3)
            )
            accuracy, drop = scores["id_accuracy"], 0.2 * accuracy_loss + effects.size_slope * size
            yield ShiftRow(
                cell=build_cell_id(probe_cell, shift),
                **names,
                shift=shift,
                id_accuracy=build_seed_values(accuracy),
                ood_accuracy=build_seed_values(accuracy - drop),
                id_auroc=build_seed_values(accuracy + 0.03),
                ood_auroc=build_seed_values(accuracy + 0.03 - drop / 2),
                flip_rate=build_seed_values(drop + 0.02) if shift in concept.rewritten else [],
                mahalanobis=build_seed_values(1 - 0.4 * rotation - 0.1 * mixed),
                mixed_drop=build_seed_values(0.1 * mixed + effects.mixed_size_slope * size),
                cosines=_build_cosines(0.5 * rotation, reliability),
                covariance_cosines=_build_cosines(0.2 * accuracy_loss, 0.9),
            )


def _build_entailment_row(plan, unit, effects):
    rewrites = [
        (pin.name, shift)
        for pin in list_judged_concepts(plan.pins.concepts, plan.hypotheses.h5.exempt)
        for shift in pin.rewritten
        if get_shift_type(shift) == unit.shift_type
    ]
    sample = plan.hypotheses.h5.sample
    judgements = [
        EntailmentJudgment(
            concept=concept, item=str(index), shift=shift, entailed=index < effects.entailment * sample
        )
        for index in range(sample)
        for concept, shift in [rewrites[index % len(rewrites)]]
    ]
    return EntailmentRow(
        cell=unit.id,
        shift_type=unit.shift_type,
        rewrites=300 * len(rewrites),
        kept=260 * len(rewrites),
        judgements=judgements,
    )


def build_synthetic_rows(plan, effects=None):
    """One row for each benchmark cell of the plan's grid, with the ids that the grid gives them."""
    effects = effects or Effects()
    rows = []
    for unit in list_work_units(plan):
        if isinstance(unit, ProbeWorkUnit):
            rows += (row for site in unit.sites for row in _build_probe_rows(plan, unit, site, effects))
        elif isinstance(unit, EntailmentWorkUnit):
            rows.append(_build_entailment_row(plan, unit, effects))
    return rows


def build_synthetic_ratings(rows, count=50, disagreements=0):
    """Return synthetic ratings of the first `count` judged rewrites of each shift type."""
    return [
        Rating(
            concept=judgment.concept,
            item=judgment.item,
            shift=judgment.shift,
            chosen="b" if index < disagreements else "a",
            label="a",
        )
        for row in rows
        if isinstance(row, EntailmentRow)
        for index, judgment in enumerate(row.judgements[:count])
    ]
