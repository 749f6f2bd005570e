"""Named components, found by importing the modules of a package."""

import pkgutil
from collections.abc import Iterable
from importlib import import_module

from probeshift.errors import UnknownComponentError


class Registry[Component]:
    """A mapping from names to components of one kind.

    Args:
        kind: The kind's name in error messages, such as `predictor`.
        packages: Packages whose modules register components. They are imported on first lookup, so a new
            component needs only its own module there. Those modules must import heavy libraries lazily.
    """

    def __init__(self, kind: str, *packages: str) -> None:
        self.kind = kind
        self._pending_packages = packages
        self._components: dict[str, Component] = {}
        self._order: dict[str, int] = {}
        self._bound_components: dict[str, Component] = {}

    def register(self, name: str, component: Component, *, order: int = 1000) -> Component:
        """Add `component` under `name` and return it. Names are listed by `order`, then alphabetically.

        Raises:
            ValueError: `name` is already registered.
        """
        if name in self._components:
            raise ValueError(f"The {self.kind} {name!r} is already registered.")
        self._components[name], self._order[name] = component, order
        return component

    def bind(self, name: str, component: Component) -> None:
        """Make `get` resolve a plug-in's `name` without listing it, so that it enters no other plan."""
        self._bound_components[name] = component

    def unregister(self, name: str) -> None:
        """Remove the component called `name`."""
        del self._components[name], self._order[name]

    def get(self, name: str) -> Component:
        """Return the component called `name`.

        Raises:
            UnknownComponentError: `name` is not registered. The message lists the registered names.
        """
        if name not in self:
            if name in self._bound_components:
                return self._bound_components[name]
            raise UnknownComponentError(
                f"Unknown {self.kind} {name!r}.", f"Choose from: {', '.join(self.list_names())}."
            )
        return self._components[name]

    def list_names(self) -> list[str]:
        """Return the registered names in display order."""
        self._import_packages()
        return sorted(self._components, key=lambda name: (self._order[name], name))

    def validate_names(self, names: Iterable[str]) -> None:
        """Raise `UnknownComponentError` for the first of `names` that is not registered."""
        for name in names:
            self.get(name)

    def __contains__(self, name: str) -> bool:
        self._import_packages()
        return name in self._components

    def _import_packages(self) -> None:
        for package in self._pending_packages:
            for module in pkgutil.iter_modules(import_module(package).__path__):
                import_module(f"{package}.{module.name}")
        self._pending_packages = ()
