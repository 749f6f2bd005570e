"""Locating a plug-in and hashing its source, without executing any of it."""

import ast
import re
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
lazy from importlib import metadata

from probeshift.digest import compute_digest
from probeshift.errors import InputError
from probeshift.experiments.pins import PluginKind, PluginPin
from probeshift.storage.manifest import compute_file_digest

_REFERENCE = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*(\.[^\W\d]\w*)*")


def find_plugin_reference(kind: PluginKind, name: str) -> str | None:
    """Return `module:attribute` for a reference or an entry point of `probeshift.<kind>s`, or None."""
    if _REFERENCE.fullmatch(name):
        return name
    entry_points = metadata.entry_points(group=f"probeshift.{kind}s", name=name)
    return next((f"{entry_point.module}:{entry_point.attr}" for entry_point in entry_points), None)


def get_top_level_name(reference: str) -> str:
    """Return `package` for `package.module:attribute`."""
    return reference.partition(":")[0].partition(".")[0]


def _list_source_files(spec: ModuleSpec | None) -> dict[str, Path]:
    """Return the files of a top-level module or package, by path relative to its parent directory."""
    if spec is None:
        return {}
    if spec.submodule_search_locations is None:
        return {Path(spec.origin).name: Path(spec.origin)} if spec.origin and spec.has_location else {}
    return {
        path.relative_to(Path(directory).parent).as_posix(): path
        for directory in spec.submodule_search_locations
        for path in Path(directory).rglob("*.py")
    }


def _iterate_imported_names(path: Path) -> Iterator[str]:
    """Yield the top-level names that the import statements of `path` refer to."""
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError as error:
        raise InputError(
            f"The plug-in file {path} has a syntax error on line {error.lineno}: {error.msg}.", "Correct it."
        ) from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def find_local_modules(top_level_name: str, root: Path) -> dict[str, dict[str, Path]]:
    """Find a module in the directory `root`, and the other modules there that it imports.

    Args:
        top_level_name: The name of a module or package.
        root: The project's root directory.

    Returns:
        By top-level name, the source files. It is empty if `root` has no such module.

    Raises:
        InputError: A file has a syntax error.
    """
    PathFinder.invalidate_caches()
    modules: dict[str, dict[str, Path]] = {}
    pending_names = [top_level_name]
    while pending_names:
        name = pending_names.pop()
        if name not in modules and (files := _list_source_files(PathFinder.find_spec(name, [str(root)]))):
            modules[name] = files
            pending_names += [name for path in files.values() for name in _iterate_imported_names(path)]
    return modules


def pin_plugin(kind: PluginKind, name: str, root: Path) -> PluginPin:
    """Pin a plug-in by the digest of its source and, if it is installed, its package's version.

    The digest covers the whole top-level package. For a module in `root`, it also covers the modules in `root`
    that it imports.

    Args:
        kind: `predictor` or `estimator`.
        name: `module:attribute`, or the name of an entry point.
        root: The project's root directory, which is searched before the installed packages.

    Returns:
        The pin.

    Raises:
        InputError: `name` is not a reference or an entry point, or its module does not exist.
    """
    reference = find_plugin_reference(kind, name)
    if reference is None:
        raise InputError(
            f"The {kind} plug-in {name!r} is neither `module:name` nor an entry point of probeshift.{kind}s.",
            "Correct the name, or install the package that provides it.",
        )
    top_level_name, packages = get_top_level_name(reference), {}
    local_modules = find_local_modules(top_level_name, root)
    files = {key: path for module_files in local_modules.values() for key, path in module_files.items()}
    if not files:
        # For a top-level name, find_spec imports nothing.
        files = _list_source_files(find_spec(top_level_name))
        distributions = metadata.packages_distributions().get(top_level_name, [])
        packages = {distribution: metadata.version(distribution) for distribution in distributions}
    if not files:
        raise InputError(
            f"The module {top_level_name} of the {kind} plug-in {name} is not installed and is not in {root}.",
            f"Install its package, or put {top_level_name}.py in that directory.",
        )
    digests = {
        key: compute_file_digest(path.read_bytes()).removeprefix("sha256:") for key, path in files.items()
    }
    return PluginPin(
        name=name, kind=kind, reference=reference, digest=compute_digest(digests), packages=packages
    )
