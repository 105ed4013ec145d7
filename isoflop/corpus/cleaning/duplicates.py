"""Deduplication of lines, or of spans of sentences, over a whole corpus.

A unit is a line or a span. Of the occurrences of one text, that on the page whose URL has the
lowest hash is kept, as in the released builder, and within a page the first.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Int, Shaped

from isoflop.corpus.cleaning.page import Page, Removal, md5
from isoflop.corpus.cleaning.rules import Rules, keep_if_enough
from isoflop.data.sentences import split_sentences

# Big-endian, so that occurrences sort as plain bytes. 128 bits, because C4 has billions of lines.
OCCURRENCE = np.dtype([("text", ">u8", 2), ("url", ">u8"), ("shard", ">u4"), ("unit", ">u4")])

Occurrences = Shaped[np.ndarray, " occurrences"]


def occurrences_in(pages: Iterable[Page], shard: int, rules: Rules) -> Occurrences:
    """A record for each unit: the hashes of its text and its URL, its shard and its index there."""
    packed = bytearray()
    for page in pages:
        rest = md5(page.url or page.text)[:8].ljust(16, b"\0")
        packed += b"".join([md5(unit) + rest for unit in _units(page, rules)])
    occurrences = np.frombuffer(packed, OCCURRENCE)
    occurrences["shard"], occurrences["unit"] = shard, np.arange(len(occurrences))
    return occurrences


def first_occurrences(occurrences: Occurrences) -> Occurrences:
    """The occurrence to keep of each distinct text."""
    ranked = np.sort(occurrences.view(f"S{OCCURRENCE.itemsize}")).view(OCCURRENCE)
    first = np.ones(len(ranked), bool)
    first[1:] = (ranked["text"][1:] != ranked["text"][:-1]).any(axis=1)
    return ranked[first]


def deduplicated(
    pages: Iterable[Page], kept: Int[np.ndarray, " units"], rules: Rules
) -> Iterator[Page]:
    """Yields the pages that `occurrences_in` was given, with only the units indexed by `kept`."""
    is_kept = np.bincount(kept).astype(bool).tolist()
    keep = itertools.chain(is_kept, itertools.repeat(False))
    remove = _without_duplicate_lines if rules.duplicates == "lines" else _without_duplicate_spans
    for page in pages:
        before = page.lines
        after = remove(before, keep, rules)
        if after == before:
            yield page
            continue
        changes = [(old, new) for old, new in zip(before, after, strict=True) if old != new]
        gone = sum(new is None for _, new in changes)
        removal = Removal.of(
            "duplicate_text", changes[0][0], lines=gone, shortened=len(changes) - gone
        )
        left = [line for line in after if line is not None]
        yield keep_if_enough(page, left, [removal], rules, "few_sentences_left")


def _units(page: Page, rules: Rules) -> list[str]:
    if rules.duplicates == "lines":
        return [line.strip().lower() for line in page.lines]
    sentences = [s.strip().lower() for line in page.lines for s in split_sentences(line)]
    size = rules.span_sentences
    return ["\n".join(sentences[n : n + size]) for n in range(len(sentences) - size + 1)]


def _without_duplicate_lines(
    lines: list[str], keep: Iterator[bool], rules: Rules
) -> list[str | None]:
    return [line if next(keep) else None for line in lines]


def _without_duplicate_spans(
    lines: list[str], keep: Iterator[bool], rules: Rules
) -> list[str | None]:
    """A span may cross lines, and a sentence goes if it is part of any duplicate span."""
    sentences, size = [split_sentences(line) for line in lines], rules.span_sentences
    stays = [True] * sum(map(len, sentences))
    for start in range(len(stays) - size + 1):
        if not next(keep):
            stays[start : start + size] = [False] * size
    in_turn = iter(stays)
    left = ["".join(s for s in of_line if next(in_turn)) for of_line in sentences]
    return [
        new if new == old else new.strip() or None for old, new in zip(lines, left, strict=True)
    ]
