"""The automatic part of H5: an entailment model judges a seeded sample of rewrites against their sources."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from probeshift.data.concept import Concept
from probeshift.data.shifts import IN_DISTRIBUTION, get_shift_type
from probeshift.experiments.probe_stability.grid import EntailmentWorkUnit, list_judged_concepts
from probeshift.experiments.probe_stability.plan_view import BenchmarkPlan
from probeshift.experiments.probe_stability.records import EntailmentJudgment, EntailmentRow
from probeshift.stats.seeds import derive_seed

type EntailmentJudge = Callable[[Sequence[tuple[str, str]]], list[bool]]


class _Rewrite(NamedTuple):
    concept: str
    item: str
    shift: str
    source_text: str
    text: str
    is_filtered_out: bool


def _list_rewrites(name: str, concept: Concept, shift_type: str) -> list[_Rewrite]:
    source_texts = {row.item: row.text for row in concept.rows if row.shift == IN_DISTRIBUTION}
    return [
        _Rewrite(name, row.item, row.shift, source_texts[row.item], row.text, row.entailed is False)
        for row in concept.rows
        if row.item is not None and get_shift_type(row.shift) == shift_type
    ]


def judge_rewrites(
    plan: BenchmarkPlan, unit: EntailmentWorkUnit, concepts: Mapping[str, Concept], judge: EntailmentJudge
) -> EntailmentRow:
    """Judge up to `hypotheses.h5.sample` rewrites of one shift type.

    Args:
        plan: The frozen plan.
        unit: The shift type to judge.
        concepts: The plan's concepts by name.
        judge: Returns, for each (source, rewrite) pair, whether the two texts entail each other.

    Returns:
        The row. Its judgments are in random order, so every prefix is also a random sample.
    """
    rewrites = [
        rewrite
        for pin in list_judged_concepts(plan.pins.concepts, plan.hypotheses.h5.exempt)
        for rewrite in _list_rewrites(pin.name, concepts[pin.name], unit.shift_type)
    ]
    retained = sorted(
        (rewrite for rewrite in rewrites if not rewrite.is_filtered_out),
        key=lambda rewrite: derive_seed(plan.seed, "h5", rewrite.concept, rewrite.item, rewrite.shift),
    )
    sample = retained[: plan.hypotheses.h5.sample]
    predictions = judge([(rewrite.source_text, rewrite.text) for rewrite in sample])
    return EntailmentRow(
        cell=unit.id,
        shift_type=unit.shift_type,
        rewrites=len(rewrites),
        kept=len(retained),
        judgements=[
            EntailmentJudgment(
                concept=rewrite.concept, item=rewrite.item, shift=rewrite.shift, entailed=entailed
            )
            for rewrite, entailed in zip(sample, predictions, strict=True)
        ],
    )
