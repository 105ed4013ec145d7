"""Two files whose lines answer each other: plain text, or WMT's SGML."""

import html
import itertools
import re
from collections.abc import Iterator

from etils import epath

from isoflop.errors import UserError
from isoflop.tasks import text_files
from isoflop.tasks.text_files import Notes

# Not XML: a bare "&" is text.
_SEGMENT = re.compile(r"<seg\b[^>]*>(.*)</seg>")
_ENTITY = re.compile(r"&(?:amp|lt|gt|quot|apos);")


def read_pairs(source: epath.Path, target: epath.Path, notes: Notes) -> Iterator[tuple[str, str]]:
    counts = [0, 0]
    for pair in itertools.zip_longest(_lines(source, notes), _lines(target, notes)):
        counts = [count + (line is not None) for count, line in zip(counts, pair, strict=True)]
        if None in pair:
            continue
        if all(pair):
            yield pair
        elif any(pair):
            notes.add("pairs skipped for an empty side", source, counts[0])
    if counts[0] != counts[1]:
        raise UserError(
            f"{source} has {counts[0]:,} lines and {target} has {counts[1]:,}, so they cannot be "
            "paired line by line."
        )


def _lines(file: epath.Path, notes: Notes) -> Iterator[str]:
    """Without the blank lines at the end. Only a line feed ends a line, if the file has any."""
    lines = (line.strip() for _, line in text_files.read_lines(file, notes, keep_returns=True))
    if ".sgm" in file.name:
        for found in filter(None, map(_SEGMENT.search, lines)):
            yield _ENTITY.sub(lambda entity: html.unescape(entity[0]), found[1]).strip()
        return
    blanks = 0
    for line in lines:
        yield from [*[""] * blanks, line] if line else ()
        blanks = 0 if line else blanks + 1
