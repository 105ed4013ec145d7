"""Rows of fixed shape, and batches of them. Batch n depends on the seed and n alone."""

import abc
import itertools
import queue
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

import numpy as np
from etils import epath
from jaxtyping import Int

from isoflop.data.shuffle import shuffled

T = TypeVar("T")

# Every batch has "length": how many of each row's tokens are real. A filler row has 0.
HostBatch = dict[str, np.ndarray]


class Rows(Protocol):
    """Examples of one shape, with random access: `take` returns a batch of the given rows."""

    def __len__(self) -> int: ...

    def take(self, indices: Int[np.ndarray, " batch"]) -> HostBatch: ...


class Mixture:
    """Rows sampled from several sources in proportion to `weights`. Each has its own epochs.

    Its indices run through the sources' rows end to end.
    """

    def __init__(self, sources: Sequence[Rows], weights: Sequence[float]) -> None:
        self.sources, self.shares = sources, np.divide(weights, sum(weights))
        self._first_row = np.cumsum([0, *map(len, sources)])

    def __len__(self) -> int:
        return int(self._first_row[-1])

    def take(self, indices: Int[np.ndarray, " batch"]) -> HostBatch:
        source_of_row = np.searchsorted(self._first_row, indices, side="right") - 1
        parts = [
            self.sources[source].take(indices[source_of_row == source] - self._first_row[source])
            for source in np.unique(source_of_row)
        ]
        back = np.argsort(np.argsort(source_of_row, kind="stable"))
        return {name: np.concatenate([part[name] for part in parts])[back] for name in parts[0]}

    def shuffled(self, places: Int[np.ndarray, " n"], seed: int) -> Int[np.ndarray, " n"]:
        """Returns the row at each of `places` in the endless training order.

        Each source takes evenly spaced places out of those that the sources before it left.
        """
        indices, open_ = np.empty_like(places), np.arange(len(places))
        for number, source in enumerate(self.sources):
            share = self.shares[number] / self.shares[number:].sum()
            before, after = ((share * p).astype(np.int64) for p in (places, places + 1))
            taken = after > before
            own = shuffled(before[taken], len(source), seed + (number << 32))
            indices[open_[taken]] = self._first_row[number] + own
            places, open_ = (places - before)[~taken], open_[~taken]
        return indices


class Stream(abc.ABC):
    """An endless source of batches without random access, such as a seqio Task."""

    @property
    @abc.abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one row of each column."""

    @abc.abstractmethod
    def batches(
        self, batch_size: int, seed: int, start: int, folder: epath.Path, period: int
    ) -> Iterator[HostBatch]:
        """Yields batches from number `start`. It may save its place in `folder` every `period`."""

    def __len__(self) -> int:
        return 0

    def take(self, indices: Int[np.ndarray, " batch"]) -> HostBatch:
        """Returns rows of zeros, from which callers read the shapes."""
        return {name: np.zeros((len(indices), *s), np.int32) for name, s in self.shapes.items()}


class ArrayRows:
    """Rows held in memory."""

    def __init__(self, columns: Mapping[str, np.ndarray]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns["length"])

    def take(self, indices: Int[np.ndarray, " batch"]) -> HostBatch:
        return {name: column[indices] for name, column in self.columns.items()}


def training_batches(
    rows: Rows, batch_size: int, seed: int, start: int, share: Int[np.ndarray, " n"] | None = None
) -> Iterator[HostBatch]:
    """Yields shuffled batches without end, from batch number `start`.

    With `share`, only those rows of each batch are read, such as the ones for this host.
    """
    steps_at_once = 64  # The shuffle's cost is per call, not per item.
    for step in itertools.count(start, steps_at_once):
        places = np.arange(step * batch_size, (step + steps_at_once) * batch_size)
        if isinstance(rows, Mixture):
            order = rows.shuffled(places, seed)
        else:
            order = shuffled(places, len(rows), seed)
        for indices in order.reshape(steps_at_once, batch_size):
            yield rows.take(indices if share is None else indices[share])


def most_repeats(rows: Rows, drawn: int) -> float:
    """Returns the epochs in `drawn` rows: for a mixture, those of its most repeated source."""
    if isinstance(rows, Mixture):
        return max(drawn * rows.shares / [len(source) for source in rows.sources])
    return drawn / len(rows) if len(rows) else 0


def ordered_batches(
    rows: Rows, batch_size: int, order: Int[np.ndarray, " n"]
) -> Iterator[HostBatch]:
    """Yields the rows of `order`, once each. The last batch is padded with rows of length 0."""
    for start in range(0, len(order), batch_size):
        places = np.arange(start, start + batch_size)
        batch = rows.take(order.take(places, mode="clip"))
        batch["length"] = np.where(places < len(order), batch["length"], 0)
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
