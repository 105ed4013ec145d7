"""Errors that the command line shows as a message, without a traceback."""

import difflib
import importlib.util
from collections.abc import Iterable
from types import ModuleType


class UserError(ValueError):
    """A mistake in a config, a flag or a file. The message names the cause and the fix."""


class DivergedError(RuntimeError):
    """Training met a loss or a gradient that is not finite."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the nearest known name, or "" if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def require_extra(module: str, extra: str) -> ModuleType:
    """Imports a module that only one of isoflop's extras installs."""
    if importlib.util.find_spec(module) is None:
        raise UserError(
            f"This needs {module}, which is not installed. In isoflop's folder, run: "
            f"pip install -c constraints.txt '.[{extra}]'"
        )
    return importlib.import_module(module)
