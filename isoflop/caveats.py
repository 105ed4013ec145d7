"""Caveats: what a reader of a score must know about how it came about."""

import dataclasses
import logging
import re
from collections.abc import Iterable, Mapping

logger = logging.getLogger(__name__)

_SEPARATOR = re.compile(r" \| (?=\w+: )")


@dataclasses.dataclass(frozen=True)
class Caveat:
    """One fact that is stored with a score, and shown beside it.

    Attributes:
        kind: a stable name such as "cut_rows". docs/results.md lists them.
        text: a sentence with its counts. It names no arm, budget or seed, so that the results that
            share it can be told together.
    """

    kind: str
    text: str

    @property
    def label(self) -> str:
        """The kind, as tables show it."""
        return self.kind.replace("stand_in", "stand-in").replace("_", " ")

    def warn(self, advice: str = "") -> None:
        """Logs it, once however many jobs share it."""
        logger.warning("%s", f"{self.text} {advice}".strip(), extra={"once": True})


def distinct(*groups: Iterable[Caveat]) -> tuple[Caveat, ...]:
    """Returns the caveats of all the groups, in order and without repeats."""
    return tuple(dict.fromkeys(caveat for group in groups for caveat in group))


def to_json(caveats: Iterable[Caveat]) -> list[dict[str, str]]:
    return list(map(dataclasses.asdict, caveats))


def from_json(values: Iterable[Mapping[str, str]]) -> tuple[Caveat, ...]:
    return tuple(Caveat(value["kind"], value["text"]) for value in values)


def to_cell(caveats: Iterable[Caveat]) -> str:
    """Returns them as scores have them: "kind: sentence | kind: sentence"."""
    return " | ".join(f"{caveat.kind}: {caveat.text}" for caveat in caveats)


def from_cell(cell: str) -> tuple[Caveat, ...]:
    """Inverts `to_cell`. Text that names no kind, as one typed by hand, is a "note"."""
    parts = (re.fullmatch(r"(?:(\w+): )?(.+)", part, re.DOTALL) for part in _SEPARATOR.split(cell))
    return tuple(Caveat(part[1] or "note", part[2]) for part in parts if part)
