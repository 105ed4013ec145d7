"""The four stages of cleaning. Each turns bytes into (key, bytes), for a runner to regroup.

    stage           yields                                      keyed by
    read_pages      a file's pages, with their lines cleaned    a hash of the URL
    hash_units      the hashes of a shard's lines or spans      a hash of their text
    choose_copies   which copy of each line or span is kept     shard
    write_shard     a shard's counts, once it is written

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
from isoflop.corpus.cleaning.page import Page, Removal, md5
from isoflop.corpus.cleaning.rules import Rules, clean_lines, filter_page, filter_text
from isoflop.data.readers import c4_format
from isoflop.data.readers.text_files import ReadWarnings

Keyed = Iterator[tuple[int, bytes]]

PAGE_KEYS = 2**32
COUNTS_KEY = PAGE_KEYS  # The key under which a stage yields its CleaningCounts.

_DIGEST_BYTES = 16
_MAX_SHARD_BYTES = 2**27


class _Entry(NamedTuple):
    """A page between stages. Of entries for one URL, the greatest is the newest."""

    timestamp: str
    url: str
    text: str
    removals: tuple[tuple[str, int, int, int, str], ...]
    passed_filter: bool

    @property
    def page(self) -> Page:
        return Page(self.text, self.url, self.timestamp, tuple(map(Removal._make, self.removals)))


def read_pages(source: InputFile, cleaning: Cleaning) -> Keyed:
    """Lines are cleaned before URLs are compared, so that a fifth as much text is regrouped."""
    counts = CleaningCounts(source.number)
    warnings = ReadWarnings()
    if source.lists_urls:  # A listed URL is its digest alone.
        urls = lists.entries(source.file, cleaning.rules.list_encoding)
        blobs = (md5(lists.normalised_url(url)) for url in urls)
    else:
        read = reading.read_documents(
            source.file, warnings, cleaning.max_record_bytes, cleaning.encoding
        )
        blobs = (_packed(Page(*document), cleaning.rules) for document in read)
    for blob in blobs:
        counts.page_bytes += len(blob)
        yield int.from_bytes(blob[:4]), blob
    counts.warnings = warnings.causes
    yield COUNTS_KEY, counts.pack()


def count_shards(file_counts: Iterable[bytes]) -> int:
    """Enough for a shard to fit in memory, and for a small corpus to use several cores."""
    size = sum(CleaningCounts.unpack(packed).page_bytes for packed in file_counts)
    return max(1, math.ceil(size / _MAX_SHARD_BYTES), math.ceil(math.sqrt(size / 2**20)))


def keys_in_shard(shard: int, shards: int) -> range:
    return range(-(-shard * PAGE_KEYS // shards), -(-(shard + 1) * PAGE_KEYS // shards))


def shard_of(key: int, shards: int) -> int:
    return key * shards // PAGE_KEYS


def hash_units(shard: int, packed_pages: Iterable[bytes], shards: int, rules: Rules) -> Keyed:
    """Yields only the shard's first occurrence of each text, so a common line skews no key."""
    if rules.duplicates:
        pages = (page for _, page in _filter_urls(packed_pages, rules))
        occurrences = duplicates.first_occurrences(duplicates.occurrences_in(pages, shard, rules))
        yield from _grouped(occurrences, occurrences["text"][:, 0] % shards)


def choose_copies(occurrences: Iterable[bytes]) -> Keyed:
    kept = duplicates.first_occurrences(np.frombuffer(b"".join(occurrences), duplicates.OCCURRENCE))
    return _grouped(kept["unit"].astype("<u4"), kept["shard"])


def write_shard(
    shard: int,
    packed_pages: Iterable[bytes],
    kept_units: Iterable[bytes],
    rules: Rules,
    output: epath.Path,
) -> Keyed:
    for_digests, for_pages = itertools.tee(_filter_urls(packed_pages, rules))
    pages: Iterator[Page] = (page for _, page in for_pages)
    if rules.duplicates:
        pages = duplicates.deduplicated(pages, np.frombuffer(b"".join(kept_units), "<u4"), rules)
    counts, held_out = CleaningCounts(shard), []

    def training_records() -> Iterator[dict[str, str]]:
        for (digest, _), page in zip(for_digests, pages, strict=True):
            page, split = filter_text(page, rules), _split_of(digest, rules)
            counts.count(page, split)
            record = {"text": page.text, "url": page.url, "timestamp": page.timestamp}
            if page.text and split == "train":
                yield record
            elif page.text:
                held_out.append(record)

    c4_format.write_shard(output, "train", shard, training_records())
    c4_format.write_shard(output, "validation", shard, held_out)
    yield COUNTS_KEY, counts.pack()


def _packed(page: Page, rules: Rules) -> bytes:
    """The digest of the page's URL, or of its text if it has none, and then the cleaned page."""
    digest = md5(lists.normalised_url(page.url) or page.text)
    filtered = filter_page(page, rules)
    text, url, timestamp, removals = clean_lines(filtered, rules)
    return digest + msgpack.packb(_Entry(timestamp, url, text, removals, bool(filtered.text)))


def _filter_urls(packed_pages: Iterable[bytes], rules: Rules) -> Iterator[tuple[bytes, Page]]:
    """Every page with its digest, in the order of digests, after the rules that compare URLs."""
    for digest, group in itertools.groupby(sorted(packed_pages), lambda blob: blob[:_DIGEST_BYTES]):
        packed = [blob[_DIGEST_BYTES:] for blob in group]
        unlisted = bool(rules.urls) and b"" not in packed
        entries = [_Entry(*msgpack.unpackb(entry, use_list=False)) for entry in packed if entry]
        taken = False
        for entry in sorted(entries, reverse=True):
            page = entry.page
            if entry.passed_filter and taken and page.url and rules.one_page_per_url:
                page = page.dropped_before_cleaning("duplicate_url")
            elif entry.passed_filter and unlisted:
                page = page.dropped_before_cleaning("unlisted_url")
            taken |= entry.passed_filter
            yield digest, page


def _split_of(digest: bytes, rules: Rules) -> str:
    held_out = rules.validation_one_in and int.from_bytes(digest) % rules.validation_one_in == 0
    return "validation" if held_out else "train"


def _grouped(values: np.ndarray, keys: np.ndarray) -> Keyed:
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    groups = np.split(values[order], starts[1:])
    return ((int(key), group.tobytes()) for key, group in zip(distinct, groups, strict=False))
