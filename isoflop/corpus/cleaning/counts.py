"""Counts what was kept and what each rule took, and sums the counts up as stats.json."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import msgpack

from isoflop.corpus.cleaning import rules
from isoflop.corpus.cleaning.page import Page
from isoflop.data.readers.text_files import ReadWarnings

_SAMPLES = 3


def _nothing_dropped() -> dict[str, dict[str, Any]]:
    return {rule: {"pages": 0, "lines": 0, "shortened": 0, "samples": []} for rule in rules.ORDER}


def _nothing_kept() -> dict[str, dict[str, int]]:
    return {split: {"pages": 0, "lines": 0, "characters": 0} for split in ("train", "validation")}


@dataclasses.dataclass
class CleaningCounts:
    """Counts for one file or shard. Pages come in hash order, so the first are a fair sample."""

    number: int
    page_bytes: int = 0
    warnings: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    kept: dict[str, dict[str, int]] = dataclasses.field(default_factory=_nothing_kept)
    dropped: dict[str, dict[str, Any]] = dataclasses.field(default_factory=_nothing_dropped)

    def count(self, page: Page, split: str) -> None:
        if page.text:
            kept = self.kept[split]
            kept["pages"] += 1
            kept["lines"] += len(page.lines)
            kept["characters"] += len(page.text)
        for removal in page.removals:
            total = self.dropped[removal.rule]
            total["pages"] += removal.pages
            total["lines"] += removal.lines
            total["shortened"] += removal.shortened
            if len(total["samples"]) < _SAMPLES:
                total["samples"].append({"url": page.url, "text": removal.sample})

    def pack(self) -> bytes:
        return msgpack.packb(vars(self))

    @classmethod
    def unpack(cls, packed: bytes) -> "CleaningCounts":
        return cls(*msgpack.unpackb(packed).values())  # By position, so that fields can be renamed.


def summarise(packed: Iterable[bytes]) -> dict[str, Any]:
    """Sums packed counts for stats.json. Each page and line is kept, or dropped by one rule."""
    warnings, kept, dropped = ReadWarnings(), _nothing_kept(), _nothing_dropped()
    for part in sorted(map(CleaningCounts.unpack, packed), key=lambda part: part.number):
        warnings.update(part.warnings)
        for totals, more in ((kept, part.kept), (dropped, part.dropped)):
            for name, counts in more.items():
                totals[name] = {what: totals[name][what] + n for what, n in counts.items()}
    for total in dropped.values():
        del total["samples"][_SAMPLES:]
    fates = [*kept.values(), *dropped.values()]
    read = {unit: sum(fate[unit] for fate in fates) for unit in ("pages", "lines")}
    return {"read": read, "kept": kept, "dropped": dropped, "damage": warnings.causes}
