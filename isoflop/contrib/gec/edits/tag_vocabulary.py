"""Chooses the tags that a model gets, and says how many of the needed ones they are."""

import collections
from collections.abc import Collection, Mapping, Sequence

from isoflop.contrib.gec.edits.tags import KEEP, UNKNOWN

Counts = Mapping[str, int]


def commonest_tags(sources: Sequence[Counts], size: int) -> tuple[str, ...]:
    """KEEP, UNKNOWN and the commonest others. Each source has the same say, whatever its size."""
    shares: dict[str, float] = collections.defaultdict(float)
    for counts in sources:
        total = sum(counts.values())
        for tag, count in counts.items():
            shares[tag] += count / total
    return (KEEP, UNKNOWN, *sorted(shares, key=lambda tag: (-shares[tag], tag)))[:size]


def coverage(tags: Collection[str], needed: Counts) -> float:
    """From 0 to 100."""
    total = sum(needed.values())
    return 100 * sum(needed.get(tag, 0) for tag in tags) / total if total else 100.0
