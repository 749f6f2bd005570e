"""A frozen plan as prose, in the order of pre-registration forms, and as tables of settings."""

from collections.abc import Iterable, Iterator
from typing import Any

from probeshift.data.sources import BUILTIN_PREFIX
from probeshift.document.blocks import Paragraph, ReportSection, TableBlock
from probeshift.document.listings import build_table_block, convert_to_rows
from probeshift.experiments.private_best_of_n.analysis.summary import SIMULATION_NOTICE
from probeshift.experiments.private_best_of_n.config import AlignmentSettings
from probeshift.experiments.private_best_of_n.records import SensitivityBasis
from probeshift.experiments.probe_stability.config import BenchmarkSettings
from probeshift.plan.grid import list_work_units
from probeshift.plan.rule_text import describe_budget, describe_hypotheses
from probeshift.plan.schema import Plan
from probeshift.plan.serialization import to_document

PLAN_SECTION_TITLE = "The registered plan"

_CORRELATION = (
    "A predictor's partial rho is Spearman's with stability, given the class count and the training-row count. It is "
    "computed within each shift type, estimator, model, layer and pooling, and then averaged. Intervals resample "
    "concept families."
)
_METHOD_1_CORRELATION = (
    "A predictor's rho is Spearman's with stability, within each shift type and estimator and then averaged. "
    "Intervals resample concepts."
)


def _format_list(values: Iterable[object]) -> str:
    return ", ".join(map(str, values)) or "none"


def build_data_notices(plan: Plan) -> Iterator[Paragraph]:
    """Yield a provenance notice for each kind of built-in data that `plan` uses."""
    if any(pin.path.startswith(BUILTIN_PREFIX) for pin in plan.pins.concepts):
        text = "The built-in concepts are model-written and model-labelled; no person has checked them."
        yield Paragraph(text, "Built-in concepts")
    if any(pin.path.startswith(BUILTIN_PREFIX) for pin in plan.pins.pools):
        text = (
            "The built-in pool's answers are model-written and graded by a program. Its reward heads learned "
            "from synthetic, public preferences that no person gave."
        )
        yield Paragraph(text, "Built-in pool")


def _describe_benchmark(plan: Plan, settings: BenchmarkSettings) -> Iterator[Paragraph]:
    concepts, activations, protocol = plan.pins.concepts, settings.activations, settings.protocol
    held_out, dev = ([pin.name for pin in concepts if pin.role == role] for role in ("held_out", "dev"))
    yield Paragraph(
        f"Verdicts use {len(held_out)} held-out concepts: {_format_list(held_out)}. Pilots and tuned values use the "
        f"dev concepts alone: {_format_list(dev)}. There are {sum(pin.rows for pin in concepts):,} rows in all. "
        f"Shifts: {_format_list(sorted({shift for pin in concepts for shift in pin.shifts}))}.",
        "Benchmark sample",
    )
    models = plan.pins.describe_probed_models()
    yield Paragraph(
        f"Models: {_format_list(models)}, with {_format_list(activations.list_poolings())} pooling in "
        f"{activations.dtype}. Probes: {_format_list(settings.estimators)}. "
        f"Each of {settings.seeds} seeds gives {protocol.train_fraction:.0%} of "
        "the in-distribution groups to probes and predictors, and the rest to evaluation."
        + (f" H5's judge is {plan.pins.judge.id}." if plan.pins.judge else ""),
        "Benchmark conditions",
    )
    yield Paragraph(
        f"The target is {settings.target}. Accuracy drop is balanced accuracy on in-distribution text "
        "minus that on shifted text. "
        "Rotation is one minus the cosine between probes fitted before and after the shift, "
        "corrected for how far probes on the same data disagree. "
        + (_METHOD_1_CORRELATION if plan.method_version == 1 else _CORRELATION),
        "Benchmark measures",
    )
    yield Paragraph(
        f"The rule for a text over {activations.max_tokens} tokens: {activations.too_long}. "
        "Rotation is not measured if "
        f"probes on the same data agree at a cosine under {protocol.min_reliability:g}, or if accuracy is under "
        f"chance plus {protocol.min_accuracy_margin:g}. An estimator whose no-shift rotation is beyond "
        f"{protocol.placebo_tolerance:g} is excluded from H2 to H4 when the target is rotation. A stratum with "
        f"fewer than {settings.min_concepts} usable held-out concept families is excluded.",
        "Benchmark exclusions",
    )


