"""Locating a plan's external or moved data and models, by their digests."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from probeshift.data.locations import DataLocations
from probeshift.data.sources import BUILTIN_PREFIX, EXTERNAL_PREFIX, HUB_PREFIX
from probeshift.data.tables import list_data_files
from probeshift.errors import InputError
from probeshift.experiments.probe_stability.imported.files import ACTIVATION_SUFFIXES, verify_activation_file
from probeshift.models.config import is_directory_revision
from probeshift.models.pinning import resolve_model_directory
from probeshift.plan.pinned_data import list_data_sources, read_pinned_source
from probeshift.plan.schema import Plan
from probeshift.study.project import Study


def _list_local_names(plan: Plan) -> list[str]:
    """Return the names of the data files and model directories of `plan` that are on the authors' disk."""
    models = filter(None, [*plan.pins.models, plan.pins.judge])
    names = [source.path for source in (*list_data_sources(plan), *plan.pins.imported)]
    names += [pin.id for pin in models if is_directory_revision(pin.revision)]
    return [name for name in dict.fromkeys(names) if not name.startswith((BUILTIN_PREFIX, HUB_PREFIX))]


def list_uncommitted_inputs(study: Study, plan: Plan) -> list[str]:
    """Return the inputs of `plan` in the project's directory that are untracked, ignored or modified."""
    names = [name for name in _list_local_names(plan) if not name.startswith(EXTERNAL_PREFIX)]
    if not names or study.repository.is_committed(*(study.root / name for name in names)):
        return []
    return [name for name in names if not study.repository.is_committed(study.root / name)]


def _matches_pinned_digest(root: Path, plan: Plan, name: str, candidate: Path) -> bool:
    candidate_locations = DataLocations(root, {name: str(candidate)})
    with suppress(InputError):
        for source in list_data_sources(plan):
            if source.path == name:
                read_pinned_source(plan, source, candidate_locations)
        for pin in filter(None, [*plan.pins.models, plan.pins.judge]):
            if pin.id == name:
                resolve_model_directory(pin, candidate_locations)
        for file_pin in plan.pins.imported:
            if file_pin.path == name:
                verify_activation_file(file_pin, candidate_locations)
        return True
    return False


def _list_candidate_paths(name: str, path: Path) -> Iterator[Path]:
    """Yield `path` and its data files, starting with the one named like `name` to avoid reading the others."""
    data_files = list_data_files(path) if path.is_dir() else []
    if name.lower().endswith(ACTIVATION_SUFFIXES):
        data_files = sorted(path.glob(f"*{Path(name).suffix}"))
    yield from sorted(
        [path, *data_files],
        key=lambda candidate: candidate.name != Path(name.removeprefix(EXTERNAL_PREFIX)).name,
    )


def locate_external_data(study: Study, path: Path) -> dict[str, Path]:
    """Bind each external or missing input of the latest plan to a matching path, and save the bindings.

    Args:
        study: A frozen study.
        path: A file, a model directory or a directory of data files.

    Returns:
        The matched paths by their names in the plan.

    Raises:
        InputError: `path` does not exist or matches no pinned digest.
    """
    if not path.exists():
        raise InputError(f"There is no file or directory {path}.", "Check the path.")
    plan = study.read_latest_plan()
    external_names = [
        name
        for name in _list_local_names(plan)
        if name.startswith(EXTERNAL_PREFIX) or not (study.root / name).exists()
    ]
    paths_by_name = {}
    for name in external_names:
        if match := next(
            (
                candidate
                for candidate in _list_candidate_paths(name, path.resolve())
                if _matches_pinned_digest(study.root, plan, name, candidate)
            ),
            None,
        ):
            paths_by_name[name] = match
    if not paths_by_name:
        raise InputError(
            f"No file at {path} has the digest of an external or missing file of {study.name} "
            f"({', '.join(external_names) or 'it has none'}).",
            "Specify the data that was frozen; its name and format may differ.",
        )
    study.locations.external_paths.update({name: str(match) for name, match in paths_by_name.items()})
    study.save_locations()
    return paths_by_name
