"""Runs the stages on this machine's cores. Each finished piece stays on disk, and is not redone."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable, Iterator, Sequence

from etils import epath

from isoflop.corpus.cleaning import spill, stages
from isoflop.corpus.cleaning.job import Cleaning, InputFile
from isoflop.corpus.cleaning.rules import Rules
from isoflop.corpus.cleaning.stages import Keyed
from isoflop.data.workers import Workers


@dataclasses.dataclass(frozen=True)
class _Spilled:
    """All that one stage gave."""

    runs: tuple[pathlib.Path, ...]

    def under(self, key: int) -> Iterator[bytes]:
        return spill.read(self.runs, range(key, key + 1))

    def pages(self, shard: int, shards: int) -> Iterator[bytes]:
        return spill.read(self.runs, stages.keys_in_shard(shard, shards))


def run(
    cleaning: Cleaning,
    sources: Sequence[InputFile],
    output: epath.Path,
    scratch: epath.Path,
    workers: Workers,
) -> list[bytes]:
    """Writes the shards, and returns the tallies."""
    folder = pathlib.Path(scratch)
    folder.mkdir(parents=True, exist_ok=True)

    def stage(title: str, produce: Callable[..., Keyed], items: Sequence[object]) -> _Spilled:
        pieces = [(f"{title}-{number}", item) for number, item in enumerate(items)]
        left = [(name, item) for name, item in pieces if not (folder / f"{name}.done").exists()]
        workers.for_each(title.capitalize(), functools.partial(_spill, produce, folder), left)
        return _Spilled(tuple(folder.glob(f"{title}-*.run")))

    rules = cleaning.rules
    pages = stage("reading", functools.partial(stages.scatter, cleaning=cleaning), sources)
    shards = stages.count_shards(pages.under(stages.TALLY))
    claims = stage("hashing", functools.partial(_claim, pages, shards, rules), range(shards))
    awards = stage("comparing", functools.partial(_award, claims), range(shards))
    finish = functools.partial(_finish, pages, awards, shards, rules, output)
    return [
        *pages.under(stages.TALLY),
        *stage("writing", finish, range(shards)).under(stages.TALLY),
    ]


def _spill(produce: Callable[..., Keyed], folder: pathlib.Path, piece: tuple[str, object]) -> None:
    name, item = piece
    spill.write(folder, name, produce(item))
    (folder / f"{name}.done").touch()


def _claim(pages: _Spilled, shards: int, rules: Rules, shard: int) -> Keyed:
    return stages.claim(shard, pages.pages(shard, shards), shards, rules)


def _award(claims: _Spilled, key: int) -> Keyed:
    return stages.award(claims.under(key))


def _finish(
    pages: _Spilled, awards: _Spilled, shards: int, rules: Rules, output: epath.Path, shard: int
) -> Keyed:
    return stages.finish(shard, pages.pages(shard, shards), awards.under(shard), rules, output)
