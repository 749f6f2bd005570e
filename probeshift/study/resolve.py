"""Resolving a draft into the plan that freezing writes."""

from dataclasses import dataclass
from typing import Any

from probeshift.digest import compute_plan_digest
from probeshift.errors import InputError
from probeshift.experiments.hypothesis import (
    build_holm_families,
    find_untestable_hypotheses,
    list_draft_hypotheses,
)
from probeshift.experiments.methods import get_current_method_version
from probeshift.experiments.pins import Pins
from probeshift.experiments.probe_stability.transfer.rule_text import CUSTOM_FAMILY
from probeshift.experiments.probe_stability.transfer.selection import validate_selection
from probeshift.experiments.protocol import list_experiment_classes
from probeshift.plan.grid import list_work_units
from probeshift.plan.pinned_data import StudyData
from probeshift.plan.schema import Draft, Plan
from probeshift.plan.serialization import to_document, validate_document
from probeshift.study.components import build_components, list_mechanisms
from probeshift.study.draft_file import set_dotted_key
from probeshift.study.exposure import PriorExposure
from probeshift.study.project import Study
lazy from probeshift.study.release import validate_new_budget, validate_release

MAX_CELLS = 200_000


@dataclass(frozen=True)
class ResolvedPlan:
    """A plan that is ready to freeze, and the data that it pins."""

    plan: Plan
    data: StudyData
    exposure: PriorExposure


def _pin_inputs(study: Study, draft: Draft) -> tuple[dict[str, Any], Pins, StudyData]:
    """Return the draft's document with resolved settings, the pins of all experiments, and their data."""
    document, data = to_document(draft), StudyData({}, {})
    pin_fields: dict[str, Any] = {}
    for experiment_class in list_experiment_classes():
        pinned = experiment_class.pin_inputs(draft, study.locations)
        pin_fields |= pinned.pins
        data.concepts.update(pinned.concepts)
        data.pools.update(pinned.pools)
        for key, value in pinned.settings.items():
            set_dotted_key(document, key, value)
    return document, Pins(**pin_fields), data


def _enable_testable_hypotheses(draft: Draft, pins: Pins, method_version: int) -> Draft:
    """Default `hypotheses.enabled` to the built-in hypotheses that the grid can test."""
    if draft.hypotheses.enabled is not None:
        return draft
    untestable_ids = find_untestable_hypotheses(draft, pins, method_version)
    enabled = [
        hypothesis.id
        for hypothesis in list_draft_hypotheses(draft, method_version)
        if hypothesis.id not in untestable_ids
    ]
    return draft.model_copy(update={"hypotheses": draft.hypotheses.model_copy(update={"enabled": enabled})})


def resolve_draft(
    study: Study, draft: Draft, parent: Plan | None = None, reason: str | None = None
) -> ResolvedPlan:
    """Read the data, pin the models and make every setting explicit, without writing a file.

    Args:
        study: The study that `draft` belongs to.
        draft: The settings to resolve.
        parent: The version that the new plan amends, if any.
        reason: The reason for the amendment.

    Returns:
        The plan with its digest, and its parsed data.

    Raises:
        InputError: A setting, file or model is invalid, a pilot accessed held-out data, or the grid has more
            than `MAX_CELLS` cells.
    """
    experiment_classes = [cls for cls in list_experiment_classes() if getattr(draft, cls.name)]
    for experiment_class in experiment_classes:
        experiment_class.validate_draft(draft)
    if draft.release:
        validate_new_budget(draft.release, draft.privacy)
        validate_release(draft)
    draft = draft.model_copy(update={"privacy": draft.privacy.add_default_settings(list_mechanisms(draft))})
    document, pins, data = _pin_inputs(study, draft)
    method_version = get_current_method_version()
    holm_families = build_holm_families(draft, pins, method_version)
    if draft.benchmark and (custom_hypotheses := draft.hypotheses.custom):
        for hypothesis in custom_hypotheses:
            validate_selection(hypothesis, draft.benchmark, pins)
        holm_families[CUSTOM_FAMILY] = [hypothesis.id for hypothesis in custom_hypotheses]
        draft = _enable_testable_hypotheses(draft, pins, method_version)
        document["hypotheses"]["enabled"] = draft.hypotheses.enabled
    document |= {
        "format": 2,
        "name": study.name,
        "version": parent.version + 1 if parent else 1,
        **({"parent": parent.digest, "reason": reason} if parent else {}),
        "method_version": method_version,
        "holm_families": holm_families,
        "not_evaluable": find_untestable_hypotheses(draft, pins, method_version),
        "components": to_document(build_components(draft)),
        "pins": to_document(pins),
    }
    plan = validate_document(Plan, {**document, "digest": compute_plan_digest(document)}, "The plan")
    if (cell_count := sum(len(unit.cell_ids) for unit in list_work_units(plan))) > MAX_CELLS:
        raise InputError(
            f"The grid has {cell_count:,} cells; the limit is {MAX_CELLS:,}.",
            "Split it into several studies.",
        )
    return ResolvedPlan(plan, data, PriorExposure(study, plan, data))
