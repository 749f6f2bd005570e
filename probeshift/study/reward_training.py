"""Reward head training and evaluation from preference files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from probeshift.data.formats import validate_new_path
from probeshift.data.pool_rows import read_pool_rows_with_origin
from probeshift.data.pools import parse_candidate_texts
from probeshift.data.preferences import PreferencePair, read_preferences
from probeshift.data.source_parsing import TableInput, get_cwd_locations
from probeshift.errors import InputError
from probeshift.models.batching import ProgressCallback
from probeshift.models.model_spec import ModelSpec
from probeshift.privacy.config import OUTPUT_PERTURBATION, PrivacySettings, PrivacyUnit
from probeshift.serving.config import HeadParameters, HeadSettings, ReleaseSettings
from probeshift.serving.head_training import HeadTrainingConfig, train_private_head, train_public_head
from probeshift.serving.sensitivity import compute_proven_sensitivity, compute_whole_budget_tau
from probeshift.serving.state import PopulationDeclaration, PrivateState
from probeshift.study.release import validate_head_suffix
from probeshift.study.release_sizing import (
    SUGGESTED_EPSILON,
    describe_release_capacity,
    suggest_privacy_settings,
    validate_budget_size,
)
from probeshift.study.reward_evaluation import HeadEvaluation, evaluate_head_training, split_by_prompt


@dataclass(frozen=True)
class PublicHeadReport:
    """A public head, its proven sensitivity, and its tau under the simulation's default budget."""

    path: Path
    head: HeadParameters
    sensitivity: float
    output_perturbation_tau: float | None


@dataclass(frozen=True)
class PrivateHeadReport:
    """A private head's draft tables, which are public, and its data id, which is not."""

    release: ReleaseSettings
    privacy: PrivacySettings
    capacity: str
    """A sentence on the queries that the budget buys."""
    output_perturbation_tau: float | None
    data_id: str


def build_training_config(
    encoder: ModelSpec,
    head_options: Mapping[str, object],
    *,
    unit: PrivacyUnit | None,
    reference_pool: str | None,
    on_progress: ProgressCallback,
) -> HeadTrainingConfig:
    """Validate the options that `reward train` and `reward evaluate` share.

    Args:
        encoder: The public feature encoder.
        head_options: Unvalidated fields of `HeadSettings`.
        unit: The protected unit. See `HeadTrainingConfig`.
        reference_pool: A public pool for feature standardization.
        on_progress: Called with (completed, total).

    Returns:
        The training configuration.

    Raises:
        InputError: A setting or the reference pool is invalid.
    """
    try:
        settings = HeadSettings.model_validate(head_options)
    except ValidationError as error:
        details = error.errors()[0]
        flag = str(details["loc"][0]).replace("_", "-")
        raise InputError(f"--{flag} cannot be {details['input']}.", f"{details['msg']}.") from None
    reference_texts = _read_reference_texts(reference_pool) if reference_pool else []
    return HeadTrainingConfig(encoder, settings, unit, reference_texts, on_progress)


def train_public_table(table: TableInput, training: HeadTrainingConfig, path: Path) -> PublicHeadReport:
    """Train a head on the public pairs in `table`, and write it to the new file `path`.

    Raises:
        InputError: `table` or `path` is invalid, or the pairs have a privacy budget.
    """
    validate_head_suffix(path)
    validate_new_path(path)
    head = train_public_head(_read_pairs(table), _add_earlier_pairs(training, table), path).parameters
    sensitivity = compute_proven_sensitivity(head, "replace")
    return PublicHeadReport(path, head, sensitivity, compute_whole_budget_tau(head, PrivacySettings()))


def train_private_table(
    table: TableInput,
    training: HeadTrainingConfig,
    population: PopulationDeclaration,
    *,
    mechanism: str | None,
    epsilon: float | None,
    query_count: int | None,
) -> PrivateHeadReport:
    """Train a head on private pairs, store it in the state directory, and size a draft for it.

    Args:
        table: The preference pairs.
        training: The encoder and hyperparameters.
        population: The dataset, and so the ledger, of the pairs.
        mechanism: Defaults to output perturbation for a linear head, and to PrivBoN for an ensemble.
        epsilon: The total budget. Defaults to `SUGGESTED_EPSILON`.
        query_count: The number of queries that a per-query mechanism must admit.

    Returns:
        The draft tables and the data id.

    Raises:
        InputError: An argument is invalid, or the pairs contradict `population`.
    """
    epsilon = SUGGESTED_EPSILON if epsilon is None else epsilon
    validate_budget_size(epsilon, query_count)
    mechanism = mechanism or ("privbon" if training.settings.shards else OUTPUT_PERTURBATION)
    if training.settings.shards and mechanism == OUTPUT_PERTURBATION:
        raise InputError(f"{OUTPUT_PERTURBATION} needs a linear head.", "Omit --shards or --mechanism.")
    state = PrivateState()
    release = train_private_head(_read_pairs(table), _add_earlier_pairs(training, table), state, population)
    release = release.model_copy(update={"mechanism": mechanism})
    privacy = suggest_privacy_settings(release.head, epsilon, query_count)
    return PrivateHeadReport(
        release,
        privacy,
        describe_release_capacity(release, privacy),
        compute_whole_budget_tau(release.head, privacy),
        state.open_release_dataset(release).id,
    )


def evaluate_public_table(
    table: TableInput,
    held_out_path: str | None,
    training: HeadTrainingConfig,
    epsilons: Sequence[float],
    query_counts: Sequence[int],
) -> HeadEvaluation:
    """Run `evaluate_head_training` on `table` and `held_out_path`, or on a split of `table` by prompt."""
    for epsilon in epsilons:
        validate_budget_size(epsilon, max(query_counts))
    pairs = _read_pairs(table)
    split = (
        (pairs, _read_pairs(replace(table, path=held_out_path))) if held_out_path else split_by_prompt(pairs)
    )
    return evaluate_head_training(*split, _add_earlier_pairs(training, table), epsilons, query_counts)


def _read_pairs(table: TableInput, **reader_options: int) -> list[PreferencePair]:
    locations = get_cwd_locations()
    return read_preferences(table.to_data_source(locations), locations, **reader_options)


def _add_earlier_pairs(training: HeadTrainingConfig, table: TableInput) -> HeadTrainingConfig:
    try:
        return replace(training, earlier_pairs=_read_pairs(table, reader_version=1))
    except InputError:
        return training


def _read_reference_texts(pool_path: str) -> list[tuple[str, str]]:
    """Return the (prompt, reply) pairs of a pool."""
    locations = get_cwd_locations()
    source = TableInput(pool_path).to_pool_source(locations)
    texts = [
        (pool_row.get("prompt", ""), text)
        for row, pool_row in read_pool_rows_with_origin(source, locations, allow_single_candidates=True)
        for text in parse_candidate_texts(row, pool_row)
        if text is not None
    ]
    if not texts:
        raise InputError(
            f"{pool_path} contains no reply texts.", "Specify a pool from `probeshift pool sample`."
        )
    return texts
