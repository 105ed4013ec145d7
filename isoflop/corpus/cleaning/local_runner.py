"""Runs the stages on this machine's cores. Each finished piece stays on disk, and is not redone."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable, Iterator, Sequence

from etils import epath

from isoflop.corpus.cleaning import disk_shuffle, stages
from isoflop.corpus.cleaning.job import Cleaning, InputFile
from isoflop.corpus.cleaning.rules import Rules
from isoflop.corpus.cleaning.stages import Keyed
from isoflop.data.workers import Workers


@dataclasses.dataclass(frozen=True)
class _StageOutput:
    """The sorted runs that one stage wrote."""

    runs: tuple[pathlib.Path, ...]

    def values(self, key: int) -> Iterator[bytes]:
        return disk_shuffle.read(self.runs, range(key, key + 1))

    def pages(self, shard: int, shards: int) -> Iterator[bytes]:
        return disk_shuffle.read(self.runs, stages.keys_in_shard(shard, shards))


def run(
    cleaning: Cleaning,
    sources: Sequence[InputFile],
    output: epath.Path,
    scratch: epath.Path,
    workers: Workers,
) -> list[bytes]:
    """Writes the shards, and returns the packed counts of every file and shard."""
    folder = pathlib.Path(scratch)
    folder.mkdir(parents=True, exist_ok=True)

    def stage(title: str, produce: Callable[..., Keyed], items: Sequence[object]) -> _StageOutput:
        pieces = [(f"{title}-{number}", item) for number, item in enumerate(items)]
        left = [(name, item) for name, item in pieces if not (folder / f"{name}.done").exists()]
        workers.for_each(title.capitalize(), functools.partial(_run_piece, produce, folder), left)
        return _StageOutput(tuple(folder.glob(f"{title}-*.run")))

    rules = cleaning.rules
    pages = stage("reading", functools.partial(stages.read_pages, cleaning=cleaning), sources)
    shards = stages.count_shards(pages.values(stages.COUNTS_KEY))
    hashes = stage("hashing", functools.partial(_hash_units, pages, shards, rules), range(shards))
    kept = stage("comparing", functools.partial(_choose_copies, hashes), range(shards))
    write = functools.partial(_write_shard, pages, kept, shards, rules, output)
    return [
        *pages.values(stages.COUNTS_KEY),
        *stage("writing", write, range(shards)).values(stages.COUNTS_KEY),
    ]


def _run_piece(
    produce: Callable[..., Keyed], folder: pathlib.Path, piece: tuple[str, object]
) -> None:
    name, item = piece
    disk_shuffle.write(folder, name, produce(item))
    (folder / f"{name}.done").touch()


def _hash_units(pages: _StageOutput, shards: int, rules: Rules, shard: int) -> Keyed:
    return stages.hash_units(shard, pages.pages(shard, shards), shards, rules)


def _choose_copies(hashes: _StageOutput, key: int) -> Keyed:
    return stages.choose_copies(hashes.values(key))


def _write_shard(
    pages: _StageOutput,
    kept: _StageOutput,
    shards: int,
    rules: Rules,
    output: epath.Path,
    shard: int,
) -> Keyed:
    return stages.write_shard(shard, pages.pages(shard, shards), kept.values(shard), rules, output)
