"""Recording which rows an exploration, a pilot or a frozen plan uses, before anything is computed from them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from probeshift.audit.exposure import format_access, format_overlap, format_run
from probeshift.audit.exposure_log import ExposureLog
from probeshift.audit.history import FileHistory
from probeshift.data.concept import Concept
from probeshift.data.concept_tables import read_concept_parts
from probeshift.data.locations import BUILTIN_DIRECTORY
from probeshift.data.table_schemas import READER_VERSION
from probeshift.errors import HeldOutDataError, InputError
from probeshift.files import write_atomically
from probeshift.plan.pinned_data import StudyData
from probeshift.plan.schema import Plan
from probeshift.storage.exposure_records import DataSubset, ExposureRecord
from probeshift.storage.manifest import get_utc_timestamp
from probeshift.study.draft_file import read_draft
from probeshift.study.project import Project, Study


def _build_new_files(log: ExposureLog, records: Iterable[ExposureRecord]) -> dict[Path, str | bytes]:
    """Return the files of `records` that the current branch lacks."""
    return {
        path: content
        for path, content in log.build_record_files(records, log.history.root).items()
        if not (path.is_file() and log.history.get_commits_by_blob(path))
    }


def _build_access_record(
    command: Literal["pilot", "explore"], study_names: list[str], data: list[DataSubset], plan: Plan | None
) -> ExposureRecord:
    return ExposureRecord(
        command=command,
        at=get_utc_timestamp(),
        studies=study_names,
        data=data,
        layers={pin.id: plan.pins.get_layers(pin.id) for pin in plan.pins.models} if plan else {},
        poolings=list(plan.benchmark.activations.list_poolings()) if plan and plan.benchmark else [],
    )


def _build_draft_record(study: Study, log: ExposureLog) -> ExposureRecord:
    """Return the draft's dev and held-out concepts. An unreadable draft or file contributes none."""
    subsets: list[DataSubset] = []
    try:
        benchmark = read_draft(study).benchmark
    except InputError:
        benchmark = None
    for source in benchmark.data if benchmark else []:
        with suppress(InputError):
            parts = read_concept_parts(source, study.locations, READER_VERSION)
            subsets += (log.rows.add_concept(Concept(part.name, tuple(part.rows))) for part in parts)
    dev_names = benchmark.dev_concepts if benchmark else []
    return ExposureRecord(
        command="freeze",
        data=[subset for subset in subsets if subset.name in dev_names],
        held_out=[subset for subset in subsets if subset.name not in dev_names],
    )


def _list_study_records(study: Study, log: ExposureLog) -> list[ExposureRecord]:
    """Return the data of the draft and of the latest frozen plan."""
    try:
        freeze = log.get_freeze_record(study.read_latest_plan().digest)
    except InputError:
        freeze = None
    return [_build_draft_record(study, log), *([freeze] if freeze else [])]


def _build_exploration_record(
    project: Project, log: ExposureLog, concepts: Sequence[Concept], plan: Plan | None
) -> tuple[ExposureRecord, list[str]]:
    """Return the record, and a description of the explored rows for each study that holds some out."""
    explored = [log.rows.add_concept(concept) for concept in concepts]
    study_names, conflicts = [], []
    for study in project.list_studies():
        records = _list_study_records(study, log)
        overlaps = (log.rows.describe_overlap(explored, record) for record in records)
        overlap = next(filter(None, overlaps), None)
        dev_rows = log.rows.combine_fingerprints(subset for record in records for subset in record.data)
        if overlap:
            conflicts.append(f"{study.name} holds out {format_overlap(overlap)}")
        if overlap or dev_rows & log.rows.combine_fingerprints(explored):
            study_names.append(study.name)
    return _build_access_record("explore", study_names, explored, plan), conflicts


def find_exploration_projects(data_paths: Sequence[Path]) -> list[Project]:
    """Return the projects that record an exploration of `data_paths`: theirs and the working directory's."""
    # Built-in data is part of the installation, which may itself be a clone.
    paths = [path for path in data_paths if not path.is_relative_to(BUILTIN_DIRECTORY)]
    directories = [
        Path.cwd(),
        *(path.absolute().parent for path in paths),
        *(path.resolve().parent for path in paths),
    ]
    return list(dict.fromkeys(filter(None, map(Project.find_enclosing, directories))))


