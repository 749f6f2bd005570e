"""Checks that pinned models can run, made before a plan is frozen. Tested architectures need no weights."""

import sys
from collections.abc import Iterable

from probeshift.data.locations import DataLocations
from probeshift.models.architectures import get_entailment_index
from probeshift.models.cache import ModelInput, may_contain_special_token
from probeshift.models.config import ActivationSettings, ModelPin
from probeshift.models.pinning import read_architecture, resolve_model_directory
lazy from probeshift.models.entailment import EntailmentModel
lazy from probeshift.models.extraction import ActivationExtractor
lazy from probeshift.models.loading import load_tokenizer
lazy from probeshift.models.tokenization import InputTokenizer


def validate_probed_model(
    pin: ModelPin, settings: ActivationSettings, texts: Iterable[ModelInput], locations: DataLocations
) -> None:
    """Require that a model can be probed on `texts`. An untested architecture is downloaded and run once.

    Args:
        pin: A result of `pin_probed_model`.
        settings: The layers, poolings and treatment of special tokens.
        texts: The texts and conversations that the model will read.
        locations: Resolves the path of a local model.

    Raises:
        InputError: If the model does not run, or cannot read a text or conversation under `settings`.
    """
    poolings = settings.list_poolings()
    texts_to_check = [
        text
        for text in texts
        if not isinstance(text, str)
        or "assistant_mean" in poolings
        or (settings.special_tokens == "stop" and may_contain_special_token(text))
    ]
    if texts_to_check:
        tokenizer = load_tokenizer(resolve_model_directory(pin, locations, needs_weights=False))
        InputTokenizer(pin.id, tokenizer).tokenize_inputs(
            texts_to_check, poolings, settings.special_tokens, settings.max_tokens, sys.maxsize
        )
    if not read_architecture(pin, locations).is_tested("extraction"):
        directory = resolve_model_directory(pin, locations)
        ActivationExtractor(pin, directory, settings.list_layers(pin)[-1], settings.dtype, "cpu")


def validate_entailment_model(pin: ModelPin, locations: DataLocations) -> None:
    """Raise `InputError` unless `pin` is an entailment model that runs. An untested architecture is run once."""
    architecture = read_architecture(pin, locations)
    get_entailment_index(pin.id, architecture.config.get("id2label") or {})
    if not architecture.is_tested("classification"):
        EntailmentModel(pin, locations, device="cpu").predict_entailment([("It rained.", "It was wet.")])
