"""Rows of fixed shape, and batches of them. Batch n depends on the seed and n alone."""

import itertools
import queue
import threading
from collections.abc import Generator, Iterator, Mapping
from typing import Protocol, TypeVar

import numpy as np
from jaxtyping import Int

from isoflop.data.shuffle import shuffled
from isoflop.data.store import Field

T = TypeVar("T")

# Every batch has "length": how many of each row's tokens are real. A filler row has 0.
HostBatch = dict[str, np.ndarray]


class Rows(Protocol):
    def __len__(self) -> int: ...

    def take(self, indices: Int[np.ndarray, " batch"]) -> HostBatch: ...


class Windows:
    """A corpus cut into rows of `width` tokens.

    With `join_documents`, documents run into each other with nothing between them, as in T5, and
    only the corpus's last row is short. Without, each document starts a new row.
    """

    def __init__(self, documents: Field, width: int, join_documents: bool = True) -> None:
        self._stream, self._width = documents, width
        lengths = np.array([documents.total]) if join_documents else documents.lengths()
        self._first_token = np.concatenate([[0], np.cumsum(lengths)])
        self._first_row = np.concatenate([[0], np.cumsum(-(-lengths // width))])

    def __len__(self) -> int:
        return int(self._first_row[-1])

    def take(self, indices: Int[np.ndarray, " batch"]) -> HostBatch:
        document = np.searchsorted(self._first_row, indices, side="right") - 1
        starts = self._first_token[document] + (indices - self._first_row[document]) * self._width
        lengths = np.minimum(self._first_token[document + 1] - starts, self._width)
        tokens = np.zeros((len(indices), self._width), np.int32)
        for row, start, length in zip(tokens, starts.tolist(), lengths.tolist(), strict=True):
            self._stream.read(start, row[:length])
        return {"tokens": tokens, "length": lengths.astype(np.int32)}


class Table:
    """Rows held in memory."""

    def __init__(self, columns: Mapping[str, np.ndarray]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns["length"])

    def take(self, indices: Int[np.ndarray, " batch"]) -> HostBatch:
        return {name: column[indices] for name, column in self.columns.items()}


def training_batches(rows: Rows, batch_size: int, seed: int, start: int) -> Iterator[HostBatch]:
    """Endless shuffled batches, from batch number `start`."""
    steps_at_once = 64  # The shuffle's cost is per call, not per item.
    for step in itertools.count(start, steps_at_once):
        places = np.arange(step * batch_size, (step + steps_at_once) * batch_size)
        for indices in shuffled(places, len(rows), seed).reshape(steps_at_once, batch_size):
            yield rows.take(indices)


def ordered_batches(rows: Rows, batch_size: int, count: int) -> Iterator[HostBatch]:
    """The first `count` rows, once each. The last batch is filled up with rows of length 0."""
    for start in range(0, count, batch_size):
        indices = np.arange(start, start + batch_size)
        batch = rows.take(np.minimum(indices, count - 1))
        batch["length"] = np.where(indices < count, batch["length"], 0)
        yield batch


def prefetch(items: Iterator[T], depth: int = 4) -> Generator[T, None, None]:
    """Produces an endless iterator's items on another thread, until the generator is closed."""
    ready: queue.Queue[T | Exception] = queue.Queue(depth)
    closed = threading.Event()

    def produce() -> None:
        try:
            while not closed.is_set():
                ready.put(next(items))
        except Exception as error:
            ready.put(error)

    producer = threading.Thread(target=produce, daemon=True)
    producer.start()
    try:
        while not isinstance(item := ready.get(), Exception):
            yield item
        raise item
    finally:
        closed.set()
        while not ready.empty():
            ready.get()
        producer.join()
