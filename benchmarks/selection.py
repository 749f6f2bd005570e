"""A private selection at n = 16, including its durable ledger, against scoring its candidates."""

import tempfile
import uuid
from pathlib import Path

import numpy as np

from benchmarks.timing import SpeedComparison, measure_time
from probeshift.data.concepts import read_concepts
from probeshift.data.locations import DataLocations
from probeshift.data.preferences import PreferencePair
from probeshift.data.sources import ConceptSource
from probeshift.models.model_spec import ModelSpec
from probeshift.privacy.budget import Budget
from probeshift.privacy.config import PrivacySettings
from probeshift.privacy.ledger import OpenEvent
from probeshift.privacy.mechanism import MECHANISMS
from probeshift.privacy.replay import replay
from probeshift.privacy.shared_ledger import SharedLedger
from probeshift.serving.head_training import HeadTrainingConfig, train_private_head
from probeshift.serving.heads import HeadScorer, load_private_head
from probeshift.serving.selector import BudgetedSelector
from probeshift.serving.state import PrivateState
from probeshift.synthesis.word_problems import generate_word_problems

ENCODERS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"]
CANDIDATE_COUNT = 16


def run_benchmark(large: bool) -> list[SpeedComparison]:
    """Use one-sentence replies, where selection's relative cost is highest, or four sentences if `large`."""
    [concept] = read_concepts(ConceptSource(path="builtin:causality"), DataLocations(Path.cwd()))
    sentences = [row.text for row in concept.rows if row.shift == "length"]
    rng = np.random.RandomState(0)
    queries = {
        task["prompt"]: [" ".join(rng.choice(sentences, 4 if large else 1)) for _ in range(CANDIDATE_COUNT)]
        for task in generate_word_problems(40 if large else 12, seed=2)
    }
    with tempfile.TemporaryDirectory() as directory:
        return [
            comparison
            for index, encoder in enumerate(ENCODERS)
            for comparison in compare_with_scoring(encoder, queries, Path(directory, str(index)))
        ]


def compare_with_scoring(
    encoder: str, queries: dict[str, list[str]], directory: Path
) -> list[SpeedComparison]:
    model, state = ModelSpec(encoder, device="cpu"), PrivateState(directory)
    pairs = [PreferencePair(prompt, *replies[:2]) for prompt, replies in queries.items()]
    reference = [("", reply) for replies in list(queries.values())[:2] for reply in replies]
    head = load_private_head(
        train_private_head(pairs, HeadTrainingConfig(model, unit="pair", reference_replies=reference), state),
        state,
    )
    scorer = HeadScorer(head, "cpu")
    scorer.compute_features(reference)

    def score_queries() -> dict[str, dict[str, float]]:
        return {
            prompt: dict(
                zip(
                    replies,
                    head.compute_rewards(scorer.compute_features([(prompt, reply) for reply in replies])),
                    strict=True,
                )
            )
            for prompt, replies in queries.items()
        }

    scoring_seconds, rewards = measure_time(score_queries)
    privacy, comparisons = PrivacySettings(epsilon=10_000.0), []
    for name in MECHANISMS.list_names():
        mechanism = privacy.build_mechanism(name, CANDIDATE_COUNT)
        ledger = directory / f"{name}.jsonl"
        open_event = OpenEvent.from_settings(privacy, name, simulated=False)
        shared_ledger = SharedLedger(ledger, open_event)
        shared_ledger.create_file()
        selector = BudgetedSelector(
            shared_ledger,
            Budget(shared_ledger, mechanism, privacy.get_max_query_epsilon(name)),
            lambda prompt, replies: [rewards[prompt][reply] for reply in replies],
            n=CANDIDATE_COUNT,
            reward_max=1,
        )

        def answer_queries(selector: BudgetedSelector = selector) -> None:
            for prompt, replies in queries.items():
                selector.answer(prompt, replies, uuid.uuid4().hex)

        selection_seconds, _ = measure_time(answer_queries, repeats=3)
        [replayed] = replay(ledger.read_bytes().splitlines())
        assert (
            replayed.budget_status
            and replayed.budget_status.answered == 3 * len(queries)
            and not replayed.issues
        )
        description = f"{name} with its ledger against scoring with {encoder.split('/')[1]} ({model.dtype})"
        comparisons.append(
            SpeedComparison(description, scoring_seconds, selection_seconds, "every charge replays")
        )
    return comparisons
