"""Creating a draft and selecting its data and models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from probeshift.data.concepts import read_merged_concepts
from probeshift.data.locations import DataLocations
from probeshift.data.pools import read_pool
from probeshift.data.sources import BUILTIN_PREFIX, ConceptSource, PoolSource
from probeshift.errors import InputError
from probeshift.files import expand_user_path, write_atomically
from probeshift.plan.schema import Draft
from probeshift.plan.serialization import validate_document
from probeshift.privacy.config import PrivacySettings
from probeshift.stats.seeds import derive_seed
from probeshift.study.draft_file import (
    edit_draft,
    read_draft,
    render_draft,
    serialize_sources,
    set_dotted_key,
)
from probeshift.study.presets import get_preset
from probeshift.study.project import Study
lazy from probeshift.experiments.private_best_of_n.proven_sensitivity import derive_privacy_settings
lazy from probeshift.models.pinning import pin_probed_model
lazy from probeshift.study.exposure import list_accessed_concepts

EXPERIMENT_NAMES = ("benchmark", "alignment")

_DEV_FRACTION = 0.2
# Dev concepts tune the built-in hypotheses, which a smaller study cannot test.
_MIN_CONCEPTS_FOR_DEV_SPLIT = 8
# Four fifths of this built-in concept is not English, which the entailment models cannot read.
_MULTILINGUAL_CONCEPT = "language_id"


@dataclass(frozen=True)
class DraftOptions:
    """How a new study differs from its preset. A list that is given replaces the preset's."""

    preset: str = "starter"
    only_experiment: str | None = None
    concepts: Sequence[ConceptSource] = ()
    models: Sequence[str] = ()
    pools: Sequence[PoolSource] = ()
    activation_files: Mapping[str, str] = field(default_factory=dict)
    """By the path of a concept table, its imported activations. `models` is then one name."""
    settings: dict[str, Any] = field(default_factory=dict)


def resolve_model_id(user_input: str, locations: DataLocations) -> str:
    """Validate the Hub id or model directory `user_input`, and return the model's id in a plan."""
    directory = expand_user_path(user_input)
    return pin_probed_model(str(directory.resolve()) if directory.is_dir() else user_input, locations).id


def select_dev_concepts(
    family_by_name: Mapping[str, str], seed: int, piloted: Sequence[str] = ()
) -> list[str]:
    """Select the dev concepts, in whole families.

    Args:
        family_by_name: Each concept's family.
        seed: Families are ranked by a hash of this and their name.
        piloted: The names of concepts whose families must be selected.

    Returns:
        The concepts of every piloted family and, in a large study, of a fifth of the families.
    """
    families = set(family_by_name.values())
    piloted_families = {family_by_name[name] for name in piloted if name in family_by_name}
    default_count = (
        round(len(families) * _DEV_FRACTION) if len(families) >= _MIN_CONCEPTS_FOR_DEV_SPLIT else 0
    )
    ranked = sorted(
        families, key=lambda family: (family not in piloted_families, derive_seed(seed, "dev", family))
    )
    dev_families = ranked[: max(default_count, len(piloted_families))]
    return sorted(name for name, family in family_by_name.items() if family in dev_families)


def _derive_concept_settings(study: Study, sources: Sequence[ConceptSource], seed: int) -> dict[str, Any]:
    """Return the settings that depend on the concept files, by dotted key."""
    if all(source.path.startswith(BUILTIN_PREFIX) and not source.concept for source in sources):
        families = {source.path.removeprefix(BUILTIN_PREFIX): source.family for source in sources}
    else:
        families = {
            concept.name: concept.family for concept in read_merged_concepts(sources, study.locations)
        }
    family_by_name = {name: family or name for name, family in families.items()}
    piloted = list_accessed_concepts(study)
    is_multilingual = any(source.path == BUILTIN_PREFIX + _MULTILINGUAL_CONCEPT for source in sources)
    return {
        "benchmark.dev_concepts": select_dev_concepts(family_by_name, seed, piloted),
        "hypotheses.h5.exempt": [_MULTILINGUAL_CONCEPT] if is_multilingual else [],
    }


def set_concepts(study: Study, sources: Sequence[ConceptSource]) -> Draft:
    """Replace the draft's concept files with `sources`, and reselect the dev concepts."""
    draft = read_draft(study)
    edits = _derive_concept_settings(study, sources, draft.seed)
    edits["hypotheses.h5.exempt"] += [
        name for name in draft.hypotheses.h5.exempt if name != _MULTILINGUAL_CONCEPT
    ]
    return edit_draft(study, {"benchmark.data": serialize_sources(sources), **edits})


def _derive_pool_settings(study: Study, draft: Draft) -> dict[str, float]:
    """Return the sensitivity and sigmas that the pools imply, by dotted key. Empty if they prove none."""
    if draft.release:  # A release is charged at its own head's sensitivity.
        return {}
    try:
        return derive_privacy_settings(draft, study.locations)
    except InputError:  # A draft may precede its pools or their scores; `check` reports that.
        return {}


