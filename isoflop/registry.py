"""Tables of what can be looked up by name, to which extensions add.

An entry is an object, or "module:attribute" to import it when it is first wanted. So the command
line can list an extension's commands without importing JAX.
"""

import functools
import importlib
import importlib.metadata
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

from isoflop.errors import UserError

ENTRY_POINTS = "isoflop.extensions"
# The one place where isoflop names its contrib packages.
_BUNDLED = ("isoflop.contrib.gec", "isoflop.contrib.star")


class Registry(Mapping[str, Any]):
    """Entries by name. Reading it loads the installed extensions first."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._entries: dict[str, Any] = {}

    def add(self, name: str, entry: Any) -> None:
        """Refuses a name that is taken, unless by an earlier definition of the same class."""
        if _origin(self._entries.get(name, entry)) != _origin(entry):
            raise UserError(f"There is a {self._what} named {name} already. Rename yours.")
        self._entries[name] = entry

    def __getitem__(self, name: str) -> Any:
        _load_extensions()
        return resolve(self._entries[name])

    def __contains__(self, name: object) -> bool:
        _load_extensions()
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        _load_extensions()
        return iter(sorted(self._entries))

    def __len__(self) -> int:
        return sum(1 for _ in self)


TASKS = Registry("task")
KINDS = Registry("kind of task")
SETTINGS = Registry("gin name")
COMMANDS = Registry("command")
_METRICS: dict[str, list[Any]] = {}


def add_metrics(kind: str, metrics: Any) -> None:
    _METRICS.setdefault(kind, []).append(metrics)


def added_metrics(kind: str) -> dict[str, Any]:
    """Returns the metrics that extensions gave a kind of task, by name."""
    _load_extensions()
    return {name: one for entry in _METRICS.get(kind, ()) for name, one in resolve(entry).items()}


def import_classes() -> None:
    """Imports every kind of task, with its head, and every class of settings."""
    for table in (KINDS, SETTINGS):
        list(table.values())


def resolve(entry: Any) -> Any:
    return pkgutil.resolve_name(entry) if isinstance(entry, str) else entry


@functools.cache
def _load_extensions() -> None:
    for module in _BUNDLED:
        importlib.import_module(module)
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINTS):
        importlib.import_module(entry_point.module)


def _origin(entry: Any) -> Any:
    return f"{entry.__module__}:{entry.__qualname__}" if isinstance(entry, type) else entry
