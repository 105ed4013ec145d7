"""Common Crawl's WET files: WARC records, of which those of type "conversion" hold a page's text.

A damaged record is skipped, and reading goes on at the next. FastWARC 2.1 and warcio 1.8 instead
return a truncated record as a page, with the next record's header in its text, and lose that next.
"""

import re
from collections.abc import Iterator

from etils import epath

from isoflop.corpus.cleaning.gzip_recovery import Segment, TruncatedError
from isoflop.data.readers.documents import Document
from isoflop.data.readers.text_files import ReadWarnings

_START = re.compile(rb"WARC/1\.[01]\r?\n")
_BLANK_LINE = re.compile(rb"\n\r?\n")
_FIELD = re.compile(r"^(warc-(?:type|target-uri|date)|content-length) *:(.*)", re.I | re.M)
_END_OF_RECORD = re.compile(rb"\s*(WARC/1|\Z)")
_MAX_HEADER_BYTES = 2**16
_READ_BYTES = 2**16
_LOOKAHEAD = 64

_CUT_SHORT = "records skipped as cut short or damaged"


class _RecordError(ValueError):
    """The arguments are a cause for the warnings and, if it is known, the record's URL."""


class WetReader:
    """Reads one file's segments in turn, and numbers its records through all of them."""

    def __init__(self, file: epath.Path, warnings: ReadWarnings, max_record_bytes: int) -> None:
        self._file, self._warnings, self._max_record_bytes = file, warnings, max_record_bytes
        self._number = 0

    def documents(self, segment: Segment) -> Iterator[Document]:
        stream = _Lookahead(segment)
        in_damage = False  # What lies between a refused record and the next is part of it.
        while True:
            if stream.skip_to(_START) and not in_damage:
                self._number += 1
                self._warn(_CUT_SHORT)
                in_damage = True
            if not stream.peek(1):
                break
            self._number += 1
            try:
                document, in_damage = self._record(stream), False
            except _RecordError as error:
                self._warn(*error.args)
                in_damage = True
                continue
            if document:
                yield document
        if segment.truncated and not in_damage:
            self._number += 1
            self._warn(_CUT_SHORT)

    def _record(self, stream: "_Lookahead") -> Document | None:
        stream.skip(len(b"WARC/1.0"))
        fields = _header(stream)
        url, length = (
            fields.get("warc-target-uri", "").strip("<>"),
            fields.get("content-length", ""),
        )
        if not re.fullmatch("[0-9]{1,18}", length):
            raise _RecordError("records skipped for having no Content-Length", url)
        if (size := int(length)) > self._max_record_bytes:
            raise _RecordError(f"records skipped as over {self._max_record_bytes:,} bytes", url)
        ahead = stream.peek(size + _LOOKAHEAD)
        content, after = ahead[:size], ahead[size:]
        # A record that was cut short has run on into the next, and seldom ends where one does.
        ends_well = _END_OF_RECORD.match(after) or (
            after.startswith(b"\r\n\r\n") and not _START.search(content)
        )
        if len(content) < size or not ends_well:
            raise _RecordError(_CUT_SHORT, url)
        stream.skip(size)
        if fields.get("warc-type", "conversion") != "conversion":
            if fields["warc-type"] == "response":
                raise _RecordError("records skipped as raw responses, not WET text", url)
            return None
        try:
            text = _strip_lines(content.decode())
        except UnicodeDecodeError:
            raise _RecordError("records skipped as not UTF-8", url) from None
        if not text:
            raise _RecordError("documents skipped as empty", url)
        return Document(text, url, fields.get("warc-date", ""))

    def _warn(self, cause: str, url: str = "") -> None:
        self._warnings.add(
            cause, self._file, f"record {self._number}" + (f" ({url})" if url else "")
        )


def _header(stream: "_Lookahead") -> dict[str, str]:
    head = stream.peek(1024)
    end = _BLANK_LINE.search(head) or _BLANK_LINE.search(head := stream.peek(_MAX_HEADER_BYTES))
    if not end or _START.search(head, 0, end.end()):
        raise _RecordError(_CUT_SHORT)
    stream.skip(end.end())
    header = head[: end.start()].decode(errors="replace")
    return {name.lower(): value.strip() for name, value in _FIELD.findall(header)}


def _strip_lines(text: str) -> str:
    """Stripped lines and no blank ones, as the released builder reads and measures a page."""
    return "\n".join(filter(None, map(str.strip, text.replace("\r", "\n").split("\n"))))


class _Lookahead:
    """A segment with a buffer, which can be searched before it is consumed."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._ahead = bytearray()

    def peek(self, size: int) -> bytearray:
        while len(self._ahead) < size and self._read_more():
            pass
        return self._ahead[:size]

    def skip(self, size: int) -> None:
        del self._ahead[:size]

    def skip_to(self, pattern: re.Pattern[bytes]) -> bool:
        """Skips to the next match or to the end, and says if that passed more than blanks."""
        passed_something = False
        while True:
            found = pattern.search(self._ahead)
            searched = max(0, len(self._ahead) - _LOOKAHEAD)
            more = not found and self._read_more()
            size = found.start() if found else searched if more else len(self._ahead)
            passed_something |= bool(self._ahead[:size].strip(b" \r\n\xef\xbb\xbf"))
            self.skip(size)
            if not more:
                return passed_something

    def _read_more(self) -> bool:
        try:
            block = self._segment.read(_READ_BYTES)
        except TruncatedError:
            return False
        self._ahead += block
        return bool(block)