def set_pools(study: Study, sources: Sequence[PoolSource]) -> Draft:
    """Replace the draft's pools with `sources`, and derive the sensitivity and sigmas again unless edited."""
    old_draft = read_draft(study)
    old_settings = _derive_pool_settings(study, old_draft)
    draft = edit_draft(study, {"alignment.pools": serialize_sources(sources)})
    new_settings = _derive_pool_settings(study, draft)
    default_draft = draft.model_copy(update={"privacy": PrivacySettings()})
    defaults = {key: attrgetter(key)(default_draft) for key in old_settings | new_settings}
    unedited_keys = [
        key for key, value in (defaults | old_settings).items() if attrgetter(key)(draft) == value
    ]
    if "privacy.sensitivity" not in unedited_keys:
        return draft
    return edit_draft(study, {key: (defaults | new_settings)[key] for key in unedited_keys})


def _build_imported_table(study: Study, options: DraftOptions) -> dict[str, Any]:
    if len(options.models) != 1 or not options.concepts:
        raise InputError(
            "--activations needs --concepts, and one --model as the name of the arrays' model.",
            "For several models, add [[benchmark.imported]] tables to the draft.",
        )

    def register_file(user_input: str) -> str:
        if not (path := expand_user_path(user_input)).exists():
            raise InputError(f"--activations: there is no file {user_input}.", "Check the path.")
        return study.locations.register_path(path)

    files = [
        {"model": options.models[0], "data": register_file(table), "path": register_file(array)}
        for table, array in options.activation_files.items()
    ]
    return {"models": list(options.models), "data": serialize_sources(options.concepts), "imported": files}


def _build_benchmark_table(study: Study, options: DraftOptions) -> dict[str, Any]:
    if options.activation_files:
        return _build_imported_table(study, options)
    preset = get_preset(options.preset)
    return {
        "models": [resolve_model_id(user_input, study.locations) for user_input in options.models]
        or preset.models,
        "data": serialize_sources(options.concepts) or preset.concepts,
    }


def _build_alignment_table(study: Study, options: DraftOptions) -> dict[str, Any]:
    return {"pools": serialize_sources(options.pools) or get_preset(options.preset).pools}


def _select_experiment_names(options: DraftOptions) -> Sequence[str]:
    if options.only_experiment is None:
        return EXPERIMENT_NAMES
    if options.only_experiment not in EXPERIMENT_NAMES:
        raise InputError(
            f"There is no experiment named {options.only_experiment}.", "Choose benchmark or alignment."
        )
    if (
        options.pools
        if options.only_experiment == "benchmark"
        else options.concepts or options.models or options.activation_files
    ):
        raise InputError(
            f"--only {options.only_experiment} omits the experiment that uses some of the specified data or models.",
            "Remove --only or those options.",
        )
    return [options.only_experiment]


def write_new_draft(study: Study, options: DraftOptions) -> Draft:
    """Validate the data and models of a new study, then write its commented draft.

    Args:
        study: A study from `Project.create_study`.
        options: The preset and its overrides.

    Returns:
        The draft.

    Raises:
        InputError: An option is invalid, or the git history already contains the study's name.
    """
    if study.repository.read_history(
        study.get_relative_path(study.get_plan_file(1)), study.get_relative_path(study.pilots_file)
    ):
        raise InputError(
            f"The git history already contains a study named {study.name}, and the audit would mix the two.",
            f"Choose another name, or restore {study.get_relative_path(study.prereg_directory)} with git.",
        )
    table_builders = {"benchmark": _build_benchmark_table, "alignment": _build_alignment_table}
    document = {name: table_builders[name](study, options) for name in _select_experiment_names(options)}
    omitted_tables = table_builders.keys() - document.keys()
    preset_settings = {
        key: value
        for key, value in get_preset(options.preset).settings.items()
        if "benchmark" in document and key.partition(".")[0] not in omitted_tables
    }
    for key, value in {**preset_settings, **options.settings}.items():
        set_dotted_key(document, key, value)
    draft = validate_document(Draft, document, "The new draft")
    for source in draft.alignment.pools if draft.alignment and options.pools else []:
        read_pool(source, study.locations)
    if draft.benchmark:
        for key, value in _derive_concept_settings(study, draft.benchmark.data, draft.seed).items():
            set_dotted_key(document, key, options.settings.get(key, value))
    if "privacy.sensitivity" not in options.settings:
        for key, value in _derive_pool_settings(study, draft).items():
            set_dotted_key(document, key, options.settings.get(key, value))
    draft = validate_document(Draft, document, "The new draft")
    study.save_locations()
    write_atomically(study.draft_file, render_draft(draft))
    return draft
