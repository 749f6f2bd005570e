"""Pinning steps that the experiments share."""

from collections import Counter
from collections.abc import Iterable

from probeshift.data.locations import DataLocations
from probeshift.data.sources import BUILTIN_PREFIX, EXTERNAL_PREFIX, HUB_PREFIX, DataSource
from probeshift.data.tables import pin_source
from probeshift.errors import InputError


def make_source_portable[Source: DataSource](source: Source, locations: DataLocations) -> Source:
    """Return `source` without an absolute path and, for a Hub dataset, at a fixed revision."""
    if source.path.startswith(HUB_PREFIX):
        return pin_source(source)
    if source.path.startswith((BUILTIN_PREFIX, EXTERNAL_PREFIX)):
        return source
    path = locations.resolve_path(source.path.replace("\\", "/"))
    if path is None or not path.exists():
        return source
    return source.model_copy(update={"path": locations.register_path(path)})


def validate_distinct_names(names: Iterable[str], key: str, hint: str) -> None:
    """Raise `InputError` with `hint` if two `names` of the plan key `key` are equal, ignoring case."""
    for name, count in Counter(name.casefold() for name in names).items():
        if count > 1:
            raise InputError(f"{key} contains more than one {name}.", hint)
