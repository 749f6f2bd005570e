"""The warnings that `check` gives about the pools of a plan."""

from collections.abc import Mapping

from probeshift.data.pool import Pool
from probeshift.experiments.private_best_of_n.config import MIN_HELD_OUT_PROMPTS
from probeshift.experiments.private_best_of_n.plan_view import AlignmentPlan
from probeshift.experiments.private_best_of_n.proven_sensitivity import compute_proven_sensitivity
from probeshift.privacy.config import PrivacySettings

# A sensitivity up to this multiple of the proven one is not worth a warning.
_MAX_SENSITIVITY_RATIO = 2


def _list_sensitivity_warnings(plan: AlignmentPlan, pools: Mapping[str, Pool]) -> list[str]:
    sensitivity, proven = plan.privacy.sensitivity, compute_proven_sensitivity(plan, plan.pins.pools, pools)
    setting = f"privacy.sensitivity = {sensitivity:g}"
    if proven is None:
        if sensitivity / plan.privacy.reward_max >= PrivacySettings().sensitivity:
            return []
        return [f"{setting} is assumed: a reward model has no proof for this unit and relation."]
    if sensitivity < proven:
        return [f"{setting} is below the {proven:g} that the pools prove, so it may be reported as assumed."]
    if sensitivity > _MAX_SENSITIVITY_RATIO * proven:
        return [f"The pools prove a sensitivity of {proven:g}, so {setting} overstates every privacy cost."]
    return []


def list_pool_warnings(plan: AlignmentPlan, pools: Mapping[str, Pool]) -> list[str]:
    """Return a warning for each pool that blocks a verdict, and for a sensitivity that differs from the proof.

    Args:
        plan: The plan that a draft would freeze into. It may omit the `[alignment]` table.
        pools: The pinned pools by name.
    """
    if plan.alignment is None:
        return []
    small_pins = [pin for pin in plan.pins.pools if len(pin.held_out) < MIN_HELD_OUT_PROMPTS]
    warnings = [
        f"The pool {pin.name} has {len(pin.held_out)} held-out prompts and a test needs {MIN_HELD_OUT_PROMPTS}, so "
        "A2 to A5 cannot be supported. Add prompts or remove the pool."
        for pin in small_pins
        if len(small_pins) < len(plan.pins.pools)  # Otherwise the hypotheses are frozen as not evaluable.
    ]
    return warnings + _list_sensitivity_warnings(plan, pools)
