"""Reads the lines of text files, however they were saved."""

import codecs
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from etils import epath

from isoflop.errors import UserError

GZIP_MARK = b"\x1f\x8b"
MAX_LINE_CHARACTERS = 2**27  # SQuAD 2.0's training set is one line of 42 million.
HEAD_BYTES = 4096  # Enough to tell an encoding by.

_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_WINDOWS_1252 = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(128, 256)
}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_PLACES_NAMED = 3
# Words in a cause that make it a caveat of a score, and the caveat's kind. The first found decides.
_CAVEAT_WORDS = {"unlabelled": "unlabelled", "skipped": "skipped", "stands in": "stand_in"}


class ReadWarnings:
    """What was skipped or repaired while reading: counted by cause, with the first few places.

    A cause's words decide what a score says of it: "skipped" is for rows that cannot be read,
    "unlabelled" for rows left out for having no label, and "stands in" for another split's files.
    """

    def __init__(self) -> None:
        self.causes: dict[str, dict[str, Any]] = {}

    def add(self, cause: str, file: epath.Path, place: int | str | None = None) -> None:
        self.update({cause: {"count": 1, "places": [f"{file}:{place}" if place else str(file)]}})

    def update(self, causes: Mapping[str, Mapping[str, Any]]) -> None:
        """Adds the `causes` of other ReadWarnings, which may have been through JSON."""
        for cause, more in causes.items():
            entry = self.causes.setdefault(cause, {"count": 0, "places": []})
            entry["count"] += more["count"]
            entry["places"] = [*entry["places"], *more["places"]][:_PLACES_NAMED]

    def messages(self) -> list[str]:
        return [
            f"{cause} ({entry['count']:,}): {', '.join(entry['places'])}"
            + (", …" if entry["count"] > _PLACES_NAMED else "")
            for cause, entry in self.causes.items()
        ]

    def totals(self) -> dict[str, int]:
        """The counts of "skipped", "unlabelled" and "stand_in", where there are any."""
        totals: dict[str, int] = {}
        for cause, entry in self.causes.items():
            if kind := next((k for word, k in _CAVEAT_WORDS.items() if word in cause), None):
                totals[kind] = totals.get(kind, 0) + entry["count"]
        return totals

    def losses(self) -> list[str]:
        """The messages on what was skipped, as their causes say, and not merely repaired."""
        paired = zip(self.causes, self.messages(), strict=True)
        return [message for cause, message in paired if "skipped" in cause]


def read_lines(
    file: epath.Path,
    warnings: ReadWarnings,
    stream: BinaryIO | None = None,
    keep_returns: bool = False,
) -> Iterator[tuple[int, str]]:
    """Numbered lines without their endings, from UTF-8, UTF-16 or Windows-1252, gzipped or not.

    A `stream` is read in place of the file, which then only names it. With `keep_returns`, a
    stray carriage return does not end a line, unless the file has no other endings.
    """
    try:
        with stream or file.open("rb") as stored:
            # xopen and fsspec go by the name, and fail on a .gz that a browser has unzipped.
            zipped = stored.read(2) == GZIP_MARK
            stored.seek(0)
            raw = gzip.GzipFile(fileobj=stored) if zipped else stored
            encoding = encoding_of(head := raw.read(HEAD_BYTES), file)
            blocks = itertools.chain([head], iter(lambda: raw.read(2**16), b""))
            ending = "\n" if keep_returns and any(b"\n" in block for block in blocks) else None
            raw.seek(0)
            with io.TextIOWrapper(raw, encoding, "surrogateescape", ending) as text:
                lines = iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), "")
                for number, line in enumerate(lines, start=1):
                    if len(line) > MAX_LINE_CHARACTERS:
                        raise UserError(
                            f"{file}:{number} is over {MAX_LINE_CHARACTERS:,} characters long, "
                            "which is the limit for a line."
                        )
                    yield number, repair_line(line, file, number, warnings)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UserError(f"{file} cannot be read to its end: {error}") from error


def repair_line(line: str, file: epath.Path, number: int, warnings: ReadWarnings) -> str:
    """Returns the line without its ending, with bytes that were not UTF-8 read as Windows-1252."""
    if not line.isascii() and _ESCAPED_BYTE.search(line):
        warnings.add("lines that are not UTF-8, read as Windows-1252", file, number)
        line = line.translate(_WINDOWS_1252)
    return line.rstrip("\n").lstrip("\ufeff")


def encoding_of(head: bytes, file: epath.Path) -> str:
    """Guesses a file's encoding from its first bytes. Raises UserError if it is not text."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 50:
        return "utf-16-be" if even > odd else "utf-16-le"
    if even + odd > len(head) / 1000:
        raise UserError(f"{file} is not text. Use plain text or JSON Lines, gzipped or not.")
    return "utf-8"
