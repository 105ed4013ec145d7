"""Finds the settings in which arms differ, and refuses a study that they would make unfair."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from isoflop.analysis.terms import Variable
from isoflop.errors import UserError

NamedSettings = Sequence[tuple[str, Mapping[str, Any]]]  # Each arm's name and flat settings.


def require_alike(
    variable: Variable,
    studied: Collection[Variable],
    arms: NamedSettings,
    remedy: str = "Make them alike",
) -> None:
    """Raises UserError if the arms differ in these settings, unless `variable` is `studied`."""
    if variable not in studied and (found := next(differences(arms), None)):
        raise UserError(
            f"The arms differ in their {variable}, so the study would not be fair. They differ in "
            f"{found}. {remedy}, or add {variable!r} to VARIABLES if that is what is studied."
        )


def differences(arms: NamedSettings) -> Iterator[str]:
    """Yields a line for each setting that differs, as in "batch_size: 8 (mlm, rtd); 4 (t5)"."""
    for name in dict.fromkeys(name for _, config in arms for name in config):
        sides: dict[str, dict[str, None]] = {}
        for arm, config in arms:
            sides.setdefault(str(config.get(name)), {})[arm] = None
        if len(sides) > 1:
            yield f"{name}: " + "; ".join(f"{v} ({', '.join(who)})" for v, who in sides.items())
