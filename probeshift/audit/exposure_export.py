"""The exposure records that let an anonymous bundle's audit disclose what the repository's audit does."""

from contextlib import suppress
from pathlib import Path

from probeshift.audit.exposure import list_exposures
from probeshift.audit.exposure_log import DataAccess, ExposureLog
from probeshift.audit.history import FileHistory
from probeshift.errors import InputError
from probeshift.plan.schema import Plan
from probeshift.plan.serialization import read_plan
from probeshift.storage.exposure_records import DataSubset, ExposureRecord, RunReference
from probeshift.storage.paths import StudyPaths


def _remove_names(record: ExposureRecord) -> ExposureRecord:
    """Remove the names of files and models that are not the study's own. Rows match without them."""

    def remove_names(subsets: list[DataSubset]) -> list[DataSubset]:
        return [subset.model_copy(update={"name": "unnamed"}) for subset in subsets]

    return record.model_copy(
        update={
            "data": remove_names(record.data),
            "held_out": remove_names(record.held_out),
            "layers": {},
            "prior_runs": [],
        }
    )


def build_exported_files(study: StudyPaths, output_root: Path) -> dict[Path, str]:
    """Return, by path under `output_root`, the records of `study` and of each disclosed access to its rows.

    A bundle has no other ref and no other study, so the runs that only those contain become prior runs.
    """
    log = ExposureLog(FileHistory(study.root))
    plans: list[Plan] = []
    for version in study.list_versions():
        with suppress(InputError):  # The audit reports an unreadable plan.
            plans.append(read_plan(study.get_plan_file(version)))
    own_digests = [plan.digest for plan in plans]
    records: list[ExposureRecord] = []
    prior_runs: dict[str, list[RunReference]] = {
        plan.digest: [
            run.reference
            for run in log.runs
            if run.reference.plan_digest in own_digests[:index] and not log.is_after_freeze(run, plan)
        ]
        for index, plan in enumerate(plans)
    }
    for exposure in list_exposures(study.name, plans, log):
        source, is_disclosed = exposure.source, exposure.finding.status != "listed"
        if isinstance(source, DataAccess):
            is_own = study.name in source.record.studies
            if is_own and source.record.command == "pilot":
                records.append(source.record)
            elif is_own or is_disclosed:
                records.append(_remove_names(source.record))
        elif source.reference.plan_digest in own_digests:
            prior_runs[source.reference.plan_digest].append(source.reference)
        elif is_disclosed:
            prior_runs[own_digests[-1]].append(source.reference)
            if other_freeze := log.get_freeze_record(source.reference.plan_digest):
                records.append(_remove_names(other_freeze))
    for digest, runs in prior_runs.items():
        if freeze := log.get_freeze_record(digest):
            records.append(freeze.model_copy(update={"prior_runs": runs}))
    return log.build_record_files(records, output_root)
