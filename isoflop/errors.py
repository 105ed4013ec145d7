"""Errors that the command line shows as a message, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a config, a flag or a file. The message names the cause and the fix."""


class DivergedError(RuntimeError):
    """Training met a loss or a gradient that is not finite."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the nearest known name, or "" if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""
