"""The documents in a WET, JSON Lines or text file. Damage costs only the records it touches."""

import codecs
import io
import itertools
from collections.abc import Iterator

from etils import epath

from isoflop.corpus.cleaning import salvage
from isoflop.corpus.cleaning.wet import WetReader
from isoflop.data.readers import documents, text_files
from isoflop.data.readers.documents import Document
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.errors import UserError

WET_SUFFIXES = {".wet", ".warc"}


def read_documents(
    file: epath.Path, notes: ReadWarnings, max_record_bytes: int
) -> Iterator[Document]:
    """A record past the limit is passed over without being held. In a line, characters count."""
    stretches = salvage.stretches(file)
    first = next(stretches)
    head, stretches = bytes(first.head(text_files.HEAD_BYTES)), itertools.chain([first], stretches)
    if not head and not first.cut_short:
        notes.add("files skipped as empty", file)
    if documents.suffix(file) in WET_SUFFIXES or head.lstrip(codecs.BOM_UTF8).startswith(b"WARC/1"):
        reader = WetReader(file, notes, max_record_bytes)
        for stretch in stretches:
            yield from reader.documents(stretch)
        return
    try:
        lines = _lines(stretches, file, text_files.encoding_of(head, file), notes, max_record_bytes)
        yield from documents.from_lines(lines, file, notes)
    except UserError as error:  # One file that is no corpus must not end a job of thousands.
        notes.add("files skipped", file, str(error).removeprefix(str(file)).lstrip(":"))


def _lines(
    stretches: Iterator[salvage.Stretch],
    file: epath.Path,
    encoding: str,
    notes: ReadWarnings,
    limit: int,
) -> Iterator[tuple[int, str]]:
    number = 1
    for stretch in stretches:
        errors = "surrogateescape" if encoding == "utf-8" else "replace"
        text = io.TextIOWrapper(io.BufferedReader(stretch), encoding, errors)
        try:
            while line := text.readline(limit + 1):
                if len(line) <= limit or line.endswith("\n"):
                    yield number, text_files.mended(line, file, number, notes)
                else:
                    while line and not line.endswith("\n"):
                        line = text.readline(limit)
                    notes.add(f"lines skipped as over {limit:,} characters", file, number)
                number += 1
        except salvage.CutShortError:
            notes.add("places where the gzip data is cut short or damaged", file, number)
            yield number, ""  # What follows is no part of the document before.
            number += 1
