"""The API for extensions: tasks, kinds of task, metrics, gin names and commands.

This module registers them, and imports nothing heavy. Each function takes the object itself, or
"module:attribute" to import it when it is first wanted. What they are made of is in
`isoflop.extend.data`, `isoflop.extend.kinds` and `isoflop.extend.inference`.
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from isoflop import registry
from isoflop.errors import suggest
from isoflop.settings import Settings, fingerprint, stored_name

__all__ = [
    "Command", "OutputTable", "Settings", "fingerprint", "positive", "register_command",
    "register_kind", "register_metrics", "register_settings", "register_task", "stored_name",
    "suggest",
]  # fmt: skip


class OutputTable(NamedTuple):
    """What a command returns to have it printed."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


class Command(NamedTuple):
    """A command's line in `isoflop --help`, what adds its flags, and what is called with them."""

    summary: str
    add_flags: Callable[[argparse.ArgumentParser], None]
    run: Callable[..., OutputTable | None] | str


def register_task(name: str, dataset: type | str) -> None:
    """Lets `name` stand for a `Dataset` class wherever a task is named."""
    registry.TASKS.add(name, dataset)


def register_kind(name: str, kind: type | str) -> None:
    """Lets a `Declaration` have the kind `name`, which is that `Kind` class's own."""
    registry.KINDS.add(name, kind)


def register_metrics(kind: str, metrics: Mapping[str, Any] | str) -> None:
    """Lets tasks of a kind name further metrics, given as {name: Metric}. The kind's own stay."""
    registry.add_metrics(kind, metrics)


def register_settings(name: str, settings: type | str) -> None:
    """Lets gin files use a `Settings` class, whose name is `name`."""
    registry.SETTINGS.add(name, settings)


def register_command(name: str, command: Command) -> None:
    """Adds `isoflop NAME`."""
    registry.COMMANDS.add(name, command)


def positive(text: str) -> int:
    """The `type` of a flag that takes a whole number above 0."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)
