"""Shards in C4's format: gzipped JSON Lines, each named for its split."""

import gzip
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence

from etils import epath

from isoflop import storage
from isoflop.errors import UserError

STATS_NAME = "stats.json"

# The released C4 has names such as c4-train.00000-of-01024.json.gz.
_SHARD_NAME = re.compile(r"c4-(train|validation)\.\d")


def split_of(file: epath.Path) -> str | None:
    """The split of a shard. Any other file has none."""
    named = _SHARD_NAME.match(file.name)
    return named[1] if named else None


def write_shard(
    folder: epath.Path, split: str, number: int, records: Iterable[Mapping[str, str]]
) -> None:
    """Writes one shard atomically, with reproducible bytes. With no records it writes no file."""
    # ASCII, because some readers of JSON Lines would break a line at U+2028.
    lines = (f"{json.dumps(record)}\n".encode() for record in records)
    if first := next(lines, None):
        with (
            storage.replacing(folder / f"c4-{split}.{number:05d}.jsonl.gz") as partial,
            partial.open("wb") as stored,
            gzip.GzipFile("", "wb", compresslevel=4, fileobj=stored, mtime=0) as zipped,
        ):
            zipped.writelines(itertools.chain([first], lines))


def require_finished(folder: epath.Path) -> None:
    if (folder / storage.UNFINISHED_NAME).exists():
        raise UserError(
            f"isoflop has not finished writing {folder}. The command that began it resumes it."
        )


def finished(files: Sequence[epath.Path]) -> list[epath.Path]:
    """Returns `files` without a corpus's stats.json. Raises UserError if a corpus is unfinished."""
    folders = {file.parent for file in files if split_of(file)}
    for folder in folders:
        require_finished(folder)
    return [file for file in files if not (file.name == STATS_NAME and file.parent in folders)]
