"""What happens to text that is too long for a row: it is truncated, or split between rows."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int

Ids = Int[np.ndarray, " length"]


def truncate_longest_first(texts: Sequence[Ids], room: int) -> list[Ids]:
    """Returns the texts, cut at their ends to `room` tokens in all.

    As in BERT, the longest loses tokens first, and of equally long ones the later: with room for
    7, lengths (10, 2) become (5, 2), and (10, 10) become (4, 3).
    """
    for whole, length in enumerate(sorted(map(len, texts))):
        if length * (len(texts) - whole) > room:
            share, spare = divmod(room, len(texts) - whole)
            longer = [n for n, text in enumerate(texts) if len(text) > share]
            return [text[: share + (n in longer[:spare])] for n, text in enumerate(texts)]
        room -= length
    return list(texts)


def split_between_words(word_starts: Ids, length: int, room: int) -> Iterator[tuple[int, int]]:
    """Yields (start, stop) of runs of at most `room` tokens. Only a longer word is split."""
    start = 0
    while length - start > room:
        boundary = int(word_starts[word_starts <= start + room][-1])
        stop = boundary if boundary > start else start + room
        yield start, stop
        start = stop
    yield start, length
