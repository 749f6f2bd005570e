"""Shift generation: up to three drafts per text, keeping the first that is valid and entailed."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from probeshift.data.concept import Concept, ConceptRow
from probeshift.data.groups import get_default_group, normalize_text
from probeshift.data.reasoning import strip_reasoning
from probeshift.data.shifts import IN_DISTRIBUTION
from probeshift.digest import compute_digest
from probeshift.errors import InputError
from probeshift.models.batching import ProgressCallback
from probeshift.synthesis.entailment_filter import EntailmentFilter, FilterYield
from probeshift.synthesis.rewrite_journal import RewriteDraft, RewriteJournal
from probeshift.synthesis.rewrite_rules import RewriteSpec, strip_preamble_and_quotes

MAX_DRAFT_ATTEMPTS = 3


class Rewriter(Protocol):
    cache_key: list[str | int]
    """The settings that determine its replies."""

    def generate_drafts(
        self, prompts: Mapping[str, str], journal: RewriteJournal, on_reply: Callable[[int], None]
    ) -> None:
        """Append a draft to `journal` for each request in `prompts` that has none.

        Args:
            prompts: The prompt by request digest.
            journal: Stores drafts and charges.
            on_reply: Called with the number of requests that have a draft.
        """


@dataclass(frozen=True)
class RewriteSettings:
    shifts: Sequence[str]
    concept_description: str | None = None
    """The property to preserve. Defaults to the concept's name."""
    seed: int = 0


@dataclass(frozen=True)
class RewriteResult:
    concepts: list[Concept]
    yields: list[FilterYield]
    draft_counts: dict[str, int]
    """The number of drafts per outcome: `kept`, or a rejection reason."""
    total_cost: float


@dataclass
class _RewriteTask:
    """One source text under one shift."""

    concept: str
    source: ConceptRow
    spec: RewriteSpec
    prompt: str
    rewrite: str | None = None
    is_accepted: bool = False


@dataclass
class RewriteJob:
    """A rewriting job. Construction validates `settings`, before any model is loaded or billed."""

    concepts: Sequence[Concept]
    settings: RewriteSettings
    _outcome_counts: Counter[str] = field(default_factory=Counter, init=False)

    def __post_init__(self) -> None:
        specs = {spec.shift: spec for spec in map(RewriteSpec.from_name, self.settings.shifts)}
        self.concepts = [_assign_unique_items(concept) for concept in self.concepts]
        self._tasks: list[_RewriteTask] = []
        for concept in self.concepts:
            if existing_shifts := sorted(specs.keys() & {row.shift for row in concept.rows}):
                raise InputError(
                    f"{concept.name} already has the shift {existing_shifts[0]}.",
                    "Choose other shifts with --make.",
                )
            description = self.settings.concept_description or concept.name.replace("_", " ")
            self._tasks += [
                _RewriteTask(concept.name, row, spec, spec.build_prompt(row.text, description))
                for row in concept.rows
                if row.shift == IN_DISTRIBUTION
                for spec in specs.values()
            ]
        self._seen_texts = {
            (concept.name, normalize_text(row.text)) for concept in self.concepts for row in concept.rows
        }

    def generate_rewrites(
        self,
        rewriter: Rewriter,
        entailment_filter: EntailmentFilter,
        journal: RewriteJournal,
        on_progress: ProgressCallback,
    ) -> RewriteResult:
        """Generate and filter drafts, retrying only the texts without an accepted rewrite.

        Args:
            rewriter: Generates the drafts.
            entailment_filter: Accepts or rejects each valid draft.
            journal: Caches drafts across resumes.
            on_progress: Called with (completed, upper bound on the total).

        Returns:
            The extended concepts, yields, draft counts and total cost.

        Raises:
            IncompleteError: The rewriter reached its spending cap or retry limit.
        """
        _ = entailment_filter.model  # Load the filter before any billed request.
        completed_count = 0
        for attempt in range(MAX_DRAFT_ATTEMPTS):
            tasks = [task for task in self._tasks if not task.is_accepted]
            requests = [
                compute_digest([rewriter.cache_key, str(self.settings.seed), attempt, task.prompt])
                for task in tasks
            ]
            prompts = {request: task.prompt for request, task in zip(requests, tasks, strict=True)}
            max_count = completed_count + len(prompts) * (MAX_DRAFT_ATTEMPTS - attempt)
            rewriter.generate_drafts(
                prompts, journal, _offset_progress(completed_count, max_count, on_progress)
            )
            completed_count += len(prompts)
            self._evaluate_drafts(tasks, [journal.drafts[request] for request in requests], entailment_filter)
        on_progress(completed_count, completed_count)
        concepts = [self._append_rewrites(concept, entailment_filter.name) for concept in self.concepts]
        return RewriteResult(
            concepts, self._compute_yields(), dict(self._outcome_counts.most_common()), journal.total_cost
        )

    def _evaluate_drafts(
        self, tasks: list[_RewriteTask], drafts: list[RewriteDraft], entailment_filter: EntailmentFilter
    ) -> None:
        valid_drafts = []
        for task, draft in zip(tasks, drafts, strict=True):
            text = strip_preamble_and_quotes(strip_reasoning(draft.text), task.source.text)
            rejection_reason = draft.flaw or task.spec.get_rejection_reason(task.source.text, text)
            if rejection_reason is None and (task.concept, normalize_text(text)) in self._seen_texts:
                rejection_reason = "copy"
            if rejection_reason:
                self._outcome_counts[rejection_reason] += 1
            else:
                # Duplicate texts would merge their items into one group, or have conflicting labels.
                self._seen_texts.add((task.concept, normalize_text(text)))
                valid_drafts.append((task, text))
        verdicts = entailment_filter.evaluate_pairs([(task.source.text, text) for task, text in valid_drafts])
        for (task, text), entailed in zip(valid_drafts, verdicts, strict=True):
            self._outcome_counts["kept" if entailed else "not entailed"] += 1
            task.rewrite, task.is_accepted = text, entailed

    def _append_rewrites(self, concept: Concept, filtered_by: str) -> Concept:
        """Append the rewrites, including those marked as not entailed, so that a study can report the yield."""
        rewrites = [
            task.source._replace(
                text=task.rewrite, shift=task.spec.shift, entailed=task.is_accepted, filtered_by=filtered_by
            )
            for task in self._tasks
            if task.concept == concept.name and task.rewrite is not None
        ]
        return Concept(concept.name, (*concept.rows, *rewrites))

    def _compute_yields(self) -> list[FilterYield]:
        keys = [(task.concept, task.spec.shift, task.source.label) for task in self._tasks]
        kept_counts = Counter(key for key, task in zip(keys, self._tasks, strict=True) if task.is_accepted)
        return [
            FilterYield(*key, texts=text_count, kept=kept_counts[key])
            for key, text_count in sorted(Counter(keys).items())
        ]


def _offset_progress(start: int, total: int, on_progress: ProgressCallback) -> Callable[[int], None]:
    return lambda completed: on_progress(start + completed, total)


def _assign_unique_items(concept: Concept) -> Concept:
    """Assign a unique item to each source row, without changing groups."""
    item_counts = Counter(row.item for row in concept.rows if row.shift == IN_DISTRIBUTION)
    rows = list(concept.rows)
    for index, row in enumerate(rows):
        if row.shift == IN_DISTRIBUTION and (row.item is None or item_counts[row.item] > 1):
            item = get_default_group(None, index)
            while item in item_counts:
                item += "+"
            rows[index] = row._replace(item=item)
    return Concept(concept.name, tuple(rows))
