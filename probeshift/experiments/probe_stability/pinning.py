"""Pinning the benchmark's concepts, models and entailment judge at freeze."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from probeshift.data.concept import Concept
from probeshift.data.concepts import build_concept_pin, read_merged_concepts
from probeshift.data.groups import count_shared_texts
from probeshift.data.locations import DataLocations
from probeshift.data.pins import ConceptPin
from probeshift.errors import InputError
from probeshift.experiments.pins import PluginPin
from probeshift.experiments.probe_stability.config import BenchmarkSettings
from probeshift.experiments.probe_stability.estimators.registry import ESTIMATORS
from probeshift.experiments.probe_stability.grid import is_filter_model, list_judged_concepts
from probeshift.experiments.probe_stability.imported.pinning import (
    make_files_portable,
    pin_imported_activations,
)
from probeshift.experiments.probe_stability.plan_view import BenchmarkDraft
from probeshift.experiments.probe_stability.plugins.pinning import pin_plugin
from probeshift.experiments.probe_stability.predictors.registry import PREDICTORS
from probeshift.experiments.protocol import PinnedInputs
from probeshift.experiments.source_pinning import make_source_portable, validate_distinct_names
from probeshift.models.config import ActivationSettings, ModelPin, to_list
from probeshift.models.pinning import pin_model, pin_probed_model
from probeshift.models.preflight import validate_entailment_model, validate_probed_model


def _validate_dev_concepts(dev_concepts: Sequence[str], concepts: Mapping[str, Concept]) -> None:
    """Require that every dev concept exists and has no text in common with a held-out concept."""
    if unknown_names := [name for name in dev_concepts if name not in concepts]:
        raise InputError(
            f"benchmark.dev_concepts lists {', '.join(unknown_names)}, which benchmark.data does not contain.",
            f"Choose from: {', '.join(concepts)}.",
        )
    for (first, second), count in count_shared_texts(concepts.values()).items():
        if (first in dev_concepts) != (second in dev_concepts):
            dev_name, held_out_name = (first, second) if first in dev_concepts else (second, first)
            raise InputError(
                f"benchmark.dev_concepts: {count} texts are in both the dev concept {dev_name} "
                f"and the held-out concept {held_out_name}.",
                "Remove the shared texts from one concept, or list both or neither in benchmark.dev_concepts.",
            )


def _validate_family_roles(pins: Sequence[ConceptPin]) -> None:
    """Require that every family is wholly dev or wholly held out."""
    dev_name_by_family = {pin.get_family(): pin.name for pin in pins if pin.role == "dev"}
    for pin in pins:
        if pin.role == "held_out" and (dev_name := dev_name_by_family.get(pin.get_family())):
            raise InputError(
                f"benchmark.dev_concepts splits the family {pin.get_family()}: it lists {dev_name} but not {pin.name}.",
                "List every concept of a family in benchmark.dev_concepts, or none.",
            )


def _validate_augmentations(augmentations: Sequence[str], pins: Sequence[ConceptPin]) -> None:
    """Require that no augmentation is also an evaluated shift."""
    for pin in pins:
        for shift in pin.shifts:
            if overlap := set(shift.lower().split(":")) & set(augmentations):
                raise InputError(
                    f"benchmark.predictors.augmentations: {min(overlap)} is also the scored shift {shift} of "
                    f"{pin.name}, which would leak the prediction target to a predictor.",
                    "Remove it from the augmentations or from the data.",
                )


def _pin_concepts(
    benchmark: BenchmarkSettings, locations: DataLocations
) -> tuple[list[ConceptPin], dict[str, Concept]]:
    concepts = {concept.name: concept for concept in read_merged_concepts(benchmark.data, locations)}
    validate_distinct_names(concepts, "benchmark.data", 'Rename one with concept = "...".')
    _validate_dev_concepts(benchmark.dev_concepts, concepts)
    pins = [
        build_concept_pin(
            concept, concept.paths[0], "dev" if concept.name in benchmark.dev_concepts else "held_out"
        )
        for concept in concepts.values()
    ]
    _validate_family_roles(pins)
    _validate_augmentations(benchmark.predictors.augmentations, pins)
    return pins, concepts


def pin_layers(settings: ActivationSettings, models: Sequence[ModelPin]) -> dict[str, int | list[int]]:
    """Return `Pins.layers`.

    Raises:
        InputError: A model lacks a block, or two depths select the same block.
    """
    layers_by_model = {pin.id: settings.list_layers(pin) for pin in models}
    shallowest = min(models, key=lambda pin: len(layers_by_model[pin.id]))
    if len(layers_by_model[shallowest.id]) < len(to_list(settings.depth)):
        raise InputError(
            f"benchmark.activations.depth selects the same block twice in {shallowest.id}, which has "
            f"{shallowest.blocks} blocks.",
            "Use fewer depths, or space them further apart.",
        )
    return {model: layers if len(layers) > 1 else layers[0] for model, layers in layers_by_model.items()}


def _pin_judge(
    draft: BenchmarkDraft, concepts: Sequence[ConceptPin], locations: DataLocations
) -> ModelPin | None:
    judged_concepts = list_judged_concepts(concepts, draft.hypotheses.h5.exempt)
    if not (judged_concepts and draft.hypotheses.is_enabled("H5")):
        return None
    judge = pin_model(draft.hypotheses.h5.judge, locations)
    if is_filter_model(judge.id, judged_concepts):
        raise InputError(
            f"hypotheses.h5.judge is {judge.id}, which filtered the rewrites and would accept all of them.",
            "Use another entailment model, such as facebook/bart-large-mnli.",
        )
    validate_entailment_model(judge, locations)
    return judge


def _resolve_judge_id(draft: BenchmarkDraft, judge: ModelPin | None, locations: DataLocations) -> str:
    """Return the judge's id in the plan, which contains no absolute path even if the judge is unused."""
    if judge:
        return judge.id
    configured_id = draft.hypotheses.h5.judge
    return (
        locations.register_path(Path(configured_id)) if Path(configured_id).is_absolute() else configured_id
    )


