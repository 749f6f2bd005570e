"""The hypotheses and the privacy budget of a draft or plan as text, for `check`, the app and the report."""

from dataclasses import dataclass

from probeshift.experiments.components import RegisteredHypothesis
from probeshift.experiments.hypothesis import AnyHypothesis, list_draft_hypotheses, list_frozen_hypotheses
from probeshift.experiments.methods import get_current_method_version
from probeshift.experiments.probe_stability.transfer.rule_text import CUSTOM_RATIONALE, describe_custom_rule
from probeshift.plan.schema import Draft, Plan
from probeshift.privacy.config import OUTPUT_PERTURBATION
lazy from probeshift.privacy.accounting import ACCOUNTANTS


@dataclass(frozen=True)
class HypothesisDescription:
    id: str
    title: str
    rule: str
    """The condition under which the hypothesis is supported."""
    rationale: str
    threshold_keys: tuple[str, ...] = ()
    """The dotted plan keys of the thresholds in `rule`."""


def list_registered_hypotheses(draft: Draft) -> list[RegisteredHypothesis]:
    """Return the `components.hypotheses` list that freezing `draft` stores."""
    built_in = [
        RegisteredHypothesis(
            id=hypothesis.id,
            rule=hypothesis.describe_rule(draft),
            thresholds={
                key: getattr(getattr(draft.hypotheses, hypothesis.table_name), key)
                for key in hypothesis.list_threshold_keys()
            },
            quantifier=hypothesis.quantifier,
        )
        for hypothesis in list_draft_hypotheses(draft, get_current_method_version())
    ]
    return built_in + [
        RegisteredHypothesis(
            id=custom.id,
            rule=describe_custom_rule(custom),
            thresholds={"threshold": custom.threshold},
            quantifier="all",
            is_custom=True,
        )
        for custom in draft.hypotheses.custom or ()
    ]


def describe_hypotheses(draft: Draft) -> list[HypothesisDescription]:
    """Describe the hypotheses of a draft or a frozen plan.

    Args:
        draft: A draft gets the currently registered hypotheses. A `Plan` gets those that it lists, with
            their frozen rule text.

    Raises:
        InputError: A plan lists an unknown hypothesis.
    """
    if isinstance(draft, Plan):
        hypotheses = list_frozen_hypotheses(draft.components, draft.method_version)
        entries = draft.components.hypotheses
    else:
        hypotheses = list_draft_hypotheses(draft, get_current_method_version())
        entries = list_registered_hypotheses(draft)
    rules = {entry.id: entry.rule for entry in entries}
    return [_build_description(hypothesis, rules[hypothesis.id]) for hypothesis in hypotheses] + [
        HypothesisDescription(custom.id, custom.title, rules[custom.id], CUSTOM_RATIONALE)
        for custom in draft.hypotheses.custom or ()
    ]


def _build_description(hypothesis: AnyHypothesis, rule: str) -> HypothesisDescription:
    keys = tuple(f"hypotheses.{hypothesis.table_name}.{key}" for key in hypothesis.list_threshold_keys())
    return HypothesisDescription(hypothesis.id, hypothesis.title, rule, hypothesis.rationale, keys)


def describe_budget(draft: Draft) -> str:
    """Return the privacy budget, the sensitivity and the per-query limits of `draft` as text."""
    privacy = draft.privacy
    delta = f" at delta {privacy.delta:g}" if ACCOUNTANTS.get(privacy.rule).uses_delta else ""
    change = "replacing" if privacy.relation == "replace" else "adding or removing"
    if draft.release and draft.release.mechanism == OUTPUT_PERTURBATION and not draft.alignment:
        return (
            f"The head is released once, with Gaussian noise, within a total of epsilon {privacy.epsilon:g}{delta} "
            f"for {change} one {privacy.unit}. Its answers cost nothing further."
        )
    return (
        f"Queries stop before their cost under {privacy.rule} can exceed epsilon {privacy.epsilon:g}{delta}, "
        f"given that {change} one {privacy.unit} changes a reward by at most {privacy.sensitivity:g}. "
        f"One query may cost at most {privacy.privbon.max_query_epsilon:g} with PrivBoN "
        f"(sigma {privacy.privbon.sigma:g}) and {privacy.privitp.max_query_epsilon:g} with PrivITP "
        f"(sigmas {privacy.privitp.sigma_threshold:g} and {privacy.privitp.sigma_reward:g})."
    )