def record_exploration(
    concepts: Sequence[Concept],
    data_paths: Sequence[Path] = (),
    *,
    allow_held_out: bool = False,
    plan: Plan | None = None,
) -> list[str]:
    """Record an exploration in each repository that encloses the working directory or one of `data_paths`.

    Call this before computing anything from `concepts`. Outside a repository it does nothing. If git cannot
    commit, the record stays in the working tree, and the next freeze on these rows commits it.

    Args:
        concepts: The explored rows, from files or from memory.
        data_paths: The files that `concepts` were read from, if any.
        allow_held_out: Whether to proceed if a draft or a frozen plan holds some of the rows out.
        plan: The exploration's settings, whose models, layers and poolings are recorded.

    Returns:
        The names of the studies that use some of the rows, as dev or as held-out data.

    Raises:
        HeldOutDataError: A study holds some rows out and `allow_held_out` is False. Nothing is recorded.
    """
    pending, conflicts = [], []
    for project in find_exploration_projects(data_paths):
        log = ExposureLog(FileHistory(project.root))
        record, project_conflicts = _build_exploration_record(project, log, concepts, plan)
        pending.append((project.repository, record, _build_new_files(log, [record])))
        conflicts += project_conflicts
    if conflicts and not allow_held_out:
        raise HeldOutDataError(
            f"{'; '.join(conflicts)}. After this exploration a draft cannot freeze these rows as held out, "
            "and a frozen study's audit shows a disclosed deviation.",
            "Explore a dev concept, or pass --allow-held-out (in Python, allow_held_out=True).",
        )
    for repository, _, files in pending:
        if files and repository.has_identity() and repository.is_on_branch():
            repository.commit_files(files, "Record an exploration")
        else:
            for path, content in files.items():
                write_atomically(path, content)
    return [name for _, record, _ in pending for name in record.studies]


def record_pilot(study: Study, plan: Plan, data: StudyData) -> None:
    """Commit a record of the dev data of `plan`, a resolved draft. Call this before computing from `data`."""
    log = ExposureLog(FileHistory(study.root))
    dev_data = log.rows.build_freeze_record(plan, data).data
    record = _build_access_record("pilot", [study.name], dev_data, plan)
    if files := _build_new_files(log, [record]):
        study.repository.commit_files(files, f"Record an exploratory pilot of {study.name}")


def list_accessed_concepts(study: Study) -> list[str]:
    """Return the names of the concepts that the pilots and explorations of `study` accessed."""
    return [
        subset.name
        for access in ExposureLog(FileHistory(study.root)).accesses
        if study.name in access.record.studies
        for subset in access.record.data
        if subset.kind == "concept"
    ]


class PriorExposure:
    """The earlier accesses to the rows that a resolved draft holds out.

    Args:
        study: The draft's study.
        plan: The plan that freezing would write.
        data: The plan's parsed data.

    Raises:
        InputError: A pilot or an exploration of `study` itself accessed held-out rows.
    """

    def __init__(self, study: Study, plan: Plan, data: StudyData) -> None:
        self._log = log = ExposureLog(FileHistory(study.root))
        freeze = log.rows.build_freeze_record(plan, data)
        self._records: list[ExposureRecord] = []
        self.warnings: list[str] = []
        """One for each access that the audit will disclose."""
        for access in log.accesses:
            if not (overlap := log.describe_access_overlap(access, freeze)):
                continue
            description = self._describe_access(format_access(access.record, study.name), overlap)
            if study.name in access.record.studies:
                raise InputError(
                    description,
                    "Add such concepts to benchmark.dev_concepts. For prompts, restore seed and "
                    "alignment.dev_fraction, or remove them from the pool.",
                )
            self._records.append(access.record)
            self.warnings.append(f"{description} The audit will disclose that.")
        prior_runs = []
        for run in log.runs:
            reference = run.reference
            overlap = log.describe_run_overlap(run, freeze)
            if reference.plan_digest == plan.digest or not (overlap or reference.study == study.name):
                continue
            prior_runs.append(reference)
            self._records += filter(None, [log.get_freeze_record(reference.plan_digest)])
            is_amendment = plan.parent and reference.study == study.name
            if overlap and reference.status == "complete" and not is_amendment:
                description = self._describe_access(f"{format_run(reference)},", overlap)
                self.warnings.append(f"{description} The audit will disclose that.")
        self._records.append(freeze.model_copy(update={"prior_runs": prior_runs}))

    @staticmethod
    def _describe_access(subject: str, overlap: Sequence[str]) -> str:
        return f"The {subject} accessed {format_overlap(overlap)}, which this plan holds out."

    def build_files(self) -> dict[Path, str | bytes]:
        """Return the plan's record, and the earlier ones that only other refs or the reflog contain."""
        return _build_new_files(self._log, self._records)
