"""Entailment between pairs of texts, predicted by a natural language inference (NLI) model."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from probeshift.data.locations import DataLocations
from probeshift.errors import InputError
from probeshift.models.architectures import Architecture, get_entailment_index
from probeshift.models.batching import (
    ProgressCallback,
    build_length_batches,
    collect_in_row_order,
    get_token_budget,
    pad_right,
)
from probeshift.models.config import Dtype, ModelPin
from probeshift.models.devices import select_device
from probeshift.models.loading import get_max_input_length, load_config, load_model, load_tokenizer
from probeshift.models.optimizations.replica_pool import ModelReplicaPool
from probeshift.models.pinning import get_model_name, resolve_model_directory

TextPair = tuple[str, str]


class EntailmentModel:
    """A sequence classifier that has an `entailment` label."""

    def __init__(
        self, pin: ModelPin, locations: DataLocations, *, dtype: Dtype = "float32", device: str | None = None
    ) -> None:
        self.name = get_model_name(pin)
        self._device = select_device(device)
        model_directory = resolve_model_directory(pin, locations)
        config = load_config(model_directory)
        self._entailment_index = get_entailment_index(pin.id, config.id2label)
        self._tokenizer = load_tokenizer(model_directory)
        model = load_model(
            AutoModelForSequenceClassification, model_directory, dtype=dtype, device=self._device
        )
        self._max_length = get_max_input_length(model, self._tokenizer)
        architecture = Architecture(config.to_dict())
        self._token_budget = get_token_budget(self._device) if architecture.supports_padded_batches else 0
        self._replica_pool = ModelReplicaPool(model, is_tested=architecture.is_tested("classification"))

    def predict_mutual_entailment(
        self, pairs: Sequence[TextPair], on_progress: ProgressCallback | None = None
    ) -> list[bool]:
        """Predict entailment in both directions. The reverse runs only for pairs that pass forward.

        Args:
            pairs: The text pairs.
            on_progress: Called with the completed and total pair counts.

        Returns:
            For each pair, whether each text entails the other.
        """

        def build_progress_callback(offset: int) -> ProgressCallback | None:
            if on_progress is None:
                return None
            return lambda completed, total: on_progress(
                (offset + completed * len(pairs) // total) // 2, len(pairs)
            )

        predictions = self.predict_entailment(pairs, build_progress_callback(0))
        entailed_rows = [row for row, is_entailed in enumerate(predictions) if is_entailed]
        reversed_pairs = [(pairs[row][1], pairs[row][0]) for row in entailed_rows]
        for row, is_entailed in zip(
            entailed_rows,
            self.predict_entailment(reversed_pairs, build_progress_callback(len(pairs))),
            strict=True,
        ):
            predictions[row] = is_entailed
        return predictions

    def predict_entailment(
        self, pairs: Sequence[TextPair], on_progress: ProgressCallback | None = None
    ) -> list[bool]:
        """Predict entailment in one direction.

        Args:
            pairs: (premise, hypothesis) pairs.
            on_progress: Called after each batch.

        Returns:
            For each pair, whether entailment is the most probable label. A pair over the context length is
            False, because a prediction on a truncated pair would not cover the whole text.

        Raises:
            InputError: If a logit is not finite.
        """
        if not pairs:
            return []
        premises, hypotheses = map(list, zip(*pairs, strict=True))
        encoded = self._tokenizer(premises, hypotheses, split_special_tokens=True, verbose=False)
        valid_rows = [row for row, ids in enumerate(encoded["input_ids"]) if len(ids) <= self._max_length]

        @torch.inference_mode()
        def classify_batch(model: Any, batch: list[int]) -> list[bool]:
            pad_values = {"input_ids": self._tokenizer.pad_token_id or 0}
            inputs = {
                key: pad_right(
                    [rows[valid_rows[index]] for index in batch], pad_values.get(key, 0), self._device
                )
                for key, rows in encoded.items()
            }
            logits = model(**inputs)[0]
            if not logits.isfinite().all():
                raise InputError(f"{self.name} gave scores that are not finite.", "Run it in float32.")
            return list((logits.argmax(dim=-1) == self._entailment_index).tolist())

        lengths = [len(encoded["input_ids"][row]) for row in valid_rows]
        batches = build_length_batches(lengths, self._token_budget)
        valid_predictions = collect_in_row_order(
            self._replica_pool.run_batches(classify_batch, batches), len(lengths), on_progress
        )
        predictions = dict(zip(valid_rows, valid_predictions, strict=True))
        return [predictions.get(row, False) for row in range(len(pairs))]
