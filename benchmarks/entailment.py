"""The entailment filter against a plain batched transformers loop."""

import random
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.texts import load_builtin_concepts
from benchmarks.timing import SpeedComparison, measure_interleaved
from probeshift.cli.shifts import DEFAULT_FILTER_MODEL
from probeshift.data.locations import DataLocations
from probeshift.models.devices import get_fastest_dtype
from probeshift.models.entailment import EntailmentModel, TextPair
from probeshift.models.pinning import pin_model, resolve_model_directory

BASELINE_BATCH_SIZE = 32


@torch.inference_mode()
def predict_with_baseline(model, tokenizer, pairs: list[TextPair]) -> list[bool]:
    """Return whether the texts of each of `pairs` entail each other, in fixed-size batches."""

    def predict_entailment(pairs: list[TextPair]) -> torch.Tensor:
        batches = (
            pairs[start : start + BASELINE_BATCH_SIZE] for start in range(0, len(pairs), BASELINE_BATCH_SIZE)
        )
        logits = [model(**tokenizer(batch, padding=True, return_tensors="pt")).logits for batch in batches]
        return torch.cat(logits).argmax(1) == model.config.label2id["entailment"]

    return (
        predict_entailment(pairs) & predict_entailment([(second, first) for first, second in pairs])
    ).tolist()


def run_benchmark(large: bool) -> list[SpeedComparison]:
    """Time both filters on 96 pairs, or 512 if `large`; raise AssertionError below 98% agreement."""
    pairs = []
    for concept in load_builtin_concepts():
        sources = {row.item: row.text for row in concept.rows if row.shift == "none"}
        if concept.name != "language_id":
            pairs += [(sources[row.item], row.text) for row in concept.rows if row.shift != "none"]
    pairs = random.Random(0).sample(pairs, 512 if large else 96)
    locations = DataLocations(Path.cwd())
    pin = pin_model(DEFAULT_FILTER_MODEL, locations)
    model_directory = resolve_model_directory(pin, locations)
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    comparisons = []
    for dtype in dict.fromkeys(["float32", get_fastest_dtype("cpu")]):
        baseline_model = AutoModelForSequenceClassification.from_pretrained(
            model_directory, dtype=getattr(torch, dtype)
        )
        entailment_model = EntailmentModel(pin, locations, dtype=dtype, device="cpu")
        predict_with_baseline(baseline_model, tokenizer, pairs[:1])
        entailment_model.predict_mutual_entailment(pairs[:1])
        (baseline_seconds, expected), (seconds, actual) = measure_interleaved(
            partial(predict_with_baseline, baseline_model, tokenizer, pairs),
            partial(entailment_model.predict_mutual_entailment, pairs),
            rounds=2,
        )
        match_count = sum(left == right for left, right in zip(actual, expected, strict=True))
        if match_count < 0.98 * len(pairs):
            raise AssertionError(f"Only {match_count} of {len(pairs)} predictions agree in {dtype}")
        description = f"Entailment filter, {len(pairs)} pairs, {dtype}: baseline loop"
        comparisons.append(
            SpeedComparison(
                description, baseline_seconds, seconds, f"{match_count} of {len(pairs)} predictions equal"
            )
        )
    return comparisons
