"""Importing pinned plug-ins. This is the only module that executes their code."""

import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from probeshift.errors import InputError, format_error
from probeshift.experiments.pins import PluginPin
from probeshift.experiments.probe_stability.estimators.registry import ESTIMATORS
from probeshift.experiments.probe_stability.plugins.pinning import (
    find_local_modules,
    get_top_level_name,
    pin_plugin,
)
from probeshift.experiments.probe_stability.predictors.registry import PREDICTORS
lazy from probeshift.experiments.probe_stability.plugins.adapters import build_estimator, build_predictor

_loaded_plugins: dict[tuple[str, str], tuple[PluginPin, Path]] = {}


def _verify_source(pin: PluginPin, root: Path) -> None:
    actual = pin_plugin(pin.kind, pin.name, root)
    if actual.packages != pin.packages:
        expected = " ".join(f"{name}=={version}" for name, version in pin.packages.items())
        raise InputError(
            f"The {pin.kind} plug-in {pin.name} was frozen with {expected or 'a local module'}, "
            f"but this machine has {actual.packages or 'a local module'}.",
            "Install the frozen version, or amend the plan to use this one.",
        )
    if actual != pin:
        raise InputError(
            f"The source of the {pin.kind} plug-in {pin.name} has changed since the plan was frozen.",
            "Restore it, or amend the plan to use the new source.",
        )


def _import_target(pin: PluginPin, root: Path) -> Any:
    """Import the pinned attribute. Local modules are imported anew, since their files may have been edited."""
    if local_modules := find_local_modules(get_top_level_name(pin.reference), root):
        for name in [name for name in sys.modules if name.partition(".")[0] in local_modules]:
            del sys.modules[name]
        sys.path[:] = [str(root), *(entry for entry in sys.path if entry != str(root))]
    try:
        return pkgutil.resolve_name(pin.reference)
    except Exception as error:
        raise InputError(
            f"The {pin.kind} plug-in {pin.name} cannot be imported: {format_error(error)}.",
            "Correct the name or the module. A frozen plan then needs an amendment.",
        ) from None
    finally:
        if local_modules:
            # Later imports inside the plug-in's functions still resolve, but cannot shadow a library.
            sys.path.append(sys.path.pop(sys.path.index(str(root))))


def load_plugins(
    pins: Sequence[PluginPin], root: Path, *, is_trusted: bool, verify_again: bool = False
) -> None:
    """Verify and import plug-ins, so that the registries resolve their names in this process.

    Args:
        pins: The plug-ins of a plan.
        root: The project's root directory.
        is_trusted: Whether the user allowed plug-in code to execute.
        verify_again: Also verify the source of plug-ins that this process has already imported.

    Raises:
        InputError: Plug-ins are not trusted, or one differs from its pin or cannot be imported.
    """
    if pins and not is_trusted:
        raise InputError(
            f"This study executes plug-in code: {', '.join(pin.reference for pin in pins)}.",
            "Read that code, then run the command with --trust-plugins.",
        )
    pending_pins = [pin for pin in pins if _loaded_plugins.get((pin.kind, pin.name)) != (pin, root)]
    for pin in pins if verify_again else pending_pins:
        _verify_source(pin, root)
    for pin in pending_pins:
        target = _import_target(pin, root)
        if pin.kind == "estimator":
            ESTIMATORS.bind(pin.name, build_estimator(pin.name, target))
        else:
            PREDICTORS.bind(pin.name, build_predictor(pin.name, target))
        _loaded_plugins[pin.kind, pin.name] = pin, root
