"""Adding one reward model's scores to a pool."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from probeshift.data.pool import TRAIN_SPLIT
from probeshift.data.pool_rows import PoolRow
from probeshift.data.row import parse_text
from probeshift.endpoint.model import EndpointModel
from probeshift.errors import InputError
from probeshift.models.batching import ProgressCallback
from probeshift.models.checkpoints import run_with_checkpoint
from probeshift.models.model_spec import ModelSpec
from probeshift.models.reward_models import PromptReplyPair, RewardModel
from probeshift.serving.config import HeadParameters
from probeshift.serving.heads import HeadScorer, RewardHead
from probeshift.serving.sensitivity import compute_public_bound, compute_raw_sensitivity
from probeshift.stats.seeds import derive_seed
lazy from probeshift.synthesis.endpoint_scoring import EndpointRewardModel

NOISE_DRAW_COUNT = 8
_DECIMALS = 5
_CANDIDATES_PER_CHUNK = 4096

CandidateRecord = dict[str, Any]


@dataclass
class ScoringSummary:
    candidates: int
    truncated: int = 0
    """Candidates that were truncated to the reward model's context."""
    marked_train: int = 0
    """Prompts that the head was trained on, which studies exclude."""


class PoolScorer:
    """Adds scores to a pool as its rows are read, so memory use does not grow with the number of prompts.

    Args:
        read_rows: Reads the pool. It is called once to validate, and once to score.
        name: The key of the new scores.
        on_progress: Called with (completed, total).

    Raises:
        InputError: A text is missing, or `name` is already in use.
    """

    def __init__(
        self, read_rows: Callable[[], Iterable[PoolRow]], name: str, on_progress: ProgressCallback
    ) -> None:
        self.summary = ScoringSummary(_validate_and_count_candidates(read_rows(), name))
        self._read_rows = read_rows
        self._name = name
        self._on_progress = on_progress

    def score_with_model(self, model: ModelSpec | EndpointModel, label: str | None) -> Iterator[PoolRow]:
        """Score every candidate with a sequence-classification model.

        Args:
            model: The reward model.
            label: A classifier's label for a good reply.

        Yields:
            The scored rows, in input order.
        """
        reward_model: RewardModel | EndpointRewardModel
        if isinstance(model, EndpointModel):
            reward_model = EndpointRewardModel(model, label)
            cache_key, provenance = reward_model.cache_key, model.provenance
        else:
            model = model.resolve_checkpoint_dtype()
            reward_model = RewardModel(
                model.pin,
                model.locations,
                dtype=model.dtype,
                device=model.device,
                label=label,
                trust_remote_code=model.trust_remote_code,
            )
            cache_key, provenance = model.cache_key, model.provenance

        def score_chunk(candidates: list[CandidateRecord], pairs: list[PromptReplyPair]) -> None:
            checkpoint_key = ["scores", cache_key, label, pairs]
            scores: Sequence[tuple[float, bool]] = run_with_checkpoint(
                checkpoint_key, lambda: reward_model.score_replies(pairs)
            )
            for candidate, (value, is_truncated) in zip(candidates, scores, strict=True):
                _set_nested_value(candidate, "scores", self._name, round(value, _DECIMALS))
                self.summary.truncated += is_truncated

        for row in self._score_rows(score_chunk):
            _set_nested_value(
                row, "scored_with", self._name, provenance | ({"label": label} if label else {})
            )
            yield row

    def score_with_head(self, head: RewardHead, device: str | None) -> Iterator[PoolRow]:
        """Score every candidate with a public head, and mark its training prompts as `train`.

        Under weights w + tau z, a candidate's score is r + tau (z . features). `NOISE_DRAW_COUNT` draws of
        that product are stored, so a study can simulate output perturbation for any tau without the encoder.

        Args:
            head: The public head.
            device: The device for the encoder.

        Yields:
            The scored rows, in input order.
        """
        name, scorer = self._name, HeadScorer(head, device)
        rng = np.random.RandomState(derive_seed("output perturbation"))
        draws = rng.standard_normal((len(head.center), NOISE_DRAW_COUNT))

        def score_chunk(candidates: list[CandidateRecord], pairs: list[PromptReplyPair]) -> None:
            features = scorer.compute_features(pairs)
            scores, noise = (
                values.round(_DECIMALS).tolist()
                for values in (head.compute_raw_scores(features), features @ draws)
            )
            for candidate, score, projections in zip(candidates, scores, noise, strict=True):
                _set_nested_value(candidate, "scores", name, score)
                if not head.parameters.shards:
                    _set_nested_value(candidate, "noise", name, projections)

        guarantees, record = (
            _serialize_guarantees(head.parameters),
            head.parameters.model_dump(exclude_none=True),
        )
        for row in self._score_rows(score_chunk):
            _set_nested_value(row, "heads", name, guarantees)
            _set_nested_value(row, "scored_with", name, record)
            if head.was_trained_on(row["prompt"]):
                row["split"] = TRAIN_SPLIT
                self.summary.marked_train += 1
            yield row

    def _score_rows(
        self, score_chunk: Callable[[list[CandidateRecord], list[PromptReplyPair]], None]
    ) -> Iterator[PoolRow]:
        """Call `score_chunk` on consecutive chunks of candidates, and yield each row once it is complete."""
        pending_rows: list[PoolRow] = []
        candidates: list[CandidateRecord] = []
        pairs: list[PromptReplyPair] = []
        completed_count = 0
        self._on_progress(0, self.summary.candidates)
        for row in self._read_rows():
            for candidate in row["candidates"]:
                candidates.append(candidate)
                pairs.append((row["prompt"], parse_text(candidate["text"]) or ""))
                completed_count += 1
                if len(pairs) == _CANDIDATES_PER_CHUNK or completed_count == self.summary.candidates:
                    score_chunk(candidates, pairs)
                    self._on_progress(completed_count, self.summary.candidates)
                    yield from pending_rows
                    pending_rows, candidates, pairs = [], [], []
            pending_rows.append(row)
        yield from pending_rows


