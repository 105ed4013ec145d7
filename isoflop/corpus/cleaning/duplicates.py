"""Deduplication of lines, or of spans of sentences, over a whole corpus.

Each such unit makes a claim to its text. Of equal claims, the page whose URL has the lowest hash
wins, as in the released builder, and within a page the first.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Int, Shaped

from isoflop.corpus.cleaning.page import Loss, Page, md5
from isoflop.corpus.cleaning.rules import Rules, keep_if_enough
from isoflop.data.sentences import split_sentences

# Big-endian, so that claims sort as plain bytes. 128 bits, because C4 has billions of lines.
CLAIM = np.dtype([("text", ">u8", 2), ("rank", ">u8"), ("shard", ">u4"), ("unit", ">u4")])

Claims = Shaped[np.ndarray, " claims"]


def claims_of(pages: Iterable[Page], shard: int, rules: Rules) -> Claims:
    """One for each unit. Units are numbered through all the pages of the shard."""
    packed = bytearray()
    for page in pages:
        rest = md5(page.url or page.text)[:8].ljust(16, b"\0")
        packed += b"".join([md5(unit) + rest for unit in _units(page, rules)])
    claims = np.frombuffer(packed, CLAIM)
    claims["shard"], claims["unit"] = shard, np.arange(len(claims))
    return claims


def winners(claims: Claims) -> Claims:
    """The best claim to each text."""
    ranked = np.sort(claims.view(f"S{CLAIM.itemsize}")).view(CLAIM)
    first = np.ones(len(ranked), bool)
    first[1:] = (ranked["text"][1:] != ranked["text"][:-1]).any(axis=1)
    return ranked[first]


def deduplicated(
    pages: Iterable[Page], won: Int[np.ndarray, " units"], rules: Rules
) -> Iterator[Page]:
    """The pages that made claims, in the same order, with only the units that they `won`."""
    wins = np.bincount(won).astype(bool).tolist()
    verdicts = itertools.chain(wins, itertools.repeat(False))
    remove = _without_lost_lines if rules.duplicates == "lines" else _without_lost_spans
    for page in pages:
        before = page.lines
        after = remove(before, verdicts, rules)
        if after == before:
            yield page
            continue
        changes = [(old, new) for old, new in zip(before, after, strict=True) if old != new]
        gone = sum(new is None for _, new in changes)
        loss = Loss.of("duplicate_text", changes[0][0], lines=gone, shortened=len(changes) - gone)
        left = [line for line in after if line is not None]
        yield keep_if_enough(page, left, [loss], rules, "few_sentences_left")


def _units(page: Page, rules: Rules) -> list[str]:
    if rules.duplicates == "lines":
        return [line.strip().lower() for line in page.lines]
    sentences = [s.strip().lower() for line in page.lines for s in split_sentences(line)]
    size = rules.span_sentences
    return ["\n".join(sentences[n : n + size]) for n in range(len(sentences) - size + 1)]


def _without_lost_lines(
    lines: list[str], verdicts: Iterator[bool], rules: Rules
) -> list[str | None]:
    return [line if next(verdicts) else None for line in lines]


def _without_lost_spans(
    lines: list[str], verdicts: Iterator[bool], rules: Rules
) -> list[str | None]:
    """A span may cross lines, and a sentence goes if any span that it is in has lost."""
    sentences, size = [split_sentences(line) for line in lines], rules.span_sentences
    stays = [True] * sum(map(len, sentences))
    for start in range(len(stays) - size + 1):
        if not next(verdicts):
            stays[start : start + size] = [False] * size
    in_turn = iter(stays)
    left = ["".join(s for s in of_line if next(in_turn)) for of_line in sentences]
    return [
        new if new == old else new.strip() or None for old, new in zip(lines, left, strict=True)
    ]
