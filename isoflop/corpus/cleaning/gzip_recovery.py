"""Reads the intact segments of a file that may be gzipped, truncated or corrupt.

Common Crawl compresses each record as a gzip member of its own, so reading can go on after damage.
FastWARC 2.1 and warcio 1.8 stop there: with the tenth of 100 members damaged they give 9 records,
and this gives 99.
"""

import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from etils import epath
from zlib_ng import zlib_ng as zlib  # The same interface at twice the speed.

from isoflop.data.readers import text_files

_MEMBER_START = re.compile(rb"\x1f\x8b\x08(?=[\x00-\x1f])")
_GZIP = 16 + zlib.MAX_WBITS
_BLOCK_BYTES = 2**20
_TRIAL_BYTES = 1024
_GAP = b""


class TruncatedError(EOFError):
    """Data is missing between this segment and the next."""


class Segment(io.RawIOBase):
    """A file's content between two damaged places. Reading into damage raises TruncatedError."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._block = memoryview(b"")
        self.truncated = False

    def readable(self) -> bool:
        return True

    def readinto(self, out: "memoryview") -> int:  # type: ignore[override]
        head = self.peek(len(out))
        if not head and self.truncated:
            raise TruncatedError
        out[: len(head)] = head
        self._block = self._block[len(head) :]
        return len(head)

    def peek(self, most: int) -> memoryview:
        """Up to `most` of the next bytes, without consuming them."""
        if not self._block and not self.truncated:
            block = next(self._blocks, None)
            self._block, self.truncated = memoryview(block or b""), block == _GAP
        return self._block[:most]


def segments(file: epath.Path) -> Iterator[Segment]:
    """Yields the segments, each to be read to its end before the next. An intact file has one."""
    with file.open("rb") as stored:
        zipped = stored.read(2) == text_files.GZIP_MARK
        stored.seek(0)
        blocks = _inflated(stored) if zipped else _plain(file, stored)
        while True:
            yield (segment := Segment(blocks))
            if not segment.truncated:
                return


def _plain(file: epath.Path, stored: BinaryIO) -> Iterator[bytes]:
    """Of a file in another compression, or in none. Damage to it raises UserError."""
    with text_files.open_bytes(file, stored) as opened:
        yield from iter(lambda: opened.read(_BLOCK_BYTES), b"")


def _inflated(stored: BinaryIO) -> Iterator[bytes]:
    """Blocks of content, with a _GAP wherever a member is cut short or corrupt.

    Corruption shows late, often only in the checksum. So a member's last megabyte, which for a
    record is all of it, is held back until the member has ended well.
    """
    member, held = None, b""
    for piece, starts_member in _split_at_members(stored):
        if starts_member:
            if member and not member.eof:
                yield from filter(None, [held])
                yield _GAP
            member, held = zlib.decompressobj(_GZIP), b""
        while member and piece:
            if member.eof:  # Zeros are padding. Anything else was meant as another member.
                if not (piece := piece.lstrip(b"\0")):
                    break
                member = zlib.decompressobj(_GZIP)
            try:
                held += member.decompress(piece, _BLOCK_BYTES)
            except zlib.error:
                member, held = None, b""
                yield _GAP
                break
            piece = member.unused_data if member.eof else member.unconsumed_tail
            trusted = len(held) if member.eof else len(held) - _BLOCK_BYTES
            if trusted > 0:
                yield held[:trusted]
                held = held[trusted:]
    if member and not member.eof:
        yield from filter(None, [held])
        yield _GAP


def _split_at_members(stored: BinaryIO) -> Iterator[tuple[bytes, bool]]:
    """The stored bytes, cut wherever a member starts. Only the first may start without one."""
    data, first = b"", True
    while True:
        data += (more := stored.read(_BLOCK_BYTES))
        # A start is judged by what follows it, so the last bytes wait for the next block.
        end = max(0, len(data) - _TRIAL_BYTES) if more else len(data)
        marks = [found.start() for found in _MEMBER_START.finditer(data)]
        starts = [
            mark
            for mark, following in zip(marks, [*marks[1:], len(data)], strict=False)
            if mark < end and _is_member_start(data[mark : min(following, mark + _TRIAL_BYTES)])
        ]
        for start, stop in zip([0, *starts], [*starts, end], strict=True):
            if start < stop:
                yield data[start:stop], first or start > 0 or 0 in starts[:1]
                first = False
        data = data[end:]
        if not more:
            return


def _is_member_start(head: bytes) -> bool:
    """Compressed data holds a member's four opening bytes by chance, once in 130 MB."""
    try:
        return bool(zlib.decompressobj(_GZIP).decompress(head, 64))
    except zlib.error:
        return False
