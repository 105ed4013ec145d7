"""Counts what was kept and what each rule took, and sums the counts up as stats.json."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import msgpack

from isoflop.corpus.cleaning import rules
from isoflop.corpus.cleaning.page import Page
from isoflop.data.readers.text_files import ReadWarnings

_SAMPLES = 3


def _no_losses() -> dict[str, dict[str, Any]]:
    return {rule: {"pages": 0, "lines": 0, "shortened": 0, "samples": []} for rule in rules.ORDER}


def _nothing_kept() -> dict[str, dict[str, int]]:
    return {split: {"pages": 0, "lines": 0, "characters": 0} for split in ("train", "validation")}


@dataclasses.dataclass
class CleaningCounts:
    """Of one file or one shard. Pages come in the order of a hash, so the first are a sample."""

    number: int
    bytes_scattered: int = 0
    notes: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    kept: dict[str, dict[str, int]] = dataclasses.field(default_factory=_nothing_kept)
    dropped: dict[str, dict[str, Any]] = dataclasses.field(default_factory=_no_losses)

    def count(self, page: Page, split: str) -> None:
        if page.text:
            kept = self.kept[split]
            kept["pages"] += 1
            kept["lines"] += len(page.lines)
            kept["characters"] += len(page.text)
        for loss in page.losses:
            total = self.dropped[loss.rule]
            total["pages"] += loss.pages
            total["lines"] += loss.lines
            total["shortened"] += loss.shortened
            if len(total["samples"]) < _SAMPLES:
                total["samples"].append({"url": page.url, "text": loss.sample})

    def pack(self) -> bytes:
        return msgpack.packb(vars(self))

    @classmethod
    def unpack(cls, packed: bytes) -> "CleaningCounts":
        return cls(**msgpack.unpackb(packed))


def summarise(packed: Iterable[bytes]) -> dict[str, Any]:
    """Every page and line that was read is either kept or charged to exactly one rule."""
    notes, kept, dropped = ReadWarnings(), _nothing_kept(), _no_losses()
    for tally in sorted(map(CleaningCounts.unpack, packed), key=lambda tally: tally.number):
        notes.update(tally.notes)
        for totals, more in ((kept, tally.kept), (dropped, tally.dropped)):
            for name, counts in more.items():
                totals[name] = {what: totals[name][what] + n for what, n in counts.items()}
    for total in dropped.values():
        del total["samples"][_SAMPLES:]
    fates = [*kept.values(), *dropped.values()]
    read = {unit: sum(fate[unit] for fate in fates) for unit in ("pages", "lines")}
    return {"read": read, "kept": kept, "dropped": dropped, "damage": notes.causes}
