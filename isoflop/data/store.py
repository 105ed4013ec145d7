"""The token store: one split of a data set, tokenised once, sharded and memory-mapped.

A record maps field names to sequences of integers. Each shard holds, for each field, the
sequences end to end (`00000.tokens.npy`) and where each starts (`00000.tokens.offsets.npy`).
"""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Int

from isoflop import storage
from isoflop.errors import UserError

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"

Record = Mapping[str, list[int]]


class Field:
    """One field of every record, readable by record or as one long stream."""

    def __init__(self, shards: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        self._shards = shards
        self._first_record = np.cumsum([0] + [len(offsets) - 1 for _, offsets in shards])
        self._first_value = np.cumsum([0] + [len(values) for values, _ in shards])
        self.total = int(self._first_value[-1])

    @classmethod
    def of(cls, records: Sequence[Sequence[int]]) -> "Field":
        """A field held in memory."""
        values = np.array([value for record in records for value in record], np.int32)
        return cls([(values, np.cumsum([0, *map(len, records)]))])

    def __len__(self) -> int:
        return int(self._first_record[-1])

    def __getitem__(self, index: int) -> Int[np.ndarray, " length"]:
        shard = int(self._first_record.searchsorted(index, side="right")) - 1
        values, offsets = self._shards[shard]
        row = index - self._first_record[shard]
        return values[offsets[row] : offsets[row + 1]].astype(np.int32)

    def __iter__(self) -> Iterator[Int[np.ndarray, " length"]]:
        return (self[index] for index in range(len(self)))

    def lengths(self) -> Int[np.ndarray, " records"]:
        return np.concatenate([np.diff(offsets) for _, offsets in self._shards])

    def read(self, start: int, out: Int[np.ndarray, " length"]) -> None:
        """Fills `out` from position `start` of the stream."""
        shard = int(self._first_value.searchsorted(start, side="right")) - 1
        start, filled = start - self._first_value[shard], 0
        while filled < len(out):
            part = self._shards[shard][0][start : start + len(out) - filled]
            out[filled : filled + len(part)] = part
            shard, start, filled = shard + 1, 0, filled + len(part)


class TokenStore:
    """A finished store.

    Attributes:
        about: what its writer said of the data: name, kind, labels, metrics, vocabulary, notes.
        fingerprint: a hash of the records, the same wherever and from whatever they were made.
    """

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        self._manifest = storage.read_versioned(folder / MANIFEST_NAME, FORMAT_VERSION)
        self.about: dict[str, Any] = self._manifest["about"]
        self.fingerprint: str = self._manifest["fingerprint"]

    def __len__(self) -> int:
        return sum(shard["records"] for shard in self._manifest["shards"])

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def __getitem__(self, name: str) -> Field:
        return self._fields[name]

    @functools.cached_property
    def _fields(self) -> dict[str, Field]:
        shards = range(len(self._manifest["shards"]))
        return {
            name: Field([(self._map(n, name), self._map(n, f"{name}.offsets")) for n in shards])
            for name in self._manifest["fields"]
        }

    def _map(self, shard: int, name: str) -> np.ndarray:
        file = _shard_file(self.folder, shard, name)
        try:
            return np.asarray(np.load(file, mmap_mode="r"))
        except (OSError, ValueError, EOFError) as error:
            raise UserError(
                f"{file} is damaged ({error}). Delete {self.folder} to have it prepared again."
            ) from error


def write_store(
    folder: epath.Path,
    records: Iterable[Record],
    about: Mapping[str, Any],
    values_per_shard: int = 2**26,
) -> None:
    """Writes `records` into `folder`. `about` is read last, so reading may still add to it."""
    shards: list[dict[str, int]] = []
    fields: list[str] = []
    content = hashlib.sha256()
    for columns in _into_shards(records, values_per_shard):
        fields = list(columns)
        for name, rows in columns.items():
            values = np.concatenate(rows)
            narrow = values.size > 0 and values.min() >= 0 and values.max() < 2**16
            offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64)
            np.save(_shard_file(folder, len(shards), name), values.astype("u2" if narrow else "i4"))
            np.save(_shard_file(folder, len(shards), f"{name}.offsets"), offsets)
            for part in (name.encode(), values.data, offsets.data):
                content.update(part)
        shards.append({"records": len(columns[fields[0]])})
    manifest = {
        "format_version": FORMAT_VERSION,
        "fingerprint": content.hexdigest()[:16],
        "about": about,
        "fields": fields,
        "shards": shards,
    }
    storage.write_json(folder / MANIFEST_NAME, manifest)


def _into_shards(records: Iterable[Record], limit: int) -> Iterator[dict[str, list[np.ndarray]]]:
    columns: dict[str, list[np.ndarray]] = {}
    held = 0
    for record in records:
        for name, values in record.items():
            columns.setdefault(name, []).append(np.asarray(values, np.int32))
            held += len(values)
        if held >= limit:
            yield columns
            columns, held = {}, 0
    if columns:
        yield columns


def _shard_file(folder: epath.Path, shard: int, name: str) -> epath.Path:
    return folder / f"{shard:05d}.{name}.npy"
