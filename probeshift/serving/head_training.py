"""Training and storage of public and private reward heads."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from probeshift.data.concepts import read_concepts
from probeshift.data.locations import list_builtin_files
from probeshift.data.preferences import PreferencePair
from probeshift.data.sources import BUILTIN_PREFIX, EXTERNAL_PREFIX, ConceptSource
from probeshift.digest import compute_digest, shorten_digest
from probeshift.errors import InputError
from probeshift.models.activations import ActivationEncoder
from probeshift.models.config import ModelPin, is_directory_revision
from probeshift.models.model_spec import ModelSpec
from probeshift.models.pinning import get_model_name
from probeshift.privacy.config import PrivacyUnit
from probeshift.privacy.durability import write_durably
from probeshift.serving.config import HeadParameters, HeadSettings, ReleaseSettings
from probeshift.serving.dataset_ledger import has_budget
from probeshift.serving.head_fitting import fit_linear_head, fit_sharded_head
from probeshift.serving.heads import (
    HeadMetadata,
    ProgressCallback,
    RewardHead,
    build_head_encoder,
    compute_prompt_digest,
    format_prompt_and_reply,
    normalize_features,
    save_head,
    serialize_head,
)
from probeshift.serving.state import (
    FINGERPRINT_BYTES,
    PopulationDeclaration,
    PrivateDataset,
    PrivateState,
    create_random_id,
)

_MAX_REFERENCE_TEXTS = 256
# Shorter reply pairs, such as "yes" and "no", also occur in unrelated datasets.
_MIN_DISTINCTIVE_LENGTH = 40
_INVISIBLE_CHARACTER_PATTERN = re.compile(r"[\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")


@dataclass(frozen=True)
class HeadTrainingConfig:
    model: ModelSpec
    settings: HeadSettings = field(default_factory=HeadSettings)
    unit: PrivacyUnit | None = None
    """Defaults to `person`. Without annotators, only a public head defaults to `pair`."""
    reference_replies: Sequence[tuple[str, str]] = ()
    """Public (prompt, reply) rows that standardize the features. Defaults to built-in sentences."""
    on_progress: ProgressCallback | None = None
    earlier_pairs: Sequence[PreferencePair] = ()
    """The same file under an earlier reader version. A budget may have been opened with those fingerprints."""


def train_public_head(
    pairs: Sequence[PreferencePair], training: HeadTrainingConfig, path: Path
) -> RewardHead:
    """Train a head on public preferences.

    Args:
        pairs: The preference pairs.
        training: The encoder and hyperparameters.
        path: The output file.

    Returns:
        The saved head.

    Raises:
        InputError: `pairs` is empty or overlaps a dataset that has a privacy budget.
    """
    if any(map(has_budget, _list_overlapping_datasets([*pairs, *training.earlier_pairs]))):
        raise InputError(
            "Some of these pairs are protected by a privacy budget, and a head without noise would reveal them.",
            "Use public pairs, or train privately, without --public.",
        )
    head = train_head(pairs, training, is_private=False)
    prompts = sorted({compute_prompt_digest(pair.prompt) for pair in pairs})
    head = replace(head, metadata=head.metadata.model_copy(update={"prompts": prompts}))
    save_head(head, path)
    return head


def validate_public_pairs(pairs: Sequence[PreferencePair]) -> None:
    """Raise `InputError` if `pairs` overlap a private dataset, even one whose budget is not open yet."""
    if _list_overlapping_datasets(pairs):
        raise InputError(
            "Some of these pairs were trained on privately, and results without noise would reveal them.",
            "Use public pairs. If these are public, set PROBESHIFT_STATE to another directory for this command.",
        )


def _list_overlapping_datasets(pairs: Sequence[PreferencePair]) -> list[PrivateDataset]:
    return PrivateState().list_overlapping_datasets(_compute_pair_fingerprints(_add_normalized_pairs(pairs)))


def train_private_head(
    pairs: Sequence[PreferencePair],
    training: HeadTrainingConfig,
    state: PrivateState,
    population: PopulationDeclaration | None = None,
) -> ReleaseSettings:
    """Train a head on private preferences and store it in the state directory.

    Args:
        pairs: The preference pairs.
        training: The encoder and hyperparameters.
        state: The state directory.
        population: The dataset, and so the ledger, of `pairs`. Required once `state` holds any.

    Returns:
        The head's new random id and its public parameters. Neither reveals its dataset.

    Raises:
        InputError: `pairs` is empty, has no unit, contradicts `population` or has a prompt in the reference.
    """
    if training.unit is None and any(pair.annotator is None for pair in pairs):
        raise InputError(
            "These pairs name no annotator, so a person cannot be protected.",
            "Name the annotator column with --column annotator=NAME, or pass --unit pair to protect single pairs.",
        )
    population = population or PopulationDeclaration()
    all_pairs = _add_normalized_pairs([*pairs, *training.earlier_pairs])
    fingerprints = _compute_pair_fingerprints(all_pairs)
    if _resolve_privacy_unit(pairs, training.unit) == "person":
        fingerprints |= {
            _compute_fingerprint({"annotator": _normalize_text(pair.annotator)})
            for pair in all_pairs
            if pair.annotator is not None
        }
    state.resolve_population(fingerprints, population)  # Fail before the slow training step.
    # Prompts are private too: reference replies to one would leak it into the scaler and the plan's digest.
    private_texts = {
        _normalize_text(pair.prompt) or _normalize_text(reply) for pair in pairs for reply in pair[1:3]
    }
    if not private_texts.isdisjoint(
        _normalize_text(prompt) or _normalize_text(reply) for prompt, reply in training.reference_replies
    ):
        raise InputError(
            "The reference has a prompt in common with the private pairs, and it must be public.",
            "Name a pool of public samples for other prompts, or omit --reference.",
        )
    head = train_head(pairs, training, is_private=True)
    dataset = state.register_dataset(fingerprints, population)
    head = replace(head, metadata=head.metadata.model_copy(update={"data_id": dataset.id}))
    release = ReleaseSettings(head_id=(head_id := create_random_id()), head=head.parameters)
    path = dataset.get_head_path(head_id)
    write_durably(path, serialize_head(head, path))
    return release


def train_head(
    pairs: Sequence[PreferencePair], training: HeadTrainingConfig, *, is_private: bool
) -> RewardHead:
    """Fit a head without storing it. With `is_private`, texts are encoded one at a time and never cached."""
    settings, model = training.settings, training.model
    unit = _resolve_privacy_unit(pairs, training.unit)
    pin, directory = _build_portable_pin(model)
    encoder = build_head_encoder(
        pin, directory, settings, model.dtype, device=model.device, is_private=is_private
    )
    reference = _build_reference_texts(training)
    reference_activations = encoder.encode_texts(reference).values.astype(np.float64)
    deviations = reference_activations.std(0)
    # The minimum scale prevents near-constant dimensions from dominating the standardized features.
    center, scale = reference_activations.mean(0), deviations.clip(min=0.1 * np.median(deviations) + 1e-12)

    texts = [format_prompt_and_reply(pair.prompt, reply, settings) for pair in pairs for reply in pair[1:3]]
    if is_private:
        activations = _encode_individually(encoder, texts, training.on_progress)
    else:
        activations = encoder.encode_texts(texts, training.on_progress).values
    features = normalize_features(activations, center, scale)
    chosen, rejected = features[0::2], features[1::2]

    annotator_keys = [_get_person_id(pair).encode() for pair in pairs] if unit == "person" else None
    units = None
    if settings.shards:
        weights, offsets = fit_sharded_head(
            chosen, rejected, annotator_keys or list(map(_compute_pair_fingerprint, pairs)), settings
        )
    else:
        unit_ids = annotator_keys or range(len(pairs))
        weights, offsets = fit_linear_head(chosen, rejected, unit_ids, settings)[None], np.zeros(1)
        units = len(set(unit_ids))
    parameters = HeadParameters(
        **settings.model_dump(),
        kind="shards" if settings.shards else "linear",
        unit=unit,
        units=units,
        encoder=get_model_name(pin),
        revision=pin.revision,
        dtype=model.dtype,
        reference=shorten_digest(compute_digest(reference)),
    )
    metadata = HeadMetadata(parameters=parameters, pin=pin, encoder_folder=directory)
    return RewardHead(metadata, center, scale, weights, offsets)


def _encode_individually(
    encoder: ActivationEncoder, texts: list[str], on_progress: ProgressCallback | None
) -> np.ndarray:
    """Run one forward pass per text. In a batch, one pair would affect the rounding of all other features."""
    distinct = list(dict.fromkeys(texts))
    rows = {}
    for completed_count, text in enumerate(distinct, start=1):
        rows[text] = encoder.encode_texts([text]).values[0]
        if on_progress:
            on_progress(completed_count, len(distinct))
    return np.stack([rows[text] for text in texts])


def _resolve_privacy_unit(pairs: Sequence[PreferencePair], requested: PrivacyUnit | None) -> PrivacyUnit:
    if not pairs:
        raise InputError("There are no preference pairs.", "Give rows with a prompt, chosen and rejected.")
    has_annotators = all(pair.annotator is not None for pair in pairs)
    if requested == "person" and not has_annotators:
        raise InputError(
            "A person can be protected only if every pair names its annotator.",
            "Add an annotator column, or name yours with --column annotator=NAME.",
        )
    return requested or ("person" if has_annotators else "pair")


def _build_portable_pin(model: ModelSpec) -> tuple[ModelPin, str | None]:
    """Pin a local encoder by its directory name, so the head loads from any working directory."""
    if not is_directory_revision(model.pin.revision):
        return model.pin, None
    directory = model.locations.resolve_path(model.pin.id)
    assert directory
    return model.pin.model_copy(update={"id": EXTERNAL_PREFIX + directory.resolve().name}), str(
        directory.resolve()
    )


def _build_reference_texts(training: HeadTrainingConfig) -> list[str]:
    texts = [
        format_prompt_and_reply(prompt, reply, training.settings)
        for prompt, reply in training.reference_replies
    ]
    if not texts:
        sources = (ConceptSource(path=BUILTIN_PREFIX + name) for name in list_builtin_files("concepts"))
        concepts = (
            concept for source in sources for concept in read_concepts(source, training.model.locations)
        )
        texts = [row.text for concept in concepts for row in concept.rows]
    distinct = sorted(set(texts), key=lambda text: hashlib.sha256(text.encode()).digest())
    if len(distinct) < 16:
        raise InputError(
            "The reference has fewer than 16 different texts.", "Name a larger pool, with texts."
        )
    return distinct[:_MAX_REFERENCE_TEXTS]


def _compute_pair_fingerprints(pairs: Collection[PreferencePair]) -> set[bytes]:
    """Fingerprint each pair, and also its replies alone, which is invariant to the prompt template."""
    replies = (sorted(map(_normalize_text, pair[1:3])) for pair in pairs)
    distinctive = (
        reply_pair for reply_pair in replies if len("".join(reply_pair)) >= _MIN_DISTINCTIVE_LENGTH
    )
    return {*map(_compute_pair_fingerprint, pairs), *map(_compute_fingerprint, distinctive)}


def _compute_pair_fingerprint(pair: PreferencePair) -> bytes:
    """Return a fingerprint that is invariant to the label, letter case and whitespace."""
    return _compute_fingerprint([_normalize_text(pair.prompt), sorted(map(_normalize_text, pair[1:3]))])


def _get_person_id(pair: PreferencePair) -> str:
    """Return the annotator id without letter case, extra whitespace and differences of Unicode form."""
    return _normalize_text(_normalize_unicode(str(pair.annotator)))


def _add_normalized_pairs(pairs: Sequence[PreferencePair]) -> set[PreferencePair]:
    """Return `pairs` and their `_normalize_unicode` forms. Release 0.1.1 fingerprinted only the former."""
    normalized_pairs = (
        PreferencePair(
            _normalize_unicode(pair.prompt),
            _normalize_unicode(pair.chosen),
            _normalize_unicode(pair.rejected),
            pair.annotator and _normalize_unicode(pair.annotator),
        )
        for pair in pairs
    )
    return {*pairs, *normalized_pairs}


def _normalize_unicode(text: str) -> str:
    """Return the NFKC form of `text` without invisible characters, such as a byte order mark."""
    return unicodedata.normalize("NFKC", _INVISIBLE_CHARACTER_PATTERN.sub("", text))


def _normalize_text(text: str) -> str:
    return " ".join(text.casefold().split())


def _compute_fingerprint(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value).encode()).digest()[:FINGERPRINT_BYTES]
