"""Sentences with their edit tags as rows, read from the store as they are needed."""

import collections
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Int

from isoflop.contrib.gec.edits.alignment import Changes
from isoflop.contrib.gec.edits.tags import KEEP, UNKNOWN
from isoflop.extend.kinds import (
    UNLABELLED,
    Field,
    Fields,
    Framing,
    HostBatch,
    padded,
    split_between_words,
    width_for,
)


def as_record(changes: Changes) -> list[int]:
    """Tags are stored as text, so that one store serves every tag vocabulary."""
    return list("\n".join(map(" ".join, changes)).encode())


def _text(record: np.ndarray) -> str:
    return record.astype(np.uint8).tobytes().decode()


@functools.lru_cache(maxsize=8)
def tag_counts(changes: Field) -> Mapping[str, int]:
    """How often each tag but KEEP is needed, in any pass."""
    return collections.Counter(tag for record in changes for tag in _text(record).split())


def start_place(framing: Framing, length: int) -> int:
    """The token that stands for a sentence's start: [CLS], or where there is none, EOS."""
    return 0 if framing.opening else length - 1


class EditRows:
    """`labels` numbers the tag on each word's first piece. A long sentence takes several rows."""

    def __init__(
        self, store: Fields, framing: Framing, max_length: int, tags: Sequence[str]
    ) -> None:
        self._store, self._framing = store, framing
        self._numbers = {tag: number for number, tag in enumerate(tags)}
        room, lengths = framing.room(max_length), store["first"].lengths()
        short = np.flatnonzero(lengths <= room)
        windows = np.column_stack([short, 0 * short, lengths[short]])
        windows = np.vstack([windows, *self._cut(np.flatnonzero(lengths > room), lengths, room)])
        self._windows = windows[np.argsort(windows[:, 0], kind="stable")]
        self._width = width_for(lengths.max() + max_length - room, max_length)
        self.example_ids = self._windows[:, 0]
        self.tokens_cut = np.zeros(len(lengths), int)
        self.unlearnable = np.zeros(len(lengths), bool)

    def __len__(self) -> int:
        return len(self.example_ids)

    def lengths(self) -> Int[np.ndarray, " rows"]:
        return self._windows[:, 2] - self._windows[:, 1] + len(self._framing.opening) + 1

    def only(self, kept: Bool[np.ndarray, " examples"]) -> "EditRows":
        fewer = copy.copy(self)
        fewer._windows = self._windows[kept[self.example_ids]]
        fewer.example_ids = fewer._windows[:, 0]
        return fewer

    def take(self, indices: Int[np.ndarray, " batch"]) -> HostBatch:
        rows = [self._row(*window) for window in self._windows[indices].tolist()]
        tokens, labels = zip(*rows, strict=True)
        return {
            "tokens": padded(tokens, self._framing.pad, self._width),
            "length": np.array(list(map(len, tokens)), np.int32),
            "labels": padded(labels, UNLABELLED, self._width),
        }

    def _cut(self, examples: np.ndarray, lengths: np.ndarray, room: int) -> Iterator[list[int]]:
        for example in examples.tolist():
            for cut in split_between_words(
                self._store["word_starts"][example], lengths[example], room
            ):
                yield [example, *cut]

    def _row(self, example: int, start: int, stop: int) -> tuple[list[int], np.ndarray]:
        store, framing, unknown = self._store, self._framing, self._numbers[UNKNOWN]
        lines = _text(store["changes"][example]).split("\n")
        tags = np.array([self._numbers.get(n.partition(" ")[0] or KEEP, unknown) for n in lines])
        tokens = framing.join(store["first"][example][start:stop]).tokens
        starts = store["word_starts"][example]
        inside = (start <= starts) & (starts < stop)
        labels = np.full(len(tokens), UNLABELLED)
        labels[starts[inside] - start + len(framing.opening)] = tags[1:][inside]
        if start == 0:
            labels[start_place(framing, len(tokens))] = tags[0]
        return tokens, labels