def _describe_alignment(plan: Plan, settings: AlignmentSettings) -> Iterator[Paragraph]:
    pools = (
        f"{pin.name} has {len(pin.held_out)} held-out and {len(pin.dev)} dev prompts, scored by "
        f"{_format_list(pin.reward_models)}."
        for pin in plan.pins.pools
    )
    yield Paragraph(" ".join(f"The pool {pool}" for pool in pools), "Alignment sample")
    yield Paragraph(
        f"BoN, PrivBoN, ITP and PrivITP choose among n = {_format_list(settings.n)} candidates, and the measure is the "
        f"accuracy of the choice. Deployment uses n = {settings.deploy_n} over {settings.deploy_seeds} seeds. Each "
        "hypothesis has a one-sided test for every pool and reward model. " + SIMULATION_NOTICE,
        "Alignment conditions",
    )


def build_plan_section(plan: Plan, basis: SensitivityBasis) -> ReportSection:
    """Describe `plan` in prose. `basis` is printed next to its privacy budget."""
    thresholds = plan.hypotheses
    blocks = [Paragraph(f"{plan.name}, version {plan.version}, frozen as {plan.digest}.", "Study")]
    if plan.title:
        blocks.append(Paragraph(plan.title, "Title"))
    if plan.parent:
        blocks.append(Paragraph(f"It amends {plan.parent}. The reason given: {plan.reason}", "Amendment"))
    for hypothesis in describe_hypotheses(plan):
        reason = plan.not_evaluable.get(hypothesis.id)
        rule = f"{hypothesis.rule} Registered as not evaluable: {reason}" if reason else hypothesis.rule
        blocks.append(Paragraph(rule, f"{hypothesis.id}: {hypothesis.title}"))
    if plan.benchmark:
        blocks += _describe_benchmark(plan, plan.benchmark)
    if plan.alignment:
        blocks += _describe_alignment(plan, plan.alignment)
    if plan.alignment or plan.release:
        blocks.append(Paragraph(describe_budget(plan), f"Budget ({basis} sensitivity)"))
    if release := plan.release:
        text = (
            f"Real queries are answered by {release.mechanism} among {release.n} candidates, with a "
            f"{release.head.kind} head on {release.head.encoder}. Nothing about those answers is in this report. "
            "If their ledger was charged under a larger total than this plan's, that total is the guarantee."
        )
        blocks.append(Paragraph(text, "Private release"))
    if units := list_work_units(plan):
        text = (
            f"The grid has {sum(len(unit.cell_ids) for unit in units):,} cells, and the first complete run counts. "
            f"Intervals are {thresholds.confidence * 100:g}%, with {thresholds.bootstrap_draws:,} bootstrap draws. "
            f"Holm's correction applies within each hypothesis at {thresholds.alpha:g}. Every split and resample "
            f"derives from seed {plan.seed}. All other analyses are descriptive."
        )
        blocks.append(Paragraph(text, "Inference"))
    return ReportSection(PLAN_SECTION_TITLE, [*blocks, *build_data_notices(plan)])


def _flatten_settings(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        for entry in value:
            yield (
                key,
                "; ".join(f"{name} = {text}" for name, text in _flatten_settings(entry) if text != "none"),
            )
    elif isinstance(value, dict):
        for name, child in value.items():
            yield from _flatten_settings(child, f"{key}.{name}" if key else name)
    else:
        yield key, _format_list(value) if isinstance(value, list) else str(value)


def append_sensitivity_basis(text: str, context: str, basis: SensitivityBasis) -> str:
    """Append `basis` to `text` if `context` mentions epsilon."""
    return f"{text} ({basis} sensitivity)" if "epsilon" in context else text


def build_settings_tables(plan: Plan, basis: SensitivityBasis) -> list[TableBlock]:
    """Tabulate every setting of `plan` and its pinned models, concepts and pools."""
    document = {key: value for key, value in to_document(plan).items() if key != "pins"}
    settings = (
        {"setting": key, "value": append_sensitivity_basis(text, key, basis)}
        for key, text in _flatten_settings(document)
    )
    pins = plan.pins
    return [
        build_table_block("plan-settings", "Every frozen setting", settings),
        build_table_block("plan-models", "Pinned models", pins.list_loaded_models()),
        build_table_block("plan-activations", "Pinned activation files", pins.imported),
        build_table_block(
            "plan-concepts", "Pinned concepts", convert_to_rows(pins.concepts, "path", "rewritten", "sources")
        ),
        build_table_block("plan-pools", "Pinned pools", convert_to_rows(pins.pools, "dev", "held_out")),
    ]
