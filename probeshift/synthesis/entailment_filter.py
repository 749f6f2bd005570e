"""Filtering of rewrites by mutual entailment with their sources."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from probeshift.data.concept import Concept
from probeshift.data.shifts import IN_DISTRIBUTION
from probeshift.errors import InputError
from probeshift.models.batching import ProgressCallback
from probeshift.models.checkpoints import run_with_checkpoint
from probeshift.models.entailment import EntailmentModel, TextPair
from probeshift.models.model_spec import ModelSpec
from probeshift.models.pinning import get_model_name

_PAIRS_PER_CHECKPOINT = 1024


@dataclass(frozen=True)
class FilterYield:
    """Counts of evaluated and accepted texts. The field names are `--json` keys."""

    concept: str
    shift: str
    label: str
    texts: int
    kept: int


class EntailmentFilter:
    """An entailment model with lazy loading and checkpointed results."""

    def __init__(self, model_spec: ModelSpec) -> None:
        self._model_spec = model_spec
        self.name = get_model_name(model_spec.pin)

    @cached_property
    def model(self) -> EntailmentModel:
        model_spec = self._model_spec
        return EntailmentModel(
            model_spec.pin, model_spec.locations, dtype=model_spec.dtype, device=model_spec.device
        )

    def evaluate_pairs(
        self, pairs: Sequence[TextPair], on_progress: ProgressCallback | None = None
    ) -> list[bool]:
        """Return whether the two texts of each pair entail each other."""

        def evaluate_chunk(chunk: Sequence[TextPair], start: int) -> list[bool]:
            on_chunk_progress = (
                (lambda completed, _: on_progress(start + completed, len(pairs))) if on_progress else None
            )
            return self.model.predict_mutual_entailment(chunk, on_chunk_progress)

        verdicts: list[bool] = []
        for start in range(0, len(pairs), _PAIRS_PER_CHECKPOINT):
            chunk = pairs[start : start + _PAIRS_PER_CHECKPOINT]
            verdicts += run_with_checkpoint(
                ["filter", self._model_spec.cache_key, chunk], partial(evaluate_chunk, chunk, start)
            )
        return verdicts


def filter_concepts(
    concepts: Sequence[Concept],
    entailment_filter: EntailmentFilter,
    exempt: Collection[str] = (),
    on_progress: ProgressCallback | None = None,
) -> list[Concept]:
    """Set `entailed` and `filtered_by` on every rewrite. Natural shifts have no source and are skipped.

    Args:
        concepts: The concepts to filter.
        entailment_filter: Evaluates each (source, rewrite) pair.
        exempt: Names of concepts to leave unchanged.
        on_progress: Called with (completed, total).

    Returns:
        The concepts with the same rows in the same order.

    Raises:
        InputError: An exempt name is unknown, or there are no rewrites.
    """
    if unknown_names := sorted(set(exempt) - {concept.name for concept in concepts}):
        raise InputError(f"There is no concept {unknown_names[0]} to exempt.", "Check its spelling.")
    rows = [list(concept.rows) for concept in concepts]
    pairs: dict[tuple[int, int], TextPair] = {}
    for concept_index, concept in enumerate(concepts):
        source_text_by_item = {row.item: row.text for row in concept.rows if row.shift == IN_DISTRIBUTION}
        for row_index, row in enumerate(concept.rows):
            if concept.name not in exempt and row.shift != IN_DISTRIBUTION and row.item is not None:
                pairs[concept_index, row_index] = source_text_by_item[row.item], row.text
    if not pairs:
        raise InputError(
            "There are no rewrites to filter.",
            "Link rewrites to their sources with an `item` column, or generate them with `probeshift data rewrite`.",
        )
    for (concept_index, row_index), verdict in zip(
        pairs, entailment_filter.evaluate_pairs(list(pairs.values()), on_progress), strict=True
    ):
        rows[concept_index][row_index] = rows[concept_index][row_index]._replace(
            entailed=verdict, filtered_by=entailment_filter.name
        )
    return [
        Concept(concept.name, tuple(concept_rows))
        for concept, concept_rows in zip(concepts, rows, strict=True)
    ]


def compute_filter_yields(concepts: Sequence[Concept]) -> list[FilterYield]:
    """Return the yield per concept, shift and label. Unequal yields change a shift's class balance."""
    total_counts: Counter[tuple[str, str, str]] = Counter()
    kept_counts = total_counts.copy()
    for concept in concepts:
        for row in concept.rows:
            if row.entailed is not None:
                total_counts[concept.name, row.shift, row.label] += 1
                kept_counts[concept.name, row.shift, row.label] += row.entailed
    return [FilterYield(*key, texts=total_counts[key], kept=kept_counts[key]) for key in sorted(total_counts)]
