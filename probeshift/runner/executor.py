"""Computing one work unit, without access to git or the run directory."""

from dataclasses import replace
from pathlib import Path

from probeshift.data.locations import DataLocations
from probeshift.experiments.cell_tables import UnitResult
from probeshift.experiments.plugin_trust import are_plugins_trusted
from probeshift.experiments.protocol import RunContext, list_experiments
from probeshift.experiments.work_unit import BaseWorkUnit
from probeshift.plan.pinned_data import StudyData
from probeshift.plan.schema import Plan
from probeshift.storage.manifest import get_package_versions


def build_run_context(
    data: StudyData, locations: DataLocations, device: str | None = None, cache_directory: Path | None = None
) -> RunContext:
    """Return the context for running units on `data`. None selects the default device or cache directory."""
    return RunContext(data.concepts, data.pools, locations, device, cache_directory, are_plugins_trusted())


class UnitExecutor:
    """Dispatches each unit of `plan` to its experiment, which may keep a model loaded between units."""

    def __init__(self, plan: Plan, context: RunContext) -> None:
        self.plan = plan
        self.context = context
        self.experiments = {experiment.name: experiment for experiment in list_experiments(plan)}
        self._package_versions = get_package_versions()
        for experiment in self.experiments.values():
            experiment.load_plugins(context)

    def copy_for_worker_process(self) -> UnitExecutor:
        """Return a copy to pickle, without loaded models and without pools, which only the main process reads."""
        return UnitExecutor(self.plan, replace(self.context, pools={}))

    def compute_unit(self, unit: BaseWorkUnit, ledger_directory: Path) -> UnitResult:
        """Compute the rows of one unit.

        Args:
            unit: A unit of the plan.
            ledger_directory: The directory for the unit's ledgers. Its content is replaced.

        Returns:
            The rows, the ledger lines, and the device and package versions that computed them.

        Raises:
            RuntimeError: The experiment returned other cells than `unit.cell_ids`.
        """
        output = self.experiments[unit.experiment_name].run_unit(unit, self.context, ledger_directory)
        if sorted(row.cell for row in output.rows) != sorted(unit.cell_ids):
            raise RuntimeError(f"The cells computed for unit {unit.id} differ from the frozen grid.")
        return UnitResult.model_validate(
            {
                "unit": unit.id,
                "plan_digest": self.plan.digest,
                "rows": list(output.rows),
                "ledger": output.ledger,
                "environment": {"device": output.device_type, **self._package_versions},
            }
        )
