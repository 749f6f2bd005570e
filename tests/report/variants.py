"""The tiny study's results, relabeled or scaled to the size of a paper's."""

from dataclasses import replace

from probeshift.experiments.private_best_of_n.analysis.summary import OutputPerturbationSummary
from probeshift.experiments.probe_stability.analysis.summary import InverseScalingResult, SizeSlope
from probeshift.stats.estimate import Estimate

LABELS = [
    "<script>alert(1)</script>",
    "=SUM(A1)",
    "50%_&",
    "$x^{2}\\input{a}$ #~",
    "[a](b) | *c* `d` ![e](f)",
    "_caf\u00e9 \u4e2d\u6587 -- \u03b5",
]
REWARD_MODELS = [f"some-laboratory/Reward-Llama-3.1-{size}B-preference-v0.2" for size in range(1, 14)]
MODELS = [f"EleutherAI/pythia-{size}m-deduped" for size in range(100, 1000, 100)]


def _copy_rows(rows, field, template_value, names):
    return [
        row.model_copy(update={field: name})
        for name in names
        for row in rows
        if getattr(row, field) == template_value
    ]


def copy_with_reward_models(results, names):
    """Return `results` with one copy of the reward model `good` for each of `names`."""
    summary = results.alignment
    tables = ("curves", "scaling", "sweeps", "crossovers", "noise", "matched_rho", "equal_gain", "regret")
    update = {table: _copy_rows(getattr(summary, table), "reward_model", "good", names) for table in tables}
    spending = _copy_rows(summary.budget.spending, "reward_model", "good", names)
    update["budget"] = summary.budget.model_copy(update={"spending": spending})
    baseline = {
        "rho": 3.5,
        "tau": 0.25,
        "accuracy": 0.625,
        "accuracy_range": (0.5, 0.75),
        "proxy_reward": 0.875,
    }
    update["output_perturbation"] = [
        OutputPerturbationSummary(pool="pool", reward_model=name, **baseline) for name in names
    ]
    tests = [f"pool: {name}" for name in names]
    outcomes = [
        outcome.model_copy(
            update={"tests": _copy_rows(outcome.tests, "name", "pool: good", tests) or outcome.tests}
        )
        for outcome in results.hypotheses
    ]
    return replace(results, alignment=summary.model_copy(update=update), hypotheses=outcomes)


def copy_with_models(results, names):
    """Return `results` with one copy of the probed model for each of `names`."""
    summary = results.benchmark
    slope = SizeSlope(slope=Estimate(0.01357, -0.02468, 0.05179), p=0.43219, concepts=8, cells=64)
    family = InverseScalingResult(
        family="one",
        models=names,
        id_trained=slope,
        mixed_trained=None,
        difference=None,
        reading="No clear slope.",
    )
    secondary = {
        "by_model": _copy_rows(summary.secondary.by_model, "model", "model", names),
        "inverse_scaling": [family],
    }
    update = {
        table: _copy_rows(getattr(summary, table), "model", "model", names) for table in ("cells", "probes")
    }
    update["secondary"] = summary.secondary.model_copy(update=secondary)
    return replace(results, benchmark=summary.model_copy(update=update))
