"""The rule of a custom hypothesis as text."""

from probeshift.experiments.probe_stability.transfer.settings import CellSelector, CustomHypothesis

CUSTOM_FAMILY = "custom"
"""The key of the custom hypotheses in a plan's `holm_families`."""
CUSTOM_RATIONALE = (
    "Defined in hypotheses.custom. Its jackknife interval is widened for the number of custom hypotheses, "
    "and covers another sample of the same concepts' texts."
)


def _describe_selector(selector: CellSelector) -> str:
    return ", ".join(f"{key} = {value}" for key, value in selector.get_values().items())


def describe_custom_rule(hypothesis: CustomHypothesis) -> str:
    """Return the sentence that states when `hypothesis` is supported."""
    where = _describe_selector(hypothesis.where)
    cells = f"the cells with {where}" if where else "all held-out cells"
    difference = f", minus the same with {_describe_selector(hypothesis.minus)}," if hypothesis.minus else ","
    side = "above" if hypothesis.direction == "greater" else "below"
    return (
        f"Supported if the interval of {hypothesis.metric}, averaged over {cells}{difference} "
        f"lies wholly {side} {hypothesis.threshold:g}."
    )
