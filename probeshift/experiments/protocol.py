"""The interface between an experiment and the runner, the audit and the report, which know no experiment."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

from probeshift.data.concept import Concept
from probeshift.data.locations import DataLocations
from probeshift.data.pool import Pool
from probeshift.experiments.work_unit import BaseWorkUnit
from probeshift.schema import BaseRow
lazy from probeshift.document.blocks import ReportSection
lazy from probeshift.storage.paths import RunPaths, StudyPaths

# In report order. Each package's `experiment` module defines `EXPERIMENT_CLASS`.
_EXPERIMENT_PACKAGES = ("probe_stability", "private_best_of_n")


@dataclass(frozen=True)
class RunContext:
    """The inputs of `Experiment.run_unit` that the plan does not contain."""

    concepts: Mapping[str, Concept]
    pools: Mapping[str, Pool]
    locations: DataLocations
    device: str | None = None
    cache_directory: Path | None = None
    trusts_plugins: bool = False


@dataclass(frozen=True)
class UnitOutput:
    """The return value of `Experiment.run_unit`."""

    rows: Sequence[BaseRow]
    device_type: str = "cpu"
    ledger: str = ""
    """The unit's lines of ledger.jsonl."""


@dataclass(frozen=True)
class PinnedInputs:
    """The data and models that an experiment resolves at freeze."""

    pins: dict[str, Any] = field(default_factory=dict)
    """Fields of `Pins`."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Dotted plan keys whose resolved values replace the draft's."""
    concepts: dict[str, Concept] = field(default_factory=dict)
    pools: dict[str, Pool] = field(default_factory=dict)


@dataclass(frozen=True)
class RowViolation:
    """A stored row that contradicts the plan."""

    cell: str
    expected: str
    actual: str


class Experiment[DraftView, PlanView, Unit: BaseWorkUnit, Row: BaseRow, Summary](ABC):
    """One experiment of one plan. The static methods run at freeze, before the plan exists.

    The audit loads every implementation, so an implementation must import torch lazily.

    Args:
        plan: The frozen plan, typed as the fields that this experiment reads.
    """

    name: ClassVar[str]
    """The key of this experiment's table in the plan and of its summary in results.json."""
    writes_ledger: ClassVar[bool] = False

    def __init__(self, plan: PlanView) -> None:
        self.plan = plan

    @staticmethod
    def validate_draft(draft: DraftView) -> None:
        """Raise `InputError` for settings that cannot run. This precedes every download."""
        return

    @staticmethod
    @abstractmethod
    def pin_inputs(draft: DraftView, locations: DataLocations) -> PinnedInputs:
        """Read the data and pin the models. This is also called for a draft that omits the experiment."""

    @abstractmethod
    def require_registered_components(self) -> None:
        """Raise `InputError` if a component that `run_unit` needs is not registered."""

    def load_plugins(self, context: RunContext) -> None:
        """Verify and import the plan's plug-ins. Raise `InputError` if they are untrusted or have changed."""
        return

    @abstractmethod
    def list_work_units(self) -> Sequence[Unit]:
        """Return the units in execution order."""

    @abstractmethod
    def get_unit_inputs(self, unit: Unit) -> tuple[object, ...]:
        """Return the settings, digests and components that the rows of `unit` depend on."""

    @abstractmethod
    def estimate_unit_seconds(self, unit: Unit) -> float:
        """Estimate the duration of `unit` on two CPU cores with an empty cache."""

    def estimate_worker_memory_bytes(self) -> int:
        """Estimate the peak memory of one unit, excluding the interpreter and its libraries."""
        return 0

    @abstractmethod
    def run_unit(self, unit: Unit, context: RunContext, ledger_directory: Path) -> UnitOutput:
        """Compute one row for each cell of `unit`. Any existing `ledger_directory` may be replaced."""

    def build_inherited_files(
        self, study: StudyPaths, run: RunPaths, reused: Mapping[str, str], rows: Sequence[Row]
    ) -> dict[Path, str]:
        """Return the files that `run` copies from earlier runs. `reused` maps unit ids to source run ids."""
        return {}

    @staticmethod
    @abstractmethod
    def select_rows(rows: Iterable[BaseRow]) -> list[Row]:
        """Return the elements of `rows` that belong to this experiment."""

    @abstractmethod
    def validate_rows(self, rows: Sequence[Row]) -> Iterator[RowViolation]:
        """Yield a violation for each row that contradicts its cell id or `plan.components`."""

    @staticmethod
    def reduce_for_comparison(row: Row, document: dict[str, Any]) -> dict[str, Any]:
        """Return the values that `reproduce` compares, given `document`, the JSON form of `row`."""
        return document

    @abstractmethod
    def analyze(self, rows: Sequence[Row]) -> Summary:
        """Compute the verdicts and tables from `rows`, with the plan's method version."""

    @abstractmethod
    def build_report_sections(self, summary: Summary) -> list[ReportSection]:
        """Return the report sections that present `summary`."""


type AnyExperiment = Experiment[Any, Any, Any, Any, Any]


def list_experiment_classes() -> list[type[AnyExperiment]]:
    """Return every experiment class, in report order."""
    return [
        import_module(f"probeshift.experiments.{package}.experiment").EXPERIMENT_CLASS
        for package in _EXPERIMENT_PACKAGES
    ]


def list_experiments(plan: object) -> list[AnyExperiment]:
    """Return one instance for each experiment that has a table in `plan`, in report order."""
    return [
        experiment_class(plan)
        for experiment_class in list_experiment_classes()
        if getattr(plan, experiment_class.name)
    ]


def compare_components(
    cell: str, kind: str, registered: Iterable[str], stored: Iterable[str], *, require_all: bool = True
) -> Iterator[RowViolation]:
    """Compare the component names in one stored row with the plan's list.

    Args:
        cell: The row's cell id.
        kind: The component kind in messages, such as `predictor`.
        registered: The names in `plan.components`.
        stored: The names in the row.
        require_all: Whether the row must contain every registered name.

    Yields:
        A violation for each unregistered name and, with `require_all`, for each missing name.
    """
    registered_names, stored_names = set(registered), set(stored)
    for name in sorted(stored_names - registered_names):
        yield RowViolation(cell, f"no {kind} {name}", f"unregistered {kind} {name}")
    if require_all:
        for name in sorted(registered_names - stored_names):
            yield RowViolation(cell, f"{kind} {name}", f"missing {kind} {name}")
