"""The components that a new plan registers. Freezing, pilots and `explore` all use this list."""

from probeshift.experiments.components import Components
from probeshift.experiments.private_best_of_n.simulator import SIMULATORS
from probeshift.experiments.probe_stability.predictors.registry import (
    get_predictor_kind,
    list_computed_predictors,
)
from probeshift.plan.rule_text import list_registered_hypotheses
from probeshift.plan.schema import Draft
from probeshift.privacy.accounting import ACCOUNTANTS


def build_components(draft: Draft) -> Components:
    """Return the `[components]` table of the plan that `draft` freezes into.

    Args:
        draft: The draft. A kind of component that none of its experiments uses gets an empty list.
    """
    return Components(
        predictors=_list_predictors(draft),
        predictor_kinds={name: get_predictor_kind(name) for name in _list_predictors(draft)},
        estimators=list(draft.benchmark.estimators) if draft.benchmark else [],
        mechanisms=list_mechanisms(draft),
        accounting_rules=_list_accounting_rules(draft),
        hypotheses=list_registered_hypotheses(draft),
    )


def _list_predictors(draft: Draft) -> list[str]:
    """Return the predictors that each probe row stores. PAC is derived from them by the analysis."""
    return [*list_computed_predictors(), *draft.benchmark.predictors.plugins] if draft.benchmark else []


def list_mechanisms(draft: Draft) -> list[str]:
    """Return the mechanisms that the plan of `draft` simulates or releases with."""
    if draft.alignment:
        return SIMULATORS.list_names()
    return [draft.release.mechanism] if draft.release else []


def _list_accounting_rules(draft: Draft) -> list[str]:
    if draft.alignment:
        return ACCOUNTANTS.list_names()
    return [draft.privacy.rule] if draft.release else []
