"""What happens to text that is too long for a row: it is truncated, or split between rows."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int

Ids = Int[np.ndarray, " length"]


def truncate_longest_first(texts: Sequence[Ids], room: int) -> list[Ids]:
    """Returns one text or a pair, cut at the end to `room` tokens in all.

    As in BERT, the longer of a pair loses tokens first. Of an odd `room`, the first text gets the
    spare token: with room for 7, lengths (10, 2) become (5, 2), and (10, 10) become (4, 3).
    """
    first, *others = texts
    fair_share = -(-room // len(texts))
    kept = min(len(first), max(room - sum(map(len, others)), fair_share))
    return [first[:kept], *(text[: room - kept] for text in others)]


def split_between_words(word_starts: Ids, length: int, room: int) -> Iterator[tuple[int, int]]:
    """Yields (start, stop) of runs of at most `room` tokens. Only a longer word is split."""
    start = 0
    while length - start > room:
        boundary = int(word_starts[word_starts <= start + room][-1])
        stop = boundary if boundary > start else start + room
        yield start, stop
        start = stop
    yield start, length
