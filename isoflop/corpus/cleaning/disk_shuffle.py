"""An external sort of (key, bytes) pairs: sorted runs on disk, from which key ranges are read.

A run holds its values end to end, then their keys, then their offsets, then how many there are.
A killed job resumes from these files, so their layout is a stored format.
"""

import mmap
import operator
import pathlib
from collections.abc import Iterable, Iterator

import numpy as np

_BYTES_PER_RUN = 2**26
_OVERHEAD_PER_VALUE = 128  # What Python adds, which for a digest is most of its cost.


def write(folder: pathlib.Path, name: str, pairs: Iterable[tuple[int, bytes]]) -> None:
    """Writes NAME.0.run, NAME.1.run and so on. A retry overwrites exactly the same files."""
    run: list[tuple[int, bytes]] = []
    size = written = 0
    for pair in pairs:
        run.append(pair)
        size += len(pair[1]) + _OVERHEAD_PER_VALUE
        if size >= _BYTES_PER_RUN:
            _write_run(folder / f"{name}.{written}.run", run)
            run, size, written = [], 0, written + 1
    if run:
        _write_run(folder / f"{name}.{written}.run", run)


def read(runs: Iterable[pathlib.Path], keys: range) -> Iterator[bytes]:
    """Yields the values whose keys are in the range, run by run."""
    for run in runs:
        with run.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            offsets = _offsets(data, keys)
            yield from map(data.__getitem__, map(slice, offsets, offsets[1:]))


def _write_run(path: pathlib.Path, pairs: list[tuple[int, bytes]]) -> None:
    keys, values = zip(*sorted(pairs, key=operator.itemgetter(0)), strict=True)
    offsets = np.cumsum([0, *map(len, values)])
    with path.open("wb") as file:
        file.writelines(values)
        file.write(bytes(-int(offsets[-1]) % 8))  # NumPy would copy an index that is not aligned.
        file.write(np.concatenate([keys, offsets, [len(keys)]]).astype("<i8").tobytes())


def _offsets(data: mmap.mmap, keys: range) -> list[int]:
    words = np.frombuffer(data, "<i8")
    count = int(words[-1])
    all_keys, offsets = words[-2 * count - 2 : -count - 2], words[-count - 2 : -1]
    first, last = all_keys.searchsorted([keys.start, keys.stop])
    return offsets[first : last + 1].tolist()
