"""Errors that the command line shows as a message, without a traceback."""

import difflib
import errno
import importlib.util
import os
from collections.abc import Iterable
from types import ModuleType


class UserError(ValueError):
    """A mistake in a config, a flag or a file. The message names the cause and the fix."""


class DamagedError(UserError):
    """A stored file is not as it was written."""


class FailedError(RuntimeError):
    """Work that was rightly asked for could not be done."""


class DivergedError(FailedError):
    """Training met a loss or a gradient that is not finite."""


class Stopped(BaseException):
    """SIGTERM came, and what could be saved is saved."""

    STATUS = 143


def disk_is_full(error: BaseException | None) -> bool:
    """By the system's words, since libraries wrap its error in kinds of their own."""
    if error is None:
        return False
    full = any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))
    return full or disk_is_full(error.__cause__)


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
