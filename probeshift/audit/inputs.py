"""Check the locally available data and models against the digests that the plan pins."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from probeshift.audit.findings import Finding, FindingStatus
from probeshift.audit.history import FileHistory
from probeshift.data.concept import Concept
from probeshift.data.locations import DataLocations, is_lfs_pointer
from probeshift.data.sources import BUILTIN_PREFIX
from probeshift.errors import InputError
from probeshift.experiments.probe_stability.imported.files import compute_activation_digest
from probeshift.models.config import ModelPin, is_directory_revision
from probeshift.plan.pinned_data import (
    DataChangedError,
    StudyData,
    describe_misread,
    list_data_sources,
    read_pinned_concepts,
    read_pinned_source,
)
from probeshift.plan.schema import Plan
from probeshift.storage.json_records import is_equivalent_content
from probeshift.text import pluralize
lazy from probeshift.models.model_files import verify_local_model


def is_available_locally(name: str, locations: DataLocations) -> bool:
    """Return whether `name` resolves to an existing path without Git LFS pointers in place of content.

    `freeze` never writes a path outside the repository, so such a path in an untrusted plan is not followed.
    """
    if name.startswith("~") or Path(name).is_absolute() or ".." in Path(name).parts:
        return False
    try:
        path = locations.resolve_path(name)
    except InputError:
        return False
    return path is not None and path.exists() and not any(map(is_lfs_pointer, [path, *path.glob("*")]))


def read_available_data(plan: Plan, locations: DataLocations) -> StudyData:
    """Read the sources of `plan` that are available locally and have their pinned digests."""
    data = StudyData({}, {})
    for source in list_data_sources(plan):
        with suppress(InputError):
            if is_available_locally(source.path, locations):
                source_data = read_pinned_source(plan, source, locations)
                for concept in source_data.concepts.values():
                    earlier_rows = data.concepts[concept.name].rows if concept.name in data.concepts else ()
                    data.concepts[concept.name] = Concept(concept.name, earlier_rows + concept.rows)
                data.pools.update(source_data.pools)
    return data


def _check_data(plan: Plan, locations: DataLocations) -> Iterator[Finding]:
    sources = list_data_sources(plan)
    unavailable_paths = [
        source.path for source in sources if not is_available_locally(source.path, locations)
    ]
    match_count = 0
    for source in sources:
        if source.path in unavailable_paths:
            continue
        try:
            read_pinned_source(plan, source, locations)
            match_count += 1
        except InputError as error:
            expected, actual = (
                (error.expected_digest, error.actual_digest)
                if isinstance(error, DataChangedError)
                else ("readable", error.message)
            )
            # Built-in data ships with the installed release, so a change in it is not the study's violation.
            status: FindingStatus = "listed" if source.path.startswith(BUILTIN_PREFIX) else "violation"
            yield Finding(f"data {source.path}", status, expected, actual or "missing")
        else:
            if misread := describe_misread(plan, source, locations):
                expected = f"verified under reader version {plan.pins.reader_version}, which misread it"
                yield Finding(f"data {source.path}", "listed", expected, misread)
    if match_count == len(sources) and any(pin.sources for pin in plan.pins.concepts):
        try:
            read_pinned_concepts(plan, locations)
        except InputError as error:
            yield Finding("data", "violation", "sources that merge to the frozen concepts", error.message)
    if match_count:
        expected = f"the frozen digests of {pluralize(len(sources), 'file')}"
        yield Finding("data", "as registered", expected, f"{match_count} available and identical")
    if unavailable_paths:
        yield Finding(
            "data", "listed", ", ".join(unavailable_paths), "not available locally, so not compared"
        )


def _is_only_reformatted(pin: ModelPin, freeze_commit: str, history: FileHistory) -> bool:
    """Return whether a tracked model has its digest once each JSON file is formatted as at `freeze_commit`."""
    with TemporaryDirectory() as root_name, suppress(InputError):
        directory = Path(root_name, "model")
        directory.mkdir()
        for path in (history.root / pin.id).glob("*"):
            is_json = path.suffix == ".json" and path.is_file()
            committed = (
                history.repository.read_committed_file(path, freeze_commit)
                if history.repository and is_json
                else None
            )
            if committed and is_equivalent_content(committed, path.read_bytes()):
                (directory / path.name).write_bytes(committed)
            else:
                (directory / path.name).symlink_to(path)
        verify_local_model(pin, DataLocations(Path(root_name, "empty"), {pin.id: str(directory)}))
        return True
    return False


def _check_models(
    plan: Plan, freeze_commits: list[str], locations: DataLocations, history: FileHistory
) -> Iterator[Finding]:
    """Check local model directories. A Hub model is immutable at its pinned commit."""
    for pin in filter(None, [*plan.pins.models, plan.pins.judge]):
        if is_directory_revision(pin.revision) and is_available_locally(pin.id, locations):
            try:
                verify_local_model(pin, locations)
            except InputError as error:
                if any(_is_only_reformatted(pin, commit, history) for commit in freeze_commits):
                    description = "JSON files were reformatted; restore them before `reproduce`"
                    yield Finding(f"model {pin.id}", "listed", pin.revision, description)
                else:
                    yield Finding(f"model {pin.id}", "violation", pin.revision, error.message)
            else:
                yield Finding(f"model {pin.id}", "as registered", pin.revision, pin.revision)


def _check_activation_files(plan: Plan, locations: DataLocations) -> Iterator[Finding]:
    for path, digest in {pin.path: pin.digest for pin in plan.pins.imported}.items():
        if not (is_available_locally(path, locations) and Path(locations.resolve_path(path) or "").is_file()):
            yield Finding(f"activations {path}", "listed", digest, "not available locally, so not compared")
            continue
        actual_digest = compute_activation_digest(path, locations)
        status: FindingStatus = "as registered" if actual_digest == digest else "violation"
        yield Finding(f"activations {path}", status, digest, actual_digest)


def check_inputs(
    plan: Plan, freeze_commits: list[str], locations: DataLocations, history: FileHistory
) -> Iterator[Finding]:
    """Check the data files, activation files and local models of `plan` that `locations` resolves."""
    yield from _check_data(plan, locations)
    yield from _check_activation_files(plan, locations)
    yield from _check_models(plan, freeze_commits, locations, history)