def pin_plugins(benchmark: BenchmarkSettings, root: Path) -> list[PluginPin]:
    """Pin the estimators that are not registered and the plug-in predictors, without executing them.

    Raises:
        InputError: A plug-in cannot be found, or a predictor's name is that of a built-in one.
    """
    if builtin_names := [name for name in benchmark.predictors.plugins if name in PREDICTORS]:
        raise InputError(
            f"benchmark.predictors.plugins lists {builtin_names[0]}, which is a built-in predictor.",
            "Remove it, or name your function as module:name.",
        )
    return [
        *(pin_plugin("estimator", name, root) for name in benchmark.estimators if name not in ESTIMATORS),
        *(pin_plugin("predictor", name, root) for name in benchmark.predictors.plugins),
    ]


def pin_benchmark_inputs(draft: BenchmarkDraft, locations: DataLocations) -> PinnedInputs:
    """Read the benchmark's concepts and pin them, its models and its judge.

    Args:
        draft: The draft to freeze. It may omit the `[benchmark]` table.
        locations: Resolves paths, and registers those outside the repository.

    Returns:
        The pins, the resolved settings and the parsed concepts.

    Raises:
        InputError: A file or model is unusable, a name is duplicated, or held-out data would leak.
    """
    if draft.benchmark is None:
        return PinnedInputs(settings={"hypotheses.h5.judge": _resolve_judge_id(draft, None, locations)})
    sources = [make_source_portable(source, locations) for source in draft.benchmark.data]
    files = make_files_portable(draft.benchmark.imported or (), locations)
    benchmark = draft.benchmark.model_copy(update={"data": sources, "imported": files})
    concept_pins, concepts = _pin_concepts(benchmark, locations)
    imported_models, file_pins = pin_imported_activations(benchmark, list(concepts), locations)
    models = [imported_models.get(spec) or pin_probed_model(spec, locations) for spec in benchmark.models]
    validate_distinct_names((pin.id for pin in models), "benchmark.models", "Remove the duplicate.")
    texts = [row.model_input for concept in concepts.values() for row in concept.retained_rows]
    for pin in models:
        if not pin.is_imported:
            validate_probed_model(pin, benchmark.activations, texts, locations)
    judge = _pin_judge(draft, concept_pins, locations)
    layers = pin_layers(benchmark.activations, models)
    return PinnedInputs(
        pins={
            "concepts": concept_pins,
            "models": models,
            "layers": layers,
            "imported": file_pins,
            "judge": judge,
            "plugins": pin_plugins(benchmark, locations.root),
        },
        settings={
            "benchmark.data": [source.model_dump(mode="json", exclude_none=True) for source in sources],
            "benchmark.imported": [file.model_dump(exclude_none=True) for file in files] or None,
            "benchmark.models": [pin.id for pin in models],
            "hypotheses.h5.judge": _resolve_judge_id(draft, judge, locations),
        },
        concepts=concepts,
    )
