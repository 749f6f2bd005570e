"""Validating a draft and summarizing the plan that it would freeze into."""

from collections import Counter
from dataclasses import dataclass

from probeshift.experiments.probe_stability.analysis.power import (
    BenchmarkPower,
    describe_power,
    estimate_power,
    list_power_warnings,
)
from probeshift.plan.grid import list_work_units
from probeshift.plan.rule_text import HypothesisDescription, describe_budget, describe_hypotheses
from probeshift.plan.schema import Draft, Plan
from probeshift.privacy.limits import compute_mechanism_limits
from probeshift.runner.duration_estimate import estimate_stages
from probeshift.study.data_locations import list_uncommitted_inputs
from probeshift.study.draft_file import read_draft
from probeshift.study.project import Study
from probeshift.study.release_sizing import describe_release_capacity
from probeshift.study.resolve import ResolvedPlan, resolve_draft
from probeshift.text import format_duration, pluralize
lazy from probeshift.experiments.private_best_of_n.draft_warnings import list_pool_warnings

_MAX_FAMILY_FRACTION = 0.1


@dataclass(frozen=True)
class DraftCheckResult:
    """The summary of a draft. `check --json` prints these fields."""

    claims: list[HypothesisDescription]
    facts: list[str]
    """The grid, the budget, the duration and the power, one sentence each."""
    warnings: list[str]
    units: int
    cell_count: int
    seconds: float
    """The estimated duration on two CPU cores with an empty cache."""
    power: BenchmarkPower | None


def _list_family_warnings(plan: Plan) -> list[str]:
    sizes = Counter(pin.get_family() for pin in plan.pins.concepts if pin.role == "held_out")
    if len(set(sizes.values())) < 2:
        return []
    [(family, size)] = sizes.most_common(1)
    if size <= _MAX_FAMILY_FRACTION * sizes.total():
        return []
    return [
        f"The family {family} has {size} of the {sizes.total()} held-out concepts. With such unequal families, "
        "intervals can cover less often than stated. Use fewer of its concepts, or add other families."
    ]


def _list_unused_setting_warnings(draft: Draft) -> list[str]:
    if draft.benchmark is None or draft.hypotheses.h4.min_tau is None:
        return []
    return [
        "hypotheses.h4.min_tau has no effect: H4 now tests hypotheses.h4.max_regret. Remove it from the draft."
    ]


def list_plan_warnings(plan: Plan) -> list[str]:
    """Return a warning for each concept without shifts and each hypothesis that `plan` cannot evaluate."""
    unshifted_warnings = [
        f"{pin.name} has no shifted rows, so its stability cannot be measured. "
        "Map its shift column, or make shifts with `probeshift data rewrite`."
        for pin in plan.pins.concepts
        if not pin.shifts
    ]
    dropped_row_warnings = [
        f"{pin.name}: dropped {pluralize(pin.dropped_rows, 'row')}. `probeshift data check` gives the cause."
        for pin in plan.pins.concepts
        if pin.dropped_rows
    ]
    return (
        unshifted_warnings
        + dropped_row_warnings
        + _list_family_warnings(plan)
        + [
            f"{hypothesis_id} is frozen as not evaluable. {reason}"
            for hypothesis_id, reason in plan.not_evaluable.items()
        ]
    )


def list_draft_warnings(study: Study, resolved: ResolvedPlan) -> list[str]:
    """Return the warnings on a plan and its pools, earlier access to held-out rows, and uncommitted inputs."""
    warnings = list_plan_warnings(resolved.plan) + resolved.exposure.warnings
    warnings += list_pool_warnings(resolved.plan, resolved.data.pools)
    if names := list_uncommitted_inputs(study, resolved.plan):
        description = ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more inputs"
        warnings.append(
            f"Freezing does not commit {description}, so `reproduce` fails in a clone. Commit the data, or "
            f"share it separately for `probeshift data locate {study.name} PATH`."
        )
    return warnings


def _describe_grid(plan: Plan) -> list[str]:
    facts = []
    if benchmark := plan.benchmark:
        dev_names = ", ".join(benchmark.dev_concepts) or "none"
        facts.append(
            f"Concepts: {len(plan.pins.concepts) - len(benchmark.dev_concepts)} held out; dev: {dev_names}. "
            f"Models: {', '.join(plan.pins.describe_probed_models())}, with "
            f"{', '.join(benchmark.activations.list_poolings())} pooling, in {benchmark.activations.dtype}. "
            f"Probes: {', '.join(benchmark.estimators)}, over {benchmark.seeds} seeds."
        )
    facts += [
        f"Pool {pool.name}: {len(pool.held_out)} held-out and {len(pool.dev)} dev prompts, "
        f"scored by {', '.join(pool.reward_models)}."
        for pool in plan.pins.pools
    ]
    return facts


def _describe_budget_limits(plan: Plan) -> list[str]:
    release_facts = [describe_release_capacity(plan.release, plan.privacy)] if plan.release else []
    if not plan.alignment:
        return [describe_budget(plan), *release_facts] if plan.release else []
    query_limits = [
        f"{limits.query_counts[plan.privacy.rule]} {name} queries (epsilon {limits.worst_epsilon:.3g} each)"
        for name, limits in compute_mechanism_limits(plan.privacy, plan.alignment.deploy_n).items()
    ]
    return [
        describe_budget(plan),
        f"In the worst case the budget allows {' or '.join(query_limits)}.",
        *release_facts,
    ]


def check_draft(study: Study) -> DraftCheckResult:
    """Validate a draft as freezing would, without writing a file.

    Args:
        study: The study whose draft is checked.

    Returns:
        The plan's hypotheses, size, estimated duration, power and warnings.

    Raises:
        InputError: Freezing would reject the draft.
    """
    draft = read_draft(study)
    resolved = resolve_draft(study, draft)
    plan = resolved.plan
    units = list_work_units(plan)
    cell_count = sum(len(unit.cell_ids) for unit in units)
    seconds = sum(stage.seconds for stage in estimate_stages(plan))
    power = estimate_power(plan)
    size_line = (
        f"{cell_count:,} cells in {len(units):,} units: roughly {format_duration(seconds)} on two CPU cores."
    )
    facts = [
        *_describe_grid(plan),
        *_describe_budget_limits(plan),
        *([size_line] if units else []),
        *(describe_power(power) if power else []),
    ]
    warnings = [
        *list_draft_warnings(study, resolved),
        *list_power_warnings(plan, power),
        *_list_unused_setting_warnings(draft),
    ]
    return DraftCheckResult(
        describe_hypotheses(plan), facts, warnings, len(units), cell_count, seconds, power
    )
