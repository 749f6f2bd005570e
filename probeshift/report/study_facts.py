"""What each experiment studied: its data, their labels' origin, its models and its mean measurements."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from probeshift.data.pins import ConceptPin, PoolPin
from probeshift.data.sources import BUILTIN_PREFIX, HUB_PREFIX
from probeshift.experiments.private_best_of_n.analysis.summary import AlignmentSummary
from probeshift.experiments.probe_stability.analysis.summary import BenchmarkSummary
from probeshift.experiments.probe_stability.report.summary_tables import list_varying_site_columns
from probeshift.experiments.verdict_table import format_estimate
from probeshift.plan.schema import Plan
from probeshift.text import pluralize

type Fact = tuple[str, str]
"""A label and its text."""

_MAX_LISTED_NAMES = 9


def _format_names(names: Iterable[object]) -> str:
    distinct = list(map(str, dict.fromkeys(names)))
    omitted_count = len(distinct) - _MAX_LISTED_NAMES
    return ", ".join(distinct[:_MAX_LISTED_NAMES]) + (
        f" and {omitted_count} more" if omitted_count > 0 else ""
    )


def _describe_labels(pins: Sequence[ConceptPin] | Sequence[PoolPin], noun: str, builtin_origin: str) -> str:
    """Describe the source of the labels. Only the origin of built-in labels is known."""
    builtin_count = sum(pin.path.startswith(BUILTIN_PREFIX) for pin in pins)
    hub_paths = [pin.path for pin in pins if pin.path.startswith(HUB_PREFIX)]
    sentences = (
        [f"{pluralize(builtin_count, f'built-in {noun}')}: {builtin_origin}."] if builtin_count else []
    )
    if hub_paths:
        sentences.append(f"{pluralize(len(hub_paths), noun)}: as published in {_format_names(hub_paths)}.")
    if file_count := len(pins) - builtin_count - len(hub_paths):
        sentences.append(
            f"{pluralize(file_count, noun)}: from the authors' files; the annotator is not recorded."
        )
    return " ".join(sentences)


def _format_mean(values: Iterable[float | None]) -> str:
    measured = [value for value in values if value is not None]
    return format_estimate(fmean(measured)) if measured else "not measurable"


def list_benchmark_facts(plan: Plan, summary: BenchmarkSummary) -> list[Fact]:
    """Describe the probe benchmark of `plan`. The means are over the held-out cells of `summary`."""
    assert plan.benchmark is not None
    concepts = plan.pins.concepts
    families = [pin.get_family() for pin in concepts if pin.role == "held_out"]
    family_note = f", in {len(set(families))} families" if len(set(families)) < len(families) else ""
    shifts = _format_names(sorted({shift for pin in concepts for shift in pin.shifts})) or "none"
    models = plan.pins.describe_probed_models()
    cells = [cell for cell in summary.cells if cell.role == "held_out"]
    site_note = " of all layers and poolings" if list_varying_site_columns(cells) else ""
    return [
        (
            "Data",
            f"{pluralize(len(concepts), 'concept')} ({len(families)} held out{family_note}), "
            f"{pluralize(sum(pin.rows for pin in concepts), 'row')}. Shifts: {shifts}.",
        ),
        (
            "Labels",
            _describe_labels(concepts, "concept", "model-written and model-labelled, checked by no person"),
        ),
        ("Models", f"{_format_names(models)}."),
        (
            "Probes",
            f"{_format_names(plan.benchmark.estimators)}, with "
            f"{_format_names(plan.benchmark.activations.list_poolings())} pooling, "
            f"over {pluralize(plan.benchmark.seeds, 'seed')}.",
        ),
        (
            "Means",
            f"In-distribution accuracy {_format_mean(cell.id_accuracy for cell in cells)}, "
            f"drop under shift {_format_mean(cell.accuracy_drop for cell in cells)}, "
            f"rotation {_format_mean(cell.rotation for cell in cells)}, over {pluralize(len(cells), 'held-out cell')}"
            f"{site_note}.",
        ),
    ]


def list_alignment_facts(plan: Plan, summary: AlignmentSummary) -> list[Fact]:
    """Describe the pools, reward models and budget of the alignment experiment of `plan`."""
    pools, budget = plan.pins.pools, summary.budget
    pool_texts = []
    for pin in pools:
        text = f"{pin.name}: {len(pin.held_out):,} held-out and {pluralize(len(pin.dev), 'dev prompt')}"
        if scaling := next((row for row in summary.scaling if row.pool == pin.name and not row.reason), None):
            text += (
                f", at least {pluralize(scaling.smallest_pool, 'candidate')} each, "
                f"base accuracy {format_estimate(scaling.base_accuracy)}"
            )
        pool_texts.append(f"{text}.")
    origin = "model-written answers, graded by a program, with reward heads trained on synthetic preferences"
    return [
        ("Data", " ".join(pool_texts)),
        ("Labels", _describe_labels(pools, "pool", origin)),
        ("Rewards", f"{_format_names(name for pin in pools for name in pin.reward_models)}."),
        (
            "Budget",
            f"Epsilon {budget.epsilon:g} under {budget.rule}, at sensitivity {budget.sensitivity:g} "
            f"({budget.sensitivity_basis}). {budget.notice}",
        ),
    ]
