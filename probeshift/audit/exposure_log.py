"""Every pilot, exploration and run that a clone knows of, on any ref, in the reflog or in the working tree."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from probeshift.audit.history import FileHistory
from probeshift.audit.inputs import read_available_data
from probeshift.audit.row_index import RowIndex
from probeshift.data.locations import DataLocations
from probeshift.errors import InputError
from probeshift.plan.migrations import upgrade_plan_document
from probeshift.plan.schema import Plan
from probeshift.plan.serialization import parse_toml, validate_document
from probeshift.storage.exposure_records import DataSubset, ExposureRecord, Format1Pilot, RowSet, RunReference
from probeshift.storage.json_records import parse_valid_record
from probeshift.storage.manifest import Manifest
from probeshift.storage.paths import (
    EXPOSURE_DIRECTORY,
    PILOTS_FILE_NAME,
    PREREG_DIRECTORY_NAME,
    ROW_SET_DIRECTORY_NAME,
    RUNS_DIRECTORY_NAME,
    StudyPaths,
)


@dataclass
class DataAccess:
    """A pilot or an exploration."""

    record: ExposureRecord
    commits: list[str]


@dataclass
class KnownRun:
    """An attempt, merged over all its copies in the history."""

    reference: RunReference
    start_commits: list[str] = field(default_factory=list)
    end_commits: list[str] = field(default_factory=list)
    complete_manifests: list[tuple[Manifest, bool]] = field(default_factory=list)
    """Each with whether it is in the working tree or in the history of HEAD."""


class ExposureLog:
    """The accesses to data in `history`. A malformed file is skipped here, and reported by the audit."""

    def __init__(self, history: FileHistory) -> None:
        self.history = history
        self.rows = RowIndex(history)
        self._freeze_records: dict[str, ExposureRecord | None] = {}

    @cached_property
    def stored_records(self) -> list[tuple[Path, ExposureRecord, list[str]]]:
        """(path, record, commits) for each readable version of each record file."""
        return [
            (path, record, version.commits)
            for path, version in self.history.list_all_contents(f"{EXPOSURE_DIRECTORY}/*.json")
            if (record := parse_valid_record(ExposureRecord, version.content))
        ]

    def _qualify_name(self, study_name: str, project_root: Path) -> str:
        """Distinguish a study of another project of the repository from one here that has the same name."""
        return study_name if project_root == self.history.root else f"{study_name} in another project"

    def _iterate_accesses(self) -> Iterator[DataAccess]:
        for path, record, commits in self.stored_records:
            if record.command != "freeze":
                names = [self._qualify_name(name, path.parents[2]) for name in record.studies]
                yield DataAccess(record.model_copy(update={"studies": names}), commits)
        for path, version in self.history.list_all_contents(f"{PREREG_DIRECTORY_NAME}/*/{PILOTS_FILE_NAME}"):
            for line in version.content.splitlines():
                if pilot := parse_valid_record(Format1Pilot, line):
                    yield DataAccess(
                        pilot.to_exposure_record(self._qualify_name(path.parent.name, path.parents[2])),
                        version.commits,
                    )

    @cached_property
    def accesses(self) -> list[DataAccess]:
        """The distinct pilots and explorations, oldest first."""
        copies_by_key: dict[object, list[DataAccess]] = {}
        for access in self._iterate_accesses():
            contents = tuple((subset.digest, subset.prompt_ids) for subset in access.record.data)
            copies_by_key.setdefault((access.record.at, access.record.command, contents), []).append(access)
        resolved_subsets: dict[DataSubset, DataSubset] = {}
        accesses = []
        for copies in copies_by_key.values():
            # A format 1 pilot can be both a line and a record with row sets. The record comes first.
            record = copies[0].record
            for subset in record.data:
                if subset not in resolved_subsets:
                    resolved_subsets[subset] = subset if subset.row_set else self.rows.find_rows(subset)
            merged_fields = {
                "studies": sorted({name for copy in copies for name in copy.record.studies}),
                "data": [resolved_subsets[subset] for subset in record.data],
            }
            commits = self.history.select_earliest_commits(
                commit for copy in copies for commit in copy.commits
            )
            accesses.append(DataAccess(record.model_copy(update=merged_fields), commits))
        return sorted(accesses, key=lambda access: access.record.at)

    @cached_property
    def runs(self) -> list[KnownRun]:
        """Each attempt that has a manifest, or that a freeze record names."""
        runs: dict[tuple[str, str, str], KnownRun] = {}

        def add_run(reference: RunReference, project_root: Path) -> KnownRun:
            reference = reference.model_copy(
                update={"study": self._qualify_name(reference.study, project_root)}
            )
            run = runs.setdefault(
                (reference.study, reference.run, reference.plan_digest), KnownRun(reference)
            )
            if run.reference.status != "complete" and reference.status != "started":
                run.reference = reference
            return run

        for path, version in self.history.list_all_contents(f"{RUNS_DIRECTORY_NAME}/*/*/manifest.json"):
            if manifest := parse_valid_record(Manifest, version.content):
                run = add_run(
                    RunReference(**manifest.model_dump(include=set(RunReference.model_fields))),
                    path.parents[3],
                )
                run.start_commits = self.history.select_earliest_commits(run.start_commits + version.commits)
                if manifest.status == "complete":
                    run.end_commits += version.commits
                    is_merged = not version.commits or any(map(self.history.is_merged, version.commits))
                    run.complete_manifests.append((manifest, is_merged))
        for path, record, _ in self.stored_records:
            for reference in record.prior_runs if path.parents[2] == self.history.root else []:
                add_run(reference, self.history.root)
        return [runs[key] for key in sorted(runs)]

    @cached_property
    def _plan_copies(self) -> dict[str, list[tuple[Plan, list[str]]]]:
        copies: dict[str, list[tuple[Plan, list[str]]]] = {}
        for path, version in self.history.list_all_contents(f"{PREREG_DIRECTORY_NAME}/*/v[0-9]*.toml"):
            with suppress(InputError):
                document = upgrade_plan_document(parse_toml(version.content, path.name), path.name)
                plan = validate_document(Plan, document, path.name)
                copies.setdefault(plan.digest, []).append((plan, version.commits))
        return copies

    def list_stored_freeze_records(self, plan_digest: str) -> list[ExposureRecord]:
        """Return the intact stored records of a plan: none for format 1, several if it was frozen repeatedly."""
        return [
            record
            for path, record, _ in self.stored_records
            if record.plan_digest == plan_digest and path.stem == record.compute_id()
        ]

    def get_freeze_record(self, plan_digest: str) -> ExposureRecord | None:
        """Return a plan's stored record, or else one built from its pins and its available data, or else None."""
        if plan_digest not in self._freeze_records:
            record = None
            if stored := self.list_stored_freeze_records(plan_digest):
                # Adding a second record must not hide any row that the first one holds out.
                merged_fields = {
                    "data": [
                        subset for subset in stored[0].data if all(subset in other.data for other in stored)
                    ],
                    "held_out": list(dict.fromkeys(subset for other in stored for subset in other.held_out)),
                }
                record = stored[0].model_copy(update=merged_fields)
            elif plan_digest in self._plan_copies:
                plan, root = self._plan_copies[plan_digest][0][0], self.history.root
                locations = DataLocations.load_from_file(root, StudyPaths(root, plan.name).locations_file)
                record = self.rows.build_freeze_record(plan, read_available_data(plan, locations))
            self._freeze_records[plan_digest] = record
        return self._freeze_records[plan_digest]

    def is_after_freeze(self, run: KnownRun, plan: Plan) -> bool:
        """Return whether every copy of `run` started after `plan` was frozen, and no freeze record denies it."""
        if self.is_prior_run(run, plan):
            return False
        commits = [commit for _, commits in self._plan_copies.get(plan.digest, []) for commit in commits]
        return self.history.is_provably_later(run.start_commits, commits)

    def is_prior_run(self, run: KnownRun, plan: Plan) -> bool:
        """Return whether a freeze record of `plan` states that `run` had already started."""
        return any(
            (prior.run, prior.plan_digest) == (run.reference.run, run.reference.plan_digest)
            for record in self.list_stored_freeze_records(plan.digest)
            for prior in record.prior_runs
        )

    def describe_access_overlap(self, access: DataAccess, freeze: ExposureRecord) -> list[str]:
        """Describe the held-out data of `freeze` that `access` used."""
        is_same_study = freeze.studies[0] in access.record.studies
        return self.rows.describe_overlap(access.record.data, freeze, match_names=is_same_study)

    def describe_run_overlap(self, run: KnownRun, freeze: ExposureRecord) -> list[str]:
        """Describe the held-out data of `freeze` that `run` used."""
        other = self.get_freeze_record(run.reference.plan_digest)
        return self.rows.describe_overlap([*other.data, *other.held_out], freeze) if other else []

    def build_record_files(self, records: Iterable[ExposureRecord], root: Path) -> dict[Path, str]:
        """Return, by path under `root`, the content of `records` and of their row sets."""
        directory, files = root / EXPOSURE_DIRECTORY, {}
        for record in records:
            for subset in [*record.data, *record.held_out]:
                if (fingerprints := self.rows.get_fingerprints(subset)) is not None:
                    path = directory / ROW_SET_DIRECTORY_NAME / f"{subset.row_set}.json"
                    files[path] = RowSet.from_fingerprints(fingerprints).to_json_text()
            files[directory / f"{record.compute_id()}.json"] = record.to_json_text()
        return files
