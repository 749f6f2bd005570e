"""The probe-stability benchmark's implementation of `Experiment`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, override

lazy import torch

from probeshift.data.locations import DataLocations
from probeshift.experiments.cell_ids import build_cell_id
from probeshift.experiments.methods import get_method
from probeshift.experiments.probe_stability.analysis.summary import BenchmarkSummary
from probeshift.experiments.probe_stability.config import BenchmarkSettings
from probeshift.experiments.probe_stability.grid import (
    EntailmentWorkUnit,
    ProbeWorkUnit,
    list_entailment_units,
    list_judged_concepts,
    list_probe_units,
)
from probeshift.experiments.probe_stability.plan_view import BenchmarkDraft, BenchmarkPlan
from probeshift.experiments.probe_stability.records import (
    BLOCK_COUNT,
    REPLICATES_CELL_SUFFIX,
    EntailmentRow,
    ProbeRow,
    ReplicateRow,
    ShiftRow,
)
from probeshift.experiments.probe_stability.sites import Site, find_site, list_sites
from probeshift.experiments.protocol import (
    Experiment,
    PinnedInputs,
    RowViolation,
    RunContext,
    UnitOutput,
    compare_components,
)
from probeshift.models.config import ModelPin
from probeshift.schema import BaseRow
from probeshift.storage.json_records import serialize_records
from probeshift.storage.paths import RunPaths, StudyPaths
lazy from probeshift.document.blocks import ReportSection
lazy from probeshift.experiments.probe_stability.entailment import judge_rewrites
lazy from probeshift.experiments.probe_stability.estimators.registry import (
    ESTIMATORS,
    PLUGIN_SECONDS_PER_VALUE,
)
lazy from probeshift.experiments.probe_stability.imported.pinning import (
    list_unit_files,
    load_unit_activations,
)
lazy from probeshift.experiments.probe_stability.pinning import pin_benchmark_inputs
lazy from probeshift.experiments.probe_stability.plugins.loading import load_plugins
lazy from probeshift.experiments.probe_stability.predictors.registry import PREDICTORS
lazy from probeshift.experiments.probe_stability.ratings import read_inherited_ratings
lazy from probeshift.experiments.probe_stability.report.sections import build_benchmark_sections
lazy from probeshift.experiments.probe_stability.rotation_gates import compute_seed_mean
lazy from probeshift.experiments.probe_stability.work_unit import list_required_texts, measure_concept
lazy from probeshift.models.activations import ActivationEncoder, EncodedGrid
lazy from probeshift.models.checkpoints import run_with_checkpoint
lazy from probeshift.models.devices import select_device
lazy from probeshift.models.entailment import EntailmentModel

type BenchmarkUnit = ProbeWorkUnit | EntailmentWorkUnit
type BenchmarkRow = ProbeRow | ShiftRow | ReplicateRow | EntailmentRow

_FLOPS_BY_DTYPE = {"float32": 2.2e11, "bfloat16": 7e11}
_TOKENS_PER_ROW = 30  # Includes the row's fraction of the augmented copies.
_BYTES_PER_PARAMETER = 6  # The float32 checkpoint and its bfloat16 copy.
_BYTES_PER_ACTIVATION = 64  # Includes the copies for each seed's scaler and fits.
_BYTES_PER_EXTRA_SITE = 8  # Sites are fitted in turn. Includes the augmented copies.
_REPLICATES_COST_FACTOR = 5
# These settings select units or affect only the analysis.
_UNIT_INDEPENDENT_SETTINGS = {
    "models",
    "data",
    "dev_concepts",
    "target",
    "min_concepts",
    "intervals",
    "imported",
}


def _average_seed_lists(value: Any) -> Any:
    """Replace each list of numbers in the JSON `value` with its mean over seeds."""
    if isinstance(value, dict):
        return {key: _average_seed_lists(child) for key, child in value.items()}
    if isinstance(value, list) and any(isinstance(child, dict) for child in value):
        return list(map(_average_seed_lists, value))
    return compute_seed_mean(value) if isinstance(value, list) else value


def _build_expected_cell_id(row: BenchmarkRow, sites_by_model: Mapping[str, Sequence[Site]]) -> str | None:
    if isinstance(row, EntailmentRow):
        return build_cell_id("entailment", row.shift_type)
    site = find_site(sites_by_model.get(row.model, []), row.layer, row.pooling)
    if site is None:
        return None
    probe_cell = site.build_probe_cell_id(row.model, row.concept, row.estimator)
    if isinstance(row, ReplicateRow):
        return probe_cell + REPLICATES_CELL_SUFFIX
    return build_cell_id(probe_cell, row.shift) if isinstance(row, ShiftRow) else probe_cell


class ProbeStabilityExperiment(
    Experiment[BenchmarkDraft, BenchmarkPlan, BenchmarkUnit, BenchmarkRow, BenchmarkSummary]
):
    """An instance keeps one probed model loaded at a time, so units are ordered by model."""

    name = "benchmark"

    def __init__(self, plan: BenchmarkPlan) -> None:
        super().__init__(plan)
        self._encoder: ActivationEncoder | None = None
        self._judge: EntailmentModel | None = None

    @property
    def _settings(self) -> BenchmarkSettings:
        assert self.plan.benchmark is not None
        return self.plan.benchmark

    @override
    @staticmethod
    def pin_inputs(draft: BenchmarkDraft, locations: DataLocations) -> PinnedInputs:
        return pin_benchmark_inputs(draft, locations)

    @override
    def require_registered_components(self) -> None:
        components, plugin_names = self.plan.components, {pin.name for pin in self.plan.pins.plugins}
        PREDICTORS.validate_names(name for name in components.predictors if name not in plugin_names)
        ESTIMATORS.validate_names(name for name in components.estimators if name not in plugin_names)

    @override
    def load_plugins(self, context: RunContext, *, verify_again: bool = True) -> None:
        load_plugins(
            self.plan.pins.plugins,
            context.locations.root,
            is_trusted=context.trusts_plugins,
            verify_again=verify_again,
        )

    @override
    def list_work_units(self) -> list[BenchmarkUnit]:
        return [*list_probe_units(self.plan), *list_entailment_units(self.plan)]

    @override
    def get_unit_inputs(self, unit: BenchmarkUnit) -> tuple[object, ...]:
        if isinstance(unit, ProbeWorkUnit):
            settings = self._settings.model_dump(exclude=_UNIT_INDEPENDENT_SETTINGS)
            return (
                unit.model,
                unit.concept.digest,
                settings,
                set(self.plan.components.predictors),
                self.plan.pins.plugins,
                list_unit_files(unit, self._settings, self.plan.pins) if unit.model.is_imported else [],
            )
        pins, h5_settings = self.plan.pins, self.plan.hypotheses.h5
        digests = [(pin.name, pin.digest) for pin in list_judged_concepts(pins.concepts, h5_settings.exempt)]
        return pins.judge, digests, h5_settings.sample, self._settings.activations.dtype

    @override
    def estimate_unit_seconds(self, unit: BenchmarkUnit) -> float:
        pins, flops = self.plan.pins, _FLOPS_BY_DTYPE[self._settings.activations.dtype]
        if isinstance(unit, EntailmentWorkUnit):
            parameter_count = pins.judge.parameters if pins.judge else 0
            return 2 * parameter_count * 2.5 * _TOKENS_PER_ROW * int(self.plan.hypotheses.h5.sample) / flops
        flops_per_token: int = pins.get_layers(unit.model.id)[-1] * 24 * unit.model.width**2
        extraction_seconds = unit.concept.rows * _TOKENS_PER_ROW * flops_per_token / flops
        if unit.model.is_imported:
            extraction_seconds = 0.0
        value_count = unit.concept.rows * unit.model.width * self._settings.seeds * len(unit.sites)
        seconds_per_value: float = sum(
            ESTIMATORS.get(estimator).seconds_per_value
            if estimator in ESTIMATORS
            else PLUGIN_SECONDS_PER_VALUE
            for estimator in self._settings.estimators
        )
        cost_factor = _REPLICATES_COST_FACTOR if unit.has_replicates else 1
        return extraction_seconds + value_count * seconds_per_value * cost_factor

    @override
    def estimate_worker_memory_bytes(self) -> int:
        pins = self.plan.pins
        parameter_count = max(pin.parameters for pin in filter(None, [*pins.models, pins.judge]))
        activation_count = max(pin.rows for pin in pins.concepts) * max(pin.width for pin in pins.models)
        site_count = len(list_sites(self.plan, pins.models[0].id))
        bytes_per_activation = _BYTES_PER_ACTIVATION + (site_count - 1) * _BYTES_PER_EXTRA_SITE
        return parameter_count * _BYTES_PER_PARAMETER + activation_count * bytes_per_activation

    @override
    def run_unit(self, unit: BenchmarkUnit, context: RunContext, ledger_directory: Path) -> UnitOutput:
        self.load_plugins(context, verify_again=False)  # A worker process has not imported them yet.
        device_type = select_device(context.device).type
        if isinstance(unit, ProbeWorkUnit):
            return UnitOutput(self.measure_probe_unit(unit, context), device_type)
        return UnitOutput([self._run_entailment_unit(unit, context)], device_type)

    def get_encoder(self, model: ModelPin, context: RunContext) -> ActivationEncoder:
        """Return the activation encoder of `model`, releasing the previous model's."""
        if self._encoder is None or self._encoder.pin != model:
            self._encoder = ActivationEncoder(
                model,
                self._settings.activations,
                context.locations,
                device=context.device,
                cache_directory=context.cache_directory,
            )
        return self._encoder

    def load_activations(
        self, unit: ProbeWorkUnit, context: RunContext, on_progress: Callable[[int, int], None] | None = None
    ) -> EncodedGrid:
        """Extract or import the activations of every site of `unit`, in the order that `measure_concept` needs."""
        if unit.model.is_imported:
            return load_unit_activations(
                unit, self._settings, self.plan.pins, context.locations, context.cache_directory
            )
        texts = list_required_texts(context.concepts[unit.concept.name], self.plan)
        return self.get_encoder(unit.model, context).encode_grid(texts, on_progress)

    def measure_probe_unit(
        self,
        unit: ProbeWorkUnit,
        context: RunContext,
        on_progress: Callable[[int, int], None] = lambda completed, total: None,
    ) -> list[BenchmarkRow]:
        """Return one row for each cell of `unit`. `on_progress` counts extracted texts, and then fitted sites."""
        concept = context.concepts[unit.concept.name]
        grid = self.load_activations(unit, context, on_progress)
        # The thread count changes the summation order, and stored values must not depend on the core count.
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            device = select_device(context.device)
            rows: list[BenchmarkRow] = []
            for completed_count, site in enumerate(unit.sites):
                on_progress(completed_count, len(unit.sites))
                rows += measure_concept(
                    concept,
                    *grid.pop(site.key),
                    unit.model.id,
                    self.plan,
                    device,
                    site,
                    with_replicates=unit.has_replicates,
                )
            return rows
        finally:
            torch.set_num_threads(thread_count)

    def _run_entailment_unit(self, unit: EntailmentWorkUnit, context: RunContext) -> EntailmentRow:
        judge_pin, dtype = self.plan.pins.judge, self._settings.activations.dtype
        assert judge_pin is not None
        self._encoder = None

        def predict_entailment(pairs: Sequence[tuple[str, str]]) -> list[bool]:
            if self._judge is None:
                self._judge = EntailmentModel(
                    judge_pin, context.locations, dtype=dtype, device=context.device
                )
            return self._judge.predict_mutual_entailment(pairs)

        def predict_with_checkpoint(pairs: Sequence[tuple[str, str]]) -> list[bool]:
            key = ["judge", judge_pin.revision, dtype, pairs]
            return run_with_checkpoint(key, lambda: predict_entailment(pairs), context.cache_directory)

        return judge_rewrites(self.plan, unit, context.concepts, predict_with_checkpoint)

    @override
    def build_inherited_files(
        self, study: StudyPaths, run: RunPaths, reused: Mapping[str, str], rows: Sequence[BenchmarkRow]
    ) -> dict[Path, str]:
        ratings = read_inherited_ratings(study, self.plan, run.version, reused, rows)
        return {run.ratings_file: serialize_records(ratings)} if ratings else {}

    @override
    @staticmethod
    def select_rows(rows: Iterable[BaseRow]) -> list[BenchmarkRow]:
        return [row for row in rows if isinstance(row, ProbeRow | ShiftRow | ReplicateRow | EntailmentRow)]

    @override
    def validate_rows(self, rows: Sequence[BenchmarkRow]) -> Iterator[RowViolation]:
        seed_count = self._settings.seeds
        sites_by_model = {pin.id: list_sites(self.plan, pin.id) for pin in self.plan.pins.models}
        for row in rows:
            if row.cell != _build_expected_cell_id(row, sites_by_model):
                yield RowViolation(row.cell, "one row", "describes another cell")
            elif isinstance(row, ReplicateRow):
                if [len(sample.training_accuracy) for sample in row.samples] != [seed_count] * (
                    1 + BLOCK_COUNT
                ):
                    actual = f"does not contain {BLOCK_COUNT} replicates of {seed_count} seeds"
                    yield RowViolation(row.cell, "one row", actual)
            elif not isinstance(row, EntailmentRow):
                yield from self._validate_probe_row(row)
        stored_estimators = {row.estimator for row in rows if isinstance(row, ProbeRow)}
        for name in sorted(set(self.plan.components.estimators) - stored_estimators):
            yield RowViolation(self.name, f"estimator {name}", f"missing estimator {name}")

    def _validate_probe_row(self, row: ProbeRow | ShiftRow) -> Iterator[RowViolation]:
        seed_count = self._settings.seeds
        series = [row.id_accuracy, row.ood_accuracy] if isinstance(row, ShiftRow) else row.predictors.values()
        if any(len(values) not in (0, seed_count) for values in series):
            yield RowViolation(row.cell, "one row", f"does not contain {seed_count} seeds")
        components = self.plan.components
        yield from compare_components(
            row.cell, "estimator", components.estimators, [row.estimator], require_all=False
        )
        if isinstance(row, ProbeRow):
            yield from compare_components(
                row.cell, "predictor", components.predictors, row.predictors, require_all=row.status == "done"
            )

    @override
    @staticmethod
    def reduce_for_comparison(row: BenchmarkRow, document: dict[str, Any]) -> dict[str, Any]:
        """Average over seeds: one seed scores only dozens of texts, and rounding can flip a few of them."""
        if isinstance(row, EntailmentRow):
            return document
        return {key: _average_seed_lists(value) for key, value in document.items()}

    @override
    def analyze(self, rows: Sequence[BenchmarkRow]) -> BenchmarkSummary:
        method = get_method(self.plan.method_version)
        summary = method.summarize_benchmark(
            self.plan, [row for row in rows if not isinstance(row, ReplicateRow)]
        )
        replicate_rows = [row for row in rows if isinstance(row, ReplicateRow)]
        return method.add_transfer_results(summary, self.plan, replicate_rows) if replicate_rows else summary

    @override
    def build_report_sections(self, summary: BenchmarkSummary) -> list[ReportSection]:
        return build_benchmark_sections(summary)


EXPERIMENT_CLASS = ProbeStabilityExperiment