def _serialize_guarantees(head: HeadParameters) -> dict[str, Any]:
    """Return the `HeadGuarantees` fields: `replace` neighbors if linear, `add_remove` if sharded."""
    if head.shards:
        return {"raw_sensitivity": 1 / head.shards, "weight_sensitivity": None, "bounds": [0.0, 1.0]}
    # Features have norm at most 1, so the weights' sensitivity is also the scores'.
    sensitivity, bound = compute_raw_sensitivity(head), compute_public_bound(head)
    return {"raw_sensitivity": sensitivity, "weight_sensitivity": sensitivity, "bounds": [-bound, bound]}


def _validate_and_count_candidates(rows: Iterable[PoolRow], name: str) -> int:
    """Check that every candidate can be scored under `name`, and return their count."""
    candidate_count = 0
    for row in rows:
        candidate_count += len(row["candidates"])
        if not row.get("prompt"):
            raise InputError(f"Prompt {row['id']} has no text.", "A reward model needs prompts and replies.")
        if not isinstance(row.get("scored_with") or {}, dict):
            raise InputError(f"Prompt {row['id']} has a `scored_with` that is not an object.", "Rename it.")
        for candidate_number, candidate in enumerate(row["candidates"], 1):
            location = f"Candidate {candidate_number} of prompt {row['id']}"
            if not isinstance(candidate.get("text"), str | int | float):
                raise InputError(f"{location} has no text.", "A reward model needs prompts and replies.")
            if not all(isinstance(candidate.get(key) or {}, dict) for key in ("scores", "noise")):
                raise InputError(f"{location} has `scores` or `noise` that is not an object.", "Remove it.")
            if name in (candidate.get("scores") or {}):
                raise InputError(f"{location} already has a score from {name}.", "Choose another --name.")
    return candidate_count


def _set_nested_value(record: dict[str, Any], key: str, name: str, value: Any) -> None:
    record[key] = (record.get(key) or {}) | {name: value}
