"""Reads line-aligned parallel text: plain files, or WMT's SGML."""

import html
import itertools
import re
from collections.abc import Iterator, Sequence

from etils import epath

from isoflop.data.readers import text_files
from isoflop.data.readers.text_files import Encoding, ReadWarnings
from isoflop.errors import UserError

# Not XML: a bare "&" is text.
_SEGMENT = re.compile(r"<seg\b[^>]*>(.*)</seg>")
_ENTITY = re.compile(r"&(?:amp|lt|gt|quot|apos);")


def read_pairs(
    source: epath.Path, target: epath.Path, warnings: ReadWarnings, encoding: Encoding | None = None
) -> Iterator[tuple[str, str]]:
    pairs = read_together([source, target], warnings, encoding)
    for number, (first, second) in enumerate(pairs, start=1):
        if first and second:
            yield first, second
        elif first or second:
            warnings.add("pairs skipped for an empty side", source, number)


def read_together(
    files: Sequence[epath.Path], warnings: ReadWarnings, encoding: Encoding | None = None
) -> Iterator[tuple[str, ...]]:
    """Yields line n of every file as a tuple. Raises UserError if their lengths differ."""
    counts = [0] * len(files)
    for lines in itertools.zip_longest(*(_lines(file, encoding) for file in files)):
        counts = [count + (line is not None) for count, line in zip(counts, lines, strict=True)]
        if None not in lines:
            yield lines
    for file, count in zip(files, counts, strict=True):
        if count != counts[0]:
            raise UserError(
                f"{files[0]} has {counts[0]:,} lines and {file} has {count:,}, so they cannot be "
                "paired line by line."
            )


def _lines(file: epath.Path, encoding: Encoding | None) -> Iterator[str]:
    """Without the blank lines at the end. Only a line feed ends a line, if the file has any."""
    numbered = text_files.read_lines(file, keep_returns=True, encoding=encoding)
    lines = (line.strip() for _, line in numbered)
    if ".sgm" in file.name:
        for found in filter(None, map(_SEGMENT.search, lines)):
            yield _ENTITY.sub(lambda entity: html.unescape(entity[0]), found[1]).strip()
        return
    blanks = 0
    for line in lines:
        yield from [*[""] * blanks, line] if line else ()
        blanks = 0 if line else blanks + 1
