"""The four stages of cleaning. Each turns bytes into (key, bytes), for a runner to regroup.

    scatter   a file's pages, with their lines cleaned        by a hash of the URL
    claim     a shard's claims to its lines or spans          by a hash of their text
    award     the claims that win                             by shard
    finish    writes a shard, and gives its tally

Everything is ordered by hashes of the pages. So the shards are shuffled, and their bytes do not
depend on the runner, on its workers, or on how the pages were spread over files.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgpack
import numpy as np
from etils import epath

from isoflop.corpus.cleaning import duplicates, lists, reading
from isoflop.corpus.cleaning.counts import CleaningCounts
from isoflop.corpus.cleaning.job import Cleaning, InputFile
from isoflop.corpus.cleaning.page import Loss, Page, md5
from isoflop.corpus.cleaning.rules import Rules, admit, clean_lines, judge_text
from isoflop.data.readers import c4_format
from isoflop.data.readers.text_files import ReadWarnings

Keyed = Iterator[tuple[int, bytes]]

PAGE_KEYS = 2**32
TALLY = PAGE_KEYS  # The key of a stage's account of its work.

_DIGEST_BYTES = 16
_MOST_BYTES_A_SHARD = 2**27


class _Entry(NamedTuple):
    """A page between stages. Of entries for one URL, the greatest is the newest."""

    timestamp: str
    url: str
    text: str
    losses: tuple[tuple[str, int, int, int, str], ...]
    admitted: bool

    @property
    def page(self) -> Page:
        return Page(self.text, self.url, self.timestamp, tuple(map(Loss._make, self.losses)))


def scatter(source: InputFile, cleaning: Cleaning) -> Keyed:
    """Lines are cleaned before URLs are compared, so that a fifth as much text is regrouped."""
    tally = CleaningCounts(source.number)
    notes = ReadWarnings()
    if source.lists_urls:  # A listed URL is its digest alone.
        blobs = (md5(lists.normalised_url(url)) for url in lists.entries(source.file))
    else:
        read = reading.read_documents(source.file, notes, cleaning.max_record_bytes)
        blobs = (_packed(Page(*document), cleaning.rules) for document in read)
    for blob in blobs:
        tally.bytes_scattered += len(blob)
        yield int.from_bytes(blob[:4]), blob
    tally.notes = notes.causes
    yield TALLY, tally.pack()


def count_shards(tallies: Iterable[bytes]) -> int:
    """Enough for a shard to fit in memory, and for a small corpus to use several cores."""
    size = sum(CleaningCounts.unpack(tally).bytes_scattered for tally in tallies)
    return max(1, math.ceil(size / _MOST_BYTES_A_SHARD), math.ceil(math.sqrt(size / 2**20)))


def keys_in_shard(shard: int, shards: int) -> range:
    return range(-(-shard * PAGE_KEYS // shards), -(-(shard + 1) * PAGE_KEYS // shards))


def shard_of(key: int, shards: int) -> int:
    return key * shards // PAGE_KEYS


def claim(shard: int, scattered: Iterable[bytes], shards: int, rules: Rules) -> Keyed:
    """Only a shard's best claim to a text is sent on, so a common line swamps no one."""
    if rules.duplicates:
        pages = (page for _, page in _select(scattered, rules))
        claims = duplicates.winners(duplicates.claims_of(pages, shard, rules))
        yield from _grouped(claims, claims["text"][:, 0] % shards)


def award(claims: Iterable[bytes]) -> Keyed:
    won = duplicates.winners(np.frombuffer(b"".join(claims), duplicates.CLAIM))
    return _grouped(won["unit"].astype("<u4"), won["shard"])


def finish(
    shard: int,
    scattered: Iterable[bytes],
    awards: Iterable[bytes],
    rules: Rules,
    output: epath.Path,
) -> Keyed:
    for_digests, for_pages = itertools.tee(_select(scattered, rules))
    pages: Iterator[Page] = (page for _, page in for_pages)
    if rules.duplicates:
        pages = duplicates.deduplicated(pages, np.frombuffer(b"".join(awards), "<u4"), rules)
    tally, held_out = CleaningCounts(shard), []

    def training_records() -> Iterator[dict[str, str]]:
        for (digest, _), page in zip(for_digests, pages, strict=True):
            page, split = judge_text(page, rules), _split_of(digest, rules)
            tally.count(page, split)
            record = {"text": page.text, "url": page.url, "timestamp": page.timestamp}
            if page.text and split == "train":
                yield record
            elif page.text:
                held_out.append(record)

    c4_format.write_shard(output, "train", shard, training_records())
    c4_format.write_shard(output, "validation", shard, held_out)
    yield TALLY, tally.pack()


def _packed(page: Page, rules: Rules) -> bytes:
    """A page without a URL is known by its text."""
    digest = md5(lists.normalised_url(page.url) or page.text)
    admitted = admit(page, rules)
    text, url, timestamp, losses = clean_lines(admitted, rules)
    return digest + msgpack.packb(_Entry(timestamp, url, text, losses, bool(admitted.text)))


def _select(scattered: Iterable[bytes], rules: Rules) -> Iterator[tuple[bytes, Page]]:
    """Every page with its digest, in the order of digests, after the rules that compare URLs."""
    for digest, group in itertools.groupby(sorted(scattered), lambda blob: blob[:_DIGEST_BYTES]):
        packed = [blob[_DIGEST_BYTES:] for blob in group]
        unlisted = bool(rules.urls) and b"" not in packed
        entries = [_Entry(*msgpack.unpackb(entry, use_list=False)) for entry in packed if entry]
        taken = False
        for entry in sorted(entries, reverse=True):
            page = entry.page
            if entry.admitted and taken and page.url and rules.one_page_per_url:
                page = page.dropped_before_cleaning("duplicate_url")
            elif entry.admitted and unlisted:
                page = page.dropped_before_cleaning("unlisted_url")
            taken |= entry.admitted
            yield digest, page


def _split_of(digest: bytes, rules: Rules) -> str:
    held_out = rules.validation_one_in and int.from_bytes(digest) % rules.validation_one_in == 0
    return "validation" if held_out else "train"


def _grouped(values: np.ndarray, keys: np.ndarray) -> Keyed:
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    groups = np.split(values[order], starts[1:])
    return ((int(key), group.tobytes()) for key, group in zip(distinct, groups, strict=False))
